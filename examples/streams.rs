//! Work that lasts longer than a handler: `cargo run --features axum --example streams`

#[allow(dead_code)]
mod shop;

use std::convert::Infallible;
use std::time::Duration;

use axum::extract::{State, WebSocketUpgrade};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use futures::{StreamExt, stream};
use tower_weir::{Bulkhead, BulkheadLayer, Rejection, Slot};

/// A body holds its slot by itself.
async fn events() -> impl IntoResponse {
    Sse::new(stream::iter(1..=10).then(async |n| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok::<_, Infallible>(Event::default().data(n.to_string()))
    }))
}

/// A WebSocket outlives its response, so it takes the slot along.
async fn echo(Extension(slot): Extension<Slot>, upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async |mut socket| {
        while let Some(Ok(message)) = socket.recv().await {
            _ = socket.send(message).await;
        }
        drop(slot);
    })
}

/// A handler can also ask a bulkhead itself.
async fn export(State(exports): State<Bulkhead>) -> Result<&'static str, Rejection> {
    let permit = exports.try_acquire(1)?;
    tokio::task::spawn_blocking(move || {
        std::thread::sleep(Duration::from_secs(2));
        drop(permit);
    });
    Ok("started\n")
}

async fn run() -> Result<(), shop::Error> {
    let [listen] = shop::flags([("listen", "127.0.0.1:3000")])?;
    let app = Router::new()
        .route("/events", get(events).layer(BulkheadLayer::new(1)))
        .route(
            "/echo",
            get(echo).layer(BulkheadLayer::new(1).with_handle()),
        )
        .route("/export", get(export).with_state(Bulkhead::new(1)));
    shop::serve(
        app,
        &listen,
        "\nRun each twice at once:\n  curl -N URL/events\n  curl URL/export\n",
    )
    .await
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    shop::exit(run().await)
}
