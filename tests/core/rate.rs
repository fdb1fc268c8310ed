use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, advance, sleep, timeout};
use tower_weir::{Key, Quota, RateLimiter, Reason};

use crate::support::*;

pub fn emptied(quota: Quota) -> RateLimiter {
    let rate = RateLimiter::new(quota);
    rate.try_acquire(rate.available()).unwrap();
    rate
}

fn drain(rate: &RateLimiter) -> u64 {
    std::iter::from_fn(|| rate.try_acquire(1).ok()).count() as u64
}

/// Spawns a waiter, which returns how many milliseconds it waited.
pub async fn waiter(
    rate: &RateLimiter,
    cost: u64,
    max: Duration,
) -> tokio::task::JoinHandle<Result<u128, Reason>> {
    let (start, acquire) = (Instant::now(), rate.acquire(cost, max));
    let task = tokio::spawn(async move {
        acquire
            .await
            .map(|()| start.elapsed().as_millis())
            .map_err(|e| e.reason())
    });
    tokio::task::yield_now().await;
    task
}

#[test]
fn calls_that_do_not_wait_need_no_runtime() {
    let rate = RateLimiter::new(Quota::per_hour(3));
    rate.try_acquire(1).unwrap();
    at_once(rate.acquire(1, secs(1))).unwrap();
    assert_eq!(rate.reserve(1).unwrap().delay(), Duration::ZERO);
    assert_eq!(
        at_once(rate.acquire(1, secs(1))).unwrap_err().reason(),
        Reason::RateLimited
    );
}

