//! Turns the time into the engines' nanoseconds.

use std::time::Duration;

use tokio::time::Instant;

use crate::engine::{END_OF_TIME, Time};
use crate::value::NANOS_PER_SECOND;

pub(crate) enum Clock {
    Tokio(Instant),
    #[cfg(feature = "quanta")]
    Fast(quanta::Clock, u64),
}

impl Clock {
    pub(crate) fn tokio() -> Self {
        // A paused runtime can be behind the real clock that a limiter was built on.
        let now = Instant::now();
        Self::Tokio(now.checked_sub(Duration::from_secs(3600)).unwrap_or(now))
    }

    #[cfg(feature = "quanta")]
    pub(super) fn fast() -> Self {
        let clock = quanta::Clock::new();
        let start = clock.raw();
        Self::Fast(clock, start)
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        match self {
            Self::Tokio(start) => nanos(Instant::now().saturating_duration_since(*start)),
            #[cfg(feature = "quanta")]
            Self::Fast(clock, start) => clock.delta_as_nanos(*start, clock.raw()),
        }
    }
}

#[inline]
fn nanos(duration: Duration) -> Time {
    let whole = duration.as_secs().saturating_mul(NANOS_PER_SECOND);
    whole.saturating_add(duration.subsec_nanos().into()).min(END_OF_TIME)
}

#[inline]
pub(super) fn after(now: Time, wait: Duration) -> Time {
    (now + nanos(wait)).min(END_OF_TIME)
}

/// When a wait that starts now must end, if it must.
pub(super) fn deadline(wait: Duration) -> Option<Instant> {
    // tokio's own `sleep` stops at 30 years, but `sleep_until` can overflow.
    const LONGEST: Duration = Duration::from_secs(30 * 365 * 86_400);
    (wait != Duration::MAX).then(|| Instant::now() + wait.min(LONGEST))
}

/// `None` if the deadline passed first.
pub(super) async fn until<F: Future>(deadline: Option<Instant>, future: F) -> Option<F::Output> {
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, future).await.ok(),
        None => Some(future.await),
    }
}
