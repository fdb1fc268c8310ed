//! Limits that charge a request together or not at all.

use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, Charge, Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

fn limiters() -> (RateLimiter, RateLimiter, Bulkhead) {
    let tokens = RateLimiter::new(Quota::per_hour(1000)).named("tokens");
    (
        RateLimiter::new(Quota::per_hour(10)),
        tokens,
        Bulkhead::new(1),
    )
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_refused_times_out_or_leaves_is_charged_nothing() {
    for (wait, patience) in [(0, 1000), (200, 1000), (1000, 200)] {
        let (requests, tokens, db) = limiters();
        let layer = BulkheadLayer::from(db.clone())
            .wait(ms(wait))
            .and(RateLayer::from(requests.clone()))
            .and(RateLayer::from(tokens.clone()).cost(|_| 100));
        let service = layer.layer(hello());
        let _unread = send(&service, get("/")).await;
        let calls = (0..5).map(|_| timeout(ms(patience), status(&service, get("/"))));
        assert!(
            futures::future::join_all(calls)
                .await
                .iter()
                .all(|result| *result != Ok(200))
        );
        assert_eq!(
            [requests.available(), tokens.available()],
            [9, 900],
            "wait {wait}"
        );
        assert_eq!(requests.snapshot().admitted(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_for_tokens_holds_no_slot_and_each_limit_keeps_its_wait() {
    let db = Bulkhead::new(1);
    let rate = |per_second| RateLayer::new(Quota::per_second(per_second).burst(1)).wait(secs(1));
    let service = BulkheadLayer::from(db.clone())
        .and(rate(10))
        .and(rate(2))
        .layer(hello());
    assert_eq!(status(&service, get("/")).await, 200);
    let (start, second) = (Instant::now(), tokio::spawn(status(&service, get("/"))));
    sleep(ms(300)).await;
    assert_eq!(db.in_flight(), 0);
    assert_eq!(second.await.unwrap(), 200);
    assert_eq!(start.elapsed(), ms(500));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_has_the_longest_wait_and_the_headers_of_every_limit() {
    let layer = |quota| {
        RateLayer::new(quota)
            .rate_limit_headers()
            .x_rate_limit_headers()
    };
    let joined = layer(Quota::per_second(1))
        .and(layer(Quota::per_minute(1)))
        .and(layer(Quota::per_hour(9)));
    let service = joined.layer(hello());
    send(&service, get("/")).await;
    let refused = send(&service, get("/")).await;
    assert_eq!(header(&refused, "retry-after"), Some("60"));
    assert_eq!(refused.headers().get_all("ratelimit").iter().count(), 3);
    assert_eq!(header(&refused, "x-ratelimit-remaining"), Some("0"));

    let teapot = |_: &_, _: &_| {
        http::Response::builder()
            .status(418)
            .body("".into())
            .unwrap()
    };
    let service = RateLayer::new(Quota::per_hour(9))
        .and(BulkheadLayer::new(0))
        .on_refusal(teapot)
        .layer(hello());
    assert_eq!(status(&service, get("/")).await, 418);
}

#[tokio::test(start_paused = true)]
async fn a_handler_settles_one_named_limit() {
    let (requests, tokens, _) = limiters();
    let chat = handler(async |req| {
        req.extensions()
            .get::<Charge>()
            .unwrap()
            .for_limit("tokens")
            .settle(400);
        Default::default()
    });
    let layer = RateLayer::from(requests.clone())
        .with_handle()
        .and(RateLayer::from(tokens.clone()).with_handle());
    send(&layer.layer(chat), get("/")).await;
    assert_eq!([requests.available(), tokens.available()], [9, 600]);
}

#[tokio::test(start_paused = true)]
async fn every_joined_bulkhead_is_held_until_the_body_ends() {
    let all = [
        Bulkhead::new(2),
        Bulkhead::adaptive(2..=4),
        Bulkhead::new(2),
        Bulkhead::adaptive(2..=4),
    ];
    let [a, b, c, d] = all.clone().map(BulkheadLayer::from);
    let response = send(&a.and(b).and(c).and(d).layer(hello()), get("/")).await;
    assert_eq!(all.each_ref().map(Bulkhead::in_flight), [1; 4]);
    text(response).await;
    assert_eq!(all.each_ref().map(Bulkhead::in_flight), [0; 4]);
}

#[tokio::test(start_paused = true)]
async fn joined_readiness_is_given_back_whole() {
    let (requests, _, db) = limiters();
    let layer = RateLayer::from(requests.clone()).backpressure(FOREVER);
    let layer = layer.and(BulkheadLayer::from(db.clone()).backpressure(FOREVER));
    let (mut first, mut second) = (layer.layer(hello()), layer.layer(hello()));
    assert!(is_ready(&mut first) && !is_ready(&mut second));
    drop(first);
    assert_eq!(
        second
            .ready()
            .await
            .unwrap()
            .call(get("/"))
            .await
            .unwrap()
            .status(),
        200
    );
    assert_eq!([requests.available(), db.in_flight()], [9, 0]);
}

#[tokio::test(start_paused = true)]
async fn each_customer_has_the_cap_of_their_plan() {
    let layer = BulkheadLayer::new(1).key(|req| req.uri.query().map(Key::new));
    let service = layer
        .plan(|req| req.uri.path()[1..].parse().ok())
        .layer(taking(ms(10)));
    for (uri, cap) in [("/?free", 1), ("/5?pro", 5), ("/0?closed", 0), ("/3", 3)] {
        assert_eq!(passing(&service, 9, |_| get(uri)).await, cap, "{uri}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outcome_hook_reports_only_to_its_own_bulkhead() {
    let overloaded = |layer: BulkheadLayer| layer.outcome(|_| tower_weir::Outcome::Overload);
    let healthy = Bulkhead::adaptive(4..=64);
    let struggling = Bulkhead::adaptive(4..=64);
    let layer = overloaded(BulkheadLayer::new(100))
        .and(BulkheadLayer::from(healthy.clone()))
        .and(overloaded(BulkheadLayer::from(struggling.clone())));
    let service = layer.layer(taking(ms(20)));
    for _ in 0..300 {
        passing(&service, 8, |_| get("/")).await;
    }
    assert!(healthy.limit() >= 8, "the limit is {}", healthy.limit());
    assert_eq!(struggling.limit(), 4);
}