#[tokio::test(start_paused = true)]
async fn no_window_edge_lets_more_than_the_rate_and_the_burst_through() {
    let rate = RateLimiter::new(Quota::per_second(100).burst(10));
    advance(ms(990)).await;
    let mut granted = drain(&rate);
    for _ in 0..1000 {
        advance(ms(1)).await;
        granted += drain(&rate);
    }
    assert_eq!(granted, 110);
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_exact_from_one_a_month_to_a_billion_a_second() {
    let month = secs(30 * 86_400);
    for (count, period) in [
        (1, month),
        (7, secs(86_400)),
        (333, secs(1)),
        (999_999_937, secs(1)),
    ] {
        let (rate, mut granted) = (emptied(Quota::new(count, period).burst(count + 1)), 0);
        for _ in 0..1000 {
            advance(period / 10).await;
            let available = rate.available();
            rate.try_acquire(available).unwrap();
            granted += available;
        }
        assert_eq!(granted, count * 100);
    }
}

#[tokio::test(start_paused = true)]
async fn no_cost_rounds_down_to_nothing() {
    assert_eq!(
        drain(&RateLimiter::new(Quota::per_second(2_000_000_000).burst(1))),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn extreme_values_overflow_nothing() {
    let sizes = [0, 1, 1 << 32, u64::MAX];
    let quotas = sizes.into_iter().flat_map(|count| {
        let periods = [Duration::from_nanos(1), secs(1), FOREVER];
        periods.into_iter().flat_map(move |period| {
            sizes.map(|burst| (Quota::new(count, period).burst(burst), burst))
        })
    });
    let limiters: Vec<_> = quotas
        .clone()
        .map(|(quota, _)| RateLimiter::new(quota))
        .collect();
    for _ in 0..3 {
        for (rate, (next, burst)) in limiters.iter().zip(quotas.clone().cycle().skip(7)) {
            for cost in sizes {
                _ = (
                    rate.try_acquire(cost),
                    rate.reserve(cost),
                    rate.for_key(Key::new("k")).reserve(cost),
                );
                rate.reserve(cost)
                    .into_iter()
                    .for_each(|booking| booking.cancel());
                _ = poll_once(&mut Box::pin(rate.acquire(cost, FOREVER)));
                (0..5).for_each(|_| rate.for_key(Key::new("k")).settle(0, cost));
            }
            rate.set_quota(next);
            assert!(rate.available() <= burst && rate.for_key(Key::new("k")).available() <= burst);
        }
        advance(secs(200 * 365 * 86_400)).await;
    }
}

#[test]
fn a_backward_clock_step_neither_mints_tokens_nor_loses_them() {
    // Each paused runtime has a clock of its own, as two racing threads or two cores do.
    let at = |seconds| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(advance(secs(seconds)));
        runtime
    };
    let rate = RateLimiter::new(Quota::new(1, secs(100)).burst(2));
    let (early, late) = (at(400), at(500));
    for key in [None, Some(Key::new("k"))] {
        let passes = |clock: &tokio::runtime::Runtime| {
            let _entered = clock.enter();
            key.map_or_else(
                || rate.try_acquire(1),
                |key| rate.for_key(key).try_acquire(1),
            )
            .is_ok()
        };
        assert_eq!(
            [&late, &early, &early, &late].map(passes),
            [true, true, false, false]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn zero_means_nothing_and_never_unlimited() {
    let once = RateLimiter::new(Quota::per_second(0).burst(2));
    assert_eq!(drain(&once), 2);
    assert_eq!(
        once.try_acquire(1).unwrap_err().reason(),
        Reason::RateLimited
    );
    advance(secs(1_000_000)).await;
    for rate in [
        once,
        RateLimiter::new(Quota::per_second(0)),
        RateLimiter::new(Quota::per_second(5).burst(0)),
    ] {
        assert_eq!(
            at_once(rate.acquire(1, FOREVER)).unwrap_err().retry_after(),
            None
        );
        assert!(rate.reserve(1).is_err() && rate.try_acquire(0).is_ok());
    }
    let unlimited = RateLimiter::new(Quota::UNLIMITED);
    assert!(unlimited.try_acquire(u64::MAX).is_ok() && unlimited.available() == u64::MAX);
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_the_burst_is_refused_at_once_and_for_good() {
    let rate = RateLimiter::new(Quota::per_second(3));
    let rejection = at_once(rate.acquire(4, FOREVER)).unwrap_err();
    assert_eq!(
        (
            rejection.reason(),
            rejection.retry_after(),
            rate.available()
        ),
        (Reason::TooCostly, None, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn callers_whose_tokens_would_come_too_late_cost_nothing() {
    let rate = emptied(Quota::per_second(1));
    for _ in 0..1000 {
        assert_eq!(
            at_once(rate.acquire(1, ms(100))).unwrap_err().retry_after(),
            Some(secs(1))
        );
    }
    assert_eq!(waiter(&rate, 1, secs(1)).await.await.unwrap(), Ok(1000));
}

#[tokio::test(start_paused = true)]
async fn impatient_callers_do_not_waste_the_rate() {
    let (rate, mut callers) = (RateLimiter::new(Quota::per_second(10)), Vec::new());
    for _ in 0..1200 {
        callers.push(tokio::spawn(timeout(secs(1), rate.acquire(1, secs(5)))));
        sleep(ms(50)).await;
    }
    let served = join_all(callers)
        .await
        .into_iter()
        .filter(|result| matches!(result, Ok(Ok(Ok(())))))
        .count();
    assert!((600..=620).contains(&served), "{served}");
}

#[tokio::test(start_paused = true)]
async fn a_heavy_waiter_is_not_passed() {
    let rate = emptied(Quota::per_second(10));
    let (heavy, light) = (
        waiter(&rate, 10, FOREVER).await,
        waiter(&rate, 1, FOREVER).await,
    );
    sleep(ms(500)).await;
    assert_eq!(
        rate.try_acquire(1).unwrap_err().retry_after(),
        Some(ms(700))
    );
    assert_eq!((rate.available(), rate.snapshot().queued()), (0, 2));
    assert_eq!(
        (heavy.await.unwrap(), light.await.unwrap()),
        (Ok(1000), Ok(1100))
    );
}

#[tokio::test(start_paused = true)]
async fn when_a_waiter_leaves_those_behind_it_move_up() {
    let rate = emptied(Quota::per_second(10));
    let heavy = queued(rate.acquire(10, FOREVER));
    let first = waiter(&rate, 3, FOREVER).await;
    let middle = queued(rate.acquire(5, FOREVER));
    let last = waiter(&rate, 1, FOREVER).await;
    drop((middle, heavy));
    let newcomer = waiter(&rate, 1, ms(500)).await;
    assert_eq!(
        join_all([first, last, newcomer])
            .await
            .into_iter()
            .flatten()
            .collect::<Vec<_>>(),
        [Ok(300), Ok(400), Ok(500)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_dropped_after_its_turn_gives_its_tokens_back() {
    let rate = emptied(Quota::per_second(10));
    let unseen = queued(rate.acquire(4, FOREVER));
    advance(ms(600)).await;
    assert_eq!(rate.available(), 2);
    drop(unseen);
    assert_eq!(rate.available(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_never_polled_again_holds_nobody_up() {
    let rate = emptied(Quota::per_second(10).burst(1));
    let _stuck = queued(rate.acquire(1, FOREVER));
    assert_eq!(waiter(&rate, 1, FOREVER).await.await.unwrap(), Ok(200));
}

#[tokio::test(start_paused = true)]
async fn waiters_get_the_whole_rate_above_the_timer_tick_with_few_wake_ups() {
    let (rate, polls, start) = (
        emptied(Quota::per_second(30_000).burst(1)),
        Arc::new(AtomicUsize::new(0)),
        Instant::now(),
    );
    let tasks = (0..3000).map(|_| {
        let (mut acquire, polls) = (Box::pin(rate.acquire(1, FOREVER)), polls.clone());
        tokio::spawn(std::future::poll_fn(move |cx| {
            polls.fetch_add(1, SeqCst);
            acquire.as_mut().poll(cx)
        }))
    });
    assert!(
        join_all(tasks)
            .await
            .into_iter()
            .all(|result| result.unwrap().is_ok())
    );
    assert_eq!(start.elapsed(), ms(100));
    assert!(polls.load(SeqCst) <= 3 * 3000, "{polls:?}");
}

#[tokio::test(start_paused = true)]
async fn raising_the_quota_serves_a_waiter_ahead_of_newcomers() {
    let rate = emptied(Quota::per_minute(1));
    let waiting = waiter(&rate, 1, FOREVER).await;
    rate.set_quota(Quota::per_second(100));
    assert_eq!(rate.try_acquire(1).unwrap_err().retry_after(), Some(ms(20)));
    assert_eq!(waiting.await.unwrap(), Ok(10));
}

#[tokio::test(start_paused = true)]
async fn lowering_the_quota_refuses_the_waiters_that_no_longer_fit() {
    let rate = emptied(Quota::per_second(10));
    let waiters = [
        waiter(&rate, 1, secs(2)).await,
        waiter(&rate, 5, FOREVER).await,
        waiter(&rate, 2, secs(2)).await,
        waiter(&rate, 1, secs(2)).await,
    ];
    rate.set_quota(Quota::per_second(1).burst(2));
    tokio::task::yield_now().await;
    assert_eq!(rate.snapshot().queued(), 2);
    let results: Vec<_> = join_all(waiters).await.into_iter().flatten().collect();
    assert_eq!(
        results,
        [
            Ok(1000),
            Err(Reason::TooCostly),
            Err(Reason::RateLimited),
            Ok(2000)
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_quota_keeps_the_balance_capped_at_its_burst() {
    let rate = emptied(Quota::per_second(10));
    for i in 0..100 {
        rate.set_quota([Quota::per_minute(7000), Quota::per_second(10)][i % 2]);
        assert_eq!(drain(&rate), 0);
    }
    advance(ms(700)).await;
    for (quota, balance) in [
        (Quota::per_hour(50), 7),
        (Quota::per_hour(3), 3),
        (Quota::UNLIMITED, u64::MAX),
        (Quota::per_hour(9), 9),
    ] {
        rate.set_quota(quota);
        assert_eq!((rate.available(), rate.quota()), (balance, quota));
    }
}

#[tokio::test(start_paused = true)]
async fn reservations_run_the_bucket_into_debt() {
    let rate = RateLimiter::new(Quota::per_second(5));
    assert_eq!(rate.reserve(5).unwrap().delay(), Duration::ZERO);
    let second = rate.reserve(5).unwrap();
    assert_eq!(
        (
            rate.available(),
            rate.try_acquire(1).unwrap_err().retry_after()
        ),
        (0, Some(ms(1200)))
    );
    advance(ms(400)).await;
    assert_eq!(second.delay(), ms(600));
}

#[tokio::test(start_paused = true)]
async fn cancelling_returns_what_later_bookings_do_not_rest_on() {
    let next = |rate: &RateLimiter| rate.try_acquire(1).unwrap_err().retry_after().unwrap();
    let rate = emptied(Quota::per_second(10));
    let (first, second) = (rate.reserve(5).unwrap(), rate.reserve(2).unwrap());
    first.cancel();
    assert_eq!((second.delay(), next(&rate)), (ms(700), ms(500)));

    let rate = emptied(Quota::per_second(10));
    let (first, second) = (rate.reserve(5).unwrap(), rate.reserve(2).unwrap());
    second.cancel();
    first.cancel();
    assert_eq!(next(&rate), ms(100));
}

#[tokio::test(start_paused = true)]
async fn cancelling_long_afterwards_mints_nothing() {
    let rate = RateLimiter::new(Quota::per_second(10));
    let booking = rate.reserve(10).unwrap();
    advance(secs(5)).await;
    assert_eq!(drain(&rate), 10);
    booking.cancel();
    assert_eq!(rate.available(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_reservation_neither_delays_earlier_waiters_nor_moves_up() {
    let rate = emptied(Quota::per_second(10).burst(1));
    let leaver = queued(rate.acquire(1, FOREVER));
    let stayer = waiter(&rate, 1, FOREVER).await;
    let (kept, cancelled) = (rate.reserve(1).unwrap(), rate.reserve(1).unwrap());
    let last = waiter(&rate, 1, FOREVER).await;
    drop(leaver);
    cancelled.cancel();
    assert_eq!(kept.delay(), ms(300));
    assert_eq!(
        (stayer.await.unwrap(), last.await.unwrap()),
        (Ok(100), Ok(400))
    );
}

#[tokio::test(start_paused = true)]
async fn a_further_charge_delays_the_line_and_refuses_who_cannot_wait() {
    let rate = emptied(Quota::per_second(10));
    let waiters = [
        waiter(&rate, 1, FOREVER).await,
        waiter(&rate, 1, ms(500)).await,
        waiter(&rate, 1, FOREVER).await,
    ];
    rate.settle(0, 10);
    let results: Vec<_> = join_all(waiters).await.into_iter().flatten().collect();
    assert_eq!(results, [Ok(1100), Err(Reason::RateLimited), Ok(1200)]);
}

/// With the `quanta` feature, a release build runs this on the cycle counter.
#[test]
fn the_real_clock_keeps_the_rate_across_threads() {
    let rate = RateLimiter::new(Quota::per_second(1000).burst(2000));
    let start = std::time::Instant::now();
    let granted: u64 = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| {
            scope.spawn(|| {
                (0..500).for_each(|_| rate.try_acquire(1).expect("it is within the burst"));
                500
            })
        });
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    std::thread::sleep(ms(50));
    let granted = granted + drain(&rate);
    assert!(
        (2045..=2002 + start.elapsed().as_millis() as u64).contains(&granted),
        "{granted}"
    );
}

#[test]
fn a_snapshot_shows_the_smallest_burst_and_counts_no_free_request() {
    let rate = RateLimiter::new(Quota::per_hour(50).and(Quota::per_minute(9).burst(7)));
    assert_eq!(rate.snapshot().limit(), 7);
    rate.set_quota(Quota::per_hour(1));
    assert_eq!(
        [0, 1, 0, 1].map(|cost| rate.try_acquire(cost).is_ok()),
        [true, true, true, false]
    );
    assert_eq!(
        (rate.snapshot().admitted(), rate.snapshot().refused()),
        (1, 1)
    );
    assert!(format!("{rate:?}").contains("1/h"));
}
