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
use crate::quota::value::Quota;
use crate::time::Time;

/// A receipt that has missed more events than this assumes the worst about them.
const MAX_EVENTS: usize = 64;

/// What is needed to give a grant back.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub(super) cost: u64,
    pub(crate) at: Time,
    /// When each bucket would have been full without this grant.
    full_times: [Time; Quota::MAX_PARTS],
    /// The key's latest booking, just before and just after the grant.
    pub(super) booked: [Time; 2],
    /// Its place among the log's receipts and events, which are numbered together.
    serial: u64,
}

impl Receipt {
    /// For a grant that was made without a receipt. It assumes that the buckets were full.
    pub(crate) fn afterwards(at: Time, cost: u64) -> Self {
        Self {
            cost,
            at,
            full_times: [at; Quota::MAX_PARTS],
            booked: [Time::MAX; 2],
            serial: 0,
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct RefundLog {
    last_serial: u64,
    /// The latest time of any grant that has a receipt, or `None` if none ever had.
    last_grant: Option<Time>,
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
pub(super) enum Change {
    /// Tokens came back, from the grant with this serial or from an unknown one if it is 0.
    Refund {
        serial: u64,
        tokens: u64,
    },
    Quota {
        at: Time,
    },
    Reset,
}

/// What has happened to a key since a receipt was issued.
#[derive(Default)]
pub(super) struct History {
    /// The tokens of earlier grants that have come back.
    refunded: u64,
    quota_changed_at: Time,
    pub(super) was_reset: bool,
}

impl RefundLog {
    /// A log that can replace any of `logs`. It tells all their receipts to assume the worst.
    pub(crate) fn after<'a>(logs: impl Iterator<Item = &'a Self>) -> Self {
        logs.fold(Self::default(), |all, log| {
            let last_serial = all.last_serial.max(log.last_serial + 1);
            let last_grant = all.last_grant.max(log.last_grant);
            Self {
                last_serial,
                last_grant,
                forgotten: last_serial,
                ..all
            }
        })
    }

    pub(super) fn issue(
        &mut self,
        at: Time,
        cost: u64,
        full_times: [Time; Quota::MAX_PARTS],
    ) -> Receipt {
        self.last_serial += 1;
        self.last_grant = self.last_grant.max(Some(at));
        Receipt {
            cost,
            at,
            full_times,
            booked: [Time::MAX; 2],
            serial: self.last_serial,
        }
    }

    pub(super) fn record(&mut self, key: Option<Fingerprint>, change: Change) {
        if self.last_grant.is_none() {
            return;
        }
        if self.events.len() == MAX_EVENTS {
            self.forgotten = self.events.pop_front().map_or(0, |event| event.serial);
        }
        self.last_serial += 1;
        self.events.push_back(Event {
            serial: self.last_serial,
            key,
            change,
        });
    }

    /// Records that a grant has been given back, unless no later receipt can exist.
    pub(super) fn record_refund(&mut self, key: Option<Fingerprint>, receipt: &Receipt) {
        let is_latest = match receipt.serial {
            // Such a grant is undone at once, so a receipt of the same instant came before it.
            0 => self.last_grant <= Some(receipt.at),
            serial => serial == self.last_serial,
        };
        if !is_latest {
            self.record(
                key,
                Change::Refund {
                    serial: receipt.serial,
                    tokens: receipt.cost,
                },
            );
        }
    }

    pub(super) fn since(&self, key: Option<Fingerprint>, receipt: &Receipt) -> History {
        let mut history = History::default();
        if receipt.serial == 0 {
            return history;
        } else if self.forgotten > receipt.serial {
            history.refunded = u64::MAX;
        }
        let newer = self
            .events
            .iter()
            .rev()
            .take_while(|event| event.serial > receipt.serial);
        for event in newer.filter(|event| event.key.is_none() || event.key == key) {
            match event.change {
                Change::Refund { serial, .. } if serial > receipt.serial => {}
                Change::Refund { tokens, .. } => {
                    history.refunded = history.refunded.saturating_add(tokens);
                }
                Change::Quota { at } => {
                    history.refunded = u64::MAX;
                    history.quota_changed_at = history.quota_changed_at.max(at);
                }
                Change::Reset => history.was_reset = true,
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
    ) -> Option<Time> {
        let sooner = match self.refunded {
            u64::MAX => None,
            tokens => bucket.time_to_earn(bucket.units(tokens)),
        };
        let full_at = receipt.full_times[index].saturating_sub(sooner.unwrap_or(Time::MAX));
        (self.quota_changed_at <= receipt.at).then(|| now.saturating_sub(full_at.max(receipt.at)))
    }
}
