//! Tokens that are granted but not yet used.

use std::sync::Arc;

use super::shards::{Lookup, RateCore};
use super::state::access::Access;
use super::state::key::KeyState;
use super::state::refunds::Receipt;
use crate::key::Fingerprint;
use crate::limit::observe::Observer;
use crate::rejection::Rejection;
use crate::time::Time;

/// How long readiness may go unused before it is decided again. It is long enough for a busy
/// scheduler, which must not cause refusals.
const FRESH: Time = 50_000_000;

/// One key of one limiter.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) core: Arc<RateCore>,
    pub(super) key: Option<Fingerprint>,
}

impl Owner {
    pub(super) fn with<T>(&self, f: impl FnOnce(&mut KeyState, &mut Access<'_>) -> T) -> T {
        self.core.with(Lookup::of(self.key), f)
    }
}

/// Tokens that are granted but not yet used. Dropping them gives them back.
pub(crate) struct Tokens {
    /// `None` once there is nothing to give back.
    owner: Option<Owner>,
    receipt: Receipt,
    offered: Time,
}

impl Tokens {
    pub(super) fn new(owner: Owner, receipt: Receipt) -> Self {
        Self {
            owner: Some(owner),
            receipt,
            offered: receipt.at,
        }
    }

    pub(crate) fn observer(&self) -> Option<&Observer> {
        self.owner.as_ref().map(|owner| &owner.core.common.observer)
    }

    /// Returns the time of the charge.
    pub(crate) fn spend(mut self) -> Time {
        self.owner = None;
        self.receipt.at
    }

    /// Notes that the service has turned ready only now, after a wait.
    pub(crate) fn offer(&mut self) {
        self.offered = self
            .owner
            .as_ref()
            .map_or(0, |owner| owner.core.clock.now());
    }

    /// Decides again if they were offered long ago. Otherwise many idle services, each with a token,
    /// could all start at once.
    pub(crate) fn confirm(&mut self) -> Result<(), Rejection> {
        let is_stale = |owner: &mut Owner| owner.core.clock.now() > self.offered + FRESH;
        let Some(owner) = self.owner.take_if(is_stale) else {
            return Ok(());
        };
        self.receipt = owner.with(|state, access| {
            state
                .renew(access, &self.receipt)
                .map_err(|shortage| shortage.rejection(access.now))
        })?;
        self.owner = Some(owner);
        Ok(())
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        if let Some(owner) = &self.owner {
            owner.with(|state, access| state.give_back(access, &self.receipt));
        }
    }
}
