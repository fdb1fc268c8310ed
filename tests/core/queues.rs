//! Who gets a place in a queue, and how waiters get out of one.

use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, Key, Quota, RateLayer, RateLimiter, Reason};

use crate::support::*;

fn by_query(req: &http::request::Parts) -> Option<Key> {
    req.uri.query().map(Key::new)
}

#[tokio::test(start_paused = true)]
async fn no_key_can_take_every_place() {
    let rate = RateLayer::new(Quota::per_second(1))
        .key(by_query)
        .wait(FOREVER)
        .max_queue(20);
    let slots = BulkheadLayer::new(1)
        .key(by_query)
        .wait(FOREVER)
        .max_queue(20);
    for service in [rate.layer(taking(secs(1))), slots.layer(taking(secs(1)))] {
        let greedy: Vec<_> = (0..30)
            .map(|_| tokio::spawn(status(&service, get("/?greedy"))))
            .collect();
        sleep(ms(1)).await;
        assert_eq!(passing(&service, 4, |_| get("/?modest")).await, 4);
        let statuses = futures::future::try_join_all(greedy).await.unwrap();
        assert_eq!(
            statuses.iter().filter(|&&status| status == 200).count(),
            1 + 20 - 3
        );
    }
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_lets_through_everyone_who_waits() {
    let (rate, slots) = (RateLayer::new(Quota::per_hour(1)), BulkheadLayer::new(1));
    let (rate, slots) = (rate.wait(FOREVER), slots.wait(FOREVER));
    let services = [rate.layer(hello()), slots.layer(hello())];
    let _unread = [
        send(&services[0], get("/")).await,
        send(&services[1], get("/")).await,
    ];
    let waiters = services
        .each_ref()
        .map(|service| tokio::spawn(status(service, get("/"))));
    sleep(ms(1)).await;
    rate.set_shadow(true);
    slots.set_shadow(true);
    for waiter in waiters {
        assert_eq!(timeout(ms(1), waiter).await.unwrap().unwrap(), 200);
    }

    let paced = RateLayer::new(Quota::per_hour(1)).backpressure(FOREVER);
    let mut service = paced.layer(hello());
    service.ready().await.unwrap().call(get("/")).await.unwrap();
    assert!(!is_ready(&mut service));
    paced.set_shadow(true);
    assert_eq!(at_once(service.oneshot(get("/"))).unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn callers_without_a_layer_can_be_bounded() {
    let (rate, db) = (RateLimiter::new(Quota::per_hour(1)), Bulkhead::new(1));
    let _taken = (rate.try_acquire(1), db.try_acquire(1));
    rate.set_max_queue(1);
    db.set_max_queue(1);
    let _waiting = (
        queued(rate.acquire(1, FOREVER)),
        queued(db.acquire(1, FOREVER)),
    );
    assert_eq!(
        at_once(rate.acquire(1, FOREVER)).unwrap_err().reason(),
        Reason::QueueFull
    );
    assert_eq!(
        at_once(db.acquire(1, FOREVER)).unwrap_err().reason(),
        Reason::QueueFull
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_refuses_waiters_and_newcomers_and_awaits_running_work() {
    let layer = BulkheadLayer::new(1).key(by_query).wait(FOREVER);
    let (service, start) = (layer.layer(taking(secs(2))), tokio::time::Instant::now());
    let [running, waiting] = [(); 2].map(|()| tokio::spawn(status(&service, get("/?a"))));
    sleep(ms(1)).await;

    let drained = layer.drain();
    assert_eq!(waiting.await.unwrap(), 503);
    let newcomer = at_once(send(&service, get("/?b")));
    assert_eq!(newcomer.status(), 503);
    assert!(header(&newcomer, "retry-after").is_some());
    drained.await;
    assert!((secs(2)..ms(2010)).contains(&start.elapsed()));
    assert_eq!(running.await.unwrap(), 200);
}

#[test]
fn a_limit_below_the_reserve_is_a_refusal_that_can_be_retried() {
    let pool = Bulkhead::new(100).reserved(20);
    pool.set_limit(10);
    assert!(pool.try_acquire(1).unwrap_err().retry_after().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_under_two_quotas_is_served_in_order_and_on_time_after_cancels() {
    let rate = RateLimiter::new(
        Quota::per_second(100)
            .burst(1)
            .and(Quota::per_hour(1_000_000)),
    );
    rate.try_acquire(1).unwrap();
    let start = tokio::time::Instant::now();
    let waiter = |_| {
        let turn = queued(tokio::task::unconstrained(rate.acquire(1, FOREVER)));
        tokio::spawn(async move { turn.await.map(|()| start.elapsed()) })
    };
    let mut waiters: Vec<_> = (0..1000).map(waiter).collect();
    waiters.drain(100..200).for_each(|gone| gone.abort());
    for (place, waiter) in (1..).zip(waiters) {
        assert_eq!(waiter.await.unwrap(), Ok(ms(10 * place)));
    }
}
