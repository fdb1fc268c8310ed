//! Many threads, with cancellations, panics and live changes, from a seed.

use std::time::Instant;

use fastrand::Rng;
use http::Response;
use http::request::Parts;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Key, Priority, Quota, RateLayer, RateLimiter};

use crate::support::*;

const MOST_SLOTS: u64 = 12;
const MOST_RATE: u64 = 20_000;
const MOST_BURST: u64 = 50;

/// Unwinds without printing, as there will be hundreds.
fn panic_if(condition: bool) {
    if condition {
        std::panic::resume_unwind(Box::new("planned"));
    }
}

/// Each digit of a request's query steers one thing.
fn digit(req: &Parts, place: usize) -> u8 {
    req.uri.query().unwrap().as_bytes()[place] - b'0'
}

fn hook(req: &Parts, place: usize) -> u8 {
    panic_if(digit(req, 0) == 0 && usize::from(digit(req, 5)) == place);
    digit(req, place)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_limits_hold_and_nothing_is_left_behind() {
    let requests = quick_or_long(200, 20_000);
    let (db, keyed_db, meter) = (
        Bulkhead::new(MOST_SLOTS).reserved(2),
        Bulkhead::new(3),
        Meter::default(),
    );
    let [rate, keyed_rate] =
        [(); 2].map(|()| RateLimiter::new(Quota::per_second(MOST_RATE).burst(MOST_BURST)));

    let inner = |has_cost: bool| {
        let meter = meter.clone();
        handler(move |req| {
            let (req, _) = req.into_parts();
            let running = meter.enter(if has_cost {
                u64::from(digit(&req, 1) % 3) + 1
            } else {
                1
            });
            async move {
                let _running = running;
                panic_if(digit(&req, 0) == 1 && digit(&req, 5) < 3);
                if digit(&req, 5) > 7 {
                    sleep(ms(1)).await
                } else {
                    tokio::task::yield_now().await
                }
                Response::new("hello".into())
            }
        })
    };
    let slots = || BulkheadLayer::from(db.clone());
    let waiting = (
        RateLayer::from(keyed_rate.clone())
            .wait(ms(5))
            .key(|req| Some(Key::new([hook(req, 2), digit(req, 3)])))
            .plan(|req| {
                (hook(req, 4) == 0)
                    .then_some(Quota::per_second(500).burst(2).and(Quota::per_minute(9000)))
            })
            .settle(|_| Some(2)),
        RateLayer::from(rate.clone()).wait(ms(5)).max_queue(8),
        BulkheadLayer::from(keyed_db.clone())
            .wait(ms(5))
            .key(|req| Some(Key::new([digit(req, 2)])))
            .with_handle(),
        slots()
            .wait(ms(5))
            .max_queue(8)
            .cost(|req| u64::from(hook(req, 1) % 3) + 1)
            .tenant(|req| Some(Key::new([hook(req, 3) % 3])))
            .priority(|req| {
                [Priority::Optional, Priority::Normal, Priority::Essential]
                    [usize::from(digit(req, 4) % 3)]
            })
            .on_refusal(|_, req| Response::new(vec![hook(req, 6)].into())),
    );
    let paced = (
        RateLayer::from(rate.clone()).backpressure(ms(5)),
        slots().backpressure(ms(5)),
    );
    let app = axum::Router::new()
        .route_service("/0", waiting.layer(inner(true)))
        .route_service("/1", paced.layer(inner(false)))
        .route_service(
            "/2",
            (RateLayer::from(rate.clone()), slots()).layer(inner(false)),
        );

    let callers = (0..32).map(|seed| {
        let (app, db, rates, mut rng) = (
            app.clone(),
            db.clone(),
            [rate.clone(), keyed_rate.clone()],
            Rng::with_seed(seed),
        );
        tokio::spawn(async move {
            for _ in 0..requests {
                match rng.u8(..200) {
                    0 => db.set_limit(rng.u64(..=MOST_SLOTS)),
                    1..5 => db.set_limit(MOST_SLOTS),
                    5 | 6 => rates[rng.usize(..2)].set_quota(
                        Quota::per_second(rng.u64(2000..=MOST_RATE)).burst(rng.u64(1..=MOST_BURST)),
                    ),
                    7 => rates[1].set_max_keys([10, 5000][rng.usize(..2)]),
                    8 => rates[0]
                        .reserve(1)
                        .into_iter()
                        .for_each(|booking| booking.cancel()),
                    _ => {}
                }
                let call = send(
                    &app,
                    get(&format!("/{}?{:07}", rng.u8(..3), rng.u32(..10_000_000))),
                );
                let patience = ms([0, 1, 1000, 1000][rng.usize(..4)]);
                if let Err(error) =
                    tokio::spawn(timeout(patience, async { text(call.await).await })).await
                {
                    assert_eq!(error.into_panic().downcast_ref(), Some(&"planned"));
                }
            }
        })
    });
    futures::future::try_join_all(callers).await.unwrap();

    assert!(meter.peak() <= MOST_SLOTS && meter.total() >= 100);
    for left in [
        db.snapshot(),
        keyed_db.snapshot(),
        rate.snapshot(),
        keyed_rate.snapshot(),
    ] {
        assert_eq!((left.in_flight(), left.queued()), (0, 0), "{left:?}");
    }
    assert_eq!(keyed_db.snapshot().keys(), 0);
    db.set_limit(MOST_SLOTS);
    assert!(
        db.with_priority(Priority::Essential)
            .try_acquire(MOST_SLOTS)
            .is_ok()
    );
}

/// The rate is so low that the demand exceeds the bound on any machine.
#[test]
fn threads_that_take_book_and_cancel_get_no_more_than_the_quota() {
    let (start, rate) = (
        Instant::now(),
        RateLimiter::new(Quota::per_second(10).burst(500)),
    );
    let take = || {
        let taken = (0..20_000).filter(|n| {
            if n % 3 == 0 {
                rate.reserve(2).unwrap().cancel();
            }
            rate.try_acquire(1).is_ok()
        });
        taken.count() as u64
    };
    let taken: u64 = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(take))
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    let most = 500 + start.elapsed().as_millis() as u64 / 100;
    assert!((100..=most).contains(&taken), "{taken} of at most {most}");
}

#[test]
fn a_request_that_crosses_a_drain_is_neither_counted_nor_charged() {
    const COUNT: u64 = 1_000_000_000;
    for _ in 0..50 {
        let rate = RateLimiter::new(Quota::sliding(COUNT, secs(86_400)));
        let slots = Bulkhead::new(1);
        let passed = std::thread::scope(|scope| {
            let caller = scope.spawn(|| {
                let mut passed = [0, 0];
                loop {
                    let tokens = at_once(rate.acquire(1, FOREVER));
                    let permit = slots.for_key(Key::new("ada")).try_acquire(1);
                    if tokens.is_err() && permit.is_err() {
                        return passed;
                    }
                    passed[0] += u64::from(tokens.is_ok());
                    passed[1] += u64::from(permit.is_ok());
                }
            });
            std::thread::sleep(ms(1));
            drop((RateLayer::from(rate.clone()).drain(), slots.drain()));
            caller.join().unwrap()
        });
        assert_eq!(
            [rate.snapshot().admitted(), slots.snapshot().admitted()],
            passed
        );
        assert_eq!(COUNT - rate.available(), passed[0]);
    }
}
