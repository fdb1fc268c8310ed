//! Every interleaving of the fast paths with their locks: acquire, release, cancel and change.

use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::future::block_on;
use loom::thread::spawn;

use crate::bulkhead::{limiter::Bulkhead, permit::Permit};
use crate::effort::quick_or_long;
use crate::quota::value::Quota;
use crate::rate::limiter::RateLimiter;
use crate::sync;

fn model(test: impl Fn() + Send + Sync + 'static) {
    model_with(2, test);
}

/// A long run searches one preemption deeper.
fn model_with(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder
        .preemption_bound
        .get_or_insert(preemptions + quick_or_long(0, 1));
    builder.check(move || {
        sync::NOW.set(Duration::ZERO);
        test();
    });
}

fn wait(db: &Bulkhead, cost: u64) -> Option<Permit> {
    block_on(db.acquire(cost, Duration::MAX)).ok()
}

fn assert_idle(db: &Bulkhead) {
    assert_eq!((db.in_flight(), db.queued()), (0, 0));
    assert!(db.try_acquire(db.limit()).is_ok());
}

#[test]
fn one_slot_is_a_lock_and_no_wake_up_is_lost() {
    model_with(1, || {
        // loom fails the test if two accesses to the cell are not ordered.
        let (db, cell) = (Bulkhead::new(1), Rc::new(UnsafeCell::new(())));
        assert_idle(&db);
        let threads = [true, true, false].map(|waits| {
            let (db, cell) = (db.clone(), cell.clone());
            spawn(move || {
                let permit = if waits {
                    Some(wait(&db, 1).unwrap())
                } else {
                    db.try_acquire(1).ok()
                };
                permit.inspect(|_| cell.with_mut(|_| ())).is_some()
            })
        });
        let admitted = threads
            .into_iter()
            .map(|thread| u64::from(thread.join().unwrap()))
            .sum::<u64>();
        assert_eq!(db.snapshot().admitted(), 1 + admitted);
        assert_idle(&db);
    });
}

#[test]
fn a_cancel_that_races_a_grant_passes_the_slots_on() {
    model(|| {
        let db = Bulkhead::new(2);
        let held = db.try_acquire(2).unwrap();
        let mut cancelled = Box::pin(db.acquire(2, Duration::MAX));
        assert!(
            cancelled
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        let threads = [spawn(move || drop(held)), spawn(move || drop(cancelled))];
        drop(wait(&db, 1).unwrap());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert_idle(&db);
    });
}

#[test]
#[ignore = "it takes seconds"]
fn a_resize_that_races_a_release_loses_no_slot_and_strands_no_waiter() {
    for limit in [1, 3] {
        model(move || {
            let db = Bulkhead::new(2);
            let (held, resized) = (db.try_acquire(1).unwrap(), db.clone());
            let threads = [
                spawn(move || drop(held)),
                spawn(move || resized.set_limit(limit)),
            ];
            assert!(wait(&db, 2).is_some() || limit < 2);
            threads
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
            assert_eq!(db.limit(), limit);
            assert_idle(&db);
        });
    }
}

#[test]
fn a_reader_never_causes_a_refusal() {
    model(|| {
        let db = Bulkhead::new(2);
        let (first, reader) = (db.clone(), db.clone());
        let threads = [
            spawn(move || drop(first.try_acquire(1).unwrap())),
            spawn(move || assert!(reader.in_flight() <= 2)),
        ];
        drop(db.try_acquire(1).unwrap());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert_idle(&db);
    });
}

#[test]
#[ignore = "it takes seconds, because it locks every shard"]
fn racing_callers_get_exactly_the_burst_whatever_a_reader_does() {
    model(|| {
        let rate = RateLimiter::new(Quota::per_hour(1).burst(3));
        rate.try_acquire(1).unwrap();
        let racer = rate.clone();
        let racer = spawn(move || [1, 1].map(|cost| racer.try_acquire(cost).is_ok()));
        assert!(rate.available() <= 2);
        let (own, [first, second]) = (rate.try_acquire(1).is_ok(), racer.join().unwrap());
        assert!(first && own != second);
        assert_eq!((rate.snapshot().admitted(), rate.available()), (3, 0));
    });
}

#[test]
#[ignore = "it takes seconds, because it locks every shard"]
fn a_caller_that_races_a_new_quota_is_judged_by_one_whole_quota() {
    model(|| {
        let rate = RateLimiter::new(Quota::per_hour(1).burst(9));
        rate.try_acquire(7).unwrap();
        let racer = rate.clone();
        let racer = spawn(move || racer.try_acquire(1).is_ok());
        rate.set_quota(Quota::new(1, Duration::from_secs(86_400)).burst(2));
        assert!(rate.try_acquire(1).is_ok() && racer.join().unwrap());
        assert_eq!(rate.available(), 0);
    });
}

#[test]
fn racing_callers_that_find_the_bucket_refilled_share_one_burst() {
    model(|| {
        let rate = RateLimiter::new(Quota::per_second(2));
        rate.try_acquire(2).unwrap();
        // Long enough to refill, and short enough for the fast path to stay open.
        sync::NOW.set(Duration::from_secs(2));
        let racer = rate.clone();
        let racer = spawn(move || [1, 1].map(|cost| racer.try_acquire(cost).is_ok()));
        let own = rate.try_acquire(1).is_ok();
        let admitted = racer
            .join()
            .unwrap()
            .into_iter()
            .chain([own])
            .filter(|&ok| ok)
            .count();
        assert_eq!(admitted, 2);
        assert_eq!(rate.available(), 0);
    });
}
