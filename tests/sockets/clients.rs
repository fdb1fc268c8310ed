//! `.backpressure` on a hyper client, under tower's own middleware.

use std::time::Instant;

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::Constant;
use tower::retry::Policy;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_weir::marker::Backpressure;
use tower_weir::{Bulkhead, BulkheadLayer, Quota, RateLayer};

use crate::support::*;

fn fifty_a_second() -> RateLayer<Backpressure> {
    RateLayer::new(Quota::per_second(50).burst(1)).backpressure(FOREVER)
}

#[derive(Clone)]
struct RetryRefusals;

impl<B, E> Policy<Request<Body>, Response<B>, E> for RetryRefusals {
    type Future = std::future::Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<Body>,
        result: &mut Result<Response<B>, E>,
    ) -> Option<Self::Future> {
        result
            .as_ref()
            .is_ok_and(|response| response.status() == 429)
            .then(|| std::future::ready(()))
    }

    fn clone_request(&mut self, req: &Request<Body>) -> Option<Request<Body>> {
        Some(get(&req.uri().to_string()))
    }
}

#[tokio::test]
async fn calls_are_paced_under_buffer_and_timeout() {
    let (url, start) = (serve(Router::new().fallback("hello")).await, Instant::now());
    let client = ServiceBuilder::new()
        .buffer(4)
        .timeout(secs(30))
        .layer(fifty_a_second())
        .service(client());
    assert_eq!(passing(&client, 11, |_| get(&url)).await, 11);
    assert!(start.elapsed() >= ms(200));
}

#[tokio::test]
async fn a_retry_waits_out_the_pause_that_the_server_asked_for() {
    let provider = RateLayer::new(Quota::per_second(1));
    let (url, start) = (
        serve(Router::new().fallback("hello").layer(provider.clone())).await,
        Instant::now(),
    );
    let client = ServiceBuilder::new()
        .retry(RetryRefusals)
        .layer(fifty_a_second().obey_retry_after(secs(5)))
        .service(client());
    for _ in 0..2 {
        assert_eq!(status(&client, get(&url)).await, 200);
    }
    assert!(provider.snapshot().refused() <= 1 && start.elapsed() >= secs(1));
}

#[tokio::test]
async fn a_client_that_follows_our_own_headers_is_never_refused() {
    for with_headers in [
        RateLayer::rate_limit_headers,
        RateLayer::x_rate_limit_headers,
    ] {
        let provider = with_headers(RateLayer::new(Quota::sliding(10, secs(1))));
        let url = serve(Router::new().fallback("hello").layer(provider)).await;
        let polite = RateLayer::new(Quota::per_second(1000)).wait(secs(30));
        let client = polite.obey_remaining(secs(5)).layer(client());
        assert_eq!(status(&client, get(&url)).await, 200);
        assert_eq!(passing(&client, 19, |_| get(&url)).await, 19);
    }
}

#[tokio::test]
async fn load_shed_turns_backpressure_into_its_own_error() {
    let (url, db) = (
        serve(Router::new().fallback("hello")).await,
        Bulkhead::new(1),
    );
    let client = ServiceBuilder::new()
        .load_shed()
        .layer(BulkheadLayer::from(db.clone()).backpressure(FOREVER))
        .service(client());
    let unread = send(&client, get(&url)).await;
    assert!(
        client
            .clone()
            .oneshot(get(&url))
            .await
            .unwrap_err()
            .is::<tower::load_shed::error::Overloaded>()
    );
    drop(unread);
    assert_eq!((status(&client, get(&url)).await, db.queued()), (200, 0));
}

#[tokio::test]
async fn a_balancer_prefers_the_endpoint_that_has_room() {
    let url = serve(Router::new().fallback("hello")).await;
    let layers = [
        RateLayer::new(Quota::per_hour(1)).backpressure(FOREVER),
        fifty_a_second(),
    ];
    let endpoints =
        ServiceList::new::<Request<Body>>(layers.each_ref().map(|layer| layer.layer(client())));
    let mut balance = Balance::new(Constant::new(endpoints, 0));
    for _ in 0..10 {
        assert_eq!(
            balance
                .ready()
                .await
                .unwrap()
                .call(get(&url))
                .await
                .unwrap()
                .status(),
            200
        );
    }
    assert_eq!(layers[0].snapshot().admitted(), 1);
}
