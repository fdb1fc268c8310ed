//! Limiters that outlive a runtime, and foreign code that calls back into them.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, advance, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_weir::{Bulkhead, Quota, RateLayer, RateLimiter, Reason};

use crate::support::*;

fn paused() -> Runtime {
    Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
}

#[test]
fn a_wait_keeps_its_bound_on_a_runtime_whose_clock_is_behind() {
    let rate = RateLimiter::new(Quota::per_second(10).burst(1));
    paused().block_on(async {
        advance(secs(600)).await;
        rate.try_acquire(1).unwrap();
    });
    paused().block_on(async {
        let start = Instant::now();
        rate.acquire(1, secs(1)).await.unwrap();
        assert_eq!(start.elapsed(), ms(100));
    });
}

#[test]
fn a_pending_service_can_move_to_another_runtime() {
    let mut service = RateLayer::new(Quota::per_second(1))
        .backpressure(FOREVER)
        .layer(hello());
    paused().block_on(async {
        service.ready().await.unwrap().call(get("/")).await.unwrap();
        assert!(timeout(ms(10), service.ready()).await.is_err());
    });
    assert_eq!(
        paused()
            .block_on(service.oneshot(get("/")))
            .unwrap()
            .status(),
        200
    );
}

/// It would deadlock if it were woken or dropped under a limiter's lock.
struct Reentrant(RateLimiter, Bulkhead);

impl Wake for Reentrant {
    fn wake(self: Arc<Self>) {
        _ = (self.0.snapshot(), self.1.snapshot());
    }
}

impl Drop for Reentrant {
    fn drop(&mut self) {
        _ = (self.0.snapshot(), self.1.snapshot());
    }
}

#[tokio::test(start_paused = true)]
async fn a_waker_may_use_the_limiter_that_wakes_or_drops_it() {
    let (rate, db) = (RateLimiter::new(Quota::per_hour(1)), Bulkhead::new(1));
    let (_, permit) = (rate.try_acquire(1), db.try_acquire(1));
    let mut both = Box::pin(futures::future::join(
        rate.acquire(1, FOREVER),
        db.acquire(1, FOREVER),
    ));
    for _replaces_the_last in 0..2 {
        let waker = Waker::from(Arc::new(Reentrant(rate.clone(), db.clone())));
        assert!(
            both.as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
    }
    rate.set_quota(Quota::UNLIMITED);
    drop(permit);
    let (tokens, slots) = both.await;
    assert!(tokens.is_ok() && slots.is_ok());
}

async fn waits_that_need_a_timer() {
    let layer = RateLayer::new(Quota::per_second(50).burst(1)).wait(secs(30));
    assert_eq!(passing(&layer.layer(hello()), 3, |_| get("/")).await, 3);

    let db = Bulkhead::new(1);
    let _held = db.try_acquire(1).unwrap();
    let rejection = db.acquire(1, ms(5)).await.unwrap_err();
    assert_eq!(rejection.reason(), Reason::TimedOut);
}

#[test]
fn a_wait_works_outside_tokio() {
    futures::executor::block_on(waits_that_need_a_timer());
}

#[test]
fn a_wait_works_on_a_runtime_without_timers() {
    let runtime = Builder::new_current_thread().build().unwrap();
    runtime.block_on(waits_that_need_a_timer());
}
