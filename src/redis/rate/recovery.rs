//! Decides during an outage, and charges the store for it afterwards.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::known::Known;
use super::ops::{RateOp, RateVerb};
use super::outage::Allowance;
use super::shared::SharedRate;
use super::tokens::{SharedTokens, local_receipt};
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::grant::Kinds;
use crate::quota::value::{Part, Quota};
use crate::rate::state::shortage::Shortage;
use crate::redis::link::{Delivery, store_down};
use crate::redis::replica::OnFailure;
use crate::rejection::Rejection;
use crate::time::{Nanos, Time};

/// How soon a client that is refused during an outage should try again.
const RETRY_WITHIN: Nanos = Nanos::from_millis(5000);

/// The tokens or why there are none, unless the request cannot be decided at all.
pub(super) type Taken = Result<Result<SharedTokens, Shortage>, Rejection>;

/// How far an attempt to take tokens has got.
#[expect(
    clippy::large_enum_variant,
    reason = "it is returned once and never stored"
)]
pub(super) enum Step {
    Decided(Taken),
    /// The tokens come at this time, which is by the request's deadline.
    DueAt(Time),
}

impl SharedRate {
    pub(super) fn allowance<'a>(
        &self,
        known: &'a mut Known,
        quota: &Quota,
        now: Time,
    ) -> &'a mut Allowance {
        let replicas = self.replica.fleet_size;
        let new = || Box::new(Allowance::new(quota, known.meters.as_ref(), replicas, now));
        let allowance = known.allowance.get_or_insert_with(new);
        if allowance.quota != *quota {
            allowance.set_quota(quota, replicas, now);
        }
        allowance.meters.expire(now);
        allowance
    }

    /// Decides without the store, and books at most `ahead`.
    pub(super) fn fall_back(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        ahead: Duration,
        deadline: Time,
    ) -> Step {
        let retry_time = |due| self.retry_time(key, quota, cost, due);
        let taken = match self.take_from_allowance(key, quota, cost, ahead) {
            Some(Ok(due)) => {
                self.recover_later();
                Ok(Ok(self.tokens(
                    key,
                    quota,
                    local_receipt(due, Kinds::of(quota), cost),
                )))
            }
            Some(Err(Shortage::TooLate(Some(due)))) if due <= deadline => {
                return Step::DueAt(retry_time(due));
            }
            Some(Err(Shortage::TooLate(Some(due)))) => {
                Ok(Err(Shortage::TooLate(Some(retry_time(due)))))
            }
            Some(Err(Shortage::LockedUntil(end))) => {
                Ok(Err(Shortage::LockedUntil(retry_time(end))))
            }
            // A cost that is too much for a share still fits the quota, so it may pass later.
            Some(Err(_)) | None => Err(store_down()),
        };
        self.replica.common.observer.store_failed();
        Step::Decided(taken)
    }

    /// Returns when the tokens are due, or `None` if this limit grants nothing in an outage.
    fn take_from_allowance(
        &self,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        ahead: Duration,
    ) -> Option<Result<Time, Shortage>> {
        let now = self.clock.now();
        let on_failure = self.replica.on_failure();
        if on_failure == OnFailure::Refuse {
            return None;
        }
        Some(
            self.known
                .update(&self.replica.common, (key, now), |known| {
                    let locked_until = known.locked_until;
                    let allowance = self.allowance(known, quota, now);
                    let locked_until = locked_until.max(allowance.locked_until);
                    let due = match on_failure {
                        OnFailure::Allow => now,
                        _ if locked_until > now => return Err(Shortage::LockedUntil(locked_until)),
                        _ => Shortage::check(&allowance.meters, now, cost, now.after(ahead))?,
                    };
                    allowance.take(due, cost);
                    Ok(due)
                }),
        )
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
                .unwrap_or_default()
                .max(known.locked_until)
        });
        due.min(last_heard.unwrap_or_default().max(now + RETRY_WITHIN))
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

    pub(super) fn recover_later(self: &Arc<Self>) {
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
        for key in debtors {
            limit.pay_debt(key);
        }
    }
}
