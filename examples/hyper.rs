//! A plain hyper server (HTTP/1 and HTTP/2) with limits, and a hyper client that paces itself:
//! `cargo run --example hyper`

use std::convert::Infallible;
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, ClientAddress, Quota, RateLayer};

async fn serve(listener: TcpListener) {
    let quota = Quota::sliding(3, Duration::from_secs(1));
    // Made once, outside the loop, so that all connections share the limits.
    let service = ServiceBuilder::new()
        .layer(RateLayer::new(quota).key_by_address(ClientAddress::new()))
        .layer(BulkheadLayer::new(64).wrap_bodies()) // so that it sees an upload stall
        .service_fn(async |_| Ok::<_, Infallible>(Response::new("hello".to_owned())));

    // A connection that sends no request meets no layer, so each address may have only so many.
    let connections = Bulkhead::new(100);

    while let Ok((stream, peer)) = listener.accept().await {
        let Ok(permit) = connections.for_key(peer.ip().into()).try_acquire(1) else {
            continue; // dropping the stream closes it
        };
        // hyper does not tell a service who is calling.
        let service = service
            .clone()
            .map_request(move |mut req: Request<Incoming>| {
                req.extensions_mut().insert(peer);
                req
            });
        tokio::spawn(async move {
            let server = auto::Builder::new(TokioExecutor::new());
            _ = server
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
                .await;
            drop(permit);
        });
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(serve(listener));

    // This client thinks that it may send more than it may, and backs off when told.
    let pace = RateLayer::new(Quota::per_second(20).burst(1))
        .backpressure(Duration::from_secs(10))
        .obey_retry_after(Duration::from_secs(5));
    let client = ServiceBuilder::new()
        .layer(pace)
        .service(Client::builder(TokioExecutor::new()).build_http());

    let start = Instant::now();
    for _ in 0..5 {
        let response = client
            .clone()
            .oneshot(Request::get(&url).body(String::new())?)
            .await?;
        println!(
            "{:>5} ms  {}",
            start.elapsed().as_millis(),
            response.status()
        );
    }
    Ok(())
}
