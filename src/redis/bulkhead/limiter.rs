//! How much work may run at once, across a fleet.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::shared::{MAX_LIMIT, SharedBulkhead};
use crate::bulkhead::permit::Permit;
use crate::error::ConfigError;
use crate::key::Key;
use crate::limit::admit::acquire;
use crate::limit::decision::{Demand, Plan};
use crate::limit::interface::Limit;
use crate::limit::labels::Kind;
use crate::limit::snapshot::Snapshot;
use crate::redis::backend::OnFailure;
use crate::redis::replica::Replica;
use crate::redis::store::RedisStore;
use crate::rejection::Rejection;

/// A [`Bulkhead`](crate::Bulkhead) whose slots are in Redis. All bulkheads with the same name and
/// store share them.
///
/// See the [guide](crate::guide::redis).
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{BulkheadLayer, RedisBulkhead, RedisStore};
///
/// // All replicas share a database's 20 connections.
/// let store = RedisStore::new("redis://127.0.0.1:6379")?;
/// let db = RedisBulkhead::new(&store, "db", 20)?;
/// let layer = BulkheadLayer::from(db).wait(Duration::from_millis(100));
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisBulkhead(pub(crate) Arc<SharedBulkhead>);

impl RedisBulkhead {
    /// Makes this process's handle on the bulkhead called `name`.
    ///
    /// # Errors
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the limit is above `u32::MAX`.
    pub fn new(store: &RedisStore, name: &str, limit: u64) -> Result<Self, ConfigError> {
        Self::check(limit)?;
        let replica = Replica::new(store, Kind::Bulkhead, name, limit)?;
        let link = store.backend().leases(&store.settings, name);
        let bulkhead = SharedBulkhead::new(replica, link, limit);
        store.include_in_flush(Arc::downgrade(&bulkhead));
        Ok(Self(bulkhead))
    }

    /// Chooses what this bulkhead does while Redis does not answer, in place of the
    /// [store's choice](RedisStore::on_failure). It holds for all clones.
    #[must_use]
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        self.0.replica.set_on_failure(on_failure);
        self
    }

    /// Takes `cost` slots if they are free and no replica is waiting for them.
    pub async fn try_acquire(&self, cost: u64) -> Result<Permit, Rejection> {
        self.scope(None).try_acquire(cost).await
    }

    /// Takes `cost` slots, waiting at most `max_wait`. Waiters keep their order within a replica,
    /// and replicas take turns.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future releases whatever Redis granted, even if its answer has not arrived.
    pub async fn acquire(&self, cost: u64, max_wait: Duration) -> Result<Permit, Rejection> {
        self.scope(None).acquire(cost, max_wait).await
    }

    /// The cost that the whole fleet has in flight without a key.
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn in_flight(&self) -> Result<u64, Rejection> {
        self.scope(None).in_flight().await
    }

    /// The same methods, for one key's own slots.
    pub fn for_key(&self, key: Key) -> RedisBulkheadScope<'_> {
        self.scope(Some(key))
    }

    fn scope(&self, key: Option<Key>) -> RedisBulkheadScope<'_> {
        RedisBulkheadScope {
            bulkhead: self,
            key,
            plan: None,
        }
    }

    /// The limit that this replica holds the fleet to.
    pub fn limit(&self) -> u64 {
        self.0.limit()
    }

    /// Changes the limit that this replica holds the fleet to. Running work is left to finish.
    ///
    /// # Errors
    ///
    /// If the limit is above `u32::MAX`. The old one then stays.
    pub fn set_limit(&self, limit: u64) -> Result<(), ConfigError> {
        Self::check(limit)?;
        self.0.set_limit(limit);
        Ok(())
    }

    /// [`Bulkhead::set_max_queue`](crate::Bulkhead::set_max_queue).
    pub fn set_max_queue(&self, max: usize) {
        self.0.common().set_max_queue(max);
    }

    /// This process's state and counts.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    pub(crate) fn check(limit: u64) -> Result<(), ConfigError> {
        match limit {
            0..=MAX_LIMIT => Ok(()),
            _ => Err(ConfigError(format!(
                "a limit in Redis is at most {MAX_LIMIT}, not {limit}"
            ))),
        }
    }
}

impl fmt::Debug for RedisBulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One key of a [`RedisBulkhead`].
///
/// ```
/// use tower_weir::{Key, Permit, RedisBulkhead, Rejection};
///
/// async fn start_export(exports: &RedisBulkhead, user: &str) -> Result<Permit, Rejection> {
///     exports.for_key(Key::new(user)).try_acquire(1).await
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RedisBulkheadScope<'a> {
    bulkhead: &'a RedisBulkhead,
    key: Option<Key>,
    plan: Option<u64>,
}

impl RedisBulkheadScope<'_> {
    /// Uses `limit` in place of the bulkhead's own, so that each customer can have their own cap.
    pub fn with_plan(self, limit: u64) -> Self {
        self.bulkhead.0.common().observer.note_plans();
        Self {
            plan: Some(limit),
            ..self
        }
    }

    /// [`RedisBulkhead::try_acquire`] for this key.
    pub async fn try_acquire(self, cost: u64) -> Result<Permit, Rejection> {
        self.acquire(cost, Duration::ZERO).await
    }

    /// [`RedisBulkhead::acquire`] for this key.
    pub async fn acquire(self, cost: u64, max_wait: Duration) -> Result<Permit, Rejection> {
        let demand = Demand {
            cost,
            key: self.key,
            plan: self.plan.map(Plan::Slots),
            ..Demand::one()
        };
        acquire(&self.bulkhead.0, demand, max_wait, |guard| Permit {
            guard: std::mem::take(guard),
            cost,
        })
        .await
    }

    /// [`RedisBulkhead::in_flight`] for this key.
    pub async fn in_flight(self) -> Result<u64, Rejection> {
        self.bulkhead.0.in_flight(self.key).await
    }
}
