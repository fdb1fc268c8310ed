//! Limits on a tonic server, on one service and on one method, and a client that paces itself:
//! `cargo run --features tonic --example grpc`

use std::time::Duration;

use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, Layer};
use tower_weir::{BulkheadLayer, ClientAddress, Quota, RateLayer, RateLimiter};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // Any generated service will do. This one has a unary method and a streaming one.
    let (_reporter, service) = tonic_health::server::health_reporter();
    let service = InterceptedService::new(service, RateLimiter::new(Quota::per_minute(4)));
    let service = BulkheadLayer::new(64).layer(service);

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
    let url = format!("http://{}", incoming.local_addr()?);
    let server = Server::builder()
        .layer(RateLayer::new(Quota::per_second(100)).key_by_address(ClientAddress::new()))
        .layer(BulkheadLayer::new(1).only(["/grpc.health.v1.Health/Watch"]))
        .add_service(service);
    tokio::spawn(server.serve_with_incoming(incoming));

    let pace = RateLayer::new(Quota::per_second(20).burst(1)).backpressure(Duration::from_secs(1));
    let mut client = HealthClient::new(pace.layer(Channel::from_shared(url)?.connect().await?));

    let _stream = client.watch(HealthCheckRequest::default()).await?;
    println!(
        "a second stream: {:?}",
        client
            .watch(HealthCheckRequest::default())
            .await
            .err()
            .map(|status| status.code())
    );
    for call in 1..=4 {
        match client.check(HealthCheckRequest::default()).await {
            Ok(_) => println!("call {call}: ok"),
            Err(status) => {
                let pushback = status.metadata().get("grpc-retry-pushback-ms");
                println!(
                    "call {call}: {:?}, {}, retry in {pushback:?} ms",
                    status.code(),
                    status.message()
                );
            }
        }
    }
    Ok(())
}
