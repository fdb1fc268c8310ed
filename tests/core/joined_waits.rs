//! Joined limits that make a request wait.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use http::request::Parts;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_weir::{
    Bulkhead, BulkheadLayer, JoinedLayer, Key, Priority, Quota, RateLayer, RateLimiter, Reason,
};

use crate::support::*;

/// When each call started, and the number in its query. A call takes the milliseconds in its path.
#[derive(Clone, Default)]
struct Starts(Arc<Mutex<Vec<(Instant, u64)>>>);

impl Starts {
    fn service(&self) -> Handler {
        let starts = self.0.clone();
        handler(move |req| {
            let number = req.uri().query().map_or(0, |n| n.parse().unwrap());
            starts.lock().unwrap().push((Instant::now(), number));
            send(&taking(ms(req.uri().path()[1..].parse().unwrap())), req)
        })
    }

    fn most_in(&self, span: Duration) -> usize {
        let all = self.0.lock().unwrap();
        let from = |first: usize| all[first..].partition_point(|call| call.0 < all[first].0 + span);
        (0..all.len()).map(from).max().unwrap()
    }

    fn are_in_order(&self) -> bool {
        self.0.lock().unwrap().is_sorted_by_key(|call| call.1)
    }
}

fn user(req: &Parts) -> Option<Key> {
    req.headers.get("user").map(Key::new)
}

