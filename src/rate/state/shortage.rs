//! Why a request gets no tokens.

use std::time::Duration;

use super::meters::Meters;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

#[derive(Clone, Copy)]
pub(crate) enum Shortage {
    TooCostly,
    /// The tokens come at this time, or never.
    TooLate(Option<Time>),
    /// The tokens come at this time, but the queue has no place.
    QueueFull(Time),
    LockedUntil(Time),
}

impl Shortage {
    /// The time when `cost` tokens are due, if that is by `deadline`.
    pub(crate) fn check(
        meters: &Meters,
        now: Time,
        cost: u64,
        deadline: Time,
    ) -> Result<Time, Self> {
        match meters.due(now, cost) {
            Some(due) if due <= deadline => Ok(due),
            None if !meters.can_ever_fit(cost) => Err(Self::TooCostly),
            due => Err(Self::TooLate(due)),
        }
    }

    pub(crate) fn rejection(self, now: Time) -> Rejection {
        let (reason, due) = match self {
            Self::TooCostly => (Reason::TooCostly, None),
            Self::TooLate(due) => (Reason::RateLimited, due),
            Self::QueueFull(due) => (Reason::QueueFull, Some(due)),
            Self::LockedUntil(end) => (Reason::LockedOut, Some(end)),
        };
        Rejection::by_rate(
            reason,
            due.map(|due| now.until(due).max(Duration::from_nanos(1))),
        )
    }
}
