//! Level 3: the handles. They own the locks, the clock and the timers, and count what they decide.

mod any;
mod ask;
mod bulkhead;
pub(crate) mod clock;
mod grant;
#[cfg(feature = "metrics")]
mod meters;
mod observe;
mod rate;
#[cfg(feature = "redis")]
pub(crate) mod redis;

pub(crate) use any::Limiter;
pub(crate) use ask::{Decision, Demand, Intent, Pending, Queue, Terms, Verdict};
pub use bulkhead::{Bulkhead, BulkheadScope, Permit};
pub(crate) use grant::{Grant, Hold};
pub use observe::Snapshot;
#[cfg(feature = "config")]
pub(crate) use observe::check_name;
pub use rate::{RateLimiter, RateScope, Reservation};

/// How many keys a limiter holds unless told otherwise.
pub(crate) const DEFAULT_MAX_KEYS: usize = 100_000;
