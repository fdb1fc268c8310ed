//! The system's monotonic time, read from the processor's cycle counter.
//!
//! The counter is cheaper to read, but it drifts by seconds a day and can jump when a machine
//! sleeps. So it only measures the time since the system's clock was last read, at most 10 ms ago.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use crate::time::Time;

const CORRECTION_LASTS: Time = 10_000_000;
/// A reading of the system's clock that takes longer was interrupted, and is too vague to keep.
const LONGEST_READING: Time = 2_000;

pub(super) struct FastClock {
    counter: quanta::Clock,
    start: Instant,
    /// What to add to the counter, with wrapping, to get the time since `start`.
    correction: AtomicU64,
    /// The counter when that was measured. It is written last and read first, so a reader that finds
    /// it recent also finds a recent correction.
    corrected_at: AtomicU64,
}

impl FastClock {
    /// The first call calibrates the counter.
    pub(super) fn get() -> &'static Self {
        static CLOCK: LazyLock<FastClock> = LazyLock::new(|| FastClock {
            counter: quanta::Clock::new(),
            start: Instant::now(),
            correction: AtomicU64::new(0),
            corrected_at: AtomicU64::new(Time::MAX / 2),
        });
        &CLOCK
    }

    #[inline]
    pub(super) fn elapsed(&self) -> Time {
        let count = self.count();
        if count.wrapping_sub(self.corrected_at.load(Acquire)) < CORRECTION_LASTS {
            count.wrapping_add(self.correction.load(Relaxed))
        } else {
            self.correct(count)
        }
    }

    #[inline]
    fn count(&self) -> Time {
        self.counter.delta_as_nanos(0, self.counter.raw())
    }

    #[cold]
    fn correct(&self, before: Time) -> Time {
        let elapsed = self.start.elapsed().as_nanos() as Time;
        let after = self.count();
        if after.wrapping_sub(before) < LONGEST_READING {
            // Taking the earlier count keeps the sum from ever falling below zero.
            self.correction.store(elapsed.wrapping_sub(before), Relaxed);
            self.corrected_at.store(after, Release);
        }
        elapsed
    }
}

/// Whether a program can pause tokio's clock, which takes tokio's `test-util` feature.
///
/// Cargo does not tell a crate about the features of its dependencies. But a glob import shadows a
/// name from further out, so `pause` below is tokio's own function if it has one.
#[allow(
    dead_code,
    unused_imports,
    reason = "one of the two `pause` functions is unused"
)]
pub(super) const TIME_CAN_PAUSE: bool = {
    const fn returns_nothing<T>(_: fn() -> T) -> bool {
        size_of::<T>() == 0
    }
    fn pause() -> bool {
        false
    }
    {
        use tokio::time::*;
        returns_nothing(pause)
    }
};
