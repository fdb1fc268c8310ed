//! Corrects a charge: in the store, or during an outage in the debt and the allowance.

use std::sync::atomic::Ordering::Relaxed;

use super::claim::Claim;
use super::known::{Known, LastRefusal};
use super::ops::{RateVerb, StoreCharge};
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::{Keep, Refund};
use crate::quota::value::Quota;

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

    pub(super) fn charge_further(
        &self,
        claim: &Claim,
        first: Option<ChargedAt>,
        tokens: u64,
    ) -> ChargedAt {
        let (key, now) = (claim.key, self.now());
        let mut charge = ChargedAt::new(now, 0, Kinds::of_charge(first, None));
        let quota = match first.is_some() || claim.is_plan {
            true => Some(claim.quota),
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
                self.settle(claim, first.and(Some(charge)), 0, tokens);
            }
        }
        charge
    }

    pub(super) fn refund_one(&self, claim: &Claim, refund: &Refund) {
        let is_from_store = refund.at.is_some_and(|at| at.in_store.is_some());
        let own = (!is_from_store).then(|| self.journal.put_back(claim, refund));
        let Some(own) = own.flatten().filter(|own| own.tokens > 0) else {
            let actual = refund.charged - refund.tokens;
            return self.settle(claim, refund.at, refund.charged, actual);
        };
        let now = self.now();
        self.with_known(claim.key, |known| {
            let allowance = known.allowance.as_mut()?;
            allowance.meters.refund(now, Kinds::ALL, &own);
            allowance.granted.put_back(now, claim, &own)
        });
        if own.tokens < refund.tokens {
            self.settle(claim, refund.at, refund.tokens - own.tokens, 0);
        }
    }

    fn settle(&self, claim: &Claim, at: Option<ChargedAt>, charged: u64, actual: u64) {
        self.note_settlement(claim.key, charged, actual);
        let settle = RateVerb::Settle {
            charge: at.map(|at| self.in_store(at)),
            is_plan: claim.is_plan,
            charged,
            actual,
        };
        self.owe(claim.key, &claim.quota, settle);
    }

    /// Applies a settlement that is on its way to the store to what this replica knows.
    pub(super) fn note_settlement(&self, key: Option<Key>, charged: u64, actual: u64) {
        let (now, is_down) = (self.now(), !self.store().is_up(key));
        self.with_known(key, |known| {
            known.refusal = LastRefusal::default();
            known.corrected_at = now;
            let Some(meters) = &mut known.meters else {
                return;
            };
            match charged.checked_sub(actual) {
                Some(tokens) => meters.refund(now, Kinds::ALL, &Refund::undated(charged, tokens)),
                None => meters.take(now, actual - charged),
            }
            if let Some(allowance) = &mut known.allowance {
                allowance.is_stale |= is_down;
            }
        });
    }

    /// Gives back tokens that came from the stock or the allowance.
    pub(super) fn undo_local_grant(&self, key: Option<Key>, quota: &Quota, cost: u64) {
        let put_back =
            |known: &mut Known| known.allowance.is_none() && known.put_back_in_stock(quota, cost);
        if self.with_known(key, put_back) != Some(true) {
            let claim = Claim {
                key,
                quota: *quota,
                is_plan: true,
                cost,
            };
            self.refund_one(&claim, &Refund::undated(cost, cost));
        }
    }

    /// Counts a request that has kept its charge towards a lock-out.
    pub(super) fn keep(&self, claim: &Claim, at: ChargedAt, keep: Keep) {
        let (key, quota, attempt) = (claim.key, &claim.quota, claim.cost);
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
        let verb = RateVerb::Keep {
            charge: self.in_store(at),
            attempt,
            keep,
        };
        self.owe(key, quota, verb);
    }
}
