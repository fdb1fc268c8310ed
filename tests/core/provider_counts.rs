//! How a client reads a provider's count, and what one count does to it.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use futures::future::join_all;
use http::Request;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_weir::{BulkheadLayer, Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

const CAP: Duration = Duration::from_secs(60);

/// Like [`mirror`], after the milliseconds in the query.
fn provider() -> Handler {
    handler(async |req| {
        sleep(ms(req.uri().query().map_or(0, |ms| ms.parse().unwrap()))).await;
        send(&mirror(), req).await
    })
}

/// A call that is answered with this count after `latency` milliseconds.
fn told(left: u64, reset: u64, latency: u64) -> Request<Body> {
    let count = format!(r#""api";a={left};w={reset}"#);
    with_headers(&format!("/200?{latency}"), &[("ratelimit", &count)])
}

fn obeying() -> (RateLimiter, RateLayer) {
    let rate = RateLimiter::new(Quota::per_second(1000));
    (rate.clone(), RateLayer::from(rate).obey_remaining(CAP))
}

/// How many more tokens there are at once, and then how many seconds it is until the next.
fn allowance(rate: &RateLimiter) -> (u64, u64) {
    let left = rate.available();
    let beyond = rate.try_acquire(left + 1).unwrap_err().retry_after();
    (
        left,
        beyond.unwrap_or_default().as_secs_f64().round() as u64,
    )
}

#[tokio::test(start_paused = true)]
async fn every_standard_spelling_is_read_and_nothing_else() {
    const UNTOLD: (u64, u64) = (1000, 0);
    let x = |left, reset| {
        vec![
            ("x-ratelimit-remaining", left),
            ("x-ratelimit-reset", reset),
        ]
    };
    let field = |text| vec![("ratelimit", text)];
    let in_half_a_minute = SystemTime::now() + secs(30);
    let unix = in_half_a_minute.duration_since(UNIX_EPOCH).unwrap();
    let unix = format!("{:.3}", unix.as_secs_f64());
    let dated = [
        x("3", "1445412500"),
        vec![("date", "Wed, 21 Oct 2015 07:28:00 GMT")],
    ]
    .concat();
    let rows = [
        (field(r#""api";a=3;w=9"#), (3, 9)),
        (field(r#""api"; r=3; t=9; pk=:YQ==:"#), (3, 9)),
        (field("limit=100, remaining=3, reset=9"), (3, 9)),
        (field(r#""s";a=7;w=1, "h";a=3;w=50, "m";a=3;w=9"#), (3, 50)),
        (field(r#""a;a=0;w=5,";a=3;w=9"#), (3, 9)),
        (
            [field(r#""s";a=7;w=1"#), field(r#""h";a=3;w=9"#)].concat(),
            (3, 9),
        ),
        ([field(r#""s";a=7;w=1"#), x("3", "9")].concat(), (3, 9)),
        (
            vec![("ratelimit-remaining", "3"), ("ratelimit-reset", "9")],
            (3, 9),
        ),
        (x(" 3 ", "8.75"), (3, 9)),
        (x("3", &unix), (3, 30)),
        (dated, (3, 20)),
        (x("0", "86400"), (0, 60)),
        (x("0", "99999999999999999999999999"), (0, 60)),
        (x("99999999999999999999999999", "9"), UNTOLD),
        (x("0", "1445412500"), UNTOLD),
        (x("-1", "9"), UNTOLD),
        (x("0", "-9"), UNTOLD),
        (x("none", "NaN"), UNTOLD),
        (x("", ""), UNTOLD),
        (field(r#""api";a=-1;w=9"#), UNTOLD),
        (field(r#""streams";a=0"#), UNTOLD),
        (field("\"é;a=;w"), UNTOLD),
        ([x("0", "9"), vec![("age", "5")]].concat(), UNTOLD),
    ];
    for (headers, expected) in rows {
        for path in ["/200", "/429"] {
            let (rate, layer) = obeying();
            send(&layer.layer(mirror()), with_headers(path, &headers)).await;
            sleep(ms(1)).await;
            assert_eq!(allowance(&rate), expected, "{headers:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_in_flight_come_off_the_count_until_their_own_shows_them_counted() {
    let (rate, layer) = obeying();
    let client = layer.layer(provider());
    let earlier = [12, 11].map(|left| queued(send(&client, told(left, 30, 100))));
    let dropped = queued(send(&client, told(0, 30, 100)));
    send(&client, told(10, 30, 0)).await;
    assert_eq!(rate.available(), 7);

    join_all(earlier).await;
    assert_eq!(rate.available(), 9);
    // Nobody knows whether this one was counted.
    drop(dropped);
    assert_eq!(allowance(&rate), (9, 30));
}

#[tokio::test(start_paused = true)]
async fn an_older_or_a_missing_count_changes_nothing_and_a_newer_one_does() {
    for (newer, older, expected) in [(0, 500, 0), (500, 0, 499)] {
        let (rate, layer) = obeying();
        let client = layer.layer(provider());
        let slow = queued(send(&client, told(older, 50, 1000)));
        send(&client, told(newer, 11, 0)).await;
        slow.await;
        assert_eq!(allowance(&rate), (expected, 10));
    }

    let (rate, layer) = obeying();
    let client = layer.layer(provider());
    send(&client, told(5, 30, 0)).await;
    send(&client, get("/200")).await;
    assert_eq!(allowance(&rate), (4, 30));
    send(&client, told(100, 50, 0)).await;
    assert_eq!(allowance(&rate), (100, 50));
}

#[tokio::test(start_paused = true)]
async fn after_the_reset_one_call_fetches_the_count_for_the_others() {
    // The first call's count lets 3 go, or it has none and one more call asks, or it takes too long.
    let rows = [
        (told(3, 30, 100), 3),
        (get("/200?100"), 1),
        (told(0, 30, 9000), 8),
    ];
    for (first, expected) in rows {
        let (started, layer) = (Meter::default(), obeying().1.wait(secs(120)));
        send(&layer.layer(provider()), told(0, 10, 0)).await;
        tokio::spawn(status(&layer.layer(provider()), first));
        sleep(ms(1)).await;
        for _ in 0..8 {
            tokio::spawn(status(&layer.layer(started.service(secs(5))), get("/")));
        }
        sleep(ms(10_050)).await;
        assert_eq!(started.total(), 0);
        sleep(ms(220)).await;
        assert_eq!(started.total(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_others_wait_as_long_as_the_slowest_calls_take_however_quick_refusals_are() {
    let (started, layer) = (Meter::default(), obeying().1.wait(secs(120)));
    let client = layer.layer(provider());
    let accepted = queued(send(&client, told(1, 60, 5000)));
    for _ in 0..3 {
        join_all([(); 20].map(|()| send(&client, told(900, 60, 20)))).await;
    }
    send(&client, told(0, 10, 20)).await;
    accepted.await;
    for _ in 0..8 {
        tokio::spawn(status(&layer.layer(started.service(secs(9))), get("/")));
    }
    sleep(secs(11)).await;
    assert_eq!(started.total(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_count_outlasts_a_few_calls_without_one_but_not_many() {
    let client = obeying().1.layer(provider());
    send(&client, told(0, 10, 0)).await;
    sleep(secs(10)).await;
    drop(queued(send(&client, get("/200?100"))));
    for expected in [1, 1, 64] {
        assert_eq!(passing(&client, 64, |_| get("/200?100")).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn late_answers_from_the_last_window_take_nothing_from_this_one() {
    let (rate, layer) = obeying();
    let client = layer.layer(provider());
    let old: Vec<_> = (0..25)
        .map(|left| queued(send(&client, told(left, 1, 5000))))
        .collect();
    sleep(secs(2)).await;
    send(&client, told(49, 60, 0)).await;
    join_all(old.into_iter().rev()).await;
    assert_eq!(rate.available(), 49);
}

#[tokio::test(start_paused = true)]
async fn what_was_left_can_be_spent_after_the_reset_but_never_above_the_quota() {
    let layer = RateLayer::new(Quota::per_second(20)).obey_remaining(CAP);
    let client = layer.layer(provider());
    for (left, expected) in [(10, 10), (5000, 20)] {
        send(&client, told(left, 1, 0)).await;
        sleep(secs(5)).await;
        let going_ahead = usize::from(left == 10);
        assert_eq!(
            passing(&client, 64, |_| get("/200?100")).await,
            expected + going_ahead
        );
        sleep(secs(5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_a_joined_limit_refuses_spends_nothing_of_the_count() {
    let (rate, layer) = obeying();
    let closed = layer.clone().and(BulkheadLayer::new(0)).layer(provider());
    let open = layer.layer(provider());
    for (left, wait) in [(2, 0), (0, 10)] {
        assert_eq!(status(&open, told(left, 10, 0)).await, 200);
        sleep(secs(wait)).await;
        for _ in 0..5 {
            assert_eq!(status(&closed, get("/200")).await, 503);
        }
        assert!(rate.available() >= 2);
    }
}

#[tokio::test(start_paused = true)]
async fn direct_calls_spend_the_count_but_are_not_taken_off_later_ones() {
    let (rate, layer) = obeying();
    let client = layer.layer(provider());
    send(&client, told(50, 30, 0)).await;
    rate.try_acquire(40).unwrap();
    assert_eq!(rate.available(), 10);
    sleep(secs(2)).await;
    send(&client, told(9, 28, 0)).await;
    assert_eq!(rate.available(), 9);
}

#[tokio::test(start_paused = true)]
async fn each_key_follows_its_own_count_even_without_a_quota() {
    let layer = RateLayer::new(Quota::UNLIMITED).obey_remaining(CAP);
    let client = layer
        .key(|req| req.uri.query().map(Key::new))
        .layer(provider());
    send(&client, told(0, 30, 1)).await;
    assert_eq!(status(&client, get("/200?1")).await, 429);
    assert_eq!(status(&client, get("/200?2")).await, 200);
}

#[tokio::test(start_paused = true)]
async fn readiness_waits_for_the_reset() {
    let client = obeying().1.backpressure(FOREVER).layer(provider());
    let start = Instant::now();
    for left in [1, 0, 5] {
        assert_eq!(status(&client, told(left, 20, 0)).await, 200);
    }
    assert_eq!(start.elapsed(), secs(20));
}

#[tokio::test(start_paused = true)]
async fn a_typed_layer_reads_any_dialect_in_the_unit_of_its_cost() {
    let provider = service_fn(async |(_, left): (u64, Option<u64>)| {
        left.ok_or_else(|| BoxError::from(io::Error::other("broken")))
    });
    let client = RateLayer::new(Quota::per_minute(1_000_000))
        .wait(FOREVER)
        .typed()
        .cost(|&(tokens, _): &(u64, Option<u64>)| tokens)
        .obey_remaining(CAP, |result| Some((*result.as_ref().ok()?, secs(3600))))
        .layer(provider);
    let start = Instant::now();
    let mut started = Vec::new();
    for call in [
        (100, Some(900)),
        (600, None),
        (300, Some(250)),
        (300, Some(0)),
    ] {
        _ = client.clone().oneshot(call).await;
        started.push(start.elapsed().as_secs());
    }
    assert_eq!(started, [0, 0, 0, 60]);
}
