//! Level 3: the limiters. They own the locks, the clock and the timers, and count what they decide.
//!
//! Every limiter implements [`Limit`]. A caller describes a request as a [`Demand`], and gets a
//! [`Decision`]. An admitted request holds a [`Grant`], which can be given back until the work
//! starts. Running work holds an [`InFlightGuard`].

mod bulkhead;
pub(crate) mod clock;
mod decision;
#[cfg(feature = "quanta")]
mod fast_clock;
mod grant;
mod guard;
mod limit;
#[cfg(feature = "metrics")]
mod metrics;
pub(crate) mod observe;
mod rate;
mod shadow;
mod snapshot;
mod switch;
mod usage;

#[allow(unused_imports, reason = "only the limits file needs it")]
pub(crate) use bulkhead::Size;
pub use bulkhead::{Bulkhead, BulkheadScope, Permit};
pub(crate) use decision::{Decision, Demand, Intent, Pending, Terms};
#[allow(unused_imports, reason = "only a shared store needs all of them")]
pub(crate) use grant::{BoxedGrant, ChargeRecord, Grant, Started};
pub(crate) use guard::{InFlightGuard, SharedGuard};
#[allow(unused_imports, reason = "only a shared store needs all of them")]
pub(crate) use limit::{Adjustment, Answer, Capabilities, Common, FastPath, Limit, drain};
pub use rate::{RateLimiter, RateScope, Reservation};
pub(crate) use shadow::Shadow;
pub use snapshot::Snapshot;
#[allow(unused_imports, reason = "only a shared store needs it")]
pub(crate) use switch::Switch;
pub use usage::Usage;

/// How many keys a limiter holds unless told otherwise.
pub(crate) const DEFAULT_MAX_KEYS: usize = 100_000;
