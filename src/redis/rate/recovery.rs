//! Decides during an outage, and charges the store for it afterwards.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::grant::SharedTokens;
use super::known::Known;
use super::ops::{RateOp, RateVerb};
use super::outage::Allowance;
use super::shared::SharedRate;
use crate::clock::{self, Deadline};
use crate::key::Key;
use crate::quota::value::{NANOS_PER_SECOND, Part, Quota};
use crate::rate::state::key::Shortage;
use crate::redis::link::{Delivery, OnFailure};
use crate::time::Time;

/// How soon a client that is refused during an outage should try again.
const RETRY_WITHIN: Time = 5 * NANOS_PER_SECOND;

/// What the replica does with a request by itself.
#[expect(
    clippy::large_enum_variant,
    reason = "it is returned once and never stored"
)]
pub(super) enum Fallback {
    Granted(SharedTokens),
    Short(Shortage),
    Refused,
}

impl SharedRate {
    fn allowance<'a>(&self, known: &'a mut Known, quota: &Quota, now: Time) -> &'a mut Allowance {
        let replicas = self.replica.fleet_size;
        let new = || Box::new(Allowance::new(quota, known.meters.as_ref(), replicas, now));
        let allowance = known.allowance.get_or_insert_with(new);
        if allowance.quota != *quota {
            allowance.set_quota(quota, replicas, now);
        }
        allowance.meters.expire(now);
        allowance
    }

    /// Grants tokens from this replica's allowance, if they are due within `max_wait`.
    pub(super) fn fall_back(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        max_wait: Duration,
    ) -> Fallback {
        let (now, on_failure) = (self.clock.now(), self.replica.on_failure());
        if on_failure == OnFailure::Refuse {
            return Fallback::Refused;
        }
        let due = self
            .known
            .update(&self.replica.common, (key, now), |known| {
                let locked_until = known.locked_until;
                let allowance = self.allowance(known, quota, now);
                let locked_until = locked_until.max(allowance.locked_until);
                let due = match on_failure {
                    OnFailure::Allow => now,
                    _ if locked_until > now => return Err(Shortage::LockedUntil(locked_until)),
                    _ => {
                        Shortage::check(&allowance.meters, now, cost, clock::after(now, max_wait))?
                    }
                };
                allowance.take(due, cost);
                Ok(due)
            });
        match due {
            Ok(due) => {
                self.recover_later();
                let limit = Some(self.clone());
                Fallback::Granted(SharedTokens {
                    limit,
                    key,
                    quota: *quota,
                    cost,
                    due,
                    receipt: None,
                })
            }
            // It fits the whole quota, so it may pass once the store is back.
            Err(Shortage::TooCostly | Shortage::TooLate(None)) => Fallback::Refused,
            Err(shortage) => Fallback::Short(shortage),
        }
    }

    /// When to come back after a refusal that would last until `due` if the outage did.
    ///
    /// A share can be days from its next token while the store, once it is back, has plenty. So only
    /// what the store itself last said can send a client away for long.
    pub(super) fn retry_time(&self, key: Option<Key>, quota: &Quota, cost: u64, due: Time) -> Time {
        let now = self.clock.now();
        let last_heard = self.known.get(&self.replica.common, key, |known| {
            let meters = known.meters.as_ref().filter(|meters| meters.follows(quota));
            meters
                .and_then(|meters| meters.due(now, cost))
                .unwrap_or(0)
                .max(known.locked_until)
        });
        due.min(last_heard.unwrap_or(0).max(now + RETRY_WITHIN))
    }

    /// A shortage of the allowance, as the client is told of it.
    pub(super) fn for_client(
        &self,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        shortage: Shortage,
    ) -> Shortage {
        let retry_time = |due| self.retry_time(key, quota, cost, due);
        match shortage {
            Shortage::TooLate(due) => Shortage::TooLate(due.map(retry_time)),
            Shortage::LockedUntil(end) => Shortage::LockedUntil(retry_time(end)),
            other => other,
        }
    }

    /// Corrects a charge, in the store or else in the allowance.
    pub(super) fn settle(
        self: &Arc<Self>,
        (key, quota): (Option<Key>, &Quota),
        at: Option<Time>,
        charged: u64,
        actual: u64,
    ) {
        let (charged, actual) = if self.store.is_up(key) {
            self.pay_debt(key);
            (charged, actual)
        } else if let Some(refund) = charged.checked_sub(actual) {
            let now = self.clock.now();
            let put_back = |known: &mut Known| {
                Some(known.allowance.as_mut()?.put_back(
                    now,
                    at.map(|at| at.min(now)),
                    charged,
                    refund,
                ))
            };
            match self
                .known
                .get(&self.replica.common, key, put_back)
                .flatten()
                .unwrap_or(refund)
            {
                0 => return,
                rest => (rest, 0),
            }
        } else {
            let now = self.clock.now();
            self.known
                .update(&self.replica.common, (key, now), |known| {
                    self.allowance(known, quota, now)
                        .take(now, actual - charged);
                });
            return self.recover_later();
        };
        self.note_settlement(key, charged, actual);
        self.owe(
            key,
            quota,
            RateVerb::Settle {
                at,
                charged,
                actual,
            },
        );
    }

    /// Gives back tokens that came from the stock or the allowance.
    pub(super) fn undo_local_grant(self: &Arc<Self>, key: Option<Key>, quota: &Quota, cost: u64) {
        let put_back =
            |known: &mut Known| !known.owes_the_store() && known.put_back_in_stock(quota, cost);
        if self.known.get(&self.replica.common, key, put_back) != Some(true) {
            self.settle((key, quota), None, cost, 0);
        }
    }

    /// Counts a request that has kept its charge towards a lock-out.
    pub(super) fn keep(
        &self,
        (key, quota): (Option<Key>, &Quota),
        at: Time,
        cost: u64,
        lock: Duration,
    ) {
        if self.store.is_up(key) {
            // Requests in flight may have used up the quota already, but the refusal is now longer.
            self.known.get(&self.replica.common, key, |known| {
                known.refusal = Default::default()
            });
            return self.owe(key, quota, RateVerb::Keep { at, cost, lock });
        }
        let now = self.clock.now();
        self.known
            .update(&self.replica.common, (key, now), |known| {
                let locked_until = known.locked_until;
                let allowance = self.allowance(known, quota, now);
                if locked_until.max(allowance.locked_until) <= now
                    && allowance.meters.available(now) == 0
                {
                    allowance.locked_until = clock::after(now, lock);
                }
            });
    }

    pub(super) fn take_debt(&self, known: &mut Known, now: Time) -> Option<RateOp> {
        let allowance = known.allowance.as_mut()?;
        let mut debt = allowance.take_debt(now)?;
        // The user chose to lift the limit, so a bucket is left empty at worst and not deep in debt.
        if self.replica.on_failure() == OnFailure::Allow {
            for (tokens, part) in debt.iter_mut().zip(allowance.quota.parts()) {
                if let Part::Bucket(rate) = part {
                    *tokens = tokens.min(rate.burst as f64);
                }
            }
        }
        Some(self.op(&allowance.quota, RateVerb::Charge(debt)))
    }

    /// Charges the store for what this key got in an outage, ahead of the operation that follows.
    pub(super) fn pay_debt(&self, key: Option<Key>) {
        if self.is_recovering.load(Acquire) && self.store.is_up(key) {
            let now = self.clock.now();
            // It is sent under the lock, so that no other caller can overtake it.
            self.known.get(&self.replica.common, key, |known| {
                if let Some(op) = self.take_debt(known, now) {
                    self.store.send(key, op, Delivery::Owed);
                }
            });
        }
    }

    fn recover_later(self: &Arc<Self>) {
        if !self.is_recovering.load(Acquire) && !self.is_recovering.swap(true, AcqRel) {
            self.store.runtime().spawn(recover(Arc::downgrade(self)));
        }
    }

    fn debtors(&self) -> Vec<Option<Key>> {
        let mut keys = Vec::new();
        self.known
            .for_each(|known| keys.extend(known.owes_the_store().then_some(known.key)));
        keys
    }
}

/// Pays every key's debt as soon as its part of the store is back.
async fn recover(limit: Weak<SharedRate>) {
    let Some(mut connections) = limit.upgrade().map(|limit| limit.store.connections()) else {
        return;
    };
    loop {
        Deadline::after(Duration::from_millis(500))
            .limit(connections.changed())
            .await;
        let Some(limit) = limit.upgrade() else { return };
        let debtors = limit.debtors();
        if debtors.is_empty() {
            limit.is_recovering.store(false, Release);
            // A debt that arose just now may have found the flag still set.
            if limit.debtors().is_empty() || limit.is_recovering.swap(true, AcqRel) {
                return;
            }
        }
        debtors.into_iter().for_each(|key| limit.pay_debt(key));
    }
}
