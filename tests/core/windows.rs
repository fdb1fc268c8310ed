//! Sliding windows, against an exact log.

use std::collections::VecDeque;

use fastrand::Rng;
use tokio::time::{Instant, advance};
use tower_weir::{Key, Quota, RateLimiter};

use crate::support::*;

const PERIOD: u64 = 10_000;

/// Every grant of the last period, with its time in milliseconds.
#[derive(Default)]
struct Log(VecDeque<(u64, u64)>);

impl Log {
    fn used(&mut self, now: u64) -> u64 {
        while self.0.front().is_some_and(|grant| grant.0 + PERIOD <= now) {
            self.0.pop_front();
        }
        self.0.iter().map(|grant| grant.1).sum()
    }
}

#[tokio::test(start_paused = true)]
async fn up_to_32_grants_it_is_the_exact_log_and_its_waits_are_true() {
    for seed in sample(30, 0..100) {
        let mut rng = Rng::with_seed(seed);
        let count = rng.u64(4..=32);
        let (rate, mut log, mut now) = (
            RateLimiter::new(Quota::sliding(count, ms(PERIOD))),
            Log::default(),
            0,
        );
        for _ in 0..300 {
            let cost = rng.u64(1..=4);
            let result = rate.for_key(Key::from(1)).try_acquire(cost);
            assert_eq!(result.is_ok(), log.used(now) + cost <= count, "seed {seed}");
            let step = match result {
                Ok(()) => {
                    log.0.push_back((now, cost));
                    rng.u64(..1500) >> rng.u8(..8)
                }
                Err(refusal) => {
                    let wait = refusal.retry_after().unwrap().as_millis() as u64;
                    assert!(
                        log.used(now + wait - 1) + cost > count
                            && log.used(now + wait) + cost <= count
                    );
                    wait
                }
            };
            advance(ms(step)).await;
            now += step;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn beyond_that_it_never_goes_over_and_admits_97_percent_of_the_exact_log() {
    for seed in sample(2, 0..24) {
        let mut rng = Rng::with_seed(seed);
        let (count, most_cost, demand) = (
            [40, 200, 1000][seed as usize % 3],
            rng.u64(1..4),
            [1.3, 3.0][seed as usize % 2],
        );
        let mean_gap = PERIOD as f64 * (most_cost + 1) as f64 / 2.0 / count as f64 / demand;
        let rate = RateLimiter::new(Quota::sliding(count, ms(PERIOD)));
        let (mut ours, mut exact, mut totals, mut now) =
            (Log::default(), Log::default(), [0, 0], 0);
        while now < 20 * PERIOD {
            let cost = rng.u64(1..=most_cost);
            if rate.try_acquire(cost).is_ok() {
                ours.0.push_back((now, cost));
                totals[0] += cost;
                assert!(ours.used(now) <= count, "seed {seed}");
            }
            if exact.used(now) + cost <= count {
                exact.0.push_back((now, cost));
                totals[1] += cost;
            }
            let step = (rng.f64() * 2.0 * mean_gap).round() as u64;
            advance(ms(step)).await;
            now += step;
        }
        assert!(totals[0] * 100 >= totals[1] * 97, "seed {seed}: {totals:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_as_the_window_frees_its_tokens() {
    let (rate, start) = (
        RateLimiter::new("2 in any 10s and 1/s".parse().unwrap()),
        Instant::now(),
    );
    let waiters = (0..5).map(async |_| {
        rate.acquire(1, FOREVER)
            .await
            .map(|()| start.elapsed().as_secs())
    });
    assert_eq!(
        futures::future::try_join_all(waiters).await.unwrap(),
        [0, 1, 10, 11, 20]
    );
}

#[tokio::test(start_paused = true)]
async fn a_window_keeps_what_is_used_through_changes_of_plan_and_settlements() {
    let rate = RateLimiter::new(Quota::UNLIMITED);
    let on = |plan: &str| {
        rate.for_key(Key::new("acme"))
            .with_plan(plan.parse().unwrap())
    };
    on("10 in any 1h").try_acquire(10).unwrap();
    assert_eq!(on("50 in any 1h").available(), 40);
    on("5/s").try_acquire(1).unwrap();
    assert!(
        on("10 in any 1h").try_acquire(1).is_err(),
        "a detour must not wipe the window"
    );

    on("10 in any 1h").settle(10, 14);
    assert_eq!(on("20 in any 1h").usage()[0].remaining(), 6);
    on("10 in any 1h").settle(14, 3);
    assert_eq!(on("10 in any 1h").available(), 7);
}

#[test]
fn the_text_is_read_as_people_type_it() {
    for text in [
        "90000 in any 60s",
        "90,000 requests IN ANY minute",
        " 90000  in any 1 min ",
    ] {
        assert_eq!(text.parse(), Ok(Quota::sliding(90_000, secs(60))), "{text}");
    }
    assert_eq!(Quota::sliding(5, secs(600)).to_string(), "5 in any 10min");
    assert_eq!("1000 per day".parse(), Ok(Quota::per_day(1000)));
    for (text, cause) in [
        ("5 in any 1s burst 2", "no burst"),
        ("9 per day in Europe/Berlin", "calendar"),
    ] {
        assert!(
            text.parse::<Quota>()
                .unwrap_err()
                .to_string()
                .contains(cause),
            "{text}"
        );
    }
}
