//! What a replica decides by itself while Redis is away.

use std::time::Duration;

use tower::Layer;
use tower_weir::{Key, RateLayer, Reason, RedisRateLimiter, RedisStore, Rejection};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

async fn one_of_three(quota: &str) -> (Server, Proxy, RedisStore, RedisRateLimiter) {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let store = RedisStore::new(&proxy.url).unwrap().timeout(secs(20)).replicas(3);
    let rate = RedisRateLimiter::new(&store, "api", quota.parse().unwrap()).unwrap();
    until_up(&store).await;
    (server, proxy, store, rate)
}

#[tokio::test]
async fn only_what_redis_last_said_sends_a_client_away_for_long() {
    const DAY: u64 = 86_400;
    for (quota, next_token) in [("30/month", secs(DAY)), ("30 in any 30days", secs(30 * DAY))] {
        let (_server, proxy, _store, rate) = one_of_three(quota).await;
        let [spent, known, new] = ["spent", "known", "new"].map(|key| rate.for_key(Key::new(key)));
        spent.try_acquire(30).await.unwrap();
        known.try_acquire(24).await.unwrap();
        proxy.set(Fault::Cut);
        known.try_acquire(2).await.unwrap();
        new.try_acquire(2).await.unwrap();

        let (soon, as_heard) = (secs(4)..=secs(5), next_token - secs(60)..=next_token * 31 / 30);
        for (scope, expected) in [(spent, &as_heard), (known, &soon), (new, &soon)] {
            for max_wait in [Duration::ZERO, secs(3600)] {
                let refusal = scope.acquire(1, max_wait).await.unwrap_err();
                assert_eq!(refusal.reason(), Reason::RateLimited);
                assert!(expected.contains(&refusal.retry_after().unwrap()), "{quota}: {refusal}");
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
    let layer = layer.lock_out(secs(900)).settle(|res| res.status.is_success().then_some(0));
    let service = layer.layer(echo_status());
    let fail = async |user| send(&service, with_headers("/401", &[("user", user)])).await;
    let locked_for = async |user| {
        let response = fail(user).await;
        assert_eq!(response.extensions().get::<Rejection>().unwrap().reason(), Reason::LockedOut);
        assert_eq!(response.status(), 429);
        header(&response, "retry-after").unwrap().parse::<u64>().unwrap()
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
