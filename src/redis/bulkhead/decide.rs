//! A shared bulkhead as a [`Limit`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::TryFutureExt;

use super::lease::Lease;
use super::ops::LeaseVerb;
use super::shared::{MAX_LIMIT, SharedBulkhead};
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::admit::wait;
use crate::limit::common::Common;
use crate::limit::decision::{Decision, Demand, Plan, Reply, Terms};
use crate::limit::guard::Guard;
use crate::limit::interface::{Limit, RateLimit};
use crate::limit::snapshot::Snapshot;
use crate::redis::link::{Failure, store_down};
use crate::redis::queue::OwnedTerms;
use crate::redis::replica::{OnFailure, attended};
use crate::rejection::{Reason, Rejection};

/// Nothing tells this replica when another one frees a slot, so its first waiter asks again at
/// intervals that grow from the first of these to the second.
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(20);

impl SharedBulkhead {
    /// Asks once: the store if it is up, and this replica's share otherwise. `None` means full.
    async fn ask(
        &self,
        applicant: &mut Applicant,
        verb: LeaseVerb,
    ) -> Result<Option<Guard>, Reason> {
        let demand = &applicant.demand;
        let limit = self.limit_for(&applicant.demand);
        if demand.cost > limit {
            return Err(Reason::TooCostly);
        }
        let share_of = |plan: u64| plan.min(MAX_LIMIT).div_ceil(self.replica.fleet_size.into());
        let plan = demand.slots().map(share_of).map(Plan::Slots);
        let in_share = Demand { plan, ..*demand };
        let failure = match applicant.lease.ask(verb, limit).await {
            Ok(true) => return Ok(Some(self.share.core.force(&in_share))),
            Ok(false) => {
                self.remember_refusal(demand, limit);
                return Ok(None);
            }
            Err(failure) => failure,
        };
        if !std::mem::replace(&mut applicant.has_failed, true) {
            self.replica.common.observer.store_failed();
        }
        let mut reply = Reply::default();
        match (failure, self.replica.on_failure()) {
            (Failure::Backlog, _) | (_, OnFailure::Refuse) => Err(Reason::StoreDown),
            (_, OnFailure::Allow) => Ok(Some(self.share.core.force(&in_share))),
            _ => match self.share.core.decide(&in_share, &Terms::now(), &mut reply) {
                Decision::Admit => Ok(Some(reply.grant.slots)),
                // It fits the whole limit, so it may pass once the store is back.
                Decision::Refuse(refusal) if refusal.reason == Reason::TooCostly => {
                    Err(Reason::StoreDown)
                }
                Decision::Refuse(refusal) if refusal.reason != Reason::Full => Err(refusal.reason),
                _ => Ok(None),
            },
        }
    }

    /// Returns whether a stalled request in this replica has lost its slots.
    async fn reclaim_one(&self, key: Option<Key>, terms: &OwnedTerms) -> bool {
        let common = &self.replica.common;
        terms.reclaims
            && common
                .stalls
                .reclaim_one(self.pool(key), &common.observer)
                .await
    }

    async fn acquire(
        &self,
        applicant: &mut Applicant,
        terms: &OwnedTerms,
    ) -> Result<Guard, Reason> {
        let key = applicant.demand.key;
        if applicant.demand.cost > self.limit_for(&applicant.demand) {
            return Err(Reason::TooCostly);
        }
        while self.queues.get(key).is_none() {
            if !self.is_known_to_be_full(&applicant.demand)
                && let Some(slots) = self.ask(applicant, LeaseVerb::Try).await?
            {
                return Ok(slots);
            }
            if !self.reclaim_one(key, terms).await {
                break;
            }
        }
        if !terms.may_wait {
            return Err(Reason::Full);
        }
        let member = self
            .queues
            .join(&self.replica.common, key, terms, 1)
            .ok_or(Reason::QueueFull)?;
        let waiting = async {
            let _front = member.queue.front.acquire().await;
            let mut pause = FIRST_POLL;
            loop {
                if let Some(slots) = self.ask(applicant, LeaseVerb::Wait).await? {
                    return Ok(slots);
                }
                if self.reclaim_one(key, terms).await {
                    continue;
                }
                Deadline::after(pause)
                    .limit(member.queue.shared.notified())
                    .await;
                pause = (pause * 3 / 2).min(SLOWEST_POLL);
            }
        };
        let waited = member.unless_displaced(terms.deadline.limit(waiting)).await;
        waited
            .ok_or(Reason::QueueFull)?
            .unwrap_or(Err(Reason::TimedOut))
    }
}

/// Requests without a key share one for each plan.
fn key_of(demand: &Demand) -> Option<Key> {
    demand.key.or_else(|| demand.slots().map(Key::of_plan_text))
}

struct Applicant {
    demand: Demand,
    lease: Lease,
    /// Whether it has been counted as a failure of the store.
    has_failed: bool,
}

impl Limit for Arc<SharedBulkhead> {
    fn common(&self) -> &Common {
        &self.replica.common
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>, _: &mut Reply) -> Decision {
        let key = key_of(demand);
        let demand = Demand {
            cost: demand.cost,
            key,
            plan: demand.plan,
            ..Demand::one()
        };
        let limit = self.clone();
        let owned_terms = OwnedTerms::new(terms);
        let deciding = attended(self.store.runtime(), terms, async move {
            let lease = Lease::new(&limit, key, demand.cost);
            let mut applicant = Applicant {
                demand,
                lease,
                has_failed: false,
            };
            match limit.acquire(&mut applicant, &owned_terms).await {
                Ok(slots) => Ok(applicant.lease.grant(slots)),
                Err(Reason::StoreDown) => Err(store_down()),
                Err(reason) => Err(limit.share.core.hinted(&demand, reason)),
            }
        });
        let limit = self.clone();
        wait(self, || {
            deciding
                .map_ok(move |lease| limit.replica.granted(Guard::new(Arc::new(lease), 0).into()))
        })
    }

    fn check(&self, demand: &Demand, _: Duration) -> Result<(), Rejection> {
        if demand.cost > self.limit_for(demand) {
            return Err(Rejection::by_capacity(
                Reason::TooCostly,
                demand.charged_key().is_some(),
            ));
        }
        Ok(())
    }

    fn queued_for(&self, demand: &Demand) -> usize {
        self.queues.len_of(key_of(demand))
    }

    fn snapshot(&self) -> Snapshot {
        let share = self.share.snapshot();
        Snapshot {
            limit: self.limit(),
            queued: self.queues.len() + self.common().lines.waiting(),
            in_flight: share.in_flight,
            keys: share.keys,
            ..self
                .common()
                .observer
                .snapshot(self.replica.admitted.load(Relaxed))
        }
    }

    fn set_max_keys(&self, max: usize) {
        self.share.set_max_keys(max);
    }

    fn as_rate(&self) -> Option<&dyn RateLimit> {
        None
    }
}
