//! Tokens that a shared rate limit has granted, and that are not yet used.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::ops::{RateVerb, Receipt};
use super::shared::SharedRate;
use crate::key::Key;
use crate::limit::grant::{BoxedGrant, Grant, Started};
use crate::limit::observe::Observer;
use crate::quota::value::Quota;
use crate::redis::link::Arrival;
use crate::time::Time;

/// Dropping them gives them back.
pub(super) struct SharedTokens {
    /// `None` once they are spent.
    pub(super) limit: Option<Arc<SharedRate>>,
    pub(super) key: Option<Key>,
    pub(super) quota: Quota,
    pub(super) cost: u64,
    /// When they may be used, on this machine's clock.
    pub(super) due: Time,
    /// `None` if they came from this replica's stock or its allowance for an outage.
    pub(super) receipt: Option<Receipt>,
}

impl SharedTokens {
    pub(super) fn spend(mut self) {
        self.limit = None;
    }
}

impl From<SharedTokens> for Grant {
    fn from(tokens: SharedTokens) -> Self {
        Self::Other(Box::new(tokens))
    }
}

impl BoxedGrant for SharedTokens {
    fn start(mut self: Box<Self>, observer: &Observer) -> Started {
        let Some(limit) = self.limit.take() else {
            return Started::default();
        };
        limit.replica.admitted.fetch_add(1, Relaxed);
        observer.admitted();
        Started::charged(
            self.receipt
                .map_or_else(|| limit.store.store_time(self.due), |r| r.at),
        )
    }
}

impl Drop for SharedTokens {
    fn drop(&mut self) {
        let Self {
            key, quota, cost, ..
        } = *self;
        match (&self.limit, self.receipt) {
            (None, _) => {}
            (Some(limit), None) => limit.undo_local_grant(key, &quota, cost),
            (Some(limit), Some(receipt)) => {
                limit.note_settlement(key, cost, 0);
                limit.owe(
                    key,
                    &quota,
                    RateVerb::Undo {
                        cost,
                        receipt,
                        arrival: Arrival::InTime,
                    },
                );
            }
        }
    }
}
