//! A bulkhead whose slots are in a store.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::lease::{Holder, LeaseOp, LeaseVerb, Running};
use crate::bulkhead::limiter::Bulkhead;
use crate::bulkhead::permit::Permit;
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::decision::{Decision, Demand, Terms};
use crate::limit::grant::Grant;
use crate::limit::interface::{Capabilities, Common, Limit};
use crate::limit::snapshot::Snapshot;
use crate::redis::link::{Failure, OnFailure, Replica, Store, store_down};
use crate::redis::queue::{OwnedTerms, Queues};
use crate::rejection::{Reason, Rejection};

/// Nothing tells this replica when another one frees a slot, so its first waiter asks again at
/// intervals that grow from the first of these to the second.
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(20);
/// How long a refusal is repeated without asking, unless this replica frees a slot.
const REFUSAL_HOLDS: Duration = Duration::from_millis(10);
/// Forgetting a refusal costs only one more question to the store.
const MAX_REFUSALS: usize = 4096;

pub(crate) const MAX_LIMIT: u64 = u32::MAX as u64;

pub(crate) struct SharedBulkhead {
    pub(crate) replica: Replica,
    pub(super) store: Box<dyn Store<LeaseOp, u64>>,
    pub(super) connections: watch::Receiver<u64>,
    pub(super) lease_time: Duration,
    pub(super) serials: AtomicU64,
    pub(super) running: Mutex<Running>,
    limit: AtomicU64,
    /// It decides during an outage. It counts every lease, so it knows what is already running.
    share: Bulkhead,
    /// The waiters for a key are told when this replica frees one of its slots.
    queues: Queues<Notify>,
    refusals: Mutex<HashMap<Option<Key>, Refusal>>,
}

struct Refusal {
    holds_until: Instant,
    weight: u64,
    limit: u64,
}

