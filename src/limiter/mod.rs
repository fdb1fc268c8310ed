//! Level 3: the handles. They own the locks, the clock and the timers, and count what they decide.

mod any;
mod ask;
mod bulkhead;
mod bulkhead_scope;
mod clock;
mod gate;
mod grant;
mod ledger;
#[cfg(feature = "metrics")]
mod meters;
mod observe;
mod permit;
mod rate;
mod rate_scope;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod tokens;

pub(crate) use any::Limiter;
pub(crate) use ask::{Decision, Demand, Intent, Pending, Queue, Terms, Verdict};
pub use bulkhead::Bulkhead;
pub use bulkhead_scope::BulkheadScope;
pub(crate) use grant::{Grant, Hold};
pub use observe::Snapshot;
#[cfg(feature = "config")]
pub(crate) use observe::check_name;
pub use permit::Permit;
pub use rate::RateLimiter;
pub use rate_scope::RateScope;
pub use tokens::Reservation;

/// How many keys a limiter holds unless told otherwise.
pub(crate) const DEFAULT_MAX_KEYS: usize = 100_000;
