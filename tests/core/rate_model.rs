//! Seeded random use of a rate limiter, against a model that ticks once a millisecond.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::Poll;

use fastrand::Rng;
use tokio::time::advance;
use tower_weir::{Key, Quota, RateLimiter, Rejection};

use crate::support::*;

type Acquire = Pin<Box<dyn Future<Output = Result<(), Rejection>>>>;

/// Thousandths of a token. Rates divide 1,000 a second, so every due time is a whole millisecond.
struct Model {
    balance: i64,
    rate: i64,
    burst: i64,
    /// Id, cost and deadline.
    line: VecDeque<(u32, i64, i64)>,
    decided: Vec<(u32, bool)>,
    now: i64,
}

impl Model {
    fn wait_for(&self, ahead: i64, cost: i64) -> Option<i64> {
        (cost <= self.burst)
            .then(|| ((ahead + cost - self.balance).max(0) + self.rate - 1) / self.rate)
    }

    fn newcomer_wait(&self, cost: i64) -> Option<i64> {
        self.wait_for(self.line.iter().map(|waiter| waiter.1).sum(), cost)
    }

    fn serve(&mut self) {
        let mut ahead = 0;
        for (id, cost, deadline) in std::mem::take(&mut self.line) {
            match self
                .wait_for(ahead, cost)
                .filter(|wait| self.now + wait <= deadline)
            {
                None => self.decided.push((id, false)),
                Some(0) => {
                    self.balance -= cost;
                    self.decided.push((id, true));
                }
                Some(_) => {
                    ahead += cost;
                    self.line.push_back((id, cost, deadline));
                }
            }
        }
    }

    fn tick(&mut self) {
        self.now += 1;
        self.balance += self.rate;
        self.serve();
        self.balance = self.balance.min(self.burst);
    }
}

fn random_quota(rng: &mut Rng) -> (i64, i64) {
    ([50, 100, 250, 1000][rng.usize(..4)], rng.i64(1..8))
}

#[tokio::test(start_paused = true)]
async fn waiters_bookings_cancellations_and_changes_agree_with_the_model() {
    for seed in sample(50, 0..150) {
        let mut rng = Rng::with_seed(seed);
        let (count, burst) = random_quota(&mut rng);
        let rate = RateLimiter::new(Quota::per_second(count as u64).burst(burst as u64));
        let mut model = Model {
            balance: burst * 1000,
            rate: count,
            burst: burst * 1000,
            line: VecDeque::new(),
            decided: Vec::new(),
            now: 0,
        };
        let mut waiters: Vec<(u32, Acquire)> = Vec::new();
        for id in 0..300 {
            let cost = rng.i64(1..5);
            let wait = model.newcomer_wait(cost * 1000);
            match rng.u8(..12) {
                0 | 1 => {
                    assert_eq!(
                        rate.try_acquire(cost as u64).is_ok(),
                        wait == Some(0),
                        "seed {seed}"
                    );
                    model.balance -= if wait == Some(0) { cost * 1000 } else { 0 };
                }
                2..=5 => {
                    let max = rng.i64(0..200);
                    model.line.push_back((id, cost * 1000, model.now + max));
                    waiters.push((id, Box::pin(rate.acquire(cost as u64, ms(max as u64)))));
                }
                6 if !waiters.is_empty() => {
                    let (left, _) = waiters.remove(rng.usize(..waiters.len()));
                    model.line.retain(|waiter| waiter.0 != left);
                }
                7 => {
                    let booking = rate.reserve(cost as u64).ok();
                    let delay = booking
                        .as_ref()
                        .map(|booking| booking.delay().as_nanos().div_ceil(1_000_000) as i64);
                    assert_eq!(delay, wait, "seed {seed}");
                    match booking {
                        Some(_) if model.line.is_empty() && rng.bool() => {
                            model.balance -= cost * 1000
                        }
                        Some(booking) => booking.cancel(),
                        None => {}
                    }
                }
                8 => {
                    let (count, burst) = random_quota(&mut rng);
                    rate.set_quota(Quota::per_second(count as u64).burst(burst as u64));
                    (model.rate, model.burst, model.balance) =
                        (count, burst * 1000, model.balance.min(burst * 1000));
                }
                _ => {
                    let span = rng.u64(..30);
                    advance(ms(span)).await;
                    (0..span).for_each(|_| model.tick());
                }
            }
            model.serve();
            let mut decided = Vec::new();
            waiters.retain_mut(|(id, acquire)| match poll_once(acquire) {
                Poll::Ready(result) => {
                    decided.push((*id, result.is_ok()));
                    false
                }
                Poll::Pending => true,
            });
            model.decided.sort_unstable();
            assert_eq!(decided, std::mem::take(&mut model.decided), "seed {seed}");
            let owed: i64 = model.line.iter().map(|waiter| waiter.1).sum();
            assert_eq!(
                rate.available() as i64,
                (model.balance - owed).max(0) / 1000,
                "seed {seed}"
            );
        }
    }
}

/// Whatever is booked and cancelled, in any order, no span holds more than each quota allows.
#[tokio::test(start_paused = true)]
async fn no_mix_of_verbs_passes_the_bound() {
    for seed in sample(100, 0..300) {
        let mut rng = Rng::with_seed(seed);
        let rates = [(100, rng.u64(1..12)), (50, rng.u64(10..40))];
        let rates = &rates[..rng.usize(1..=2)];
        let quota = rates.iter().fold(Quota::UNLIMITED, |all, &(count, burst)| {
            all.and(Quota::per_second(count).burst(burst))
        });
        let limiter = RateLimiter::new(quota);
        let rate = limiter.for_key(Key::new("k"));
        let (mut grants, mut bookings, mut waiters) =
            (Vec::new(), Vec::new(), Vec::<(u64, Acquire)>::new());
        let mut now = 0;
        for _ in 0..200 {
            let cost = rng.u64(1..=rates[0].1);
            match rng.u8(..10) {
                0 => grants.extend(rate.try_acquire(cost).ok().map(|()| (now, cost))),
                1 => waiters.push((cost, Box::pin(rate.acquire(cost, ms(rng.u64(..900)))))),
                2 | 3 => bookings.extend(
                    rate.reserve(cost)
                        .map(|booking| (now + booking.delay().as_millis() as u64, cost, booking)),
                ),
                4 if !waiters.is_empty() => drop(waiters.remove(rng.usize(..waiters.len()))),
                5 | 6 if !bookings.is_empty() => {
                    bookings.remove(rng.usize(..bookings.len())).2.cancel()
                }
                _ => {}
            }
            for step in 0..=rng.u8(..3) {
                if step > 0 {
                    advance(ms(10)).await;
                    now += 10;
                }
                waiters.retain_mut(|(cost, acquire)| {
                    poll_once(acquire)
                        .map(|result| grants.extend(result.ok().map(|()| (now, *cost))))
                        .is_pending()
                });
            }
        }
        grants.extend(bookings.iter().map(|booking| (booking.0, booking.1)));
        grants.sort_unstable();
        for (first, &(start, _)) in grants.iter().enumerate() {
            let mut total = 0;
            for &(end, cost) in &grants[first..] {
                total += cost;
                let within = |&(count, burst): &(u64, u64)| {
                    total * 1000 <= burst * 1000 + count * (end - start)
                };
                assert!(
                    rates.iter().all(within),
                    "seed {seed}: {total} from {start} to {end} ms under {quota}"
                );
            }
        }
    }
}
