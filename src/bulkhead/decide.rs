//! A local bulkhead as a [`Limit`].

use std::sync::Arc;
use std::time::Duration;

use super::core::{BulkheadCore, LockFreeClaim};
use super::state::claim::Claim;
use super::waiter::Waiter;
use crate::clock::Deadline;
use crate::limit::admit::wait;
use crate::limit::common::Common;
use crate::limit::decision::{Decision, Demand, Reclaim, Reply, Terms, Unit};
use crate::limit::guard::{Guard, Ticket};
use crate::limit::interface::{Limit, RateLimit, Sending};
use crate::limit::queue::Signal;
use crate::limit::snapshot::Snapshot;
use crate::rejection::{Reason, Rejection};

enum LockedClaim {
    Granted(Guard),
    Refused(Rejection),
    Queued(usize, Arc<Signal>),
}

impl Limit for Arc<BulkheadCore> {
    #[inline]
    fn common(&self) -> &Common {
        &self.common
    }

    #[inline]
    fn decide(&self, demand: &Demand, terms: &Terms<'_>, reply: &mut Reply) -> Decision {
        let claim = self.claim(demand);
        match self.try_take(&claim) {
            LockFreeClaim::Granted => {
                // The word opens only under a limit that fits into a ticket.
                reply.grant.slots = Guard::new(self.clone(), claim.cost as Ticket);
                Decision::Admit
            }
            LockFreeClaim::Full(estimate)
                if terms.max_wait.is_zero() && !self.common.stalls.is_watching() =>
            {
                Decision::Refuse(Rejection::of(Reason::Full).with_estimate(estimate))
            }
            _ => self.decide_under_lock(claim, terms, reply),
        }
    }

    fn check(&self, demand: &Demand, _: Duration) -> Result<(), Rejection> {
        let claim = self.claim(demand);
        let fits = self.with(|state| state.slots.cap().check(&claim));
        fits.map_err(|reason| Rejection::by_capacity(reason, claim.key.is_some()))
    }

    fn queued_for(&self, demand: &Demand) -> usize {
        let key = self.claim(demand).key;
        self.with(|state| state.slots.queued_for(key))
    }

    fn snapshot(&self) -> Snapshot {
        self.with(|state| Snapshot {
            limit: state.slots.limit(),
            in_flight: state.slots.held_by_all(),
            queued: state.slots.queued() + self.common.lines.waiting(),
            keys: state.slots.keys(),
            ..self.common.observer.snapshot(state.admitted)
        })
    }

    fn set_max_keys(&self, max: usize) {
        self.with(|state| state.slots.max_keys = max);
    }

    fn send_what_is_owed(&self) -> Option<Sending> {
        None
    }

    fn as_rate(&self) -> Option<&dyn RateLimit> {
        None
    }
}

impl BulkheadCore {
    #[inline]
    pub(super) fn claim(&self, demand: &Demand) -> Claim {
        let fingerprint = |key| self.common.fingerprints.of(key);
        Claim {
            key: demand.charged_key().map(fingerprint),
            tenant: demand.tenant.map(fingerprint),
            weight: demand.weight,
            priority: demand.priority,
            plan: demand.slots(),
            counts_bytes: demand.unit == Unit::Bytes,
            ..Claim::plain(demand.cost)
        }
    }

    fn decide_under_lock(
        self: &Arc<Self>,
        mut claim: Claim,
        terms: &Terms<'_>,
        reply: &mut Reply,
    ) -> Decision {
        claim.max_wait = terms.max_wait.into();
        claim.order = terms.order;
        let handover = self.common.make_room(claim.key, || {
            terms.reclaim != Reclaim::Never && self.with(|state| state.slots.lacks_room_for(&claim))
        });
        let may_wait = !terms.max_wait.is_zero()
            || (handover.is_some() && terms.reclaim == Reclaim::WithHandover);
        let served = self.with_newcomer(&claim, |state| {
            let Err(mut reason) = state.slots.try_take(&claim) else {
                return LockedClaim::Granted(self.lend(state, claim));
            };
            if reason == Reason::Full
                && claim.key.is_none()
                && let Some(controller) = &mut state.controller
            {
                controller.on_blocked();
            }
            if reason == Reason::Full && may_wait {
                match state.slots.join(claim, terms.queue) {
                    Ok((id, signal)) => return LockedClaim::Queued(id, signal),
                    Err(no_place) => reason = no_place,
                }
            }
            LockedClaim::Refused(self.refusal(state, &claim, reason))
        });
        match served {
            LockedClaim::Granted(guard) => {
                reply.grant.slots = guard;
                Decision::Admit
            }
            LockedClaim::Refused(rejection) => Decision::Refuse(rejection),
            LockedClaim::Queued(id, signal) => {
                let waiter = Waiter {
                    core: self.clone(),
                    claim,
                    id: Some(id),
                    signal,
                };
                let deadline = Deadline::after(terms.max_wait);
                wait(self, move || waiter.wait(deadline, handover))
            }
        }
    }
}
