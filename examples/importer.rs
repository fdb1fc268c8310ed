//! Sends many ids to a provider that has a limit of its own, without ever being refused:
//! `cargo run --example importer [COUNT] [AN ID THAT FAILS]`
//!
//! The ids are a stream, so memory does not grow with their number, and the first error drops the
//! calls that are still running.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::extract::Path;
use axum::routing::put;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower::{BoxError, Layer, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, Quota, RateLayer};

const IN_FLIGHT: usize = 8;
const PROVIDER: Quota = Quota::per_second(4000).burst(100);
/// The network can bunch calls that left evenly, so the burst stays well below the provider's.
const OURS: Quota = PROVIDER.burst(50);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut args = std::env::args().skip(1).map(|arg| arg.parse::<u64>());
    let (count, bad_id) = (args.next().unwrap_or(Ok(10_000))?, args.next().transpose()?);

    let (rate, running, peak) = (
        RateLayer::new(PROVIDER),
        Bulkhead::new(1000),
        Arc::new(AtomicU64::new(0)),
    );
    let (seen, most) = (running.clone(), peak.clone());
    let store = async move |Path(id): Path<u64>| {
        most.fetch_max(seen.in_flight(), Relaxed);
        tokio::task::yield_now().await;
        if Some(id) == bad_id {
            StatusCode::UNPROCESSABLE_ENTITY
        } else {
            StatusCode::NO_CONTENT
        }
    };
    let provider = axum::Router::new()
        .route("/items/{id}", put(store))
        .layer((rate.clone(), BulkheadLayer::from(running)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, provider).into_future());

    let start = Instant::now();
    let client = Client::builder(TokioExecutor::new()).build_http();
    let client = RateLayer::new(OURS)
        .backpressure(Duration::MAX)
        .layer(client);
    let import = async |id| -> Result<(), BoxError> {
        let req = Request::put(format!("http://{address}/items/{id}")).body(String::new())?;
        match client.clone().oneshot(req).await?.status() {
            StatusCode::NO_CONTENT => Ok(()),
            status => Err(format!("id {id}: {status}").into()),
        }
    };
    let result = stream::iter(0..count)
        .map(Ok)
        .try_for_each_concurrent(IN_FLIGHT, import)
        .await;

    let (calls, refused) = (rate.snapshot().admitted(), rate.snapshot().refused());
    println!(
        "{calls} calls in {:.1?}, {refused} refused, at most {peak:?} in flight",
        start.elapsed()
    );
    result
}
