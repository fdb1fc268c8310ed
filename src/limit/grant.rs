//! Permission to run one request.

use std::mem::take;

use super::class::Outcome;
use super::guard::{Event, Guard};
use super::observe::Observer;
use crate::quota::value::Quota;
use crate::time::{Nanos, StoreTime, Time};

/// Permission to run one request. Its owner either starts it or gives it back.
#[must_use]
pub(crate) enum Grant {
    /// The limit does not count the request.
    Free,
    Tokens(Receipt),
    Slots(Guard),
}

/// What a rate limit needs to take tokens back without creating any.
///
/// It does not point to its limiter, because all keys would then write to one reference count.
#[derive(Clone, Copy, Default)]
pub(crate) struct Receipt {
    pub(crate) cost: u64,
    pub(crate) at: ChargedAt,
    /// For how long after the charge each bucket would have been short of full without it.
    pub(crate) until_full: [Nanos; Quota::MAX_PARTS],
    /// The time of the key's latest booking, just after the charge.
    pub(crate) booked_until: Time,
    /// Its place among the limiter's grants and refunds, which are numbered together.
    pub(crate) serial: u64,
}

/// When tokens were charged.
#[derive(Clone, Copy, Default)]
pub(crate) struct ChargedAt {
    pub(crate) local: Time,
    /// `None` unless a store made the charge.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(crate) in_store: Option<StoreTime>,
}

impl From<Time> for ChargedAt {
    #[inline]
    fn from(local: Time) -> Self {
        Self {
            local,
            in_store: None,
        }
    }
}

impl Grant {
    /// Counts the request, and returns what it holds while it runs. Its work counts as `unless_told`
    /// if nobody reports how it ended.
    #[inline]
    pub(crate) fn start(&mut self, observer: &Observer, unless_told: Outcome) -> Guard {
        let guard = match self {
            Self::Free => return Guard::default(),
            Self::Tokens(_) => Guard::default(),
            Self::Slots(guard) => take(guard),
        };
        guard.notify(Event::Started { unless_told });
        observer.admitted();
        guard
    }

    #[inline]
    pub(crate) fn charged_at(&self) -> Option<ChargedAt> {
        match self {
            Self::Tokens(receipt) => Some(receipt.at),
            _ => None,
        }
    }
}
