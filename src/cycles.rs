//! The system's monotonic time, read from the processor's cycle counter.
//!
//! The counter is cheaper to read, but it drifts by seconds a day and can jump when a machine
//! sleeps. So it only measures the time since the system's clock was last read, at most 10 ms ago.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

const CORRECTION_LASTS: u64 = 10_000_000;
/// A reading of the system's clock that takes longer was interrupted, and is too vague to keep.
const LONGEST_READING: u64 = 2_000;

pub(super) struct CycleClock {
    counter: quanta::Clock,
    start: Instant,
    /// What to add to the counter, with wrapping, to get the time since `start`.
    correction: AtomicU64,
    /// The counter when that was measured. It is written last and read first, so a reader that finds
    /// it recent also finds a recent correction.
    corrected_at: AtomicU64,
}

impl CycleClock {
    /// The first call calibrates the counter.
    pub(super) fn get() -> &'static Self {
        static CLOCK: LazyLock<CycleClock> = LazyLock::new(|| CycleClock {
            counter: quanta::Clock::new(),
            start: Instant::now(),
            correction: AtomicU64::new(0),
            corrected_at: AtomicU64::new(u64::MAX / 2),
        });
        &CLOCK
    }

    #[inline]
    pub(super) fn elapsed(&self) -> u64 {
        let count = self.count();
        if count.wrapping_sub(self.corrected_at.load(Acquire)) < CORRECTION_LASTS {
            count.wrapping_add(self.correction.load(Relaxed))
        } else {
            self.correct(count)
        }
    }

    #[inline]
    fn count(&self) -> u64 {
        self.counter.delta_as_nanos(0, self.counter.raw())
    }

    #[cold]
    fn correct(&self, before: u64) -> u64 {
        let elapsed = self.start.elapsed().as_nanos() as u64;
        let after = self.count();
        if after.wrapping_sub(before) < LONGEST_READING {
            // Taking the earlier count keeps the sum from ever falling below zero.
            self.correction.store(elapsed.wrapping_sub(before), Relaxed);
            self.corrected_at.store(after, Release);
        }
        elapsed
    }
}
