//! How much work may run at once, across a fleet.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::lease::{SOURCE, Shared, Verb};
use super::remote::{Question, Remote, store_down};
use super::{Lease, RedisStore};
use crate::limiter::observe::{Kind, Observer};
use crate::limiter::{Demand, Grant, Pending, Snapshot, Terms, Verdict};
use crate::value::{ConfigError, Key, Rejection};

/// A [`Bulkhead`](crate::Bulkhead) whose slots are in Redis. All that have one name and store share
/// them.
///
/// Its calls need a tokio runtime. See the [guide](crate::guide::redis).
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{BulkheadLayer, RedisBulkhead, RedisStore};
///
/// // Twelve replicas share a database's 20 connections.
/// let store = RedisStore::new("redis://127.0.0.1:6379")?.replicas(12);
/// let db = RedisBulkhead::new(&store, "db", 20)?;
/// let layer = BulkheadLayer::from(db).wait(Duration::from_millis(100));
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisBulkhead(Arc<Shared>);

impl RedisBulkhead {
    /// Makes this process's handle on the bulkhead called `name`.
    ///
    /// # Errors
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the limit is above `u32::MAX`.
    pub fn new(store: &RedisStore, name: &str, limit: u64) -> Result<Self, ConfigError> {
        Self::check(limit)?;
        Ok(Self(Arc::new(Shared::new(
            Remote::new(store, Kind::Bulkhead, name, limit, SOURCE)?,
            limit,
        ))))
    }

    /// Takes `weight` slots if they are free and no replica is waiting for them.
    pub async fn try_acquire(&self, weight: u64) -> Result<Lease, Rejection> {
        self.scope(None).try_acquire(weight).await
    }

    /// Takes `weight` slots, waiting at most `max_wait`. Waiters keep their order within a replica,
    /// and replicas take turns.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future releases whatever Redis granted, even if its answer has not arrived.
    pub async fn acquire(&self, weight: u64, max_wait: Duration) -> Result<Lease, Rejection> {
        self.scope(None).acquire(weight, max_wait).await
    }

    /// The weight that the whole fleet has in flight without a key.
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn in_flight(&self) -> Result<u64, Rejection> {
        self.scope(None).in_flight().await
    }

    /// The same verbs, for one key's own slots.
    pub fn for_key(&self, key: Key) -> RedisBulkheadScope<'_> {
        self.scope(Some(key))
    }

    fn scope(&self, key: Option<Key>) -> RedisBulkheadScope<'_> {
        RedisBulkheadScope { bulkhead: self, key }
    }

    /// The limit that this replica holds the fleet to.
    pub fn limit(&self) -> u64 {
        self.0.limit.load(Relaxed)
    }

    /// Changes the limit that this replica holds the fleet to. Running work is left to finish.
    ///
    /// # Errors
    ///
    /// If the limit is above `u32::MAX`. The old one then stays.
    pub fn set_limit(&self, limit: u64) -> Result<(), ConfigError> {
        Self::check(limit)?;
        if self.0.limit.swap(limit, Relaxed) != limit {
            self.0.local.set_limit(limit.div_ceil(self.0.remote.store.replicas.into()));
            self.0.remote.forget_all();
            self.observer().configured(limit, limit);
        }
        Ok(())
    }

    /// This process's state and counts.
    pub fn snapshot(&self) -> Snapshot {
        self.0.remote.snapshot(self.0.local.snapshot(), self.limit())
    }

    pub(crate) fn check(limit: u64) -> Result<(), ConfigError> {
        let too_large =
            |_| ConfigError(format!("a limit in Redis is at most {}, not {limit}", u32::MAX));
        u32::try_from(limit).map(drop).map_err(too_large)
    }

    pub(in crate::limiter) fn observer(&self) -> &Observer {
        &self.0.remote.observer
    }

    pub(in crate::limiter) fn set_max_keys(&self, max: usize) {
        self.0.local.set_max_keys(max);
    }

    pub(in crate::limiter) fn ask(&self, demand: &Demand<'_>, terms: &Terms<'_>) -> Pending {
        let (shared, question) = (self.0.clone(), Question::new(demand, terms));
        Box::pin(async move {
            let result = shared.decide(question).await.map(|lease| Grant::Guard(Box::new(lease)));
            Verdict { result, levels: None }
        })
    }
}

impl fmt::Debug for RedisBulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBulkhead")
            .field("name", &self.observer().name())
            .field("limit", &self.limit())
            .field("store", &self.0.remote.store)
            .finish_non_exhaustive()
    }
}

/// One key of a [`RedisBulkhead`].
///
/// ```
/// use tower_weir::{Key, Lease, RedisBulkhead, Rejection};
///
/// async fn start_export(exports: &RedisBulkhead, user: &str) -> Result<Lease, Rejection> {
///     exports.for_key(Key::new(user)).try_acquire(1).await
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RedisBulkheadScope<'a> {
    bulkhead: &'a RedisBulkhead,
    key: Option<Key>,
}

impl RedisBulkheadScope<'_> {
    /// [`RedisBulkhead::try_acquire`] for this key.
    pub async fn try_acquire(self, weight: u64) -> Result<Lease, Rejection> {
        self.acquire(weight, Duration::ZERO).await
    }

    /// [`RedisBulkhead::acquire`] for this key.
    pub async fn acquire(self, weight: u64, max_wait: Duration) -> Result<Lease, Rejection> {
        let demand = Demand { cost: weight, key: self.key, ..Demand::ONE };
        if demand.is_free() {
            return Ok(self.bulkhead.0.blank(&demand));
        }
        let result = self.bulkhead.0.decide(Question::new(&demand, &Terms::within(max_wait))).await;
        self.bulkhead.observer().decided(result)
    }

    /// [`RedisBulkhead::in_flight`] for this key.
    pub async fn in_flight(self) -> Result<u64, Rejection> {
        let shared = &self.bulkhead.0;
        let answer = shared.remote.batcher.call(self.key, shared.op(Verb::Peek, 0, 0)).await;
        answer.and_then(|held| Some(*held.first()? as u64)).ok_or_else(store_down)
    }
}
