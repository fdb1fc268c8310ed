//! One limit for each key, in bounded memory.

use futures::future::join_all;
use tokio::time::{Instant, advance};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Key, Quota, RateLayer, RateLimiter, Reason};

use crate::support::*;

fn key(n: usize) -> Key {
    Key::new(n.to_string())
}

#[test]
fn keys_of_any_length_are_told_apart() {
    let texts: Vec<Vec<u8>> = (0..40)
        .chain([100_000])
        .flat_map(|len| [vec![0; len], [vec![0; len], vec![1]].concat()])
        .collect();
    let keys: std::collections::HashSet<_> = texts.iter().map(Key::new).collect();
    assert_eq!((keys.len(), size_of::<Key>()), (texts.len(), 16));
}

#[tokio::test(start_paused = true)]
async fn a_layer_and_a_handler_share_keys_and_requests_without_one_share_a_bucket() {
    let rate = RateLimiter::new(Quota::per_hour(3));
    let service = RateLayer::from(rate.clone())
        .key(|req| req.headers.get("x-api-key").map(Key::new))
        .layer(hello());
    rate.for_key(Key::new("secret-a")).try_acquire(1).unwrap();
    assert_eq!(
        passing(&service, 9, |_| with_headers(
            "/",
            &[("x-api-key", "secret-a")]
        ))
        .await,
        2
    );
    assert_eq!(passing(&service, 9, |_| get("/")).await, 3);
    assert_eq!(
        passing(&service, 9, |_| with_headers(
            "/",
            &[("x-api-key", "secret-b")]
        ))
        .await,
        3
    );

    let refusal = send(&service, with_headers("/", &[("x-api-key", "secret-a")])).await;
    let shown = format!(
        "{refusal:?} {service:?} {:?}",
        rate.for_key(Key::new("secret-a"))
    );
    assert!(!shown.contains("secret") && !text(refusal).await.contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn reading_a_key_stores_nothing_and_a_reset_reaches_one_key() {
    let rate = RateLimiter::new(Quota::per_hour(3));
    assert_eq!(
        (rate.for_key(key(0)).available(), rate.snapshot().keys()),
        (3, 0)
    );
    (0..2).for_each(|n| rate.for_key(key(n)).try_acquire(3).unwrap());
    let waiter = queued(rate.for_key(key(0)).acquire(1, FOREVER));
    rate.for_key(key(0)).reset();
    at_once(waiter).unwrap();
    assert_eq!([0, 1].map(|n| rate.for_key(key(n)).available()), [2, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_new_quota_or_limit_reaches_every_key() {
    let rate = RateLimiter::new(Quota::per_hour(10));
    (0..1000).for_each(|n| rate.for_key(key(n)).try_acquire(n as u64 % 10 + 1).unwrap());
    let waiter = tokio::spawn(rate.for_key(key(9)).acquire(1, FOREVER));
    tokio::task::yield_now().await;
    let start = Instant::now();
    for quota in [
        Quota::per_second(5).and(Quota::per_minute(50)),
        Quota::per_second(5),
    ] {
        rate.set_quota(quota);
        assert!((0..1000).all(|n| rate.for_key(key(n)).available() == (9 - n as u64 % 10).min(5)));
    }
    assert_eq!((waiter.await.unwrap(), start.elapsed()), (Ok(()), ms(200)));

    let db = Bulkhead::new(1);
    let _held = db.for_key(key(0)).try_acquire(1).unwrap();
    let waiter = queued(db.for_key(key(0)).acquire(1, FOREVER));
    db.set_limit(2);
    assert!(at_once(waiter).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_flood_neither_resets_spent_clients_nor_locks_newcomers_out() {
    for (cap, spent) in [(2, 1), (100, 95), (5000, 2500)] {
        let rate = RateLimiter::new(Quota::per_hour(5));
        (0..spent).for_each(|n| rate.for_key(key(n)).try_acquire(5).unwrap());
        let _layer = RateLayer::from(rate.clone()).max_keys(cap);
        for n in 0..cap * 6 {
            rate.for_key(key(1_000_000 + n)).try_acquire(1).unwrap();
            assert!(n % 64 != 0 || rate.snapshot().keys() <= cap);
        }
        assert!(
            (0..spent).all(|n| rate.for_key(key(n)).available() == 0),
            "cap {cap}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn no_key_is_forgotten_below_the_cap() {
    let rate = RateLimiter::new(Quota::per_hour(1));
    rate.set_max_keys(5000);
    (0..5000).for_each(|n| rate.for_key(key(n)).try_acquire(1).unwrap());
    assert!((0..5000).all(|n| rate.for_key(key(n)).available() == 0));
}

#[tokio::test(start_paused = true)]
async fn among_equally_spent_keys_the_one_spent_longest_ago_gives_way() {
    let rate = RateLimiter::new(Quota::per_hour(1));
    rate.set_max_keys(4);
    for n in 0..5 {
        rate.for_key(key(n)).try_acquire(1).unwrap();
        advance(secs(1)).await;
    }
    assert_eq!(
        [0, 1, 2, 3, 4].map(|n| rate.for_key(key(n)).available()),
        [1, 0, 0, 0, 0]
    );
}

#[tokio::test(start_paused = true)]
async fn lowering_the_cap_keeps_the_most_spent_keys_and_those_with_waiters() {
    let rate = RateLimiter::new(Quota::per_second(5));
    (0..3000).for_each(|n| {
        rate.for_key(key(n))
            .try_acquire(if n < 9 { 5 } else { 1 })
            .unwrap()
    });
    let waiter = queued(rate.for_key(key(9)).acquire(5, FOREVER));
    rate.set_max_keys(10);
    assert!(rate.snapshot().keys() == 10 && (0..10).all(|n| rate.for_key(key(n)).available() == 0));
    assert!(waiter.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn refilled_keys_go_without_a_clean_up_task() {
    let rate = RateLimiter::new(Quota::per_second(1));
    for n in 0..30_000 {
        rate.for_key(key(n)).try_acquire(1).unwrap();
        if n % 100 == 0 {
            advance(secs(1)).await;
        }
    }
    assert!(rate.snapshot().keys() < 3000, "{:?}", rate.snapshot());
}

#[tokio::test(start_paused = true)]
async fn a_key_with_work_in_flight_is_never_forgotten() {
    let db = Bulkhead::new(2);
    let layer = BulkheadLayer::from(db.clone())
        .key(|req| Some(Key::new(req.uri.path())))
        .max_keys(4);
    let service = layer.layer(hello());
    let busy = [
        send(&service, get("/a")).await,
        send(&service, get("/a")).await,
    ];
    let flood = join_all((0..100).map(|n| send(&service, get(&format!("/{n}"))))).await;
    assert_eq!(flood[3].status(), 503);
    assert_eq!(
        db.for_key(key(0)).try_acquire(1).unwrap_err().reason(),
        Reason::TooManyKeys
    );
    assert_eq!(
        (
            status(&service, get("/a")).await,
            db.snapshot().keys(),
            db.in_flight()
        ),
        (429, 4, 5)
    );
    drop((busy, flood));
    assert_eq!(db.snapshot().keys(), 0);
}

#[tokio::test(start_paused = true)]
async fn each_key_waits_in_its_own_line_with_its_own_costs() {
    let layer = BulkheadLayer::new(4)
        .wait(FOREVER)
        .cost(|_| 2)
        .key(|req| Some(Key::new(req.uri.path())));
    let (meter, start) = (Meter::default(), Instant::now());
    assert_eq!(
        passing(&layer.layer(meter.service(ms(10))), 12, |i| get(&format!(
            "/{}",
            i % 2
        )))
        .await,
        12
    );
    assert_eq!((meter.peak(), start.elapsed()), (4, ms(30)));
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_a_balance_that_needs_more_than_64_bits() {
    let rate = RateLimiter::new(Quota::per_hour(1 << 40));
    (0..2).for_each(|_| rate.for_key(key(0)).try_acquire(1 << 38).unwrap());
    assert_eq!(rate.for_key(key(0)).available(), 1 << 39);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_throttled_during_a_flood_outlasts_it() {
    let rate = RateLimiter::new(Quota::per_hour(10));
    rate.set_max_keys(100);
    (0..99).for_each(|n| rate.for_key(key(n)).try_acquire(9).unwrap());
    let flood = |keys: std::ops::Range<usize>| {
        keys.for_each(|n| rate.for_key(key(n)).try_acquire(1).unwrap())
    };
    flood(1000..1010);
    rate.for_key(key(100)).try_acquire(10).unwrap();
    flood(2000..2200);
    assert_eq!(
        (
            rate.for_key(key(100)).available(),
            rate.snapshot().keys() <= 100
        ),
        (0, true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_cap_forgets_keys_only_if_there_are_too_many() {
    let rate = RateLimiter::new(Quota::per_hour(1));
    (0..5000).for_each(|n| rate.for_key(key(n)).try_acquire(1).unwrap());
    for cap in [5000, 3000] {
        rate.set_max_keys(cap);
        assert!((cap * 9 / 10..=cap).contains(&rate.snapshot().keys()));
        assert!(cap < 5000 || rate.snapshot().keys() == 5000);
    }
}

#[test]
fn a_key_reports_its_own_cost_in_flight() {
    let db = Bulkhead::new(9);
    let _held = (
        db.for_key(key(0)).try_acquire(3).unwrap(),
        db.try_acquire(2).unwrap(),
    );
    assert_eq!([0, 1].map(|n| db.for_key(key(n)).in_flight()), [3, 0]);
}
