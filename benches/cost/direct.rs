//! The limiters without tower, against governor.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use tower_weir::{Key, Quota, RateLimiter};

use crate::common::{PLENTY, plenty_for_governor};
use crate::{Case, Contender, floor, is_chosen};

const CHECKS: u64 = 50_000;

/// Each check gets a new number, and must pass.
fn checks<'a>(threads: usize, check: impl Fn(u64) -> bool + Sync + 'a) -> Contender<'a> {
    let mut next = 0;
    Box::new(move || {
        let (numbers, together) = (next..next + CHECKS, Barrier::new(threads));
        next = numbers.end;
        let run = || {
            together.wait();
            let start = Instant::now();
            numbers.clone().for_each(|n| assert!(check(black_box(n))));
            start.elapsed()
        };
        let slowest = std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(run)).collect();
            [run()].into_iter().chain(others.into_iter().map(|thread| thread.join().unwrap())).max()
        });
        slowest.unwrap().as_nanos() as f64 / CHECKS as f64
    })
}

pub fn run() {
    let (fast, default) = (
        RateLimiter::with_fast_clock as fn(Quota) -> RateLimiter,
        RateLimiter::new as fn(Quota) -> RateLimiter,
    );
    let counter = quanta::Clock::new();
    let rows = [
        ("direct check, fast clock", "1.1", fast, 1),
        ("direct check, fast clock, two threads", "1.1", fast, 2),
        ("direct check", "", default, 1),
    ];
    for (name, target, new, threads) in rows {
        let (ours, peer, word) =
            (new(PLENTY), governor::RateLimiter::direct(plenty_for_governor()), AtomicU64::new(0));
        let least =
            checks(threads, |_| floor::check(&word, counter.delta_as_nanos(0, counter.raw())));
        let (ours, peer) = (
            checks(threads, |_| ours.try_acquire(1).is_ok()),
            checks(threads, |_| peer.check().is_ok()),
        );
        Case { name, target, ours, peer, floor: (!target.is_empty()).then_some(least), bare: None }
            .run();
    }

    let keyed = |quota: Quota| {
        let rate = RateLimiter::new(quota);
        checks(1, move |n| rate.for_key(Key::from(n % 1000)).try_acquire(1).is_ok())
    };
    let ours = keyed(Quota::sliding(1_000_000_000, Duration::from_secs(60)));
    let peer = keyed(Quota::per_minute(1).burst(1_000_000_000));
    let name = "keyed check of a sliding window, against a bucket";
    Case { name, target: "0.5", ours, peer, floor: None, bare: None }.run();

    // So slow a refill that every key stays in memory, in both limiters.
    let (period, burst) = (Duration::from_secs(60), 100_000_000);
    for (clock, new) in [("fast clock", fast), ("default clock", default)] {
        for keys in [1, 10_000, 1_000_000] {
            let name = &format!("keyed check, {clock}, {keys} keys");
            if !is_chosen(name) {
                continue;
            }
            let ours = new(Quota::new(1, period).burst(burst.into()));
            ours.set_max_keys(1_000_000);
            let peer = governor::RateLimiter::keyed(
                governor::Quota::with_period(period)
                    .unwrap()
                    .allow_burst(burst.try_into().unwrap()),
            );
            let key = move |n: u64| n.wrapping_mul(2_654_435_761) % keys;
            let ours = |n| ours.for_key(Key::new(key(n).to_le_bytes())).try_acquire(1).is_ok();
            let peer = |n| peer.check_key(&key(n)).is_ok();
            assert!((0..keys).all(|n| ours(n) && peer(n)));
            Case {
                name,
                target: "1.1",
                ours: checks(1, ours),
                peer: checks(1, peer),
                floor: None,
                bare: None,
            }
            .run();
        }
    }
}
