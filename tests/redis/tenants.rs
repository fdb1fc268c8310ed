//! Priorities and tenants on a shared bulkhead, in paused time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::request::Parts;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{BulkheadLayer, Key, MemoryRedis, Priority, RedisBulkhead};

use crate::support::*;

fn tenant(req: &Parts) -> Option<Key> {
    req.headers.get("tenant").map(Key::new)
}

fn replica(redis: &MemoryRedis, limit: u64) -> BulkheadLayer {
    BulkheadLayer::from(RedisBulkhead::new(&redis.store(), "db", limit).unwrap())
}

/// One tenant keeps 60 requests of 3 s open on the first `flooded` of three replicas. Twenty others each
/// send a request of 50 ms every `pause`. Returns their waits in order, and how many the first finished.
async fn flood(flooded: usize, pause: Duration) -> (Vec<Duration>, u64) {
    let redis = MemoryRedis::new();
    let fleet = [(); 3].map(|()| replica(&redis, 16).tenant(tenant).wait(secs(30)));
    let (heavy, waits) = (Meter::default(), Arc::new(Mutex::new(Vec::new())));
    for caller in 0..60 {
        let service = fleet[caller % flooded].layer(heavy.service(secs(3)));
        tokio::spawn(async move {
            loop {
                status(&service, with_headers("/", &[("tenant", "heavy")])).await;
            }
        });
    }
    for name in 0..20 {
        let services = fleet.each_ref().map(|layer| layer.layer(taking(ms(50))));
        let (waits, mut rng) = (waits.clone(), fastrand::Rng::with_seed(name));
        tokio::spawn(async move {
            loop {
                sleep(pause.mul_f64(2.0 * rng.f64())).await;
                let req = with_headers("/", &[("tenant", &name.to_string())]);
                let start = Instant::now();
                assert_eq!(status(&services[rng.usize(..3)], req).await, 200);
                waits.lock().unwrap().push(start.elapsed() - ms(50));
            }
        });
    }
    sleep(secs(60)).await;
    assert!(heavy.peak() <= 16);
    let mut waits = waits.lock().unwrap().clone();
    waits.sort();
    (waits, heavy.total())
}

#[tokio::test(start_paused = true)]
async fn quiet_tenants_hardly_wait_behind_a_flood() {
    for (flooded, pause) in sample(2, [(3, secs(1)), (1, secs(1)), (3, secs(5)), (3, ms(200))]) {
        let (waits, heavy) = flood(flooded, pause).await;
        let [median, p90] = [50, 90].map(|percent| waits[waits.len() * percent / 100]);
        println!("{flooded} flooded, every {pause:?}: {median:?}, {p90:?}, {heavy} of 320");
        assert!(median < ms(200) && heavy > 140);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_is_alone_gets_every_slot_through_one_replica() {
    let redis = MemoryRedis::new();
    let fleet = [(); 3].map(|()| replica(&redis, 16).tenant(tenant));
    let service = fleet[0].layer(taking(secs(3)));
    for _ in 0..5 {
        let req = |_| with_headers("/", &[("tenant", "heavy")]);
        assert_eq!(passing(&service, 60, req).await, 16);
    }
}

#[tokio::test(start_paused = true)]
async fn the_highest_class_gets_the_next_slot_with_redis_and_without() {
    for is_down in [false, true] {
        let redis = MemoryRedis::new();
        let priority = |req: &Parts| match req.uri.path() {
            "/essential" => Priority::Essential,
            "/optional" => Priority::Optional,
            _ => Priority::Normal,
        };
        let layer = replica(&redis, 1).priority(priority).wait(secs(30));
        redis.set_down(is_down);
        let service = layer.layer(taking(secs(1)));
        let start = Instant::now();
        let mut calls = Vec::new();
        for path in ["/first", "/optional", "/normal", "/essential"] {
            let call = status(&service, get(path));
            calls.push(tokio::spawn(async move {
                (call.await, start.elapsed().as_secs())
            }));
            sleep(ms(10)).await;
        }
        let ends = futures::future::try_join_all(calls).await.unwrap();
        assert_eq!(ends, [1, 4, 3, 2].map(|second| (200, second)));
    }
}

#[tokio::test(start_paused = true)]
async fn no_slot_stands_idle_while_requests_wait() {
    for seed in sample(10, 0..100) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let layer = replica(&MemoryRedis::new(), 1)
            .tenant(tenant)
            .wait(secs(600));
        let (mut calls, start, mut work) = (Vec::new(), Instant::now(), Duration::ZERO);
        for _ in 0..60 {
            let (time, name) = (
                ms(rng.u64(50..300)),
                rng.u8(..8).saturating_sub(3).to_string(),
            );
            let req = with_headers("/", &[("tenant", &name)]);
            calls.push(tokio::spawn(status(&layer.layer(taking(time)), req)));
            work += time;
            sleep(ms(rng.u64(..40))).await;
        }
        futures::future::try_join_all(calls).await.unwrap();
        let idle = start.elapsed() - work;
        assert!(idle < ms(100), "seed {seed}: {idle:?}");
    }
}
