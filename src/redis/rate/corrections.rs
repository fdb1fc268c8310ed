//! Corrects a charge: in the store, or during an outage in the allowance.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::known::Known;
use super::ops::{RateVerb, StoreCharge};
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::decision::Demand;
use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::Keep;
use crate::quota::value::Quota;

/// A key, its quota, and whether that is a plan and not the default.
type Target<'a> = (Option<Key>, &'a Quota, bool);

impl SharedRate {
    pub(super) fn in_store(&self, charge: ChargedAt) -> StoreCharge {
        StoreCharge {
            at: charge
                .in_store
                .unwrap_or_else(|| self.store.now() - (self.clock.now() - charge.local)),
            serial: charge.serial,
            kinds: charge.kinds,
        }
    }

    /// Corrects a charge, in the store or else in the allowance. Returns when a further charge was made.
    pub(super) fn correct(
        self: &Arc<Self>,
        demand: &Demand,
        at: Option<ChargedAt>,
        charged: u64,
        actual: u64,
    ) -> ChargedAt {
        let (key, quota) = self.resolve(demand);
        let now = self.clock.now();
        let is_plan = demand.plan.is_some();
        let mut further = ChargedAt::new(now, 0, at.map_or(Kinds::ALL, |at| at.kinds));
        if quota.is_unlimited() && !self.store.is_up(key) {
            return further;
        }
        if actual <= charged {
            self.refund((key, &quota, is_plan), at, charged, actual);
        } else if self.store.is_up(key) {
            // Nobody waits for the store's answer, so the store is told which time to give the charge.
            let estimate = self.store.now();
            further.in_store = Some(estimate);
            further.serial = estimate.0.max(self.last_serial.load(Relaxed));
            self.send_settlement(
                (key, &quota, is_plan),
                at.and(Some(further)),
                charged,
                actual,
            );
        } else {
            self.known
                .update(&self.replica.common, (key, now), |known| {
                    self.allowance(known, &quota, now)
                        .take(now, actual - charged);
                });
            self.recover_later();
        }
        further
    }

    fn refund(&self, target: Target<'_>, at: Option<ChargedAt>, charged: u64, actual: u64) {
        let (key, ..) = target;
        if self.store.is_up(key) {
            return self.send_settlement(target, at, charged, actual);
        }
        let now = self.clock.now();
        let refund = charged - actual;
        let put_back = |known: &mut Known| {
            let at = at.map(|at| at.local.min(now));
            Some(known.allowance.as_mut()?.put_back(now, at, charged, refund))
        };
        let rest = self.known.get(&self.replica.common, key, put_back);
        match rest.flatten().unwrap_or(refund) {
            0 => {}
            rest => self.send_settlement(target, at, rest, 0),
        }
    }

    fn send_settlement(
        &self,
        (key, quota, is_plan): Target<'_>,
        at: Option<ChargedAt>,
        charged: u64,
        actual: u64,
    ) {
        self.pay_debt(key);
        self.note_settlement(key, charged, actual);
        let settle = RateVerb::Settle {
            charge: at.map(|at| self.in_store(at)),
            is_plan,
            charged,
            actual,
        };
        self.owe(key, quota, settle);
    }

    /// Gives back tokens that came from the stock or the allowance.
    pub(super) fn undo_local_grant(self: &Arc<Self>, key: Option<Key>, quota: &Quota, cost: u64) {
        let put_back =
            |known: &mut Known| !known.owes_the_store() && known.put_back_in_stock(quota, cost);
        if self.known.get(&self.replica.common, key, put_back) != Some(true) {
            self.refund((key, quota, true), None, cost, 0);
        }
    }

    /// Counts a request that has kept its charge towards a lock-out.
    pub(super) fn keep(
        &self,
        (key, quota): (Option<Key>, &Quota),
        at: ChargedAt,
        attempt: u64,
        keep: Keep,
    ) {
        if self.store.is_up(key) {
            // Requests in flight may have used up the quota already, but the refusal is now longer.
            self.known.get(&self.replica.common, key, |known| {
                known.refusal = Default::default()
            });
            let charge = self.in_store(at);
            return self.owe(
                key,
                quota,
                RateVerb::Keep {
                    charge,
                    attempt,
                    keep,
                },
            );
        }
        let now = self.clock.now();
        self.known
            .update(&self.replica.common, (key, now), |known| {
                let locked_until = known.locked_until;
                let allowance = self.allowance(known, quota, now);
                if locked_until.max(allowance.locked_until) <= now
                    && allowance.meters.available(now) < attempt
                {
                    allowance.locked_until = now.after(keep.lock);
                }
            });
    }
}
