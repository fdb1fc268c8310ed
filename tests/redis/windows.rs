//! Windows, lock-outs, plans and joined limits in Redis.

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_weir::{BulkheadLayer, Key, RateLayer, Reason, RedisBulkhead, RedisRateLimiter};

use crate::server::*;
use crate::support::*;

fn replica(server: &Server, quota: &str) -> RedisRateLimiter {
    RedisRateLimiter::new(&server.store(), "api", quota.parse().unwrap()).unwrap()
}

#[tokio::test]
async fn a_sliding_window_is_shared_frees_its_oldest_tokens_first_and_expires() {
    let server = Server::start().await;
    let [a, b] = [(); 2].map(|()| replica(&server, "5 in any 3s and 100/s"));
    a.try_acquire(1).await.unwrap();
    sleep(ms(1000)).await;
    b.try_acquire(4).await.unwrap();
    let wait = a.try_acquire(1).await.unwrap_err().retry_after().unwrap();
    assert!(wait <= secs(2), "{wait:?}");
    sleep(wait).await;
    a.try_acquire(1).await.unwrap();
    b.acquire(4, secs(9)).await.unwrap();
    eventually("every key expires", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_window_stays_small_and_keeps_what_is_used_through_plans_and_settlements() {
    let server = Server::start().await;
    let rate = replica(&server, "1/s");
    let on = |plan: &str| {
        rate.for_key(Key::new("acme"))
            .with_plan(plan.parse().unwrap())
    };
    for _ in 0..100 {
        on("100 in any 1h").try_acquire(1).await.unwrap();
    }
    assert!(server.run::<usize>(&format!("STRLEN {}", server.keys()[0])) < 600);
    on("5/s").try_acquire(1).await.unwrap();
    assert!(on("100 in any 1h").try_acquire(1).await.is_err());
    on("500 in any 2h").try_acquire(50).await.unwrap();
    on("500 in any 2h").settle(50, 20);
    assert_eq!(
        on("500 in any 2h").usage().await.unwrap()[0].remaining(),
        380
    );
    on("500 in any 2h").reset().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn refunds_that_cross_in_a_window_both_count() {
    let server = Server::start().await;
    let rate = replica(&server, "100 in any 1h");
    rate.try_acquire(5).await.unwrap();
    rate.try_acquire(2).await.unwrap();
    let abandoned = server.unanswered(rate.try_acquire(5));
    eventually("Redis has granted it", async || {
        rate.available().await == Ok(88)
    })
    .await;
    rate.settle(5, 0);
    drop(abandoned);
    assert_eq!(rate.available().await, Ok(98));
}

#[cfg(feature = "calendar")]
#[tokio::test]
async fn a_calendar_period_ends_when_the_local_one_does() {
    let (server, quota) = (
        Server::start().await,
        "3 per calendar month from day 17 in Asia/Kathmandu",
    );
    let rate = replica(&server, quota);
    assert_eq!(
        join_all((0..5).map(|_| rate.try_acquire(1)))
            .await
            .iter()
            .flatten()
            .count(),
        3
    );
    let shared = replica(&server, quota)
        .try_acquire(1)
        .await
        .unwrap_err()
        .retry_after()
        .unwrap();
    let local = tower_weir::RateLimiter::new(quota.parse().unwrap()).usage()[0]
        .resets_in()
        .unwrap();
    assert!(shared.abs_diff(local) < secs(5), "{shared:?} {local:?}");
}

#[cfg(feature = "calendar")]
#[tokio::test]
async fn a_fixed_window_of_seconds_or_minutes_ends_on_its_boundary() {
    let until_boundary = |length: u64| {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap();
        secs((now.as_secs() / length + 1) * length) - now
    };
    for (period, length) in [("5 minutes", 300), ("5 seconds", 5)] {
        let server = Server::start().await;
        while until_boundary(length) < secs(3) {
            sleep(ms(100)).await;
        }
        let [a, b] = [(); 2].map(|()| replica(&server, &format!("3 per calendar {period}")));
        a.try_acquire(2).await.unwrap();
        b.try_acquire(1).await.unwrap();
        let wait = a.try_acquire(1).await.unwrap_err().retry_after().unwrap();
        assert!(wait.abs_diff(until_boundary(length)) < secs(1), "{wait:?}");
        if length == 5 {
            sleep(wait + ms(50)).await;
            b.try_acquire(3).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_lock_out_holds_on_every_replica_until_a_reset() {
    for quota in ["3 in any 10min", "3/10min"] {
        let server = Server::start().await;
        let replicas = [(); 2].map(|()| replica(&server, quota));
        let services = replicas.clone().map(|rate| {
            let layer = RateLayer::from(rate)
                .key(|_| Some(Key::new("ada")))
                .lock_out(secs(900));
            layer
                .settle(|res| res.status.is_success().then_some(0))
                .layer(echo_status())
        });
        for expected in [401, 200, 200, 200, 401, 200, 401] {
            assert_eq!(
                status(&services[0], get(&format!("/{expected}"))).await,
                expected,
                "{quota}"
            );
        }
        let ada = replicas[0].for_key(Key::new("ada"));
        assert!(
            ada.usage().await.unwrap()[0].resets_in() > Some(secs(880)),
            "{quota}"
        );
        let refused = send(&services[1], get("/200")).await;
        assert_eq!(
            refused
                .extensions()
                .get::<tower_weir::Rejection>()
                .unwrap()
                .reason(),
            Reason::LockedOut
        );
        ada.reset().await.unwrap();
        eventually("the lock ends", async || {
            status(&services[1], get("/200")).await == 200
        })
        .await;
    }
}

#[tokio::test]
async fn joined_limits_charge_nothing_for_a_request_that_does_not_run() {
    let server = Server::start().await;
    let store = server.store();
    let rate =
        RedisRateLimiter::new(&store, "api", "10/h and 10 in any 1h".parse().unwrap()).unwrap();
    let db = RedisBulkhead::new(&store, "db", 9).unwrap();
    for (wait, patience) in [(0, 20_000), (200, 20_000), (20_000, 200)] {
        let slots = BulkheadLayer::from(db.clone())
            .key(|_| Some(1.into()))
            .plan(|_| Some(1))
            .wait(ms(wait));
        let service = RateLayer::from(rate.clone()).and(slots).layer(hello());
        let _running = db.for_key(1.into()).acquire(1, secs(20)).await.unwrap();
        let calls = (0..5).map(|_| timeout(ms(patience), status(&service, get("/"))));
        assert!(
            join_all(calls)
                .await
                .iter()
                .all(|result| *result != Ok(200))
        );
        eventually("all is given back", async || {
            rate.available().await == Ok(10)
        })
        .await;
    }
}

#[tokio::test]
async fn merging_the_entries_of_a_window_frees_nothing_early() {
    let server = Server::start().await;
    let rate = replica(&server, "40 in any 1h");
    for _ in 0..39 {
        rate.try_acquire(1).await.unwrap();
    }
    sleep(ms(300)).await;
    let last = tokio::time::Instant::now();
    rate.try_acquire(1).await.unwrap();
    let wait = rate
        .try_acquire(40)
        .await
        .unwrap_err()
        .retry_after()
        .unwrap();
    assert!(wait + last.elapsed() + ms(10) >= secs(3600), "{wait:?}");
}

#[tokio::test]
async fn a_backward_step_of_the_servers_clock_does_not_stretch_a_window() {
    let server = Server::start().await;
    let rate = replica(&server, "2 in any 10min");
    rate.try_acquire(2).await.unwrap();
    let as_if_written_in_an_hour = "
        local extras = cmsgpack.unpack(redis.call('GET', KEYS[1]))
        local entries = extras[3][1][4]
        extras[1], entries[1] = extras[1] + 3600e6, entries[1] + 3600e6
        redis.call('SET', KEYS[1], cmsgpack.pack(extras))";
    server.query::<()>(
        &["EVAL", as_if_written_in_an_hour, "1", &server.keys()[0]].map(str::as_bytes),
    );
    let wait = rate
        .try_acquire(1)
        .await
        .unwrap_err()
        .retry_after()
        .unwrap();
    assert!((secs(500)..=secs(600)).contains(&wait), "{wait:?}");
}

#[tokio::test]
async fn a_lock_out_outlasts_the_refill() {
    let server = Server::start().await;
    let store = server.store();
    let service = || {
        let rate = RedisRateLimiter::new(&store, "api", "5/s burst 1".parse().unwrap()).unwrap();
        let layer = RateLayer::from(rate)
            .key(|_| Some(Key::new("ada")))
            .lock_out(secs(900));
        layer
            .settle(|res| res.status.is_success().then_some(0))
            .layer(echo_status())
    };
    assert_eq!(status(&service(), get("/401")).await, 401);
    store.flush().await.unwrap();
    sleep(ms(300)).await;
    assert_eq!(status(&service(), get("/200")).await, 429);
}

#[tokio::test]
async fn a_booking_that_waits_for_a_window_takes_from_the_bucket_when_it_is_due() {
    let (server, quota) = (Server::start().await, "6 in any 1h and 1/min burst 3");
    let rate = replica(&server, quota);
    rate.settle(0, 6);
    let mut waiter = Box::pin(rate.acquire(3, FOREVER));
    eventually(
        "the next three are due three minutes after the hour",
        async || {
            assert!(poll_once(&mut waiter).is_pending());
            rate.available().await.unwrap();
            let refusal = replica(&server, quota).try_acquire(3).await.unwrap_err();
            refusal.retry_after() > Some(secs(3700))
        },
    )
    .await;
}
