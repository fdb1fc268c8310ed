//! One replica of a fleet that shares its limits. Start `redis-server`, and then a few of these:
//! `cargo run --features redis --example fleet -- --listen 127.0.0.1:3001`
//!
//! Stop Redis and start it again to see them fall back to local limits, and recover.

mod shop;

use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tower_weir::{BulkheadLayer, RateLayer, RedisBulkhead, RedisRateLimiter, RedisStore};

async fn run() -> Result<(), shop::Error> {
    let [listen, url, quota, timeout] = shop::flags([
        ("listen", "127.0.0.1:3000"),
        ("redis", "redis://127.0.0.1:6379"),
        ("quota", "10/min"),
        ("timeout", ""),
    ])?;
    let mut store = RedisStore::new(&url)?;
    if !timeout.is_empty() {
        store = store.timeout(humantime::parse_duration(&timeout)?);
    }
    let rate = RedisRateLimiter::new(&store, "api", quota.parse()?)?;
    let db = RedisBulkhead::new(&store, "db", 3)?;

    let mut status = store.status();
    status.mark_changed();
    tokio::spawn(async move {
        while status.changed().await.is_ok() {
            eprintln!("{:?}", *status.borrow());
        }
    });

    let app = Router::new()
        .route(
            "/search",
            get(shop::work).layer(BulkheadLayer::from(db).wait(Duration::from_millis(100))),
        )
        .route_layer(RateLayer::from(rate).rate_limit_headers());
    shop::serve(
        app,
        &listen,
        "\nEvery replica counts down the same quota:\n  curl -i 'URL/search?ms=50'\n",
    )
    .await?;
    // This tells whether Redis has the last charges.
    store
        .flush()
        .await
        .unwrap_or_else(|error| eprintln!("warning: {error}"));
    Ok(())
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    shop::exit(run().await)
}
