//! Corrects a charge: in the store, or during an outage in the allowance.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::known::Known;
use super::ops::{RateVerb, StoreCharge};
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::decision::Demand;
use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::{Keep, Refund};
use crate::quota::value::Quota;

/// Where a correction goes.
pub(super) struct Target {
    key: Option<Key>,
    quota: Quota,
    /// If the quota is only the default, the key may be on any plan.
    is_plan: bool,
}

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

    pub(super) fn target(&self, demand: &Demand) -> Target {
        let (key, quota) = self.resolve(demand);
        Target {
            key,
            quota,
            is_plan: demand.plan.is_some(),
        }
    }

    pub(super) fn charge_further(
        self: &Arc<Self>,
        target: &Target,
        first: Option<ChargedAt>,
        tokens: u64,
    ) -> ChargedAt {
        let Target { key, ref quota, .. } = *target;
        let now = self.clock.now();
        let mut charge = ChargedAt::new(now, 0, Kinds::of_charge(first, None));
        if self.store.is_up(key) {
            // Nobody waits for the store's answer, so the store is told which time to give the charge.
            let estimate = self.store.now();
            charge.in_store = Some(estimate);
            charge.serial = estimate.0.max(self.last_serial.load(Relaxed));
            self.send_settlement(target, first.and(Some(charge)), 0, tokens);
        } else if !quota.is_unlimited() {
            self.known
                .update(&self.replica.common, (key, now), |known| {
                    self.allowance(known, quota, now).take(now, tokens);
                });
            self.recover_later();
        }
        charge
    }

    pub(super) fn refund_one(&self, target: &Target, refund: &Refund) {
        let Refund {
            at,
            charged,
            tokens,
        } = *refund;
        if self.store.is_up(target.key) {
            return self.send_settlement(target, at, charged, charged - tokens);
        }
        let now = self.clock.now();
        let put_back = |known: &mut Known| {
            let at = at.map(|at| at.local.min(now));
            Some(known.allowance.as_mut()?.put_back(now, at, charged, tokens))
        };
        let rest = self.known.get(&self.replica.common, target.key, put_back);
        match rest.flatten().unwrap_or(tokens) {
            0 => {}
            rest => self.send_settlement(target, at, rest, 0),
        }
    }

    fn send_settlement(&self, target: &Target, at: Option<ChargedAt>, charged: u64, actual: u64) {
        self.pay_debt(target.key);
        self.note_settlement(target.key, charged, actual);
        let settle = RateVerb::Settle {
            charge: at.map(|at| self.in_store(at)),
            is_plan: target.is_plan,
            charged,
            actual,
        };
        self.owe(target.key, &target.quota, settle);
    }

    /// Gives back tokens that came from the stock or the allowance.
    pub(super) fn undo_local_grant(self: &Arc<Self>, key: Option<Key>, quota: &Quota, cost: u64) {
        let put_back =
            |known: &mut Known| !known.owes_the_store() && known.put_back_in_stock(quota, cost);
        if self.known.get(&self.replica.common, key, put_back) != Some(true) {
            let target = Target {
                key,
                quota: *quota,
                is_plan: true,
            };
            self.refund_one(
                &target,
                &Refund {
                    at: None,
                    charged: cost,
                    tokens: cost,
                },
            );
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
