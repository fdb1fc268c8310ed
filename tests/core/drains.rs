//! A drain refuses every newcomer, whichever way it asks.

use tower::Layer;
use tower_weir::{BulkheadLayer, Key, Quota, RateLayer, RateLimiter, Reason};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_drained_limiter_grants_nothing_by_any_call() {
    let rate = RateLimiter::new(Quota::per_second(1));
    RateLayer::from(rate.clone()).drain().await;

    let ada = rate.for_key(Key::new("ada"));
    let unlimited = ada.with_plan(Quota::UNLIMITED);
    let refusals = [
        rate.try_acquire(1).err(),
        rate.reserve(1).err(),
        rate.acquire(1, FOREVER).await.err(),
        rate.acquire_in_chunks(3, FOREVER).await.err(),
        ada.reserve(1).err(),
        unlimited.try_acquire(1).err(),
        unlimited.reserve(1).err(),
    ];
    let reasons = refusals.map(|refusal| Some(refusal?.reason()));
    assert_eq!(reasons, [Some(Reason::Draining); 7]);
}

#[tokio::test(start_paused = true)]
async fn a_drain_refuses_a_customer_on_an_unlimited_plan() {
    let rate = RateLayer::new(Quota::per_second(9)).plan(|_| Some(Quota::UNLIMITED));
    let slots = BulkheadLayer::new(9).plan(|_| Some(u64::MAX));
    rate.drain().await;
    slots.drain().await;
    assert_eq!(status(&rate.layer(hello()), get("/")).await, 503);
    assert_eq!(status(&slots.layer(hello()), get("/")).await, 503);
}

#[tokio::test(start_paused = true)]
async fn a_drain_leaves_alone_what_the_layer_does_not_limit() {
    let layer = BulkheadLayer::new(9)
        .only(["/api"])
        .cost(|req| u64::from(req.uri.path() != "/api/healthz"));
    layer.drain().await;
    let service = layer.layer(hello());
    for (path, expected) in [("/api", 503), ("/api/healthz", 200), ("/other", 200)] {
        assert_eq!(status(&service, get(path)).await, expected, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_the_moment_that_the_last_slot_is_freed() {
    let layer = BulkheadLayer::new(1);
    let running = send(&layer.layer(hello()), get("/")).await;
    let mut drained = queued(layer.drain());
    drop(running);
    assert!(poll_once(&mut drained).is_ready());
}
