//! Stalled clients on real connections, under each server and protocol.

use std::time::Duration;

use axum::body::Body;
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use http::{Request, Version};
use http_body_util::BodyExt;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::health_client::HealthClient;
use tower_weir::BulkheadLayer;

use crate::support::*;
use crate::transfers::*;

/// `None` leaves the layer as it comes.
#[derive(Clone, Copy)]
struct Timeout(Option<Duration>);

impl Timeout {
    fn bulkhead(self, limit: u64) -> BulkheadLayer {
        self.0
            .into_iter()
            .fold(BulkheadLayer::new(limit), BulkheadLayer::stall_timeout)
    }

    /// How long a stall of `timeouts` may keep others out.
    fn allowed(self, timeouts: u32) -> Duration {
        self.0.unwrap_or(secs(10)) * timeouts + secs(5)
    }
}

async fn in_every_server(scenario: impl AsyncFn(Server, Version)) {
    let servers = [Server::Axum, Server::Hyper, Server::Tonic].into_iter();
    let pairs = servers
        .flat_map(|server| [Version::HTTP_11, Version::HTTP_2].map(|version| (server, version)));
    join_all(pairs.map(|(server, version)| scenario(server, version))).await;
}

async fn assert_is_served(site: &Site, what: &str, within: Duration) {
    let limit = site.layer.snapshot().limit();
    eventually("all slots are held", async || {
        site.layer.snapshot().in_flight() == limit
    })
    .await;
    let time = site.time_to_be_served(within).await;
    println!("{what}, {:?}: served after {time:.1?}", site.version);
    assert!(time.is_some(), "{what}");
    assert_eq!(
        (site.layer.snapshot().reclaimed(), site.meter.peak()),
        (1, limit),
        "{what}"
    );
}

async fn uploads(site: Site, what: String, pause: Duration, timeout: Timeout) {
    let calls = (0..3).map(|_| {
        tokio::spawn(
            site.client()
                .request(site.request("/", dripping(10, pause))),
        )
    });
    let first_to_end = futures::future::select_all(calls);
    assert_is_served(&site, &what, timeout.allowed(1)).await;
    // A client that is still writing may meet the closed connection before it reads the answer.
    match first_to_end.await.0.unwrap() {
        Ok(response) => assert_eq!(response.status(), 408),
        Err(error) => assert!(pause < secs(1), "{error:?}"),
    }
}

async fn downloads(site: Site, what: String, timeout: Timeout) {
    let unread = join_all((0..3).map(|_| site.call("/endless", Body::empty()))).await;
    assert_is_served(&site, &what, timeout.allowed(3)).await;
    let frames = unread
        .into_iter()
        .map(|response| response.unwrap().into_data_stream());
    let endings = frames.map(|frames| frames.all(async |frame| frame.is_ok()).boxed());
    let ended_well = futures::future::select_all(endings).await.0;
    assert!(!ended_well, "a body that was cut looked whole");
}

async fn a_thousand_streams(server: Server, path: &str, timeout: Timeout) {
    let site = Site::start(server, Version::HTTP_2, timeout.bulkhead(1000)).await;
    let mut calls = Vec::new();
    for client in [(); 10].map(|()| site.client()) {
        calls.extend(
            (0..100).map(|_| {
                tokio::spawn(client.request(site.request(path, dripping(10, secs(3600)))))
            }),
        );
    }
    let timeouts = if path == "/" { 1 } else { 3 };
    assert_is_served(
        &site,
        &format!("{server:?}, 1,000 streams to {path}"),
        timeout.allowed(timeouts),
    )
    .await;
}

