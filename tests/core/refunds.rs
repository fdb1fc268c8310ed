//! Giving back never creates tokens.

use fastrand::Rng;
use tokio::time::advance;
use tower::{Layer, Service};
use tower_weir::{Quota, RateLayer, RateLimiter};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_late_cancel_after_an_early_one_creates_no_token() {
    let rate = RateLimiter::new(Quota::per_second(1).burst(3));
    let [early, late] = [2, 2].map(|cost| rate.reserve(cost).unwrap());
    early.cancel();
    advance(secs(3)).await;
    rate.try_acquire(2).unwrap();
    late.cancel();
    assert_eq!(rate.available(), 1);
}

/// Every way to hold tokens and to give them back, in random order.
#[tokio::test(start_paused = true)]
async fn no_order_of_giving_back_passes_the_bound() {
    for seed in sample(100, 0..400) {
        let mut rng = Rng::with_seed(seed);
        let (burst, window) = (rng.u64(1..8), (seed % 3 == 0).then(|| rng.u64(8..20)));
        let extra = window.map_or(Quota::UNLIMITED, |count| Quota::sliding(count, ms(400)));
        let rate = RateLimiter::new(Quota::per_second(50).burst(burst).and(extra));
        let paced = RateLayer::from(rate.clone()).backpressure(ms(0));
        let (mut used, mut bookings, mut waiters, mut ready) = (vec![], vec![], vec![], vec![]);
        let mut now = 0;
        for _ in 0..150 {
            let cost = rng.u64(1..=burst);
            match rng.u8(..14) {
                0 | 1 => used.extend(rate.try_acquire(cost).ok().map(|()| (now, cost))),
                2 => waiters.push((cost, Box::pin(rate.acquire(cost, ms(rng.u64(..400)))))),
                3 | 4 => {
                    let booking = rate.reserve(cost).unwrap();
                    bookings.push((now + booking.delay().as_millis() as u64, cost, booking));
                }
                5 if !waiters.is_empty() => drop(waiters.remove(rng.usize(..waiters.len()))),
                6..=8 if !bookings.is_empty() => {
                    bookings.remove(rng.usize(..bookings.len())).2.cancel()
                }
                9 => {
                    let mut service = paced.layer(hello());
                    assert!(is_ready(&mut service));
                    ready.push((now, service));
                }
                10 | 11 if !ready.is_empty() => {
                    let (since, mut service) = ready.remove(rng.usize(..ready.len()));
                    // Readiness counts from when it was given, for 50 ms. Within that, only drop it.
                    if now > since + 50 && at_once(service.call(get("/"))).unwrap().status() == 200
                    {
                        used.push((now, 1));
                    }
                }
                12 if rng.u8(..4) == 0 => rate.pause(ms(20 * rng.u64(..5))),
                _ => {}
            }
            for step in 0..=rng.u8(..4) {
                if step > 0 {
                    advance(ms(20)).await;
                    now += 20;
                }
                waiters.retain_mut(|(cost, waiter)| {
                    poll_once(waiter)
                        .map(|got| used.extend(got.ok().map(|()| (now, *cost))))
                        .is_pending()
                });
            }
        }
        used.extend(bookings.iter().map(|booking| (booking.0, booking.1)));
        used.sort_unstable();
        for (first, &(start, _)) in used.iter().enumerate() {
            let mut total = 0;
            for &(end, cost) in &used[first..] {
                total += cost;
                let span = format_args!("seed {seed}: {total} from {start} to {end} ms");
                assert!(total <= burst + (end - start) / 20, "{span}");
                assert!(
                    end - start >= 400 || window.is_none_or(|count| total <= count),
                    "{span}"
                );
            }
        }
    }
}
