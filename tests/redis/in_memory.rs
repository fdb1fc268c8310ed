//! Outages, prefetching and leases against the in-memory store, in paused time.

use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{
    BulkheadLayer, MemoryRedis, OnFailure, Quota, Reason, RedisBulkhead, RedisRateLimiter,
    RedisStore,
};

use crate::support::bodies::{endpoint, upload};
use crate::support::*;

pub fn rate(store: &RedisStore, quota: &str) -> RedisRateLimiter {
    let quota: Quota = quota.parse().unwrap();
    RedisRateLimiter::new(store, "api", quota).unwrap()
}

pub async fn admitted(rate: &RedisRateLimiter, tries: u64) -> u64 {
    let mut admitted = 0;
    for _ in 0..tries {
        admitted += u64::from(rate.try_acquire(1).await.is_ok());
    }
    admitted
}

#[tokio::test(start_paused = true)]
async fn replicas_share_one_quota_and_wait_for_its_next_token() {
    let redis = MemoryRedis::new();
    let [one, other] = [(); 2].map(|()| rate(&redis.store(), "10/hour"));
    assert_eq!(admitted(&one, 6).await, 6);
    assert_eq!(admitted(&other, 6).await, 4);

    let start = Instant::now();
    other.acquire(1, secs(3600)).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 360);
}

#[tokio::test(start_paused = true)]
async fn an_outage_leaves_a_replica_its_share_and_charges_it_afterwards() {
    let redis = MemoryRedis::new();
    let store = redis.store().replicas(2);
    let rate = rate(&store, "10/hour");
    rate.try_acquire(2).await.unwrap();

    redis.set_down(true);
    assert_eq!(admitted(&rate, 10).await, 4);

    redis.set_down(false);
    sleep(secs(10)).await;
    store.flush().await.unwrap();
    assert_eq!(rate.available().await.unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_refuses_in_an_outage_admits_again_after_it() {
    let redis = MemoryRedis::new();
    let rate = rate(&redis.store().on_failure(OnFailure::Refuse), "10/hour");
    redis.set_down(true);
    let refusal = rate.try_acquire(1).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::StoreDown);

    redis.set_down(false);
    assert_eq!(admitted(&rate, 20).await, 10);
}

#[tokio::test(start_paused = true)]
async fn prefetching_saves_operations_and_keeps_to_the_quota() {
    let redis = MemoryRedis::new();
    let replicas = [(); 2].map(|()| {
        let rate = rate(&redis.store(), "2000/s burst 400");
        rate.prefetch(ms(50)).unwrap()
    });
    let mut total = 0;
    for _ in 0..3000 {
        for replica in &replicas {
            total += admitted(replica, 2).await;
        }
        sleep(ms(1)).await;
    }
    assert!((5800..=6400).contains(&total), "{total}");
    let operations = redis.operations();
    assert!(total > 4 * operations, "{total} in {operations}");
}

#[tokio::test(start_paused = true)]
async fn a_quiet_replica_gets_what_it_needs_while_busy_ones_use_the_quota_up() {
    let redis = MemoryRedis::new();
    let [quiet, busy @ ..] = [(); 9].map(|()| {
        let rate = rate(&redis.store(), "2000/s burst 400");
        rate.prefetch(ms(50)).unwrap()
    });
    let mut of_quiet = Vec::new();
    for _ in 0..450 {
        for replica in &busy {
            admitted(replica, 25).await;
        }
        of_quiet.push(admitted(&quiet, 1).await);
        sleep(ms(10)).await;
    }
    let settled: u64 = of_quiet[200..].iter().sum();
    assert!(settled >= 230, "{settled} of 250");
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_until_its_permit_is_dropped() {
    let redis = MemoryRedis::new();
    let [one, other] = [(); 2].map(|()| {
        let store = redis.store().lease(secs(10));
        RedisBulkhead::new(&store, "jobs", 1).unwrap()
    });
    let permit = one.try_acquire(1).await.unwrap();
    sleep(secs(100)).await;
    assert!(other.try_acquire(1).await.is_err());

    drop(permit);
    sleep(ms(1)).await;
    assert_eq!(other.in_flight().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_client_loses_its_lease() {
    for (path, wait) in [("/", 0), ("/endless", 0), ("/", 60)] {
        let slots = RedisBulkhead::new(&MemoryRedis::new().store(), "slots", 1).unwrap();
        let layer = BulkheadLayer::from(slots).wait(secs(wait)).wrap_bodies();
        let meter = Meter::default();
        let service = layer.layer(endpoint(&meter));
        let (_sender, req) = upload(path, &[]);
        let _stalled = tokio::spawn(send(&service, req));
        sleep(secs(9)).await;
        if wait == 0 {
            assert_eq!(status(&service, get("/")).await, 503);
            sleep(secs(22)).await;
        }
        assert_eq!(status(&service, get("/")).await, 200);
        assert_eq!((layer.snapshot().reclaimed(), meter.peak()), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_refuses_to_grow_past_its_cost() {
    let slots = RedisBulkhead::new(&MemoryRedis::new().store(), "slots", 10).unwrap();
    for cost in [0, 4] {
        let mut permit = slots.try_acquire(cost).await.unwrap();
        permit.try_resize(cost / 2).unwrap();
        assert_eq!(
            permit.try_resize(5).unwrap_err().reason(),
            Reason::TooCostly
        );
    }
}

#[cfg(feature = "config")]
mod with_a_file {
    use tower_weir::{Limits, LimitsConfig};

    use super::*;

    fn file(limits: &str) -> LimitsConfig {
        format!("redis.url = 'redis://unused'\n{limits}")
            .parse()
            .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn replicas_take_slots_in_one_order_whenever_they_got_their_limits() {
        let redis = MemoryRedis::new();
        let [a, b] = ["a", "b"].map(|name| {
            format!(
                "bulkhead.{name} = {{ match = 'all', shared = true, limit = 1, wait = '5s' }}\n"
            )
        });
        let fleet = [&a, &b].map(|first| Limits::new(file(first)).with_store(redis.store()));
        let services = fleet
            .each_ref()
            .map(|limits| limits.layer().unwrap().layer(hello()));
        for limits in &fleet {
            limits.reload(file(&format!("{a}{b}"))).unwrap();
        }
        let slots = ["a", "b"].map(|name| RedisBulkhead::new(&redis.store(), name, 1).unwrap());
        let held = tokio::try_join!(slots[0].try_acquire(1), slots[1].try_acquire(1)).unwrap();
        let calls = services.map(|service| tokio::spawn(status(&service, get("/"))));
        sleep(ms(500)).await;
        drop(held);
        assert_eq!(
            futures::future::try_join_all(calls).await.unwrap(),
            [200; 2]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn good_logins_cost_nothing_in_an_outage_whatever_the_clocks_say() {
        let redis = MemoryRedis::new();
        sleep(ms(50)).await;
        let login = "rate.login = { match = 'all', shared = true, quota = '5 in any 10min', count = [401], lock = '15min' }";
        let limits = Limits::new(file(login)).with_store(redis.store());
        let service = limits.layer().unwrap().layer(taking(ms(5)));
        for is_down in [false, true] {
            redis.set_down(is_down);
            for _ in 0..20 {
                assert_eq!(status(&service, get("/")).await, 200);
            }
        }
    }
}
