//! What a state file costs in speed, pauses, size and time to start: `cargo bench --features calendar,state --bench state`

mod common;

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use tower_weir::{Key, Quota, RateLimiter, StateFile};

use self::common::{ratios, spread};

/// A turn is long enough to contain several saves.
const TURN: Duration = Duration::from_secs(1);
const TURNS: usize = 21;
/// Requests a second while pauses are measured. Deciding without a break would mostly measure the scheduler.
const PACE: u64 = 100_000;

/// They are so large that nothing is refused, and so slow that every key stays.
const QUOTAS: [(&str, &str); 2] = [
    ("bucket", "1/day burst 1000000000"),
    ("calendar", "1000000000 per calendar year"),
];

struct Load {
    limiter: RateLimiter,
    keys: u64,
    sent: u64,
}

impl Load {
    fn new(limiter: RateLimiter, keys: u64) -> Self {
        limiter.set_max_keys(2 * keys.max(50_000) as usize);
        let mut load = Self {
            limiter,
            keys,
            sent: 0,
        };
        (0..keys).for_each(|_| load.decide());
        load
    }

    fn decide(&mut self) {
        self.sent += 1;
        let key = Key::from(black_box(self.sent.wrapping_mul(2_654_435_761) % self.keys));
        assert!(self.limiter.for_key(key).try_acquire(1).is_ok());
    }

    /// Nanoseconds for a decision, on one thread that never rests.
    fn flat_out(&mut self) -> f64 {
        let (start, before) = (Instant::now(), self.sent);
        while start.elapsed() < TURN {
            (0..1000).for_each(|_| self.decide());
        }
        start.elapsed().as_nanos() as f64 / (self.sent - before) as f64
    }

    /// At `PACE`: nanoseconds for a decision, and the longest that one took.
    fn paced(&mut self) -> (f64, Duration) {
        let start = Instant::now();
        let (mut busy, mut longest, mut decided) = (Duration::ZERO, Duration::ZERO, 0);
        while start.elapsed() < TURN {
            while decided < start.elapsed().as_micros() as u64 * PACE / 1_000_000 {
                let before = Instant::now();
                self.decide();
                let took = before.elapsed();
                busy += took;
                longest = longest.max(took);
                decided += 1;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        (busy.as_nanos() as f64 / decided as f64, longest)
    }
}

fn row(path: &Path, (kind, quota): (&str, Quota), keys: u64) {
    let file = StateFile::open(path).unwrap();
    let mut saved = Load::new(file.limiter("api", quota).unwrap(), keys);
    let mut plain = Load::new(RateLimiter::new(quota).named("api"), keys);
    futures::executor::block_on(file.flush()).unwrap();
    let [mut ours, mut theirs] = [(); 2].map(|()| (Vec::new(), Vec::new(), Duration::ZERO));
    let mut size = 0;
    let mut lag = Duration::ZERO;
    for _ in 0..TURNS {
        for (load, (flat_out, paced, longest)) in
            [(&mut plain, &mut theirs), (&mut saved, &mut ours)]
        {
            let (time, pause) = load.paced();
            paced.push(time);
            *longest = pause.max(*longest);
            flat_out.push(load.flat_out());
            size = size.max(path.metadata().unwrap().len());
            // It also keeps these saves out of the other limiter's turn.
            let start = Instant::now();
            futures::executor::block_on(file.flush()).unwrap();
            lag = lag.max(start.elapsed());
        }
    }
    drop((saved, file));

    let start = Instant::now();
    let limiter = StateFile::open(path)
        .unwrap()
        .limiter("api", quota)
        .unwrap();
    limiter.set_max_keys(2 * keys.max(50_000) as usize);
    let to_start = start.elapsed();
    assert_eq!(limiter.snapshot().keys() as u64, keys);
    println!(
        "| {keys}, {kind} | {:.0} ns | {} | {} | {:.1?} ({:.1?}) | {lag:.2?} | {to_start:.2?} | {:.1} MB |",
        spread(theirs.0.clone())[1],
        ratios(&ours.0, &theirs.0),
        ratios(&ours.1, &theirs.1),
        ours.2,
        theirs.2,
        size as f64 / 1e6,
    );
}

fn main() {
    println!(
        "| Keys | Decision without a file | With one, flat out | With one, at {PACE}/s | Longest (without) | Longest flush | Start | Largest file |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for keys in [1000, 100_000, 1_000_000] {
        for (kind, quota) in QUOTAS {
            let directory = tempfile::tempdir().unwrap();
            if common::is_chosen(&format!("{keys}, {kind}")) {
                row(
                    &directory.path().join("weir.state"),
                    (kind, quota.parse().unwrap()),
                    keys,
                );
            }
        }
    }
}
