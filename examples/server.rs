//! A server to overload: `cargo run --example server -- --quota "100/s burst 10" --slots 8`

mod shop;

use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tower_weir::{BulkheadLayer, Quota, RateLayer};

const HINTS: &str = "
One request:
  curl -i 'URL/search?ms=50'
Too many at once. With the default limits some get 200, some 503 (no slot) and the rest 429 (no token):
  curl -sZ --parallel-immediate --no-progress-meter -o /dev/null -w '%{http_code}\\n' 'URL/search?ms=1000&n=[1-50]' | sort | uniq -c
Never limited:
  curl URL/healthz
";

async fn run() -> Result<(), shop::Error> {
    let [listen, quota, slots] = shop::flags([
        ("listen", "127.0.0.1:3000"),
        ("quota", "100/s burst 10"),
        ("slots", "8"),
    ])?;
    let quota: Quota = quota.parse().map_err(|error| format!("--quota: {error}"))?;
    let slots = slots
        .trim()
        .parse()
        .map_err(|_| format!("--slots: {slots:?} is not a whole number, such as 8"))?;

    let checkout = BulkheadLayer::new(32).backpressure(Duration::from_millis(100));
    let app = Router::new()
        .route("/search", get(shop::work).layer(BulkheadLayer::new(slots)))
        .route("/checkout", get(shop::work).layer(checkout))
        .route_layer(RateLayer::new(quota));

    shop::serve(app, &listen, HINTS).await
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    shop::exit(run().await)
}
