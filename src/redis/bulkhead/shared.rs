//! One replica's state for a shared bulkhead.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::ops::{LeaseOp, LeaseVerb, Running};
use crate::bulkhead::core::BulkheadCore;
use crate::key::{Fingerprint, Key};
use crate::limit::decision::Demand;
use crate::redis::link::{Store, store_down};
use crate::redis::replica::Replica;
use crate::rejection::Rejection;

/// How long a refusal is repeated without asking, unless this replica frees a slot.
const REFUSAL_HOLDS: Duration = Duration::from_millis(10);
/// Forgetting a refusal costs only one more question to the store.
const MAX_REFUSALS: usize = 4096;

pub(crate) const MAX_LIMIT: u64 = u32::MAX as u64;

pub(crate) struct SharedBulkhead {
    pub(crate) replica: Replica,
    pub(super) store: Box<dyn Store<LeaseOp>>,
    pub(super) connections: watch::Receiver<u64>,
    pub(super) serials: AtomicU64,
    pub(super) running: Mutex<Running>,
    limit: AtomicU64,
    /// It orders this replica's waiters. It counts every lease, so in an outage it knows what is running.
    pub(super) local: Arc<BulkheadCore>,
    refusals: Mutex<HashMap<Option<Key>, RecentRefusal>>,
}

struct RecentRefusal {
    holds_until: Instant,
    cost: u64,
    limit: u64,
}

impl SharedBulkhead {
    pub(crate) fn new(replica: Replica, store: Box<dyn Store<LeaseOp>>, limit: u64) -> Arc<Self> {
        Arc::new(Self {
            local: BulkheadCore::gated(),
            replica,
            connections: store.connections(),
            store,
            serials: AtomicU64::new(0),
            running: Mutex::default(),
            limit: limit.into(),
            refusals: Mutex::default(),
        })
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub(crate) fn set_limit(&self, limit: u64) {
        if self.limit.swap(limit, Relaxed) != limit {
            self.replica.common.observer.configured(limit, limit);
        }
    }

    pub(crate) async fn in_flight(&self, key: Option<Key>) -> Result<u64, Rejection> {
        let op = LeaseOp {
            verb: LeaseVerb::Peek,
            serial: 0,
            cost: 0,
            limit: 0,
        };
        self.store.ask(key, &op).await.map_err(|_| store_down())
    }

    /// What stands for `key` among the watched requests.
    pub(super) fn pool(&self, key: Option<Key>) -> Option<Fingerprint> {
        key.map(|key| self.replica.common.fingerprints.of(key))
    }

    pub(super) fn forget_refusal(&self, key: Option<Key>) {
        self.refusals.lock().remove(&key);
    }

    pub(super) fn limit_for(&self, demand: &Demand) -> u64 {
        demand
            .slots()
            .map_or_else(|| self.limit(), |plan| plan.min(MAX_LIMIT))
    }

    pub(super) fn is_known_to_be_full(&self, demand: &Demand, limit: u64) -> bool {
        let refusals = self.refusals.lock();
        refusals.get(&demand.key).is_some_and(|refusal| {
            refusal.holds_until > Instant::now()
                && refusal.cost <= demand.cost
                && refusal.limit >= limit
        })
    }

    pub(super) fn remember_refusal(&self, demand: &Demand, limit: u64) {
        let mut refusals = self.refusals.lock();
        if refusals.len() >= MAX_REFUSALS {
            refusals.clear();
        }
        let refusal = RecentRefusal {
            holds_until: Instant::now() + REFUSAL_HOLDS,
            cost: demand.cost,
            limit,
        };
        refusals.insert(demand.key, refusal);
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
