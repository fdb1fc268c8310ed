//! A real tonic client against a real tonic server. The health service has both kinds of method.

use std::time::Instant;

use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, Server, ServerTlsConfig};
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::Constant;
use tower::{Layer, ServiceBuilder};
use tower_weir::{Bulkhead, BulkheadLayer, ClientAddress, Quota, RateLayer, RateLimiter};

use crate::support::*;

fn health() -> HealthServer<impl Health> {
    let (reporter, service) = tonic_health::server::health_reporter();
    // Streams end when their reporter goes.
    std::mem::forget(reporter);
    service
}

fn ask() -> HealthCheckRequest {
    HealthCheckRequest::default()
}

/// Serves a tonic router, whose type has no short name, and connects to it.
macro_rules! channel {
    ($router:expr) => {{
        let (listener, address) = listen().await;
        tokio::spawn(
            $router.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))),
        );
        Channel::from_shared(format!("http://{address}"))
            .unwrap()
            .connect()
            .await
            .unwrap()
    }};
}

fn pushback(status: &Status) -> i32 {
    status
        .metadata()
        .get("grpc-retry-pushback-ms")
        .unwrap()
        .to_str()
        .unwrap()
        .parse()
        .unwrap()
}

#[tokio::test]
async fn a_whole_server_refuses_unary_and_streaming_calls_with_code_message_and_pushback() {
    let rate = RateLayer::from(RateLimiter::new(Quota::per_hour(1)).named("50% off"));
    let mut client = HealthClient::new(channel!(
        Server::builder().layer(rate).add_service(health())
    ));
    client.check(ask()).await.unwrap();
    for status in [
        client.check(ask()).await.unwrap_err(),
        client.watch(ask()).await.unwrap_err(),
    ] {
        assert_eq!(
            (status.code(), status.message()),
            (Code::ResourceExhausted, "rate limit exceeded (50% off)")
        );
        assert!((3_000_000..=3_600_000).contains(&pushback(&status)));
    }
}

