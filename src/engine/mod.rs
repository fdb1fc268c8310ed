//! Level 2: state machines. They are told the time, and own no lock, timer or protocol.

pub(crate) mod account;
pub(crate) mod adaptive;
pub(crate) mod bucket;
mod line;
mod list;
pub(crate) mod retry_hint;
pub(crate) mod room;
pub(crate) mod sampler;
pub(crate) mod samples;
pub(crate) mod saturation;
pub(crate) mod slots;
pub(crate) mod table;
mod turns;

use std::time::Duration;

use crate::value::{Reason, Rejection};

/// Nanoseconds on a limiter's clock.
pub(crate) type Time = u64;

/// The last time there is, 292 years in. Stopping here keeps `time × count` under 2^127.
pub(crate) const END_OF_TIME: Time = u64::MAX / 2;

/// Tasks to wake once the lock is released.
pub(crate) type Wakeups = Vec<std::task::Waker>;

/// Why one quick look did not admit a request. Unlike a [`Rejection`], it moves in registers.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// The tokens come after this long.
    Short(Time),
    /// The slots may be free after this long, or 0 if nothing is known.
    Full(Time),
    /// Nothing has changed, and it takes the whole state to decide.
    Undecided,
}

impl Miss {
    /// The refusal of a request that will not wait.
    #[inline]
    pub(crate) fn rejection(self) -> Option<Rejection> {
        match self {
            Self::Short(wait) => {
                Some(Rejection::by_rate(Reason::RateLimited, Some(Duration::from_nanos(wait))))
            }
            Self::Full(wait) => {
                let estimate = (wait > 0).then(|| Duration::from_nanos(wait));
                Some(Rejection::by_capacity(Reason::Full, false).with_estimate(estimate))
            }
            Self::Undecided => None,
        }
    }
}
