//! How much of its quota a key has used, and has left.

use std::time::Duration;

use smallvec::SmallVec;

use crate::quota::value::{Part, Quota};
use crate::time::Nanos;

/// What one key has used of one quota. [`RateScope::usage`](crate::RateScope::usage) returns one for
/// each of the quotas that are joined with `and`.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{Key, RateLimiter};
///
/// let rate = RateLimiter::new("10/s and 1000 in any 1h".parse()?);
/// let acme = rate.for_key(Key::new("acme"));
/// acme.try_acquire(3)?;
///
/// let hourly = acme.usage()[1];
/// assert_eq!((hourly.limit(), hourly.used(), hourly.remaining()), (1000, 3, 997));
/// assert!(hourly.resets_in() > Some(Duration::from_secs(3500)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    quota: Quota,
    used: u64,
    remaining: u64,
    resets_in: Option<Duration>,
}

impl Usage {
    pub(crate) fn new(level: &Level) -> Self {
        Self {
            quota: Quota::of(level.part),
            used: level.used,
            remaining: level.available,
            resets_in: level.until_full,
        }
    }

    /// The quota that this is about.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// The most that can remain: a bucket's burst, or a window's count.
    pub fn limit(&self) -> u64 {
        self.quota.max_cost()
    }

    /// How many tokens count against the limit. It is above the limit if a request has turned out to cost more than
    /// was left. For a bucket, it is what the bucket is short of full, which a pause or a move to a larger burst
    /// also raises.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// How many tokens the key could take now. It is 0 while the key is locked out or paused.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The time until the whole limit is available again, if the key takes nothing more. For a
    /// calendar, that is the end of the period. It is `None` for a bucket that never refills.
    pub fn resets_in(&self) -> Option<Duration> {
        self.resets_in
    }
}

/// A map of `quota`, `limit`, `used`, `remaining` and `resets_in`, which is in seconds and rounded up to a
/// millisecond.
///
/// ```
/// let rate = tower_weir::RateLimiter::new("9/s".parse()?);
/// let json = serde_json::to_string(&rate.usage()[0])?;
/// assert_eq!(json, r#"{"quota":"9/s","limit":9,"used":0,"remaining":9,"resets_in":0.0}"#);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "serde")]
impl serde::Serialize for Usage {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeStruct;

        let seconds = |time: Duration| time.as_nanos().div_ceil(1_000_000) as f64 / 1000.0;
        let mut usage = serializer.serialize_struct("Usage", 5)?;
        usage.serialize_field("quota", &self.quota)?;
        usage.serialize_field("limit", &self.limit())?;
        usage.serialize_field("used", &self.used)?;
        usage.serialize_field("remaining", &self.remaining)?;
        usage.serialize_field("resets_in", &self.resets_in.map(seconds))?;
        usage.end()
    }
}

/// How full one meter is, for the `RateLimit` headers and for usage reports.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub(crate) part: Part,
    /// The length of the present period, which varies in a calendar.
    pub(crate) period: Nanos,
    pub(crate) used: u64,
    pub(crate) available: u64,
    /// `None` if it will never be full again.
    pub(crate) until_full: Option<Duration>,
    /// The time until the request's cost is available. `None` if it never will be.
    pub(crate) until_fits: Option<Duration>,
}

pub(crate) type Levels = SmallVec<[Level; 1]>;

/// Shows that nothing will be granted for `wait`, whatever the meters hold.
pub(crate) fn hold_back(levels: &mut Levels, wait: Duration) {
    if wait.is_zero() {
        return;
    }
    for level in levels {
        level.available = 0;
        level.until_full = level.until_full.map(|time| time.max(wait));
        level.until_fits = level.until_fits.map(|time| time.max(wait));
    }
}
