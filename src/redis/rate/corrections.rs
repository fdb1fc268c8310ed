//! Corrects a charge: in the store, or during an outage in the debt and the allowance.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::known::{Known, LastRefusal};
use super::ops::{RateVerb, StoreCharge};
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::decision::Demand;
use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::{Keep, Refund};
use crate::quota::value::Quota;
use crate::rate::state::meters::Meters;

/// Where a correction goes.
pub(super) struct Target {
    pub(super) key: Option<Key>,
    pub(super) quota: Quota,
    /// If the quota is only the default, the key may be on any plan.
    pub(super) is_plan: bool,
}

impl SharedRate {
    pub(super) fn in_store(&self, charge: ChargedAt) -> StoreCharge {
        StoreCharge {
            at: charge
                .in_store
                .unwrap_or_else(|| self.store().now() - (self.now() - charge.local)),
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
        let (key, now) = (target.key, self.now());
        let mut charge = ChargedAt::new(now, 0, Kinds::of_charge(first, None));
        let quota = match first.is_some() || target.is_plan {
            true => Some(target.quota),
            false => self.with_known(key, |known| known.last_quota()).flatten(),
        };
        match quota.filter(|quota| !quota.is_unlimited() && !self.store().is_up(key)) {
            Some(quota) => self.update_known(key, now, |known| {
                self.grant_alone(known, &quota, (now, now), tokens);
            }),
            None => {
                // Nobody waits for the store's answer, so the store is told which time to give the charge.
                let estimate = self.store().now();
                charge.in_store = Some(estimate);
                charge.serial = estimate.0.max(self.last_serial.load(Relaxed));
                self.settle(target, first.and(Some(charge)), 0, tokens);
            }
        }
        charge
    }

    pub(super) fn refund_one(&self, target: &Target, refund: &Refund) {
        let is_from_store = refund.at.is_some_and(|at| at.in_store.is_some());
        let quota = (&target.quota, target.is_plan);
        let own = (!is_from_store).then(|| self.journal.put_back(target.key, quota, refund));
        let Some(own) = own.flatten().filter(|own| own.tokens > 0) else {
            return self.settle(
                target,
                refund.at,
                refund.charged,
                refund.charged - refund.tokens,
            );
        };
        let now = self.now();
        self.with_known(target.key, |known| {
            let allowance = known.allowance.as_mut()?;
            allowance.meters.refund(now, Kinds::ALL, &own);
            allowance.granted.put_back(now, quota, &own)
        });
        if own.tokens < refund.tokens {
            self.settle(target, refund.at, refund.tokens - own.tokens, 0);
        }
    }

    fn settle(&self, target: &Target, at: Option<ChargedAt>, charged: u64, actual: u64) {
        self.note_settlement(target.key, charged, actual);
        let settle = RateVerb::Settle {
            charge: at.map(|at| self.in_store(at)),
            is_plan: target.is_plan,
            charged,
            actual,
        };
        self.owe(target.key, &target.quota, settle);
    }

    /// Applies a settlement that is on its way to the store to what this replica knows.
    pub(super) fn note_settlement(&self, key: Option<Key>, charged: u64, actual: u64) {
        let (now, is_down) = (self.now(), !self.store().is_up(key));
        let apply = |meters: &mut Meters| match charged.checked_sub(actual) {
            Some(tokens) => meters.refund(
                now,
                Kinds::ALL,
                &Refund {
                    at: None,
                    charged,
                    tokens,
                },
            ),
            None => meters.take(now, actual - charged),
        };
        self.with_known(key, |known| {
            known.refusal = LastRefusal::default();
            known.corrected_at = now;
            if let Some(meters) = &mut known.meters {
                apply(meters);
                known
                    .allowance
                    .iter_mut()
                    .for_each(|allowance| allowance.is_stale |= is_down);
            }
        });
    }

    /// Gives back tokens that came from the stock or the allowance.
    pub(super) fn undo_local_grant(&self, key: Option<Key>, quota: &Quota, cost: u64) {
        let put_back =
            |known: &mut Known| known.allowance.is_none() && known.put_back_in_stock(quota, cost);
        if self.with_known(key, put_back) != Some(true) {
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
    pub(super) fn keep(&self, target: &Target, at: ChargedAt, attempt: u64, keep: Keep) {
        let Target { key, ref quota, .. } = *target;
        if self.store().is_up(key) {
            // Requests in flight may have used up the quota already, but the refusal is now longer.
            self.with_known(key, |known| known.refusal = LastRefusal::default());
        } else {
            let now = self.now();
            self.update_known(key, now, |known| {
                self.allowance(known, quota, now)
                    .keep(now, at.local, attempt, keep);
            });
        }
        let charge = self.in_store(at);
        self.owe(
            key,
            quota,
            RateVerb::Keep {
                charge,
                attempt,
                keep,
            },
        );
    }
}
