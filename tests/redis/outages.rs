//! What a replica decides by itself while Redis is away.

use std::time::Duration;

use futures::future::join_all;
use tower::Layer;
use tower_weir::{
    Key, OnFailure, RateLayer, Reason, RedisRateLimiter, RedisStore, Rejection, StoreStatus,
};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

async fn one_of_three(quota: &str) -> (Server, Proxy, RedisStore, RedisRateLimiter) {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let store = RedisStore::new(&proxy.url)
        .unwrap()
        .timeout(secs(20))
        .replicas(3);
    let rate = RedisRateLimiter::new(&store, "api", quota.parse().unwrap()).unwrap();
    until_up(&store).await;
    (server, proxy, store, rate)
}

#[tokio::test]
async fn only_what_redis_last_said_sends_a_client_away_for_long() {
    const DAY: u64 = 86_400;
    for (quota, next_token) in [
        ("30/month", secs(DAY)),
        ("30 in any 30days", secs(30 * DAY)),
    ] {
        let (_server, proxy, _store, rate) = one_of_three(quota).await;
        let [spent, known, new] = ["spent", "known", "new"].map(|key| rate.for_key(Key::new(key)));
        spent.try_acquire(30).await.unwrap();
        known.try_acquire(24).await.unwrap();
        proxy.set(Fault::Cut);
        known.try_acquire(2).await.unwrap();
        new.try_acquire(2).await.unwrap();

        let (soon, as_heard) = (
            secs(4)..=secs(5),
            next_token - secs(60)..=next_token * 31 / 30,
        );
        for (scope, expected) in [(spent, &as_heard), (known, &soon), (new, &soon)] {
            for max_wait in [Duration::ZERO, secs(3600)] {
                let refusal = scope.acquire(1, max_wait).await.unwrap_err();
                assert_eq!(refusal.reason(), Reason::RateLimited);
                assert!(
                    expected.contains(&refusal.retry_after().unwrap()),
                    "{quota}: {refusal}"
                );
            }
        }
        assert_eq!(rate.snapshot().store_failures(), 8);
    }
}

#[tokio::test]
async fn a_waiter_in_an_outage_is_one_failure_of_the_store() {
    let (_server, proxy, _store, rate) = one_of_three("6/s burst 3").await;
    proxy.set(Fault::Cut);
    for _ in 0..2 {
        rate.acquire(1, FOREVER).await.unwrap();
    }
    assert_eq!(rate.snapshot().store_failures(), 2);
}

#[tokio::test]
async fn a_lock_out_that_redis_does_not_know_of_asks_for_an_early_retry() {
    let (_server, proxy, store, rate) = one_of_three("3 in any 10min").await;
    let layer = RateLayer::from(rate).key(|req| req.headers.get("user").map(Key::new));
    let layer = layer
        .lock_out(secs(900))
        .settle(|res| res.status.is_success().then_some(0));
    let service = layer.layer(echo_status());
    let fail = async |user| send(&service, with_headers("/401", &[("user", user)])).await;
    let locked_for = async |user| {
        let response = fail(user).await;
        assert_eq!(
            response.extensions().get::<Rejection>().unwrap().reason(),
            Reason::LockedOut
        );
        assert_eq!(response.status(), 429);
        header(&response, "retry-after")
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    for _ in 0..3 {
        assert_eq!(fail("ada").await.status(), 401);
    }
    assert!(locked_for("ada").await > 800);

    proxy.set(Fault::Cut);
    assert_eq!(fail("bob").await.status(), 401);
    assert!(locked_for("bob").await <= 6);
    // By now the replica no longer repeats the refusal that Redis gave.
    tokio::time::sleep(secs(1)).await;
    assert!(locked_for("ada").await > 800);

    proxy.set(Fault::None);
    until_up(&store).await;
    assert_eq!(fail("bob").await.status(), 401);
}

fn another_replica(server: &Server, quota: &str) -> RedisRateLimiter {
    RedisRateLimiter::new(&server.store(), "api", quota.parse().unwrap()).unwrap()
}

#[tokio::test]
async fn an_outage_is_paid_for_unasked_and_the_next_one_renews_nothing() {
    for quota in ["30/month", "30 in any 30days"] {
        let (server, proxy, store, rate) = one_of_three(quota).await;
        proxy.set(Fault::Cut);
        rate.try_acquire(1).await.unwrap();
        rate.settle(1, 7);
        proxy.set(Fault::None);
        let other = another_replica(&server, quota);
        eventually("Redis is charged", async || {
            other.available().await == Ok(23)
        })
        .await;

        until_up(&store).await;
        proxy.set(Fault::Cut);
        assert_eq!(
            rate.try_acquire(1).await.unwrap_err().reason(),
            Reason::RateLimited
        );
    }
}

#[tokio::test]
async fn a_lifted_limit_leaves_no_debt() {
    let (_server, proxy, store, rate) = one_of_three("6/h").await;
    let rate = rate.on_failure(OnFailure::Allow);
    proxy.set(Fault::Cut);
    for _ in 0..50 {
        rate.try_acquire(1).await.unwrap();
    }
    proxy.set(Fault::None);
    until_up(&store).await;
    assert!(rate.try_acquire(1).await.unwrap_err().retry_after() <= Some(secs(600)));
}

#[tokio::test]
async fn a_late_grant_goes_back_although_the_outage_has_emptied_the_bucket() {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let store = RedisStore::new(&proxy.url).unwrap().timeout(secs(1));
    let rate = RedisRateLimiter::new(&store, "api", "4/h".parse().unwrap()).unwrap();
    eventually("Redis has the script", async || {
        rate.available().await.is_ok()
    })
    .await;
    proxy.set(Fault::Hang);
    rate.try_acquire(4).await.unwrap();
    proxy.set(Fault::None);
    until_up(&store).await;
    eventually("it has sent everything", async || {
        store.flush().await.is_ok()
    })
    .await;
    let refusal = another_replica(&server, "4/h")
        .try_acquire(1)
        .await
        .unwrap_err();
    assert!(refusal.retry_after() <= Some(secs(900)), "{refusal:?}");
}

#[tokio::test]
async fn a_second_outage_starts_from_what_redis_said_after_the_first() {
    let (_server, proxy, store, rate) = one_of_three("30/month").await;
    proxy.set(Fault::Cut);
    rate.try_acquire(1).await.unwrap();
    proxy.set(Fault::None);
    until_up(&store).await;
    rate.try_acquire(29).await.unwrap();
    proxy.set(Fault::Cut);
    assert!(rate.try_acquire(1).await.is_err());
}

#[tokio::test]
async fn the_charge_for_an_outage_is_exact_and_no_request_overtakes_it() {
    let (_server, proxy, store, rate) = one_of_three("30/month").await;
    // There are so many keys that charging them all takes a while.
    let granted = async |cost| {
        let requests = (0..1000).map(|key| rate.for_key(key.into()).try_acquire(cost));
        join_all(requests).await.iter().flatten().count()
    };
    proxy.set(Fault::Cut);
    assert_eq!(granted(2).await, 1000);
    proxy.set(Fault::None);
    store
        .status()
        .wait_for(|status| *status == StoreStatus::Up)
        .await
        .unwrap();
    assert_eq!(tokio::join!(granted(29), granted(28)), (0, 1000));
}
