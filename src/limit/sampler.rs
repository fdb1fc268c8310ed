//! Chooses which events to time, where reading the clock for each would cost too much.

use crate::time::{Nanos, Time};

/// Times every event while they are rare, and about one in each `INTERVAL_MS` when they are frequent.
/// It never skips more than `MOST` in a row.
#[derive(Default)]
pub(crate) struct Sampler<const INTERVAL_MS: u64, const MOST: u64> {
    last: Time,
    skipped: u64,
}

impl<const INTERVAL_MS: u64, const MOST: u64> Sampler<INTERVAL_MS, MOST> {
    /// Notes that an event was timed, and returns how many to skip before the next.
    pub(crate) fn sampled(&mut self, now: Time) -> u64 {
        let last = std::mem::replace(&mut self.last, now);
        let gap = now.0.abs_diff(last.0).max(1);
        let in_an_interval = (self.skipped + 1) * Nanos::from_millis(INTERVAL_MS).0 / gap;
        self.skipped = in_an_interval
            .saturating_sub(1)
            .min(2 * self.skipped + 1)
            .min(MOST);
        self.skipped
    }
}
