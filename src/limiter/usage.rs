//! How much of its quota a key has left.

use std::time::Duration;

use crate::engine::rate::Level;
use crate::value::Quota;

/// What one key has left of one quota. [`RateScope::usage`](crate::RateScope::usage) returns one for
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
/// assert_eq!((hourly.limit(), hourly.remaining()), (1000, 997));
/// assert!(hourly.resets_in() > Some(Duration::from_secs(3500)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    quota: Quota,
    remaining: u64,
    resets_in: Option<Duration>,
}

impl Usage {
    pub(crate) fn new(level: &Level) -> Self {
        Self {
            quota: Quota::of(level.part),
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

    /// How many tokens the key could take now. It is 0 while the key is locked out.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The time until the whole limit is available again, if the key takes nothing more. For a
    /// calendar, that is the end of the period. It is `None` for a bucket that never refills.
    pub fn resets_in(&self) -> Option<Duration> {
        self.resets_in
    }
}
