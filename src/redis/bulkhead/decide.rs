//! A shared bulkhead as a [`Limit`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{FutureExt, TryFutureExt};
use tokio::time::Instant;

use super::lease::Lease;
use super::ops::LeaseVerb;
use super::shared::SharedBulkhead;
use crate::bulkhead::candidate::Candidate;
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::admit::wait;
use crate::limit::common::Common;
use crate::limit::decision::{Decision, Demand, Reply, Terms};
use crate::limit::guard::Guard;
use crate::limit::interface::{Limit, RateLimit, Sending};
use crate::limit::snapshot::Snapshot;
use crate::redis::backend::OnFailure;
use crate::redis::link::{Failure, store_down};
use crate::redis::replica::attended;
use crate::redis::waiter::{OwnedTerms, Queued};
use crate::rejection::{Reason, Rejection};

/// Nothing tells this replica when another one frees a slot, so its first waiter asks again at
/// intervals that grow from the first of these to the second.
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(20);

impl SharedBulkhead {
    /// Asks once: the store if it is up, and this replica's share otherwise. `None` means full.
    ///
    /// `margin` is what the request must leave free in this replica. The others are taken to need as much.
    async fn ask(
        &self,
        applicant: &mut Applicant,
        margin: f64,
        is_queued: bool,
    ) -> Result<Option<Guard>, Reason> {
        let Applicant {
            demand,
            lease,
            candidate,
            since,
            has_failed,
        } = applicant;
        let (whole, replicas) = (self.limit_for(demand), self.replica.fleet_size());
        if demand.cost > whole {
            return Err(Reason::TooCostly);
        }
        let limit = whole.saturating_sub((margin * replicas as f64).ceil() as u64);
        if !is_queued && self.is_known_to_be_full(demand, limit) {
            return Ok(None);
        }
        // A place among the fleet's waiters would keep the margin from those whom it is for.
        let verb = if is_queued && limit == whole {
            LeaseVerb::Wait
        } else {
            LeaseVerb::Try
        };
        let failure = match lease.ask(verb, limit).await {
            Ok(true) => return Ok(Some(candidate.take(since.elapsed()))),
            Ok(false) => {
                self.remember_refusal(demand, limit);
                return Ok(None);
            }
            Err(failure) => failure,
        };
        if !std::mem::replace(has_failed, true) {
            self.replica.common.observer.store_failed();
        }
        match (failure, self.replica.on_failure()) {
            (Failure::Backlog, _) | (_, OnFailure::Refuse) => Err(Reason::StoreDown),
            (_, OnFailure::Allow) => Ok(Some(candidate.take(since.elapsed()))),
            _ => match candidate.take_within(whole.div_ceil(replicas), since.elapsed()) {
                Ok(slots) => Ok(Some(slots)),
                Err(Reason::Full) => Ok(None),
                // It fits the whole limit, so it may pass once the store is back.
                Err(Reason::TooCostly) => Err(Reason::StoreDown),
                Err(reason) => Err(reason),
            },
        }
    }

    /// Returns whether a stalled request in this replica has lost its slots.
    async fn reclaim_one(&self, key: Option<Key>, terms: &OwnedTerms) -> bool {
        let Common {
            stalls, observer, ..
        } = &self.replica.common;
        terms.reclaims && stalls.reclaim_one(self.pool(key), observer).await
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
        while let Some(margin) = applicant.candidate.turn() {
            if let Some(slots) = self.ask(applicant, margin, false).await? {
                return Ok(slots);
            }
            if !self.reclaim_one(key, terms).await {
                break;
            }
        }
        if !terms.may_wait {
            return Err(Reason::Full);
        }
        applicant.candidate.join(terms.bound())?;
        let _queued = Queued::new(&self.replica.common);
        let waited = terms.deadline.limit(self.wait(applicant, terms)).await;
        waited.unwrap_or(Err(Reason::TimedOut))
    }

    /// Only the first waiter asks the store. A more deserving one can take its place at any time.
    async fn wait(&self, applicant: &mut Applicant, terms: &OwnedTerms) -> Result<Guard, Reason> {
        let mut pause = FIRST_POLL;
        loop {
            let margin = match applicant.candidate.next_turn().now_or_never() {
                Some(turn) => turn?,
                None => {
                    // Its place in the store would hold up the waiter that is now first.
                    applicant.lease.stop_waiting();
                    applicant.candidate.next_turn().await?
                }
            };
            if let Some(slots) = self.ask(applicant, margin, true).await? {
                return Ok(slots);
            }
            if !self.reclaim_one(applicant.demand.key, terms).await {
                Deadline::after(pause)
                    .limit(applicant.candidate.released())
                    .await;
                pause = (pause * 3 / 2).min(SLOWEST_POLL);
            }
        }
    }
}

/// Requests without a key share one for each plan.
fn key_of(demand: &Demand) -> Option<Key> {
    demand.key.or_else(|| demand.slots().map(Key::of_plan_text))
}

struct Applicant {
    demand: Demand,
    /// It comes before `candidate`, so that its release is sent before the next waiter asks.
    lease: Lease,
    candidate: Candidate,
    since: Instant,
    /// Whether it has been counted as a failure of the store.
    has_failed: bool,
}

impl Limit for Arc<SharedBulkhead> {
    fn common(&self) -> &Common {
        &self.replica.common
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>, _: &mut Reply) -> Decision {
        let key = key_of(demand);
        let demand = Demand { key, ..*demand };
        let max_wait = terms.max_wait;
        let limit = self.clone();
        let owned_terms = OwnedTerms::new(terms);
        let deciding = attended(self.store.runtime(), terms.is_unattended, async move {
            let lease = Lease::new(&limit, key, demand.cost);
            let share = limit.limit_for(&demand) / limit.replica.fleet_size();
            let mut applicant = Applicant {
                demand,
                lease,
                candidate: Candidate::new(&limit.local, &demand, share, max_wait),
                since: Instant::now(),
                has_failed: false,
            };
            match limit.acquire(&mut applicant, &owned_terms).await {
                Ok(slots) => Ok(applicant.lease.grant(slots)),
                Err(Reason::StoreDown) => Err(store_down()),
                Err(reason) => Err(applicant.candidate.refusal(reason)),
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
            let has_key = demand.charged_key().is_some();
            return Err(Rejection::by_capacity(Reason::TooCostly, has_key));
        }
        Ok(())
    }

    fn queued_for(&self, demand: &Demand) -> usize {
        self.local.queued_for(&Demand {
            key: key_of(demand),
            ..*demand
        })
    }

    fn snapshot(&self) -> Snapshot {
        let local = self.local.snapshot();
        let admitted = self.replica.admitted.load(Relaxed);
        Snapshot {
            limit: self.limit(),
            queued: local.queued + self.common().lines.waiting(),
            in_flight: local.in_flight,
            keys: local.keys,
            ..self.common().observer.snapshot(admitted)
        }
    }

    fn set_max_keys(&self, max: usize) {
        self.local.set_max_keys(max);
    }

    fn send_what_is_owed(&self) -> Option<Sending> {
        Some(Box::pin(self.replica.store.send_what_is_owed()))
    }

    fn as_rate(&self) -> Option<&dyn RateLimit> {
        None
    }
}
