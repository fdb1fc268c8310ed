//! Level 2: state machines. Their callers tell them the time, lock them and sleep for them.

pub(crate) mod bulkhead;
mod list;
pub(crate) mod queue_limit;
pub(crate) mod rate;
pub(crate) mod sampler;

use std::time::Duration;

use crate::value::{Reason, Rejection};

/// Unix time in nanoseconds, as a limiter's clock counts it.
pub(crate) type Time = u64;

/// The last time there is, in the year 2262. Stopping here keeps `time × count` under 2^127.
pub(crate) const END_OF_TIME: Time = u64::MAX / 2;

/// Waiters to wake once the lock is released.
pub(crate) type Wakeups = Vec<std::sync::Arc<queue_limit::Signal>>;

/// Why a fast path did not admit a request. Unlike a [`Rejection`], it fits in two registers.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// The tokens come after this long.
    Short(Time),
    /// The slots may be free after this long, or 0 if nothing is known.
    Full(Time),
    /// The fast path cannot tell. It has changed nothing.
    Undecided,
}

impl Miss {
    /// The refusal of a request that will not wait.
    #[inline]
    pub(crate) fn rejection(self) -> Option<Rejection> {
        match self {
            Self::Short(wait) => Some(Rejection::by_rate(
                Reason::RateLimited,
                Some(Duration::from_nanos(wait)),
            )),
            Self::Full(wait) => {
                let estimate = (wait > 0).then(|| Duration::from_nanos(wait));
                Some(Rejection::by_capacity(Reason::Full, false).with_estimate(estimate))
            }
            Self::Undecided => None,
        }
    }
}
