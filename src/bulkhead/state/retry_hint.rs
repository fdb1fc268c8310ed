//! Estimates when a full bulkhead will have room, from how long its slots have been held.

use crate::limit::sampler::Sampler;
use crate::time::{Nanos, Time};

const SHORTEST: Nanos = Nanos::from_millis(1);
/// A longer hint would keep clients away long after things have changed.
const LONGEST: Nanos = Nanos::from_millis(30_000);

#[derive(Default)]
pub(crate) struct RetryHint {
    /// A moving mean, or `None` before the first timed slot has come free.
    hold_time: Option<Nanos>,
    admitted: u64,
    /// When that count was first seen.
    admitted_at: Time,
    /// How long nothing had been admitted for, at the last refusal that was timed.
    stalled_for: Nanos,
    grants: Sampler<10, 255>,
    refusals: Sampler<10, 127>,
}

impl RetryHint {
    /// Returns how many grants may follow without being timed.
    pub(crate) fn on_timed_grant(&mut self, now: Time, admitted: u64) -> u64 {
        self.admitted = admitted;
        self.admitted_at = now;
        self.stalled_for = Nanos::ZERO;
        self.grants.sampled(now)
    }

    pub(crate) fn on_timed_release(&mut self, held_for: Nanos) {
        let mean = self.hold_time.unwrap_or(held_for);
        self.hold_time = Some(mean - mean / 4 + held_for / 4);
    }

    /// Returns how many refusals may follow without being timed.
    pub(crate) fn on_timed_refusal(&mut self, now: Time, admitted: u64) -> u64 {
        if self.admitted != admitted {
            self.admitted = admitted;
            self.admitted_at = now;
        }
        self.stalled_for = now - self.admitted_at;
        self.refusals.sampled(now)
    }

    /// The time in which one of `limit` busy slots comes free. Slots that are stuck have taken
    /// longer than any that came free, so that time counts too.
    pub(crate) fn release_interval(&self, limit: u64) -> Option<Nanos> {
        Some((self.hold_time?.max(self.stalled_for) / limit.max(1)).max(Nanos(1)))
    }
}

/// The time for `cost` slots to come free, stretched by up to as much again so that refused
/// clients do not return together. `serial` must differ from one refusal to the next.
#[inline]
pub(crate) fn spread(release_interval: Nanos, cost: u64, serial: u64) -> Nanos {
    let wait = (release_interval * cost).clamp(SHORTEST, LONGEST);
    // Multiples of the golden ratio fill a range evenly.
    let share = serial.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
    wait + wait * share / (1 << 16)
}
