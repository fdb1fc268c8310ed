//! A pause on one replica holds for the fleet.

use std::time::Duration;

use http::Response;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RedisRateLimiter, RedisRateScope, RedisStore};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

const PAUSE: Duration = Duration::from_secs(600);

/// Two replicas of a limit that nothing has used.
struct Pair {
    stores: [RedisStore; 2],
    rates: [RedisRateLimiter; 2],
}

impl Pair {
    fn new(stores: [RedisStore; 2], quota: &str) -> Self {
        let name = fastrand::u64(..).to_string();
        let new = |store| RedisRateLimiter::new(store, &name, quota.parse().unwrap()).unwrap();
        let rates = stores.each_ref().map(new);
        Self { stores, rates }
    }

    fn ada(&self, replica: usize) -> RedisRateScope<'_> {
        self.rates[replica].for_key(Key::new("ada"))
    }

    async fn flush(&self) {
        for store in &self.stores {
            store.flush().await.unwrap();
        }
    }
}

async fn assert_paused(scope: RedisRateScope<'_>) {
    let refusal = scope.try_acquire(1).await.unwrap_err();
    let wait = refusal.retry_after().unwrap();
    assert!(
        (PAUSE - secs(30)..PAUSE + secs(2)).contains(&wait),
        "{wait:?}"
    );
}

/// Each call of `store` gives one more replica's store. No case needs time to pass.
pub async fn check(store: impl Fn() -> RedisStore) {
    for quota in [
        "100/s",
        "100 in any 1h",
        "100/s and 900/h and 999 in any 1d",
    ] {
        let new = || Pair::new([store(), store()], quota);
        a_provider_pauses_the_key_on_every_replica(new()).await;
        only_a_reset_ends_a_pause_early(new()).await;
        for plan in ["5000/s", "1/s"] {
            a_plan_does_not_change_the_length(new(), plan.parse().unwrap()).await;
        }
        a_pause_for_all_keys_reaches_a_key_that_nobody_has_seen(new()).await;
    }
    a_pause_for_all_keys_outlasts_its_limiter(store).await;
}

async fn a_provider_pauses_the_key_on_every_replica(pair: Pair) {
    let provider = handler(async |_| {
        let refusal = Response::builder().status(429).header("retry-after", "600");
        refusal.body(Default::default()).unwrap()
    });
    let layer = RateLayer::from(pair.rates[0].clone()).key(|_| Some(Key::new("ada")));
    let client = layer.obey_retry_after(secs(3600)).layer(provider);
    assert_eq!(status(&client, get("/")).await, 429);
    pair.flush().await;

    assert_paused(pair.ada(1)).await;
    assert_eq!(pair.ada(1).available().await, Ok(0));
    let bob = pair.rates[1].for_key(Key::new("bob"));
    bob.try_acquire(1).await.unwrap();
}

async fn only_a_reset_ends_a_pause_early(pair: Pair) {
    pair.ada(1).try_acquire(50).await.unwrap();
    pair.ada(0).pause(PAUSE);
    pair.flush().await;

    pair.ada(1).pause(ms(1));
    pair.ada(1).settle(50, 0);
    assert_paused(pair.ada(1)).await;
    for plan in ["5000/s", "1/s", "7 in any 1min"] {
        assert_paused(pair.ada(1).with_plan(plan.parse().unwrap())).await;
    }
    pair.rates[1].set_quota(Quota::per_second(7000)).unwrap();
    assert_paused(pair.ada(1)).await;

    pair.ada(1).reset().await.unwrap();
    pair.ada(1).try_acquire(100).await.unwrap();
}

async fn a_plan_does_not_change_the_length(pair: Pair, plan: Quota) {
    pair.ada(0).pause(PAUSE);
    pair.flush().await;
    assert_paused(pair.ada(1).with_plan(plan)).await;
    assert_paused(pair.ada(0)).await;
}

async fn a_pause_for_all_keys_reaches_a_key_that_nobody_has_seen(pair: Pair) {
    pair.rates[0].pause(PAUSE);
    assert_paused(pair.ada(0)).await;
    until_strangers_are_paused(&pair.rates[1]).await;
}

async fn until_strangers_are_paused(rate: &RedisRateLimiter) {
    let stranger = || rate.for_key(fastrand::u64(..).into());
    eventually("it hears", async || {
        stranger().try_acquire(1).await.is_err()
    })
    .await;
    assert_paused(stranger()).await;
}

