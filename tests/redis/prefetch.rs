//! Replicas that buy tokens ahead.

use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, Reason, RedisRateLimiter, RedisRateScope, RedisStore};

use crate::server::*;
use crate::support::*;

fn prefetching(store: &RedisStore, quota: &str) -> RedisRateLimiter {
    RedisRateLimiter::new(store, "api", quota.parse().unwrap())
        .unwrap()
        .prefetch(ms(50))
        .unwrap()
}

#[tokio::test]
async fn a_busy_fleet_needs_few_calls_and_never_gets_more_than_redis_granted() {
    let server = Server::start().await;
    // The batch is a quarter of the burst anyway, and a long horizon lets a busy machine reach it.
    let replicas = [(); 3].map(|()| {
        prefetching(&server.store(), "2000/s burst 400")
            .prefetch(secs(2))
            .unwrap()
    });
    let (start, mut admitted) = (Instant::now(), 0);
    while start.elapsed() < secs(3) || admitted < 3000 {
        for replica in replicas.iter().cycle().take(30) {
            admitted += u64::from(replica.try_acquire(1).await.is_ok());
        }
        sleep(ms(1)).await;
    }
    assert!(
        admitted <= 400 + 2 * start.elapsed().as_millis() as u64,
        "{admitted}"
    );
    assert!(
        admitted > 8 * server.script_calls(),
        "{admitted} in {} calls",
        server.script_calls()
    );
}

#[tokio::test]
async fn each_token_is_counted_once_and_those_left_over_go_back() {
    let server = Server::start().await;
    // A slow refill keeps the count exact, and a long horizon still makes batches of ten.
    let (store, quota) = (server.store(), Quota::per_second(1).burst(10_000));
    let rate = RedisRateLimiter::new(&store, "api", quota)
        .unwrap()
        .prefetch(secs(10))
        .unwrap();
    let start = Instant::now();
    for _ in 0..500 {
        rate.try_acquire(1).await.unwrap();
    }
    store.flush().await.unwrap();
    assert!(server.script_calls() < 400);
    let left = rate.available().await.unwrap();
    assert!(
        (9500..=9500 + start.elapsed().as_secs()).contains(&left),
        "{left}"
    );
}

/// A request can read the clock just before another thread takes in an answer. Under a paused clock, every
/// request has done so, because the store's thread keeps the real time.
#[tokio::test]
async fn an_answer_that_is_newer_than_a_request_is_no_wait_pause_or_lock_out() {
    let server = Server::start().await;
    let rate = prefetching(&server.store(), "1/s burst 400");
    let rate = rate.prefetch(secs(10)).unwrap();
    let layer = RateLayer::from(rate.clone()).rate_limit_headers();
    let service = layer.layer(hello());
    tokio::time::pause();
    let _held = hold_the_clock();

    let let_a_batch_arrive = || std::thread::sleep(ms(1));
    for _ in 0..350 {
        let response = send(&service, get("/")).await;
        assert_eq!(response.status(), 200);
        let left = header(&response, "ratelimit").unwrap();
        assert!(!left.contains("a=0;"), "{left}");
        let_a_batch_arrive();
    }
    assert!(server.script_calls() < 350, "nothing was prefetched");
    let refusal = loop {
        match rate.try_acquire(1).await {
            Ok(()) => let_a_batch_arrive(),
            Err(refusal) => break refusal,
        }
    };
    assert_eq!(refusal.reason(), Reason::RateLimited);
}

#[tokio::test]
async fn a_small_quota_stays_exact_and_a_window_is_an_error() {
    let server = Server::start().await;
    let replicas = [(); 2].map(|()| prefetching(&server.store(), "20/h"));
    for replica in replicas.iter().cycle().take(20) {
        replica.try_acquire(1).await.unwrap();
    }
    assert!(replicas[0].try_acquire(1).await.is_err());
    assert!(
        replicas[0]
            .set_quota(Quota::sliding(9, secs(1)))
            .unwrap_err()
            .to_string()
            .contains("prefetch")
    );
}