#[tokio::test(start_paused = true)]
async fn a_rate_paces_calls_after_a_slow_spell_and_keeps_their_order() {
    for (quota, most) in [("20/s burst 2", 22), ("20 in any 1s", 20)] {
        // Calls of about 100 ms make the two limits take turns at being the one without room.
        for (gap, usual) in [(0, 5), (60, 5), (60, 95), (0, 105)] {
            let starts = Starts::default();
            let rate = RateLayer::new(quota.parse().unwrap()).wait(secs(60));
            let service = rate
                .and(BulkheadLayer::new(2).wait(secs(60)))
                .layer(starts.service());
            let mut calls = Vec::new();
            for n in 0..300 {
                let time = if n < 2 { 6000 } else { usual + n % 7 };
                calls.push(tokio::spawn(status(&service, get(&format!("/{time}?{n}")))));
                sleep(ms(gap)).await;
            }
            let case = format!("{quota}, every {gap} ms, for {usual} ms");
            let statuses = futures::future::try_join_all(calls).await.unwrap();
            assert_eq!(statuses, [200; 300], "{case}");
            assert!(starts.most_in(secs(1)) <= most, "{case}");
            assert!(starts.are_in_order(), "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_without_a_wait_holds_for_calls_that_waited_for_slots() {
    let starts = Starts::default();
    let service = RateLayer::new(Quota::per_second(20).burst(2))
        .and(BulkheadLayer::new(2).wait(secs(60)))
        .layer(starts.service());
    let mut calls = Vec::new();
    for time in [6000, 6000].into_iter().chain([5; 100]) {
        calls.push(tokio::spawn(status(&service, get(&format!("/{time}")))));
        sleep(ms(50)).await;
    }
    join_all(calls).await;
    assert!(starts.most_in(secs(1)) <= 22);
}

#[tokio::test(start_paused = true)]
async fn a_rate_paces_calls_that_nobody_polled_for_a_while() {
    let starts = Starts::default();
    let layer = RateLayer::new(Quota::per_second(20).burst(2)).wait(secs(60));
    let service = layer.layer(starts.service());
    let calls = queued(passing(&service, 100, |_| get("/0")));
    sleep(secs(6)).await;
    assert_eq!(calls.await, 100);
    assert!(starts.most_in(secs(1)) <= 22);
}

#[tokio::test(start_paused = true)]
async fn a_rate_paces_calls_that_the_inner_service_held_up() {
    async fn crawl(service: Handler, starts: &Starts) {
        let time = |n| if n < 2 { "/6000" } else { "/5" };
        let calls = (0..100).map(|n| tokio::spawn(status(&service, get(time(n)))));
        let start = Instant::now();
        assert!(join_all(calls).await.iter().flatten().all(|&s| s == 200));
        assert!(starts.most_in(secs(1)) <= 23);
        assert!(start.elapsed() < secs(12), "{:?}", start.elapsed());
    }
    let rate = || RateLayer::new(Quota::per_second(20).burst(2));
    let inner = |starts: &Starts| tower::limit::ConcurrencyLimit::new(starts.service(), 2);
    let unwrap = |res: http::Response<_>| res.map(axum::body::Body::new);

    let starts = Starts::default();
    let service = rate().backpressure(FOREVER).layer(inner(&starts));
    crawl(Handler::new(service.map_response(unwrap)), &starts).await;

    let starts = Starts::default();
    let service = rate().wait(FOREVER).layer(inner(&starts));
    crawl(Handler::new(service.map_response(unwrap)), &starts).await;
}

#[tokio::test(start_paused = true)]
async fn a_waiter_holds_no_tokens_and_no_slots() {
    let rates = [(); 2].map(|()| RateLimiter::new(Quota::per_hour(1)));
    let slots = [(); 2].map(|()| Bulkhead::new(1));
    let [a, b] = rates.clone().map(|r| RateLayer::from(r).wait(FOREVER));
    let [c, d] = slots.clone().map(|s| BulkheadLayer::from(s).wait(FOREVER));
    let service = d.and(a).and(c).and(b).layer(hello());

    let mut permits = slots.each_ref().map(|slots| slots.try_acquire(1).ok());
    let waiter = tokio::spawn(status(&service, get("/")));
    // Each step leaves one limit without room, and makes room in the one that was awaited.
    for full in [1, 0, 1] {
        permits[full].get_or_insert_with(|| slots[full].try_acquire(1).unwrap());
        permits[1 - full] = None;
        sleep(ms(1)).await;
        assert_eq!(slots[1 - full].in_flight(), 0);
        assert_eq!(rates.each_ref().map(RateLimiter::available), [1, 1]);
    }
    rates[1].try_acquire(1).unwrap();
    drop(permits);
    sleep(ms(1)).await;
    assert_eq!(slots.each_ref().map(Bulkhead::in_flight), [0, 0]);
    assert_eq!(rates[0].available(), 1);
    assert_eq!(waiter.await.unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn waiters_for_a_keys_slots_do_not_hold_the_organisations() {
    let org = || BulkheadLayer::new(8).key(|_| Some(Key::new("acme")));
    let key = || BulkheadLayer::new(2).key(user);
    for layer in [key().and(org()), org().and(key())] {
        let service = layer.wait(secs(600)).layer(taking(secs(10)));
        let of = |user| status(&service, with_headers("/", &[("user", user)]));
        let runaway: Vec<_> = (0..20).map(|_| tokio::spawn(of("runaway"))).collect();
        sleep(secs(1)).await;
        let start = Instant::now();
        assert_eq!(of("sibling").await, 200);
        assert_eq!(start.elapsed(), secs(10));
        assert!(join_all(runaway).await.iter().flatten().all(|&s| s == 200));
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_in_both_queues_do_not_hand_the_slots_round_for_ever() {
    let slots = [(); 2].map(|()| Bulkhead::new(1));
    // Each request has a layer of its own, so only the limiters can tell that they compete.
    let call = || {
        let [a, b] = slots.clone().map(BulkheadLayer::from);
        let service = a.and(b).wait(FOREVER).layer(taking(ms(10)));
        queued(status(&service, get("/")))
    };
    let second = slots[1].try_acquire(1);
    let mut calls: Vec<_> = (0..5).map(|_| call()).collect();
    let first = slots[0].try_acquire(1);
    calls.extend((0..5).map(|_| call()));
    drop((first, second));
    let start = Instant::now();
    assert_eq!(join_all(calls).await, [200; 10]);
    assert_eq!(start.elapsed(), ms(100));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_polled_a_few_times_however_long_the_queue_is() {
    let polls = Meter::default();
    let service = RateLayer::new(Quota::per_second(20).burst(1))
        .and(BulkheadLayer::new(2))
        .wait(FOREVER)
        .layer(Starts::default().service());
    let calls = (0..500).map(|n| {
        let mut call = Box::pin(status(&service, get(&format!("/{}", 60 + n * 37 % 90))));
        let polls = polls.clone();
        tokio::spawn(std::future::poll_fn(move |cx| {
            polls.enter(1);
            call.as_mut().poll(cx)
        }))
    });
    join_all(calls).await;
    assert!(polls.total() < 500 * 12, "{} polls", polls.total());
}

#[tokio::test(start_paused = true)]
async fn one_clients_flood_does_not_fill_a_joined_queue() {
    let rate = || RateLayer::new(Quota::per_minute(3)).key(user);
    let cap = || BulkheadLayer::new(3).key(user);
    let all = || BulkheadLayer::new(1).wait(secs(5)).max_queue(8);
    for layer in [
        rate().and(all()),
        cap().and(all()),
        rate().wait(secs(5)).and(all()),
        cap().wait(secs(5)).and(all()),
    ] {
        let service = layer.layer(taking(ms(100)));
        let of = |user| tokio::spawn(status(&service, with_headers("/", &[("user", user)])));
        let early = [of("ada"), of("bob")];
        let _flood: Vec<_> = (0..100).map(|_| of("eve")).collect();
        let quiet = join_all(early.into_iter().chain([of("cy")]));
        let statuses = timeout(secs(1), quiet).await.unwrap();
        assert!(statuses.iter().flatten().all(|&status| status == 200));
    }
}

#[tokio::test(start_paused = true)]
async fn what_one_limit_can_never_grant_is_refused_without_waiting_for_another() {
    let spent = || {
        let rate = RateLimiter::new("1 in any 50s".parse().unwrap());
        rate.try_acquire(1).unwrap();
        RateLayer::from(rate)
    };
    let drained = BulkheadLayer::new(2);
    drained.drain().await;
    let first = || spent().wait(secs(60));
    let small = RateLayer::new(Quota::per_second(2)).wait(FOREVER);
    for (layer, reason) in [
        (
            first().and(BulkheadLayer::new(2).cost(|_| 5)),
            Reason::TooCostly,
        ),
        (first().and(small.cost(|_| 5)), Reason::TooCostly),
        (first().and(spent().wait(secs(1))), Reason::RateLimited),
        (first().and(drained), Reason::Draining),
    ] {
        let response = at_once(send(&layer.layer(hello()), get("/")));
        assert_eq!(refused_for(&response), Some(reason));
    }
}

#[tokio::test(start_paused = true)]
async fn a_learned_pace_is_charged_once_for_a_call_that_waits_for_a_slot() {
    let slots = Bulkhead::new(1);
    let service = RateLayer::new(Quota::per_second(100))
        .adapt_to_refusals()
        .and(BulkheadLayer::from(slots.clone()).wait(secs(5)))
        .layer(echo_status());
    for n in 0..60 {
        status(&service, get(if n % 10 == 9 { "/429" } else { "/200" })).await;
        sleep(ms(100)).await;
    }
    sleep(secs(10)).await;
    let held = slots.try_acquire(1).unwrap();
    let call = queued(status(&service, get("/200")));
    drop(held);
    assert_eq!(call.await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_left_pending_holds_up_no_other_for_long() {
    let rate = RateLimiter::new(Quota::per_second(1));
    let slots = Bulkhead::new(2);
    let layer = RateLayer::from(rate.clone())
        .and(BulkheadLayer::from(slots.clone()))
        .backpressure(FOREVER);
    let mut forgotten = layer.layer(hello());
    let held = slots.try_acquire(2).unwrap();
    assert!(!is_ready(&mut forgotten));
    rate.try_acquire(1).unwrap();
    drop(held);
    assert!(!is_ready(&mut forgotten));
    let other = timeout(secs(3), status(&layer.layer(hello()), get("/")));
    assert_eq!(other.await, Ok(200));
}

/// Keeps the queue of `layer` from ever being empty, with calls of 100 ms.
fn crowd(layer: impl Into<JoinedLayer>, callers: usize) {
    let service = layer.into().layer(taking(ms(100)));
    for _ in 0..callers {
        let service = service.clone();
        tokio::spawn(async move {
            loop {
                assert_eq!(status(&service, get("/")).await, 200);
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_does_not_starve_between_limits_that_others_keep_full() {
    let slots = || JoinedLayer::from(BulkheadLayer::new(4).wait(secs(5)));
    let rate = || JoinedLayer::from(RateLayer::new(Quota::per_second(20).burst(1)).wait(secs(5)));
    for (one, other) in [(slots(), slots()), (rate(), slots()), (rate(), rate())] {
        crowd(one.clone(), 7);
        sleep(ms(30)).await;
        crowd(other.clone(), 7);
        sleep(secs(1)).await;
        let service = one.and(other).layer(hello());
        assert_eq!(passing(&service, 3, |_| get("/")).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_within_its_rate_is_served_through_a_standing_queue() {
    // The first sends a burst above its limit, and the second has no wait.
    for (quota, wait, burst, gap) in [("10/s", 60, 15, 125), ("10/s burst 2", 0, 1, 250)] {
        let all = BulkheadLayer::new(10).wait(secs(60));
        crowd(all.clone(), 100);
        let own = RateLayer::new(quota.parse().unwrap()).key(user);
        let service = own.wait(secs(wait)).and(all).layer(taking(ms(100)));
        let call = || {
            let call = status(&service, with_headers("/", &[("user", "ada")]));
            tokio::spawn(timeout(secs(5), call))
        };
        let mut calls: Vec<_> = (0..burst).map(|_| call()).collect();
        for _ in 0..200 {
            sleep(ms(gap)).await;
            calls.push(call());
        }
        let answers = futures::future::try_join_all(calls).await.unwrap();
        assert!(answers.iter().all(|answer| *answer == Ok(200)), "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_essential_request_does_not_wait_behind_its_keys_others() {
    let class = |req: &Parts| match req.uri.query() {
        Some(_) => Priority::Essential,
        None => Priority::Normal,
    };
    let service = RateLayer::new(Quota::per_second(5))
        .key(user)
        .and(BulkheadLayer::from(Bulkhead::new(3).reserved(1)).priority(class))
        .wait(secs(600))
        .layer(taking(secs(10)));
    let call = |uri| status(&service, with_headers(uri, &[("user", "ada")]));
    let _others: Vec<_> = (0..20).map(|_| tokio::spawn(call("/"))).collect();
    sleep(secs(3)).await;
    let start = Instant::now();
    assert_eq!(call("/?essential").await, 200);
    assert_eq!(start.elapsed(), secs(10));
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_joined_to_itself_waits_without_spinning() {
    let rate = RateLayer::new(Quota::per_second(10).burst(1)).wait(FOREVER);
    let service = rate.clone().and(rate).layer(hello());
    assert_eq!(queued(status(&service, get("/"))).await, 200);

    let slots = BulkheadLayer::new(1).wait(secs(1));
    let service = slots.clone().and(slots).layer(hello());
    assert_eq!(queued(status(&service, get("/"))).await, 503);
}
