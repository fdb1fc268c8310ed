//! Gives an unused grant back without creating tokens.
//!
//! Had the grant never been made, the bucket might have filled up since, and the tokens would then
//! have overflowed. So a [`Receipt`] records when the bucket would have been full without the grant.
//! From that time on, less and less of the grant comes back.
//!
//! That time moves if an *earlier* grant is given back first. The [`RefundLog`] tells a receipt what
//! has happened since it was issued. One log serves many keys, so a key needs no memory for it.

use std::collections::VecDeque;

use super::bucket::Bucket;
use crate::key::Fingerprint;
use crate::limit::grant::{ChargedAt, Kinds, Receipt};
use crate::quota::value::Quota;
use crate::time::{Nanos, Time};

/// A receipt that has missed more events than this assumes the worst about them.
const MAX_EVENTS: usize = 64;

#[derive(Clone, Default)]
pub(crate) struct RefundLog {
    pub(crate) last_serial: u64,
    events: VecDeque<Event>,
    /// The serial of the newest event that has been dropped.
    forgotten: u64,
}

#[derive(Clone)]
struct Event {
    serial: u64,
    /// `None` concerns every key.
    key: Option<Fingerprint>,
    change: Change,
}

#[derive(Clone)]
enum Change {
    Refund { serial: u64, tokens: u64 },
    Quota { at: Time },
}

/// What has happened to a key since a receipt was issued.
#[derive(Default)]
pub(super) struct History {
    /// The tokens of earlier grants that have come back, or `u64::MAX` if that is not known.
    refunded: u64,
    quota_changed_at: Time,
}

impl RefundLog {
    /// A log that can replace any of `logs`. It tells all their receipts to assume the worst.
    pub(crate) fn after<'a>(logs: impl Iterator<Item = &'a Self>) -> Self {
        let last_serial = logs.map(|log| log.last_serial + 1).max().unwrap_or(0);
        Self {
            last_serial,
            events: VecDeque::new(),
            forgotten: last_serial,
        }
    }

    #[inline]
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    #[inline]
    pub(crate) fn issue(
        &mut self,
        at: Time,
        kinds: Kinds,
        cost: u64,
        until_full: [Nanos; Quota::MAX_PARTS],
    ) -> Receipt {
        Receipt {
            cost,
            at: ChargedAt::new(at, self.next_serial(), kinds),
            until_full,
            booked_until: Time::EPOCH,
        }
    }

    fn record(&mut self, key: Option<Fingerprint>, change: Change) {
        if self.events.len() == MAX_EVENTS {
            self.forgotten = self.events.pop_front().map_or(0, |event| event.serial);
        }
        let serial = self.next_serial();
        self.events.push_back(Event {
            serial,
            key,
            change,
        });
    }

    pub(super) fn record_new_quota(&mut self, key: Option<Fingerprint>, at: Time) {
        self.record(key, Change::Quota { at });
    }

    /// The tokens come from the grant with this `serial`, or from an unknown one if it is 0.
    pub(super) fn record_refund(&mut self, key: Option<Fingerprint>, serial: u64, tokens: u64) {
        self.record(key, Change::Refund { serial, tokens });
    }

    /// Records that a grant has been given back, unless no later receipt can exist.
    pub(super) fn record_undo(&mut self, key: Option<Fingerprint>, receipt: &Receipt) {
        if receipt.at.serial != self.last_serial {
            self.record_refund(key, receipt.at.serial, receipt.cost);
        }
    }

    pub(super) fn since(&self, key: Option<Fingerprint>, receipt: &Receipt) -> History {
        let mut history = History::default();
        if self.forgotten > receipt.at.serial {
            history.refunded = u64::MAX;
        }
        let newer = self
            .events
            .iter()
            .rev()
            .take_while(|event| event.serial > receipt.at.serial);
        for event in newer.filter(|event| event.key.is_none() || event.key == key) {
            match event.change {
                Change::Refund { serial, .. } if serial > receipt.at.serial => {}
                Change::Refund { tokens, .. } => {
                    history.refunded = history.refunded.saturating_add(tokens);
                }
                Change::Quota { at } => {
                    history.refunded = u64::MAX;
                    history.quota_changed_at = history.quota_changed_at.max(at);
                }
            }
        }
        history
    }
}

impl History {
    /// For how long the bucket at `index` may have overflowed, had the grant not been made. `None`
    /// if that cannot be known, because the bucket had another rate for some of the time.
    pub(super) fn overflow(
        &self,
        receipt: &Receipt,
        now: Time,
        index: usize,
        bucket: &Bucket,
    ) -> Option<Nanos> {
        let sooner = match self.refunded {
            u64::MAX => None,
            tokens => bucket.time_to_earn(bucket.units(tokens)),
        };
        let at = receipt.at.local;
        let until_full = *receipt.until_full.get(index).unwrap_or(&Nanos::ZERO)
            - sooner.unwrap_or(Nanos::FOREVER);
        (self.quota_changed_at <= at).then(|| now - at - until_full)
    }
}