#[tokio::test]
async fn tokens_that_were_bought_under_an_old_quota_are_not_spent_under_a_new_one() {
    let server = Server::start().await;
    let quota = Quota::per_second(1000).burst(100_000);
    let rate = RedisRateLimiter::new(&server.store(), "api", quota).unwrap();
    let rate = rate.prefetch(secs(10)).unwrap();
    for _ in 0..500 {
        rate.try_acquire(1).await.unwrap();
    }
    assert!(server.script_calls() < 400);
    rate.set_quota(Quota::per_day(2)).unwrap();
    let mut admitted = 0;
    for _ in 0..10 {
        admitted += u64::from(rate.try_acquire(1).await.is_ok());
    }
    assert_eq!((admitted, rate.snapshot().admitted()), (2, 502));
}

/// Changes to two tokens a day after each number of requests, so that some changes meet an order under way.
async fn assert_a_change_leaves_two_tokens(change: fn(&RedisRateLimiter) -> RedisRateScope<'_>) {
    let server = Server::start().await;
    let (store, quota) = (server.store(), Quota::per_second(1000).burst(100_000));
    for requests in 1..=140 {
        let rate = RedisRateLimiter::new(&store, &format!("api{requests}"), quota).unwrap();
        let rate = rate.prefetch(secs(10)).unwrap();
        for _ in 0..requests {
            rate.for_key(Key::new("a")).try_acquire(1).await.unwrap();
        }
        let key = change(&rate);
        let mut admitted = 0;
        for _ in 0..10 {
            admitted += u64::from(key.try_acquire(1).await.is_ok());
        }
        store.flush().await.unwrap();
        let left = key.available().await.unwrap();
        assert_eq!((admitted, left), (2, 0), "after {requests} requests");
        assert_eq!(rate.snapshot().admitted(), requests + 2);
    }
    let calls = server.script_calls();
    assert!(calls < 5000, "{calls} round trips for 9,870 requests");
}

#[tokio::test]
async fn tokens_that_were_bought_ahead_neither_add_to_a_new_quota_nor_take_from_it() {
    assert_a_change_leaves_two_tokens(|rate| {
        rate.set_quota(Quota::per_day(2)).unwrap();
        rate.for_key(Key::new("a"))
    })
    .await;
}

#[tokio::test]
async fn tokens_that_were_bought_ahead_neither_add_to_a_new_plan_nor_take_from_it() {
    assert_a_change_leaves_two_tokens(|rate| {
        rate.for_key(Key::new("a")).with_plan(Quota::per_day(2))
    })
    .await;
}

#[tokio::test]
async fn a_replica_holds_at_most_a_quarter_of_the_burst_and_a_flush_returns_it() {
    let server = Server::start().await;
    let (store, quota) = (server.store(), Quota::per_second(400).burst(4000));
    let rate = RedisRateLimiter::new(&store, "api", quota)
        .unwrap()
        .prefetch(secs(10))
        .unwrap();
    // Each request is refunded, so all that Redis is short of is in the replica's hands.
    let held_after_a_request = async || {
        rate.try_acquire(100).await.unwrap();
        rate.settle(100, 0);
        4000 - rate.available().await.unwrap()
    };
    for _ in 0..40 {
        assert!(held_after_a_request().await <= 1000);
    }
    eventually("it buys a batch", async || {
        held_after_a_request().await >= 400
    })
    .await;
    store.flush().await.unwrap();
    assert_eq!(rate.available().await, Ok(4000));
}

#[cfg(feature = "config")]
#[tokio::test]
async fn a_reload_from_a_lock_to_prefetching_gives_what_a_restart_would() {
    let server = Server::start().await;
    let file = |fields| {
        let redis = format!("redis = {{ url = '{}', timeout = '20s' }}", server.url());
        let rate = "[rate.api]\nmatch = 'all'\nshared = true\nquota = '1000000/s'";
        format!("{redis}\n{rate}\n{fields}").parse().unwrap()
    };
    let limits = tower_weir::Limits::new(file("lock = '1s'"));
    let service = limits.layer().unwrap().layer(hello());
    limits.reload(file("prefetch = '1s'")).unwrap();
    let failing =
        file("lock = '1s'\n[rate.other]\nmatch = 'all'\nquota = '1/s'\nkey = 'app:nobody'");
    limits.reload(failing).unwrap_err();
    for _ in 0..2000 {
        assert_eq!(status(&service, get("/")).await, 200);
    }
    let calls = server.script_calls();
    assert!(calls < 1000, "{calls} round trips");
}
