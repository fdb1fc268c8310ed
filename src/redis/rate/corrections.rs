//! Corrects a charge: in the store, or during an outage in the allowance.

use std::sync::Arc;
use std::time::Duration;

use super::known::Known;
use super::ops::RateVerb;
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::grant::ChargedAt;
use crate::quota::value::Quota;
use crate::time::StoreTime;

impl SharedRate {
    fn in_store(&self, at: ChargedAt) -> StoreTime {
        at.in_store
            .unwrap_or_else(|| self.store.store_time(at.local))
    }

    /// Corrects a charge, in the store or else in the allowance.
    pub(super) fn settle(
        self: &Arc<Self>,
        (key, quota): (Option<Key>, &Quota),
        at: Option<ChargedAt>,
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
                    at.map(|at| at.local.min(now)),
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
        let at = at.map(|at| self.in_store(at));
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
        at: ChargedAt,
        cost: u64,
        lock: Duration,
    ) {
        if self.store.is_up(key) {
            // Requests in flight may have used up the quota already, but the refusal is now longer.
            self.known.get(&self.replica.common, key, |known| {
                known.refusal = Default::default()
            });
            let at = self.in_store(at);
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
                    allowance.locked_until = now.after(lock);
                }
            });
    }
}