/// As when an operator's tool pauses a limit and exits.
async fn a_pause_for_all_keys_outlasts_its_limiter(store: impl Fn() -> RedisStore) {
    let new =
        |store: &RedisStore| RedisRateLimiter::new(store, "brief", Quota::per_second(9)).unwrap();
    let tool = store();
    new(&tool).available().await.unwrap();
    new(&tool).pause(PAUSE);
    tool.flush().await.unwrap();
    drop(tool);
    until_strangers_are_paused(&new(&store())).await;
}

/// A waiter has booked its token before the other replica hears from the provider.
async fn a_booked_waiter_sits_out_the_pause(pair: Pair) {
    pair.ada(1).try_acquire(1).await.unwrap();
    let (waited, paused_at) = tokio::join!(pair.ada(1).acquire(1, secs(30)), async {
        sleep(ms(100)).await;
        let paused_at = Instant::now();
        pair.ada(0).pause(secs(3));
        paused_at
    });
    waited.unwrap();
    assert!(paused_at.elapsed() >= ms(2990), "{:?}", paused_at.elapsed());
}

#[tokio::test]
async fn pauses_hold_for_the_fleet() {
    let server = Server::start().await;
    check(|| server.store()).await;
    let new = |quota| Pair::new([server.store(), server.store()], quota);
    let cases = ["1/2s", "1 in any 2s"]
        .map(new)
        .map(a_booked_waiter_sits_out_the_pause);
    futures::future::join_all(cases).await;

    let pair = new("10/s");
    pair.rates[0].pause(FOREVER);
    pair.flush().await;
    pair.rates[1].try_acquire(1).await.unwrap_err();
}

#[cfg(feature = "test-util")]
#[tokio::test(start_paused = true)]
async fn pauses_hold_in_memory_and_calls_resume_at_the_steady_rate() {
    let redis = tower_weir::MemoryRedis::new();
    check(|| redis.store()).await;
    let new = |quota| Pair::new([redis.store(), redis.store()], quota);
    for quota in ["1/2s", "1 in any 2s"] {
        a_booked_waiter_sits_out_the_pause(new(quota)).await;
    }

    let pair = new("10/s");
    pair.ada(0).pause(PAUSE);
    pair.rates[0].pause(PAUSE + ms(10));
    sleep(PAUSE + ms(5)).await;
    pair.ada(0).try_acquire(1).await.unwrap_err();

    let (pair, start) = (new("10/s"), Instant::now());
    pair.ada(0).pause(PAUSE);
    for call in 0..20 {
        pair.ada(call % 2).acquire(1, secs(3600)).await.unwrap();
        let late = start.elapsed() - PAUSE - ms(100) * call as u32;
        assert!(late <= ms(5), "call {call}: {late:?}");
    }
}

#[tokio::test]
async fn a_pause_holds_through_an_outage_and_one_from_an_outage_is_passed_on() {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let cut_off = RedisStore::new(&proxy.url).unwrap().timeout(secs(20));
    let pair = Pair::new([cut_off, server.store()], "100/s");
    let bob = |replica: usize| pair.rates[replica].for_key(Key::new("bob"));
    pair.ada(1).pause(PAUSE);
    pair.flush().await;
    assert_paused(pair.ada(0)).await;

    proxy.set(Fault::Cut);
    until_down(&pair.stores[0]).await;
    sleep(secs(1)).await;
    bob(0).pause(PAUSE);
    assert_paused(pair.ada(0)).await;
    assert_paused(bob(0)).await;

    proxy.set(Fault::None);
    pair.flush().await;
    assert_paused(bob(1)).await;
}

#[cfg(feature = "test-util")]
#[tokio::test(start_paused = true)]
async fn a_flood_during_a_pause_for_all_keys_stays_on_its_replica_through_an_outage() {
    let redis = tower_weir::MemoryRedis::new();
    let pair = Pair::new([redis.store(), redis.store()], "10/s");
    pair.rates[0].pause(PAUSE);
    for is_down in [true, false] {
        redis.set_down(is_down);
        for _ in 0..1000 {
            sleep(ms(1)).await;
            assert_paused(pair.ada(1)).await;
        }
    }
    assert!(redis.operations() < 10, "{}", redis.operations());
}
