//! A local bulkhead as a [`Limit`].

use std::sync::Arc;

use super::limiter::Bulkhead;
use super::permit::Permit;
use super::state::slots::Claim;
use super::waiter::Waiter;
use crate::clock::Deadline;
use crate::limit::decision::{Decision, Demand, Miss, Terms};
use crate::limit::grant::Grant;
use crate::limit::interface::{Capabilities, Common, FastPath, Limit};
use crate::limit::queue::Signal;
use crate::limit::snapshot::Snapshot;
use crate::rejection::{Reason, Rejection};

/// What a demand got under the lock.
enum Outcome {
    Granted(Permit),
    Refused(Rejection),
    Queued(usize, Arc<Signal>),
}

impl Limit for Bulkhead {
    #[inline]
    fn common(&self) -> &Common {
        &self.core.common
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            holds_slots: true,
            adaptive: self.range().is_some(),
            ..Default::default()
        }
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        let (core, claim, waits) = (&self.core, self.claim(demand), !terms.max_wait.is_zero());
        if claim.is_plain() {
            match self.try_take(claim.weight).map_err(Miss::rejection) {
                Ok(permit) => return Decision::Admit(Grant::Permit(permit)),
                Err(Some(rejection)) if !waits => return Decision::Refuse(rejection),
                Err(_) => {}
            }
        }
        let outcome = core.with(|state| {
            let Err(mut reason) = state.slots.try_take(&claim) else {
                return Outcome::Granted(Permit::granted(core, state, claim));
            };
            if let (Reason::Full, None, Some(controller)) =
                (reason, claim.key, &mut state.controller)
            {
                controller.on_blocked();
            }
            if reason == Reason::Full && waits {
                match state.slots.join(claim, terms.queue, &mut state.wakeups) {
                    Ok((id, signal)) => return Outcome::Queued(id, signal),
                    Err(no_place) => reason = no_place,
                }
            }
            Outcome::Refused(core.refusal(state, &claim, reason))
        });
        match outcome {
            Outcome::Granted(permit) => Decision::Admit(Grant::Permit(permit)),
            Outcome::Refused(rejection) => Decision::Refuse(rejection),
            Outcome::Queued(id, signal) => {
                let waiter = Waiter {
                    core: core.clone(),
                    claim,
                    id: Some(id),
                    signal,
                };
                let deadline = Deadline::after(terms.max_wait);
                core.common.wait(move || waiter.wait(deadline))
            }
        }
    }

    fn snapshot(&self) -> Snapshot {
        self.snapshot()
    }

    fn set_max_keys(&self, max: usize) {
        self.set_max_keys(max);
    }

    fn fast_path(&self) -> FastPath {
        FastPath::Bulkhead(self.clone())
    }
}

impl Bulkhead {
    pub(super) fn claim(&self, demand: &Demand) -> Claim {
        let fingerprint = |key| self.core.common.fingerprints.of(key);
        Claim {
            weight: demand.cost,
            key: demand.charged_key().map(fingerprint),
            tenant: demand.tenant.map(fingerprint),
            priority: demand.priority,
            plan: demand.limit,
        }
    }

    /// Takes slots for a [plain](Claim::is_plain) claim, if the fast path can.
    #[inline]
    pub(crate) fn try_take(&self, weight: u64) -> Result<Permit, Miss> {
        self.core
            .try_take(weight)
            .map(|()| Permit::plain(&self.core, weight))
    }

    /// Counts work that a shared store has admitted, even above the limit.
    #[allow(dead_code, reason = "only a shared store needs it")]
    pub(crate) fn force(&self, demand: &Demand) -> Permit {
        let claim = self.claim(demand);
        self.core.with(|state| {
            state.slots.force(&claim);
            Permit::granted(&self.core, state, claim)
        })
    }

    /// Adds this process's retry hint to a refusal that a shared store has made.
    #[allow(dead_code, reason = "only a shared store needs it")]
    pub(crate) fn refusal(&self, demand: &Demand, reason: Reason) -> Rejection {
        self.core
            .with(|state| self.core.refusal(state, &self.claim(demand), reason))
    }
}
