//! Long runs of requests with nothing in between, which a limiter decides without its lock.

use std::time::Duration;

use fastrand::Rng;
use tokio::runtime::{Builder, Runtime};
use tokio::time::advance;
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

/// A token is `period` units, and a nanosecond earns `count`.
struct Model {
    count: u128,
    period: u128,
    burst: u128,
    balance: u128,
}

impl Model {
    fn pass(&mut self, nanos: u64) {
        self.balance = (self.balance + self.count * nanos as u128).min(self.burst * self.period);
    }

    fn take(&mut self, cost: u64) -> Result<(), Option<Duration>> {
        let units = cost as u128 * self.period;
        if cost as u128 > self.burst {
            return Err(None);
        } else if units > self.balance {
            let wait = (units - self.balance).div_ceil(self.count);
            return Err(Some(Duration::from_nanos(wait as u64)));
        }
        self.balance -= units;
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn every_answer_and_every_wait_is_exact_to_the_nanosecond() {
    for seed in sample(60, 0..200) {
        let mut rng = Rng::with_seed(seed);
        let mut any_size = |bits: u32| rng.u64(..1u64 << bits) >> rng.u32(..bits);
        let (count, period, burst) = (any_size(30) + 1, any_size(46) + 1, any_size(22) + 1);
        let rate = RateLimiter::new(Quota::new(count, Duration::from_nanos(period)).burst(burst));
        let [count, period, burst] = [count, period, burst].map(u128::from);
        let mut model = Model {
            count,
            period,
            burst,
            balance: burst * period,
        };
        let (mut admitted, mut wait) = (0, Duration::ZERO);
        for step in 0..300 {
            let cost = match rng.u8(..8) {
                0 => rng.u64(1..=burst as u64 + 1),
                1 => rng.u64(65_530..65_540),
                _ => rng.u64(1..4),
            };
            let expected = model.take(cost);
            for result in [
                rate.try_acquire(cost),
                rate.for_key(Key::new("k")).try_acquire(cost),
            ] {
                assert_eq!(
                    result.map_err(|e| e.retry_after()),
                    expected,
                    "{seed}, {step}"
                );
            }
            admitted += 2 * u64::from(expected.is_ok());
            wait = expected.err().flatten().unwrap_or(wait).min(secs(1000));
            let until_full = ((burst * period - model.balance) / count).min(1 << 40) as u64;
            let nanos = match rng.u8(..12) {
                0 => (wait.as_nanos() as u64).saturating_sub(rng.u64(..2)),
                1 => until_full + rng.u64(..2),
                2 => rng.u64(..1 << 34) >> rng.u32(..34),
                3 => (1 << 32) - rng.u64(..3),
                _ => 0,
            };
            advance(Duration::from_nanos(nanos)).await;
            model.pass(nanos);
        }
        assert_eq!(rate.available() as u128, model.balance / period, "{seed}");
        assert_eq!(rate.snapshot().admitted(), admitted, "{seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_thousands_in_a_row_are_all_charged_and_counted() {
    let rate = RateLimiter::new(Quota::per_hour(1).burst(200_000));
    assert_eq!(
        std::iter::from_fn(|| rate.try_acquire(1).ok()).count(),
        200_000
    );
    assert_eq!(
        (rate.snapshot().admitted(), rate.snapshot().refused()),
        (200_000, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn headers_say_the_same_with_a_key_and_without() {
    let layer = || RateLayer::new(Quota::new(7, secs(20)).burst(4)).rate_limit_headers();
    let (plain, keyed) = (
        layer().layer(hello()),
        layer().key(|_| Some(Key::new("k"))).layer(hello()),
    );
    let mut rng = Rng::with_seed(1);
    for _ in 0..500 {
        let (plain, keyed) = (send(&plain, get("/")).await, send(&keyed, get("/")).await);
        assert_eq!(
            (plain.status(), plain.headers()),
            (keyed.status(), keyed.headers())
        );
        advance(ms(rng.u64(..16_000) >> rng.u8(..8))).await;
    }
}

/// Each paused runtime has a clock of its own, as two cores do.
fn clock(ahead: Duration) -> Runtime {
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(advance(secs(10) + ahead));
    runtime
}

#[test]
fn clocks_that_differ_neither_mint_tokens_nor_refuse_within_the_burst() {
    // The clock that is ahead finds the bucket full, and the other then sees its tokens too.
    for skew in [ms(1500), ms(3500), secs(60)] {
        let (behind, ahead) = (clock(Duration::ZERO), clock(skew));
        // Outside paused time, a release build may choose the fast clock.
        let rate = behind.block_on(async { RateLimiter::new(Quota::per_second(1).burst(5)) });
        let passes = |clock: &Runtime| clock.block_on(async { rate.try_acquire(1).is_ok() });
        assert!(passes(&behind));
        let in_turn = [&ahead, &behind, &behind, &ahead, &behind, &behind, &ahead];
        assert_eq!(
            in_turn.map(passes),
            [true, true, true, true, true, false, false]
        );
    }
}