impl SharedBulkhead {
    pub(crate) fn new(
        replica: Replica,
        store: impl Store<LeaseOp, u64> + 'static,
        limit: u64,
        lease_time: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            share: Bulkhead::new(limit.div_ceil(replica.fleet_size.into())),
            replica,
            connections: store.connections(),
            store: Box::new(store),
            lease_time,
            serials: AtomicU64::new(0),
            running: Mutex::default(),
            limit: limit.into(),
            queues: Queues::default(),
            refusals: Mutex::default(),
        })
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub(crate) fn set_limit(&self, limit: u64) {
        if self.limit.swap(limit, Relaxed) != limit {
            self.share
                .set_limit(limit.div_ceil(self.replica.fleet_size.into()));
            self.replica.common.observer.configured(limit, limit);
        }
    }

    pub(crate) async fn in_flight(&self, key: Option<Key>) -> Result<u64, Rejection> {
        let op = LeaseOp {
            verb: LeaseVerb::Peek,
            serial: 0,
            weight: 0,
            limit: 0,
        };
        self.store
            .call(key, op, |weight, _| weight)
            .await
            .map_err(|_| store_down())
    }

    pub(super) fn on_release(&self, key: Option<Key>) {
        self.refusals.lock().remove(&key);
        if let Some(queue) = self.queues.get(key) {
            queue.shared.notify_one();
        }
    }

    fn limit_for(&self, demand: &Demand) -> u64 {
        demand
            .limit
            .map_or_else(|| self.limit(), |plan| plan.min(MAX_LIMIT))
    }

    fn is_known_to_be_full(&self, demand: &Demand) -> bool {
        self.refusals
            .lock()
            .get(&demand.key)
            .is_some_and(|refusal| {
                refusal.holds_until > Instant::now()
                    && refusal.weight <= demand.cost
                    && refusal.limit >= self.limit_for(demand)
            })
    }

    fn remember_refusal(&self, demand: &Demand, limit: u64) {
        let mut refusals = self.refusals.lock();
        if refusals.len() >= MAX_REFUSALS {
            refusals.clear();
        }
        let holds_until = Instant::now() + REFUSAL_HOLDS;
        refusals.insert(
            demand.key,
            Refusal {
                holds_until,
                weight: demand.cost,
                limit,
            },
        );
    }

    /// Asks once: the store if it is up, and this replica's share otherwise. `None` means full.
    async fn ask(&self, request: &mut Request, verb: LeaseVerb) -> Result<Option<Permit>, Reason> {
        let (demand, limit) = (&request.demand, self.limit_for(&request.demand));
        if demand.cost > limit {
            return Err(Reason::TooCostly);
        }
        let share_of = |plan: u64| plan.min(MAX_LIMIT).div_ceil(self.replica.fleet_size.into());
        let in_share = Demand {
            limit: demand.limit.map(share_of),
            ..*demand
        };
        let failure = match request.holder.ask(verb, limit).await {
            Ok(true) => return Ok(Some(self.share.force(&in_share))),
            Ok(false) => {
                self.remember_refusal(demand, limit);
                return Ok(None);
            }
            Err(failure) => failure,
        };
        if !std::mem::replace(&mut request.has_failed, true) {
            self.replica.common.observer.store_failed();
        }
        match (failure, self.replica.on_failure()) {
            (Failure::Backlog, _) | (_, OnFailure::Refuse) => Err(Reason::StoreDown),
            (_, OnFailure::Allow) => Ok(Some(self.share.force(&in_share))),
            _ => match self.share.decide(&in_share, &Terms::NOW) {
                Decision::Admit(Grant::Permit(permit)) => Ok(Some(permit)),
                // It fits the whole limit, so it may pass once the store is back.
                Decision::Refuse(refusal) if refusal.reason == Reason::TooCostly => {
                    Err(Reason::StoreDown)
                }
                Decision::Refuse(refusal) if refusal.reason != Reason::Full => Err(refusal.reason),
                _ => Ok(None),
            },
        }
    }

    async fn acquire(&self, request: &mut Request, terms: &OwnedTerms) -> Result<Permit, Reason> {
        let key = request.demand.key;
        if request.demand.cost > self.limit_for(&request.demand) {
            return Err(Reason::TooCostly);
        } else if !self.is_known_to_be_full(&request.demand)
            && self.queues.get(key).is_none()
            && let Some(permit) = self.ask(request, LeaseVerb::Try).await?
        {
            return Ok(permit);
        } else if !terms.may_wait {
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
                if let Some(permit) = self.ask(request, LeaseVerb::Wait).await? {
                    return Ok(permit);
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

struct Request {
    demand: Demand,
    holder: Holder,
    /// Whether it has been counted as a failure of the store.
    has_failed: bool,
}

impl Limit for Arc<SharedBulkhead> {
    fn common(&self) -> &Common {
        &self.replica.common
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            holds_slots: true,
            shared: true,
            ..Default::default()
        }
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        let key = demand.key.or_else(|| demand.limit.map(Key::of_plan_text));
        let demand = Demand {
            cost: demand.cost,
            key,
            limit: demand.limit,
            ..Demand::ONE
        };
        let (limit, owned_terms) = (self.clone(), OwnedTerms::new(terms));
        self.replica
            .wait(self.store.runtime(), terms.intent, async move {
                let holder = Holder::new(&limit, key, demand.cost);
                let mut request = Request {
                    demand,
                    holder,
                    has_failed: false,
                };
                match limit.acquire(&mut request, &owned_terms).await {
                    Ok(permit) => Ok(Grant::Other(request.holder.grant(permit))),
                    Err(Reason::StoreDown) => Err(store_down()),
                    Err(reason) => Err(limit.share.refusal(&demand, reason)),
                }
            })
    }

    fn snapshot(&self) -> Snapshot {
        let share = self.share.snapshot();
        Snapshot {
            limit: self.limit(),
            queued: self.queues.len(),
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
}

impl fmt::Debug for SharedBulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBulkhead")
            .field("name", &self.replica.common.observer.name())
            .field("limit", &self.limit())
            .finish_non_exhaustive()
    }
}
