//! What keys cost in memory and in pauses: `cargo bench --bench keys`
//!
//! It is apart from `cost` because counting allocations would slow the peers that allocate.

use std::alloc::System;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tower_weir::{Key, Quota, RateLimiter};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MILLION: u64 = 1_000_000;

fn held(region: &Region<'_, System>) -> f64 {
    (region.change().bytes_allocated - region.change().bytes_deallocated) as f64
}

/// Bytes for each key, and the longest check in CPU time, which leaves out being preempted.
fn fill(check: impl Fn(u64) -> bool) -> (f64, Duration) {
    let region = Region::new(ALLOCATOR);
    let times = (0..MILLION).map(|n| {
        let start = cpu_time::ThreadTime::now();
        assert!(check(n));
        start.elapsed()
    });
    let longest = times.max().unwrap();
    (held(&region) / MILLION as f64, longest)
}

fn main() {
    let ours = RateLimiter::new(Quota::per_hour(5));
    ours.set_max_keys(MILLION as usize);
    let check = |n: u64| {
        ours.for_key(Key::new(n.to_le_bytes()))
            .try_acquire(1)
            .is_ok()
    };
    let peer = governor::RateLimiter::keyed(governor::Quota::per_hour(5.try_into().unwrap()));

    println!("| A million keys | Bytes a key | Longest check |\n|---|---|---|");
    let (bytes, longest) = fill(|n| peer.check_key(&n).is_ok());
    println!("| governor | {bytes:.1} | {longest:.2?} |");
    let region = Region::new(ALLOCATOR);
    let (bytes, longest) = fill(check);
    println!("| ours | {bytes:.1} | {longest:.2?} |");

    println!("\n| Distinct keys, capped at a million | MB held | ns a check |\n|---|---|---|");
    for millions in 1..10 {
        let start = Instant::now();
        assert!((millions * MILLION..(millions + 1) * MILLION).all(check));
        println!(
            "| {} million | {:.1} | {} |",
            millions + 1,
            held(&region) / 1e6,
            start.elapsed().as_nanos() / u128::from(MILLION)
        );
    }
}
