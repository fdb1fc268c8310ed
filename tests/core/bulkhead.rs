use std::task::Poll;

use futures::future::join_all;
use tokio::time::Instant;
use tower_weir::{Bulkhead, Reason};

use crate::support::*;

#[test]
fn costs_add_up_to_the_limit_without_a_runtime() {
    for limit in [5, u64::from(u32::MAX) - 1, u64::from(u32::MAX), u64::MAX] {
        let db = Bulkhead::new(limit);
        let (most, rest) = (
            db.try_acquire(limit - 2).unwrap(),
            at_once(db.acquire(2, secs(1))).unwrap(),
        );
        let rejection = db.try_acquire(1).unwrap_err();
        assert_eq!(
            (rejection.reason(), rejection.retry_after()),
            (Reason::Full, Some(secs(1)))
        );
        assert_eq!(db.try_acquire(limit).unwrap_err().reason(), Reason::Full);
        drop((db.try_acquire(0).unwrap(), most));
        assert_eq!(db.in_flight(), 2);
        drop(rest);
        assert_eq!(
            (
                db.in_flight(),
                db.snapshot().admitted(),
                db.snapshot().refused()
            ),
            (0, 2, 2)
        );
    }
}

#[test]
fn what_can_never_fit_is_refused_at_once() {
    for (limit, cost) in [(0, 1), (3, 4)] {
        let db = Bulkhead::new(limit);
        for rejection in [
            at_once(db.acquire(cost, FOREVER)).unwrap_err(),
            db.try_acquire(cost).unwrap_err(),
        ] {
            assert_eq!(
                (rejection.reason(), rejection.retry_after()),
                (Reason::TooCostly, None)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_that_time_out_take_no_slots_with_them() {
    let (db, start) = (Bulkhead::new(8), Instant::now());
    let held = db.try_acquire(8).unwrap();
    for result in join_all((0..8).map(|_| db.acquire(1, ms(100)))).await {
        assert_eq!(result.unwrap_err().reason(), Reason::TimedOut);
    }
    assert_eq!((start.elapsed(), db.queued()), (ms(100), 0));
    drop(held);
    assert!(db.try_acquire(8).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_asks_again_goes_behind_the_waiter() {
    let db = Bulkhead::new(1);
    let held = db.try_acquire(1).unwrap();
    let waiter = queued(db.acquire(1, FOREVER));
    drop(held);
    assert!(db.try_acquire(1).is_err());
    assert!(at_once(waiter).is_ok());
}

#[tokio::test(start_paused = true)]
async fn room_for_three_wakes_three() {
    for by_raising in [false, true] {
        let db = Bulkhead::new(3);
        let mut held = db.try_acquire(3).ok();
        let waiters = [(); 3].map(|()| tokio::spawn(db.acquire(1, secs(1))));
        tokio::task::yield_now().await;
        let start = Instant::now();
        if by_raising {
            db.set_limit(6)
        } else {
            drop(held.take())
        }
        assert!(join_all(waiters).await.iter().flatten().all(Result::is_ok));
        assert!(start.elapsed().is_zero());
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_a_heavy_waiter_admits_the_light_one_behind_it() {
    let db = Bulkhead::new(4);
    let _held = db.try_acquire(2).unwrap();
    let (heavy, light) = (
        queued(db.acquire(4, FOREVER)),
        queued(db.acquire(1, FOREVER)),
    );
    assert!(db.try_acquire(1).is_err());
    drop(heavy);
    assert_eq!((db.in_flight(), db.queued()), (3, 0));
    drop(light);
    assert_eq!(db.in_flight(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_leaves_just_as_its_slot_comes_is_not_counted() {
    let db = Bulkhead::new(1);
    let held = db.try_acquire(1).unwrap();
    let waiter = queued(db.acquire(1, FOREVER));
    drop(held);
    drop(waiter);
    assert_eq!((db.snapshot().admitted(), db.in_flight()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_drained_just_as_its_slot_comes_counts_only_as_refused() {
    let db = Bulkhead::new(1);
    let held = db.try_acquire(1).unwrap();
    let waiter = queued(db.acquire(1, FOREVER));
    drop(held);
    drop(db.drain());
    assert_eq!(at_once(waiter).unwrap_err().reason(), Reason::Draining);
    assert_eq!(
        (
            db.snapshot().admitted(),
            db.snapshot().refused(),
            db.in_flight()
        ),
        (1, 1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_lower_limit_lets_work_finish_and_refuses_waiters_that_cannot_fit() {
    let db = Bulkhead::new(4);
    let mut held: Vec<_> = (0..4).map(|_| db.try_acquire(1).unwrap()).collect();
    let (heavy, mut light) = (
        queued(db.acquire(3, FOREVER)),
        queued(db.acquire(2, FOREVER)),
    );
    db.set_limit(2);
    assert_eq!(
        (at_once(heavy).unwrap_err().reason(), db.in_flight()),
        (Reason::TooCostly, 4)
    );
    held.truncate(1);
    assert!(poll_once(&mut light).is_pending());
    held.clear();
    assert!(matches!(poll_once(&mut light), Poll::Ready(Ok(_))));
}

#[tokio::test(start_paused = true)]
async fn a_spent_task_budget_refuses_nothing() {
    let db = Bulkhead::new(1);
    for _ in 0..1000 {
        _ = poll_once(&mut Box::pin(tokio::task::coop::consume_budget()));
        let held = at_once(db.acquire(1, ms(1))).unwrap();
        let waiter = queued(db.acquire(1, ms(1)));
        drop(held);
        drop(at_once(waiter).unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_years_is_not_cut_short() {
    let (db, start, years) = (
        Bulkhead::new(1),
        tokio::time::Instant::now(),
        secs(600_000_000),
    );
    let _held = db.try_acquire(1).unwrap();
    assert!(db.acquire(1, years).await.is_err() && start.elapsed() >= years);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_and_debug_output_show_the_present_state() {
    let db = Bulkhead::new(3).named("db");
    let permit = db.try_acquire(2).unwrap();
    let _waiter = queued(db.acquire(2, FOREVER));
    let state = db.snapshot();
    assert_eq!(
        (state.limit(), state.in_flight(), state.queued()),
        (3, 2, 1)
    );
    assert_eq!(format!("{permit:?}"), "Permit { cost: 2 }");
    assert!(format!("{db:?}").contains("limit: 3, in_flight: 2"));
}
