//! A client that obeys the far side's requests for a pause.

use std::time::SystemTime;

use futures::future::join_all;
use tokio::time::{Instant, advance};
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_pause_is_what_was_asked_up_to_the_cap() {
    let (past, soon) = (SystemTime::now() - secs(60), SystemTime::now() + secs(3600));
    let (past, soon) = (httpdate::fmt_http_date(past), httpdate::fmt_http_date(soon));
    let rows = &[
        ("/429", &[("retry-after", "2")][..], 2000),
        ("/503", &[("retry-after", "999999")], 30_000),
        (
            "/503",
            &[("retry-after", "99999999999999999999999999")],
            30_000,
        ),
        ("/429", &[("retry-after", &soon)], 30_000),
        (
            "/429",
            &[("retry-after", "Fri Dec 31 23:59:59 9999")],
            30_000,
        ),
        ("/429", &[("retry-after", &past)], 0),
        ("/429", &[("retry-after", "-5")], 0),
        ("/429", &[], 0),
        ("/200", &[("retry-after", "2")], 0),
        (
            "/200",
            &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "250")],
            250,
        ),
        (
            "/200",
            &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "-1")],
            0,
        ),
        (
            "/200",
            &[("grpc-status", "0"), ("grpc-retry-pushback-ms", "250")],
            0,
        ),
    ];
    for quota in [Quota::per_second(100), Quota::UNLIMITED] {
        for &(path, headers, pause) in rows {
            let service = RateLayer::new(quota)
                .backpressure(FOREVER)
                .obey_retry_after(secs(30))
                .layer(mirror());
            send(&service, with_headers(path, headers)).await;
            let start = Instant::now();
            assert_eq!(
                (status(&service, get("/200")).await, start.elapsed()),
                (200, ms(pause)),
                "{headers:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn clones_resume_at_the_steady_rate_and_not_with_a_burst() {
    let quota = Quota::per_hour(1000).and(Quota::per_second(10));
    let (service, start) = (
        RateLayer::new(quota)
            .wait(FOREVER)
            .obey_retry_after(secs(60))
            .layer(mirror()),
        Instant::now(),
    );
    send(&service, with_headers("/429", &[("retry-after", "5")])).await;
    let times = join_all((0..3).map(|_| async {
        send(&service, get("/200")).await;
        start.elapsed()
    }));
    assert_eq!(times.await, [5000, 5100, 5200].map(ms));
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_for_one_key_and_outlasts_a_change_of_quota() {
    let rate = RateLimiter::new(Quota::per_second(100));
    let layer = RateLayer::from(rate.clone())
        .key(|req| req.uri.query().map(Key::new))
        .obey_retry_after(secs(60));
    send(
        &layer.layer(mirror()),
        with_headers("/429?a", &[("retry-after", "5")]),
    )
    .await;
    rate.set_quota(Quota::per_second(1));
    assert_eq!(
        rate.for_key(Key::new("a"))
            .try_acquire(1)
            .unwrap_err()
            .retry_after(),
        Some(secs(5))
    );
    assert_eq!(
        ["a", "b"].map(|key| rate.for_key(Key::new(key)).available()),
        [0, 1]
    );
}

async fn pause(rate: &RateLimiter, uri: &str) {
    let layer = RateLayer::from(rate.clone()).key(|req| req.uri.query().map(Key::new));
    let service = layer.obey_retry_after(secs(60)).layer(mirror());
    send(&service, with_headers(uri, &[("retry-after", "5")])).await;
}

#[tokio::test(start_paused = true)]
async fn a_pause_neither_yields_to_a_refund_nor_spends_a_quota_that_never_refills() {
    for (quota, afterwards) in [
        (Quota::per_second(10), 1),
        (Quota::per_second(0).burst(10), 10),
    ] {
        let rate = RateLimiter::new(quota);
        pause(&rate, "/429").await;
        rate.settle(100, 0);
        advance(secs(1)).await;
        assert!(rate.try_acquire(1).is_err() && rate.available() == 0);
        advance(secs(4)).await;
        assert_eq!(rate.available(), afterwards);
    }
    let once = RateLimiter::new(Quota::per_second(0).burst(10));
    pause(&once, "/429").await;
    advance(secs(5)).await;
    assert_eq!(once.available(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_change_of_quota_during_a_pause_or_at_its_end_brings_no_burst() {
    for changed_at in [1, 5] {
        let rate = RateLimiter::new(Quota::per_second(10));
        pause(&rate, "/429").await;
        advance(secs(changed_at)).await;
        rate.set_quota(Quota::per_second(20));
        advance(secs(5 - changed_at)).await;
        assert_eq!(rate.available(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_key_counts_as_spent_when_keys_must_go() {
    let rate = RateLimiter::new(Quota::per_second(0).burst(10));
    pause(&rate, "/429?paused").await;
    rate.for_key(Key::new("half spent")).try_acquire(5).unwrap();
    rate.set_max_keys(1);
    assert_eq!(
        ["paused", "half spent"].map(|key| rate.for_key(Key::new(key)).available()),
        [0, 10]
    );
}

#[tokio::test(start_paused = true)]
async fn an_answer_to_a_request_outside_the_limit_pauses_nothing() {
    let layer = RateLayer::new(Quota::per_second(9))
        .only(["/200"])
        .obey_retry_after(secs(30));
    let service = layer.layer(mirror());
    send(&service, with_headers("/429", &[("retry-after", "2")])).await;
    assert_eq!(status(&service, get("/200")).await, 200);
}
