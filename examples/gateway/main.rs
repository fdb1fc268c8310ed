//! An API with free, paid and exempt plans: `cargo run --features axum --example gateway`

#[allow(dead_code)]
#[path = "../shop/mod.rs"]
mod shop;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Router, middleware};
use tower_weir::{BulkheadLayer, Charge, ClientAddress, Key, Quota, RateLayer, RateLimiter};

const FREE: Quota = Quota::per_minute(5).and(Quota::per_hour(100));

#[derive(Clone)]
struct Account {
    name: &'static str,
    plan: Option<Quota>,
}

async fn authenticate(mut req: Request) -> Result<Request, StatusCode> {
    let account = match req.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"free-key") => Account {
            name: "hobby",
            plan: None,
        },
        Some(b"paid-key") => Account {
            name: "business",
            plan: Some(Quota::per_minute(600)),
        },
        Some(b"staff-key") => Account {
            name: "staff",
            plan: Some(Quota::UNLIMITED),
        },
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    req.extensions_mut().insert(account);
    Ok(req)
}

fn account(req: &axum::http::request::Parts) -> Option<Key> {
    req.extensions
        .get::<Account>()
        .map(|account| Key::new(account.name))
}

/// Stands in for a language model, whose cost is known only once it has answered.
async fn complete(charge: Charge, prompt: String) -> String {
    let tokens = 2 * prompt.split_whitespace().count() as u64;
    charge.settle(tokens);
    format!("that used {tokens} tokens\n")
}

async fn run() -> Result<(), shop::Error> {
    let [listen] = shop::flags([("listen", "127.0.0.1:3000")])?;
    let named =
        |name, quota| RateLayer::from(RateLimiter::new(quota).named(name)).rate_limit_headers();

    let tokens = named("tokens", Quota::per_hour(1000))
        .key(account)
        .cost(|_| 100)
        .with_handle();
    // Anyone can make up an API key, so the limits by account come after authentication, and a
    // limit by address guards authentication itself. It counts only the attempts that fail, and
    // those that are still running.
    let failed_logins = named("failed-logins", Quota::per_minute(10))
        .key_by_address(ClientAddress::new())
        .count([StatusCode::UNAUTHORIZED]);
    let app = Router::new()
        .route("/data", get("some data\n"))
        .route("/complete", post(complete).layer(tokens))
        .route_layer((
            failed_logins,
            middleware::map_request(authenticate),
            named("plan", FREE)
                .key(account)
                .plan(|req| req.extensions.get::<Account>()?.plan),
            BulkheadLayer::new(4).key(account),
        ));

    let hints = "\nThe keys are free-key, paid-key and staff-key:
  curl -i -H 'x-api-key: free-key' URL/data
  curl -i -H 'x-api-key: paid-key' -d 'a short prompt' URL/complete\n";
    shop::serve(app, &listen, hints).await
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    shop::exit(run().await)
}