async fn half_a_grpc_message(timeout: Timeout) {
    let (listener, address) = listen().await;
    let (_reporter, health) = tonic_health::server::health_reporter();
    let layer = timeout.bulkhead(2);
    let server = tonic::transport::Server::builder()
        .layer(layer.clone())
        .add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let channel = tonic::transport::Channel::from_shared(format!("http://{address}")).unwrap();
    let mut health = HealthClient::new(channel.connect().await.unwrap());
    let ask = tonic_health::pb::HealthCheckRequest::default;

    let mut quiet = health.watch(ask()).await.unwrap().into_inner();
    quiet.message().await.unwrap();
    let half = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header("content-type", "application/grpc")
        .body(dripping(3, secs(3600)));
    let stalled = tokio::spawn(http2_client().request(half.unwrap()));
    eventually("both slots are held", async || {
        layer.snapshot().in_flight() == 2
    })
    .await;
    let asking = async {
        while health.check(ask()).await.is_err() {
            sleep(ms(100)).await;
        }
    };
    tokio::time::timeout(timeout.allowed(1), asking)
        .await
        .unwrap();
    assert_eq!(
        header(&stalled.await.unwrap().unwrap(), "grpc-status"),
        Some("14")
    );
    assert!(quiet.message().now_or_never().is_none());
}

async fn every_kind_of_stall(timeout: Timeout) {
    let drip = timeout.0.unwrap_or(secs(10)) / 20;
    let few = in_every_server(async |server, version| {
        let site = || Site::start(server, version, timeout.bulkhead(3));
        tokio::join!(
            uploads(
                site().await,
                format!("{server:?}, half an upload"),
                secs(3600),
                timeout
            ),
            uploads(
                site().await,
                format!("{server:?}, a trickle"),
                drip,
                timeout
            ),
            downloads(
                site().await,
                format!("{server:?}, an unread answer"),
                timeout
            ),
        );
    });
    tokio::join!(few, half_a_grpc_message(timeout));
}

#[tokio::test]
async fn stalled_clients_do_not_close_a_route() {
    every_kind_of_stall(Timeout(Some(ms(500)))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it sits out the default timeouts"]
async fn with_no_setting_stalled_clients_lose_their_slots_and_steady_ones_keep_them() {
    let timeout = Timeout(None);
    let many = [Server::Axum, Server::Hyper, Server::Tonic]
        .into_iter()
        .flat_map(|server| ["/", "/endless"].map(|path| a_thousand_streams(server, path, timeout)));
    let steady = in_every_server(async |server, version| {
        let site = Site::start(server, version, timeout.bulkhead(4)).await;
        for (path, body) in [("/", dripping(200, ms(100))), ("/slow", "hi".into())] {
            tokio::spawn(site.client().request(site.request(path, body)));
        }
        for path in ["/endless", "/events"] {
            let response = site.call(path, Body::empty()).await.unwrap();
            tokio::spawn(read_at(200_000.0, response.into_body()));
        }
        eventually("all slots are held", async || {
            site.layer.snapshot().in_flight() == 4
        })
        .await;
        assert_eq!(
            site.time_to_be_served(secs(45)).await,
            None,
            "{server:?} {version:?}"
        );
    });
    tokio::join!(every_kind_of_stall(timeout), join_all(many), steady);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_pipelines_small_requests_and_never_reads_holds_no_slot() {
    for request in [
        "GET / HTTP/1.1\r\nhost: x\r\n\r\n",
        "POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\nhi",
    ] {
        let layer = BulkheadLayer::new(1);
        let app = axum::Router::new()
            .fallback(async || vec![0; 60_000])
            .layer(layer.clone());
        let (listener, address) = listen().await;
        tokio::spawn(axum::serve(listener, app).into_future());
        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        socket
            .write_all(request.repeat(500).as_bytes())
            .await
            .unwrap();
        let mut answered = 0;
        while answered == 0 || answered < layer.snapshot().admitted() {
            answered = layer.snapshot().admitted();
            sleep(ms(300)).await;
        }
        assert!(answered < 500, "the socket never filled");
        assert_eq!(layer.snapshot().in_flight(), 0);
    }
}