#[tokio::test]
async fn a_stream_on_one_service_holds_its_slot_until_it_is_cancelled_or_ends() {
    let (db, (mut reporter, service)) = (Bulkhead::new(1), tonic_health::server::health_reporter());
    let mut client = HealthClient::new(channel!(
        Server::builder().add_service(BulkheadLayer::from(db.clone()).layer(service))
    ));
    let mut stream = client.watch(ask()).await.unwrap().into_inner();
    stream.message().await.unwrap();
    let status = client.check(ask()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms"), None);
    drop(stream);
    eventually("cancelling frees the slot", async || db.in_flight() == 0).await;

    let mut stream = client.watch(ask()).await.unwrap().into_inner();
    assert_eq!(db.in_flight(), 1);
    reporter.clear_service_status("").await;
    while stream.message().await.unwrap().is_some() {}
    assert_eq!(db.in_flight(), 0);
}

#[tokio::test]
async fn a_layer_can_cover_chosen_methods() {
    let closed = BulkheadLayer::new(0).only(["/grpc.health.v1.Health/Watch"]);
    let mut client = HealthClient::new(channel!(
        Server::builder().layer(closed).add_service(health())
    ));
    client.check(ask()).await.unwrap();
    let status = client.watch(ask()).await.unwrap_err();
    assert_eq!((status.code(), pushback(&status)), (Code::Unavailable, -1));
}

#[tokio::test]
async fn a_limiter_is_an_interceptor_on_servers_and_on_clients() {
    let (theirs, ours) = (
        RateLimiter::new(Quota::per_hour(1)).named("server"),
        RateLimiter::new(Quota::per_hour(2)).named("client"),
    );
    let channel =
        channel!(Server::builder().add_service(InterceptedService::new(health(), theirs)));
    let mut client = HealthClient::with_interceptor(channel, ours);
    client.check(ask()).await.unwrap();
    for refuser in ["server", "client"] {
        let status = client.check(ask()).await.unwrap_err();
        assert!(
            status.code() == Code::ResourceExhausted
                && status.message().contains(refuser)
                && pushback(&status) > 0
        );
    }
}

#[tokio::test]
async fn the_refusal_arrives_before_the_callers_deadline() {
    let db = Bulkhead::new(1);
    let _held = db.try_acquire(1).unwrap();
    let layers = (
        RateLayer::new(Quota::per_minute(1)).wait(FOREVER),
        BulkheadLayer::from(db).wait(FOREVER),
    );
    let mut client = HealthClient::new(channel!(
        Server::builder().layer(layers).add_service(health())
    ));
    for code in [Code::Unavailable, Code::ResourceExhausted] {
        let mut req = Request::new(ask());
        req.set_timeout(secs(1));
        assert_eq!(client.check(req).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_channel_is_paced_and_obeys_pushback() {
    let provider = RateLayer::new(Quota::per_second(2).burst(1));
    let channel = channel!(
        Server::builder()
            .layer(provider.clone())
            .add_service(health())
    );
    let pace = RateLayer::new(Quota::per_second(100).burst(1))
        .backpressure(FOREVER)
        .obey_retry_after(secs(5));
    let (mut client, start) = (HealthClient::new(pace.layer(channel)), Instant::now());
    for _ in 0..3 {
        while client.check(ask()).await.is_err() {}
    }
    assert!(
        provider.snapshot().refused() <= 2 && start.elapsed() >= secs(1),
        "{:?}",
        provider.snapshot()
    );
}

#[tokio::test]
async fn a_paced_channel_works_under_balance_buffer_timeout_and_load_shed() {
    let channel = channel!(Server::builder().add_service(health()));
    let paced = |quota| {
        RateLayer::new(quota)
            .backpressure(FOREVER)
            .layer(channel.clone())
    };
    let endpoints = [Quota::per_hour(1), Quota::per_second(50).burst(1)].map(paced);
    let endpoints = ServiceList::new::<http::Request<tonic::body::Body>>(endpoints);
    let (stack, start) = (
        ServiceBuilder::new().timeout(secs(30)).buffer(4),
        Instant::now(),
    );
    let mut client = HealthClient::new(stack.service(Balance::new(Constant::new(endpoints, 0))));
    for _ in 0..12 {
        client.check(ask()).await.unwrap();
    }
    assert!(start.elapsed() >= ms(200));

    let shedding = ServiceBuilder::new()
        .load_shed()
        .service(paced(Quota::per_hour(1)));
    let mut client = HealthClient::new(shedding);
    assert!(client.check(ask()).await.is_ok() && client.check(ask()).await.is_err());
}

#[tokio::test]
async fn a_refusal_on_the_client_side_has_the_right_code_in_both_forms() {
    let channel = channel!(Server::builder().add_service(health()));
    let as_response = HealthClient::new(BulkheadLayer::new(0).layer(channel.clone()))
        .check(ask())
        .await;
    let as_error = HealthClient::new(
        RateLayer::new(Quota::per_hour(0))
            .with_errors()
            .layer(channel),
    )
    .check(ask())
    .await;
    assert_eq!(
        [as_response, as_error].map(|result| result.unwrap_err().code()),
        [Code::Unavailable, Code::ResourceExhausted]
    );
}

#[tokio::test]
async fn the_peer_is_found_with_and_without_tls() {
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (certificate, key) = (certified.cert.pem(), certified.signing_key.serialize_pem());
    let by_address = || RateLayer::new(Quota::per_hour(1)).key_by_address(ClientAddress::new());
    let connect = async |address| {
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(&certificate))
            .domain_name("localhost");
        Channel::from_shared(format!("https://{address}"))
            .unwrap()
            .tls_config(tls)
            .unwrap()
            .connect()
            .await
            .unwrap()
    };

    let (listener, tonic_tls) = listen().await;
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(&certificate, key));
    let server = Server::builder()
        .tls_config(tls)
        .unwrap()
        .layer(by_address())
        .add_service(health());
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));

    let (listener, own_tls) = listen().await;
    #[allow(
        deprecated,
        reason = "it is the provider that builds with nothing but Rust and a linker's C compiler"
    )]
    let provider = std::sync::Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let builder = tokio_rustls::rustls::ServerConfig::builder_with_provider(provider);
    let builder = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let key = certified.signing_key.serialize_der().try_into().unwrap();
    let mut config = builder
        .with_single_cert(vec![certified.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config));
    let accepted = futures::TryStreamExt::and_then(TcpIncoming::from(listener), move |stream| {
        acceptor.accept(stream)
    });
    tokio::spawn(
        Server::builder()
            .layer(by_address())
            .add_service(health())
            .serve_with_incoming(accepted),
    );

    let plain = channel!(Server::builder().layer(by_address()).add_service(health()));
    for channel in [plain, connect(tonic_tls).await, connect(own_tls).await] {
        let mut client = HealthClient::new(channel);
        client.check(ask()).await.unwrap();
        assert_eq!(
            client.check(ask()).await.unwrap_err().code(),
            Code::ResourceExhausted
        );
    }
}
