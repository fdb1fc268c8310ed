//! Permission to run one request.

use super::class::Outcome;
use super::guard::{Event, Guard};
use super::observe::Observer;
use crate::quota::value::{Part, Quota};
use crate::time::{Nanos, StoreTime, Time};

/// Its owner either starts it or gives it back. It is empty if the limit does not count the request.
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
}

/// When tokens were charged and to what, which lets a refund find its own charge.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct ChargedAt {
    pub(crate) local: Time,
    /// `None` unless a store made the charge.
    pub(crate) in_store: Option<StoreTime>,
    /// It orders the charge among all that happens to its key, even within one instant. 0 if that is
    /// not known, as for tokens that a replica has granted without its store.
    pub(crate) serial: u64,
    pub(crate) kinds: Kinds,
}

/// The kinds of meter that a charge has gone to.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Kinds {
    pub(crate) buckets: bool,
    pub(crate) windows: bool,
}

impl Kinds {
    pub(crate) const NONE: Self = Self {
        buckets: false,
        windows: false,
    };
    pub(crate) const BUCKETS: Self = Self {
        buckets: true,
        ..Self::NONE
    };
    pub(crate) const WINDOWS: Self = Self {
        windows: true,
        ..Self::NONE
    };
    pub(crate) const ALL: Self = Self::BUCKETS.or(Self::WINDOWS);

    pub(crate) fn of(quota: &Quota) -> Self {
        quota
            .parts()
            .iter()
            .fold(Self::NONE, |kinds, part| match part {
                Part::Bucket(_) => kinds.or(Self::BUCKETS),
                Part::Window(_) => kinds.or(Self::WINDOWS),
            })
    }

    /// Where a correction goes. A caller that knows neither the charge nor the plan corrects all meters.
    pub(crate) fn of_charge(charge: Option<ChargedAt>, plan: Option<&Quota>) -> Self {
        let known = charge.map(|charge| charge.kinds).or(plan.map(Self::of));
        known.unwrap_or(Self::ALL)
    }

    pub(crate) const fn or(self, other: Self) -> Self {
        Self {
            buckets: self.buckets || other.buckets,
            windows: self.windows || other.windows,
        }
    }
}

impl ChargedAt {
    #[inline]
    pub(crate) fn new(local: Time, serial: u64, kinds: Kinds) -> Self {
        Self {
            local,
            in_store: None,
            serial,
            kinds,
        }
    }

    /// Whether it is known to be older than the event with this serial.
    pub(crate) fn is_before(&self, serial: u64) -> bool {
        (1..serial).contains(&self.serial)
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
    pub(crate) fn start(&mut self, observer: &Observer, cost: u64, unless_told: Outcome) {
        if !self.is_empty() {
            self.slots.notify(Event::Started { unless_told });
            observer.admitted(cost);
            #[cfg(feature = "metrics")]
            if let Some(timer) = observer.time_slots() {
                self.slots.keep(timer);
            }
        }
    }
}
