//! Permission to run one request.

use super::class::Outcome;
use super::guard::{Event, Guard};
use super::observe::Observer;
use crate::quota::value::Quota;
use crate::time::{Nanos, StoreTime, Time};

/// Permission to run one request. Its owner either starts it or gives it back. It is empty if the
/// limit does not count the request.
#[derive(Default)]
pub(crate) struct Grant {
    pub(crate) tokens: Option<Receipt>,
    pub(crate) slots: Guard,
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

impl From<Receipt> for Grant {
    fn from(receipt: Receipt) -> Self {
        Self {
            tokens: Some(receipt),
            slots: Guard::default(),
        }
    }
}

impl From<Guard> for Grant {
    fn from(slots: Guard) -> Self {
        Self {
            tokens: None,
            slots,
        }
    }
}

impl Grant {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.tokens.is_none() && self.slots.is_empty()
    }

    /// Counts the request. Its work counts as `unless_told` if nobody reports how it ended.
    #[inline]
    pub(crate) fn start(&self, observer: &Observer, unless_told: Outcome) {
        if !self.is_empty() {
            self.slots.notify(Event::Started { unless_told });
            observer.admitted();
        }
    }
}
