//! The arithmetic and the queues of a rate limit.
//!
//! A [`KeyState`] is all that is known about one key. It has a *meter* for each part of its quota,
//! which is a [`Bucket`] or a window, and a queue if requests are waiting. A [`Table`] holds the
//! states of many keys.

use std::time::Duration;

use smallvec::SmallVec;

use super::refunds::RefundLog;
use crate::key::Fingerprint;
use crate::limit::queue::Wakeups;
use crate::quota::value::Part;
use crate::time::Time;

/// What an operation on one key needs besides the key's own state.
pub(crate) struct Access<'a> {
    /// It never goes back from one access to the next.
    pub(crate) now: Time,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) wakeups: &'a mut Wakeups,
    pub(crate) refunds: &'a mut RefundLog,
    /// The limiter's count of admissions, which is free to keep under the lock.
    pub(crate) admitted: &'a mut u64,
}

/// How full one meter is, for the `RateLimit` headers and for usage reports.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub(crate) part: Part,
    /// The length of the present period, which varies in a calendar.
    pub(crate) period: Time,
    pub(crate) available: u64,
    /// `None` if it will never be full again.
    pub(crate) until_full: Option<Duration>,
    /// The time until the request's cost is available. `None` if it never will be.
    pub(crate) until_fits: Option<Duration>,
}

pub(crate) type Levels = SmallVec<[Level; 1]>;

impl Level {
    /// Shows that nothing will be granted for `wait`, whatever the meter holds.
    pub(crate) fn hold_back(&mut self, wait: Duration) {
        self.available = 0;
        self.until_full = self.until_full.map(|time| time.max(wait));
        self.until_fits = self.until_fits.map(|time| time.max(wait));
    }
}

pub(super) fn between(now: Time, then: Time) -> Duration {
    Duration::from_nanos(then.saturating_sub(now))
}
