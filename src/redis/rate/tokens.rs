//! Asks the store for tokens, and keeps them safe until a request has them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::claim::Claim;
use super::known::{Known, LastRefusal, end_of};
use super::ops::{RateAnswer, RateVerb, StoreReceipt};
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::grant::{ChargedAt, Kinds, Receipt};
use crate::quota::value::Quota;
use crate::rate::state::shortage::Shortage;
use crate::redis::link::{Arrival, Failure};
use crate::time::{Nanos, Time};

/// How long a replica repeats a refusal without asking again. It is therefore also the time in which
/// a reset, a refund or an upgrade reaches the whole fleet.
const REFUSAL_HOLDS: Nanos = Nanos::from_millis(900);

/// Tokens on their way to a request. Dropping them gives them back.
pub(super) struct SharedTokens {
    /// `None` once they are spent.
    limit: Option<Arc<SharedRate>>,
    key: Option<Key>,
    pub(super) quota: Quota,
    pub(super) receipt: Receipt,
}

impl SharedTokens {
    pub(super) fn due(&self) -> Time {
        self.receipt.at.local
    }

    pub(super) fn spend(mut self) -> Receipt {
        self.limit = None;
        self.receipt
    }
}

impl Drop for SharedTokens {
    fn drop(&mut self) {
        if let Some(limit) = &self.limit {
            limit.undo(self.key, &self.quota, &self.receipt);
        }
    }
}

/// For tokens from this replica's stock, or from its allowance for an outage.
pub(super) fn local_receipt(due: Time, kinds: Kinds, cost: u64) -> Receipt {
    Receipt {
        cost,
        at: ChargedAt::new(due, 0, kinds),
        ..Receipt::default()
    }
}

impl SharedRate {
    pub(super) fn tokens(self: &Arc<Self>, claim: &Claim, receipt: Receipt) -> SharedTokens {
        SharedTokens {
            limit: Some(self.clone()),
            key: claim.key,
            quota: claim.quota,
            receipt,
        }
    }

    fn undo(&self, key: Option<Key>, quota: &Quota, receipt: &Receipt) {
        let Receipt {
            cost, until_full, ..
        } = *receipt;
        if receipt.at.in_store.is_none() {
            return self.undo_local_grant(key, quota, cost);
        }
        self.note_settlement(key, cost, 0);
        let charge = self.in_store(receipt.at);
        let undo = RateVerb::Undo {
            cost,
            receipt: StoreReceipt { charge, until_full },
            arrival: Arrival::InTime,
        };
        self.owe(key, quota, undo);
    }

    pub(super) async fn take(
        self: &Arc<Self>,
        claim: &Claim,
        max_wait: Duration,
    ) -> Result<Result<SharedTokens, Shortage>, Failure> {
        let Claim { key, cost, .. } = *claim;
        let quota = &claim.quota;
        self.close_old_stock(key, quota).await;
        let asked = self.now();
        self.follow_pause_for_all(key, quota);
        self.journal.pay(key);
        let ask = |looks_for_pause| {
            let take = RateVerb::Take {
                cost,
                max_wait,
                looks_for_pause,
            };
            self.ask(claim, take)
        };
        let mut answer = ask(self.needs_pause_key(key, quota, asked)).await?;
        if answer.is_undecided {
            answer = ask(true).await?;
        }
        Ok(self.receive(claim, &answer, asked))
    }

    fn receive(
        self: &Arc<Self>,
        claim: &Claim,
        answer: &RateAnswer,
        asked: Time,
    ) -> Result<SharedTokens, Shortage> {
        let cost = claim.cost;
        // A top-up runs on the store's thread, whose clock is behind if the caller's is paused.
        let now = self.now().max(asked);
        let due = now.after(answer.wait);
        // Counting from before the question errs towards asking again early, and wastes no token.
        let holds_until = asked.after(answer.wait).min(asked + REFUSAL_HOLDS);
        let refusal = (!answer.granted).then_some(LastRefusal {
            holds_until,
            cost,
            due,
        });
        self.update_known(claim.key, now, |known| {
            known.remember(answer, &claim.quota, (asked, now), refusal);
        });
        let StoreReceipt { charge, until_full } = answer.receipt;
        self.last_serial.fetch_max(charge.serial, Relaxed);
        if answer.granted {
            let at = ChargedAt {
                in_store: Some(charge.at),
                ..ChargedAt::new(due, charge.serial, charge.kinds)
            };
            let receipt = Receipt {
                cost,
                at,
                until_full,
                ..Receipt::default()
            };
            Ok(self.tokens(claim, receipt))
        } else if answer.locked_for.is_zero() {
            Err(Shortage::TooLate(Some(due)))
        } else {
            Err(Shortage::LockedUntil(due))
        }
    }
}

impl Known {
    /// It leaves out what a later answer or correction has overtaken.
    fn remember(
        &mut self,
        answer: &RateAnswer,
        quota: &Quota,
        (asked, now): (Time, Time),
        refusal: Option<LastRefusal>,
    ) {
        let is_after_corrections = asked > self.corrected_at;
        if refusal.is_some() || self.was_on_other_than(quota) {
            self.refusal = refusal.filter(|_| is_after_corrections).unwrap_or_default();
        }
        if answer.receipt.charge.serial < self.serial && asked <= self.heard_at {
            return;
        }
        self.hear(answer, quota, now);
        self.locked_until = end_of(answer.locked_for, now);
        if is_after_corrections || !answer.paused_for.is_zero() {
            self.paused_until = end_of(answer.paused_for, now);
        }
    }
}
