//! Pauses a key, or every key, for the whole fleet.
//!
//! The store holds a key's pause. A pause for every key travels with the roll call, and each replica turns
//! it into a pause for each key that it asks about.

use std::time::Duration;

use super::known::LastRefusal;
use super::ops::RateVerb;
use super::shared::SharedRate;
use crate::key::Key;
use crate::quota::value::Quota;
use crate::time::Nanos;

impl SharedRate {
    pub(super) fn pause(&self, key: Option<Key>, quota: &Quota, length: Duration) {
        let now = self.now();
        let is_longer = self.update_known(key, now, |known| {
            let before = known.paused_until;
            known.paused_until = before.max(now.after(length));
            known.refusal = LastRefusal::default();
            known.corrected_at = now;
            known.stock = None;
            known.paused_until > before
        });
        if is_longer && !length.is_zero() {
            self.owe(
                key,
                quota,
                RateVerb::Pause(self.store().now() + Nanos::from(length)),
            );
        }
    }

    pub(super) fn pause_all(&self, length: Duration) {
        self.replica
            .fleet
            .pause(self.store().now() + Nanos::from(length));
        self.replica.store.backend().call_roll();
        self.pause(None, &self.quota(), length);
    }

    /// What is left of a pause for every key.
    #[inline]
    pub(super) fn all_paused_for(&self) -> Duration {
        self.replica.fleet.paused_for(|| self.store().now())
    }

    /// Whether this replica knows of a pause for the key.
    pub(super) fn is_paused(&self, key: Option<Key>) -> bool {
        let until = self.with_known(key, |known| known.paused_until);
        until.unwrap_or_default() > self.now() || !self.all_paused_for().is_zero()
    }

    /// Asks the store whether another replica has paused the key.
    pub(super) async fn look_for_pause(&self, key: Option<Key>, quota: &Quota) {
        let peek = self.op(quota, RateVerb::Peek { as_plan: true });
        let asked = self.now();
        if let Ok(answer) = self.store().ask(key, &peek).await {
            let until = asked.after(answer.paused_for);
            self.update_known(key, asked, |known| {
                known.paused_until = until.max(known.paused_until)
            });
        }
    }
}
