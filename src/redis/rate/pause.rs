//! Pauses a key, or every key, for the whole fleet.
//!
//! The store holds a key's pause. A pause for every key travels with the roll call, and each replica turns
//! it into a pause for each key that it asks about.

use std::time::Duration;

use super::claim::Claim;
use super::known::{LastRefusal, end_of};
use super::ops::RateVerb;
use super::shared::SharedRate;
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::grant::Kinds;
use crate::quota::value::Quota;
use crate::time::{Nanos, Time};

impl SharedRate {
    pub(super) fn pause(&self, key: Option<Key>, quota: &Quota, length: Duration) {
        let now = self.now();
        let is_longer = self.update_known(key, now, |known| {
            let before = known.paused_until;
            known.paused_until = before.max(end_of(length, now));
            known.refusal = LastRefusal::default();
            known.corrected_at = now;
            known.stock = None;
            known.paused_until > before
        });
        if is_longer {
            let until = self.store().now() + Nanos::from(length);
            self.owe(key, quota, RateVerb::Pause(until));
        }
    }

    pub(super) fn pause_all(&self, length: Duration) {
        let fleet = self.replica.fleet.clone();
        let until = self.store().now() + Nanos::from(length);
        fleet.pause(until);
        // This keeps the limit on the roll, and a flush waiting, until the store has the pause.
        let unfinished = self.store().unfinished().token();
        self.store().runtime().spawn(async move {
            Deadline::after(length).limit(fleet.announced(until)).await;
            drop(unfinished);
        });
        self.replica.store.backend().call_roll();
        self.pause(None, &self.quota(), length);
    }

    pub(super) fn follow_pause_for_all(&self, key: Option<Key>, quota: &Quota) {
        // Each estimate of the store's time gives the same pause a slightly different end.
        const SLACK: Duration = Duration::from_millis(20);
        let left = self.all_paused_for();
        if !left.is_zero() && self.store().is_up(key) {
            let paused_for = self.key_paused_for(key);
            if paused_for.is_zero() || left.saturating_sub(paused_for) > SLACK {
                self.pause(key, quota, left);
            }
        }
    }

    /// Whether the key's bucket might not show a pause as it is. It holds one as debt, which another rate
    /// would stretch or shrink, and under a default of windows alone the key may have no bucket.
    pub(super) fn needs_pause_key(&self, key: Option<Key>, quota: &Quota, now: Time) -> bool {
        let has_doubts = self.with_known(key, |known| {
            known.was_on_other_than(quota) || known.paused_until > now
        });
        has_doubts == Some(true) || !Kinds::of(&self.quota.read()).buckets
    }

    fn key_paused_for(&self, key: Option<Key>) -> Duration {
        let until = self.with_known(key, |known| known.paused_until);
        self.now().until(until.unwrap_or_default())
    }

    #[inline]
    pub(super) fn all_paused_for(&self) -> Duration {
        self.replica.fleet.paused_for(|| self.store().now())
    }

    pub(super) fn is_paused(&self, key: Option<Key>) -> bool {
        !self.key_paused_for(key).is_zero() || !self.all_paused_for().is_zero()
    }

    pub(super) async fn look_for_pause(&self, claim: &Claim) {
        let asked = self.now();
        if let Ok(answer) = self.ask(claim, RateVerb::Peek { as_plan: true }).await {
            let until = end_of(answer.paused_for, asked);
            self.update_known(claim.key, asked, |known| {
                known.paused_until = until.max(known.paused_until)
            });
        }
    }
}
