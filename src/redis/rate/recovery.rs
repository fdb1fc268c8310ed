//! Decides during an outage.

use std::sync::Arc;
use std::time::Duration;

use super::claim::Claim;
use super::debt::Debt;
use super::known::Known;
use super::outage::Allowance;
use super::shared::SharedRate;
use super::tokens::{SharedTokens, local_receipt};
use crate::limit::grant::Kinds;
use crate::quota::value::Quota;
use crate::rate::state::shortage::Shortage;
use crate::redis::backend::OnFailure;
use crate::redis::link::store_down;
use crate::rejection::Rejection;
use crate::time::{Nanos, Time};

/// How soon a client that is refused during an outage should try again.
const RETRY_WITHIN: Nanos = Nanos::from_millis(5000);

/// The tokens or why there are none, unless the request cannot be decided at all.
pub(super) type Taken = Result<Result<SharedTokens, Shortage>, Rejection>;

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
        let mut old = known
            .allowance
            .take_if(|old| old.is_stale || old.quota != *quota);
        let allowance = known.allowance.get_or_insert_with(|| {
            let replicas = self.replica.fleet_size();
            let granted = match &mut old {
                Some(old) => std::mem::take(&mut old.granted),
                None => self.journal.debts(known.key),
            };
            let mut new = Allowance::new(quota, known.meters.as_ref(), granted, replicas, now);
            if let Some(old) = old {
                new.succeed(*old, now);
            }
            Box::new(new)
        });
        allowance.meters.expire(now);
        allowance
    }

    /// Takes tokens from the key's allowance, whether or not it has them, and owes them to the store.
    pub(super) fn grant_alone(
        &self,
        known: &mut Known,
        quota: &Quota,
        (now, due): (Time, Time),
        tokens: u64,
    ) {
        let key = known.key;
        let Allowance {
            meters, granted, ..
        } = self.allowance(known, quota, now);
        let add = |debt: &mut Debt| {
            debt.add(now, due, tokens);
            debt.is_lifted |= self.replica.on_failure() == OnFailure::Allow;
        };
        self.journal.borrow(key, quota, meters, add);
        add(granted.under(quota, meters));
        meters.take(due, tokens);
    }

    /// Decides without the store, and books at most `ahead`.
    pub(super) fn fall_back(
        self: &Arc<Self>,
        claim: &Claim,
        ahead: Duration,
        deadline: Time,
    ) -> Step {
        let retry_time = |due| self.retry_time(claim, due);
        let taken = match self.take_from_allowance(claim, ahead) {
            Some(Ok(due)) => {
                let receipt = local_receipt(due, Kinds::of(&claim.quota), claim.cost);
                Ok(Ok(self.tokens(claim, receipt)))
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
        claim: &Claim,
        ahead: Duration,
    ) -> Option<Result<Time, Shortage>> {
        let now = self.now();
        let on_failure = self.replica.on_failure();
        if on_failure == OnFailure::Refuse {
            return None;
        }
        let all_paused_until = now.after(self.all_paused_for());
        Some(self.update_known(claim.key, now, |known| {
            let locked_until = known.locked_until;
            let paused_until = known.paused_until.max(all_paused_until);
            let allowance = self.allowance(known, &claim.quota, now);
            let locked_until = locked_until.max(allowance.locked_until);
            let is_paused = paused_until > now;
            if is_paused {
                allowance.meters.pause(paused_until);
            }
            let due = match on_failure {
                OnFailure::Allow if !is_paused => now,
                _ if locked_until > now => return Err(Shortage::LockedUntil(locked_until)),
                _ => Shortage::check(&allowance.meters, now, claim.cost, now.after(ahead))?,
            };
            self.grant_alone(known, &claim.quota, (now, due), claim.cost);
            Ok(due)
        }))
    }

    /// When to come back after a refusal that would last until `due` if the outage did.
    ///
    /// A share can be days from its next token while the store, once it is back, has plenty. So only
    /// what the store itself last said can send a client away for long.
    pub(super) fn retry_time(&self, claim: &Claim, due: Time) -> Time {
        let now = self.now();
        let last_heard = self.with_known(claim.key, |known| {
            let meters = known.meters_under(&claim.quota);
            let due = meters.and_then(|meters| meters.due(now, claim.cost));
            due.unwrap_or_default().max(known.closed_until())
        });
        let soon = now.after(self.all_paused_for()).max(now + RETRY_WITHIN);
        due.min(last_heard.unwrap_or_default().max(soon))
    }
}
