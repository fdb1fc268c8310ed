//! How often work may start, across a fleet.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::shared::SharedRate;
use crate::error::ConfigError;
use crate::key::Key;
use crate::limit::admit::acquire;
use crate::limit::decision::Demand;
use crate::limit::grant::Kinds;
use crate::limit::interface::{Adjustment, Limit, RateLimit, settle_directly};
use crate::limit::labels::Kind;
use crate::limit::snapshot::Snapshot;
use crate::limit::usage::Usage;
use crate::quota::value::Quota;
use crate::redis::backend::OnFailure;
use crate::redis::replica::Replica;
use crate::redis::scripts::rate_units;
use crate::redis::store::RedisStore;
use crate::rejection::Rejection;
use crate::time::Nanos;

/// A [`RateLimiter`](crate::RateLimiter) whose state is in Redis. All limiters with the same name and store share it.
///
/// See the [guide](crate::guide::redis).
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{Quota, RateLayer, RedisRateLimiter, RedisStore};
///
/// let store = RedisStore::new("redis://127.0.0.1:6379")?;
/// let rate = RedisRateLimiter::new(&store, "api", Quota::per_second(100))?;
/// let layer = RateLayer::from(rate.clone());
///
/// async fn job(rate: &RedisRateLimiter) -> Result<(), tower_weir::Rejection> {
///     rate.acquire(1, Duration::from_secs(1)).await
/// }
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisRateLimiter(pub(crate) Arc<SharedRate>);

impl RedisRateLimiter {
    /// Makes this process's handle on the limit called `name`.
    ///
    /// # Errors
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the quota is outside the
    /// [range](crate::guide::redis_reference#range-and-precision) that Redis can count.
    pub fn new(store: &RedisStore, name: &str, quota: Quota) -> Result<Self, ConfigError> {
        Self::check(&quota, Duration::ZERO)?;
        let replica = Replica::new(store, Kind::Rate, name, quota.max_cost())?;
        let limit = SharedRate::new(replica, store.journal(name), quota);
        store.include_in_flush(Arc::downgrade(&limit));
        Ok(Self(limit))
    }

    /// Chooses what this limit does while Redis does not answer, in place of the
    /// [store's choice](RedisStore::on_failure). It holds for all clones.
    #[must_use]
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        self.0.replica.set_on_failure(on_failure);
        self
    }

    /// Buys up to `horizon` of this replica's demand from Redis ahead of time, so that requests for a
    /// busy key need no round trip. It holds for all clones, and zero turns it off.
    ///
    /// The fleet never gets more in total than Redis has granted. But a short span can see one batch
    /// more for each replica than the quota allows. Quiet keys and small quotas are not prefetched. See
    /// the [guide](crate::guide::redis#prefetching).
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{Quota, RedisRateLimiter, RedisStore};
    ///
    /// let store = RedisStore::new("redis://127.0.0.1:6379")?;
    /// let everyone = RedisRateLimiter::new(&store, "all", Quota::per_second(20_000).burst(2000))?
    ///     .prefetch(Duration::from_millis(50))?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the quota has a window, the limiter has a lock-out, or `horizon` is over ten seconds.
    pub fn prefetch(self, horizon: Duration) -> Result<Self, ConfigError> {
        Self::check(&self.quota(), horizon)?;
        if self.0.may_be_locked() && !horizon.is_zero() {
            return Err(ConfigError(
                "`prefetch` cannot be combined with a lock-out".into(),
            ));
        }
        self.0.set_prefetch_horizon(horizon);
        Ok(self)
    }

    /// [`RateLimiter::try_acquire`](crate::RateLimiter::try_acquire), with a round trip unless this replica knows the answer.
    #[inline]
    pub fn try_acquire(
        &self,
        cost: u64,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync {
        self.scope(None).try_acquire(cost)
    }

    /// [`RateLimiter::acquire`](crate::RateLimiter::acquire). Waiters keep their order within a replica, and replicas take
    /// turns.
    #[inline]
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync {
        self.scope(None).acquire(cost, max_wait)
    }

    /// [`RateLimiter::settle`](crate::RateLimiter::settle). It is sent in the background, in order with later calls.
    pub fn settle(&self, charged: u64, actual: u64) {
        self.scope(None).settle(charged, actual);
    }

    /// [`RateLimiter::available`](crate::RateLimiter::available).
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn available(&self) -> Result<u64, Rejection> {
        self.scope(None).available().await
    }

    /// [`RateLimiter::usage`](crate::RateLimiter::usage).
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn usage(&self) -> Result<Vec<Usage>, Rejection> {
        self.scope(None).usage().await
    }

    /// [`RateLimiter::pause`](crate::RateLimiter::pause), for every key on every replica. It is sent in the
    /// background. The other replicas follow at once for requests without a key, and within a second for the rest.
    pub fn pause(&self, length: Duration) {
        self.0.pause_all(length);
    }

    /// The same methods, for one key.
    #[inline]
    pub fn for_key(&self, key: Key) -> RedisRateScope<'_> {
        self.scope(Some(key))
    }

    fn scope(&self, key: Option<Key>) -> RedisRateScope<'_> {
        RedisRateScope {
            limiter: self,
            key,
            plan: None,
        }
    }

    /// This replica's default quota.
    pub fn quota(&self) -> Quota {
        self.0.quota()
    }

    /// Changes this replica's default quota. Each key moves to it at its next request. A bucket keeps
    /// its balance, capped at the new burst, and a window keeps the amount used.
    ///
    /// # Errors
    ///
    /// If Redis cannot count the quota, or it has a window and the limiter prefetches. The old quota
    /// then stays.
    pub fn set_quota(&self, quota: Quota) -> Result<(), ConfigError> {
        Self::check(&quota, self.0.prefetch_horizon().into())?;
        self.0.set_quota(quota);
        Ok(())
    }

    /// [`RateLimiter::set_max_queue`](crate::RateLimiter::set_max_queue).
    pub fn set_max_queue(&self, max: usize) {
        self.0.common().set_max_queue(max);
    }

    /// This process's state and counts.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    pub(crate) fn prefetches(&self) -> bool {
        self.0.prefetch_horizon() > Nanos::ZERO
    }

    pub(crate) fn check(quota: &Quota, prefetch: Duration) -> Result<(), ConfigError> {
        if Kinds::of(quota).windows && !prefetch.is_zero() {
            let cause = "tokens that are bought ahead could be spent in another window";
            return Err(ConfigError(format!(
                r#"`prefetch` cannot be combined with "{quota}": {cause}"#
            )));
        } else if prefetch > Duration::from_secs(10) {
            return Err(ConfigError(
                "`prefetch` can be at most 10 s; 50 ms suits most limits".into(),
            ));
        }
        rate_units::check(quota)
    }
}

impl fmt::Debug for RedisRateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One key of a [`RedisRateLimiter`]. It has the methods of [`RateScope`](crate::RateScope).
///
/// ```
/// use tower_weir::{Key, Quota, RedisRateLimiter, Rejection};
///
/// async fn charge(rate: &RedisRateLimiter, user: &str) -> Result<u64, Rejection> {
///     let user = rate.for_key(Key::new(user)).with_plan(Quota::per_hour(1000));
///     user.try_acquire(1).await?;
///     user.available().await
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RedisRateScope<'a> {
    limiter: &'a RedisRateLimiter,
    key: Option<Key>,
    plan: Option<Quota>,
}

impl<'a> RedisRateScope<'a> {
    #[inline]
    fn demand(&self, cost: u64) -> Demand {
        Demand::for_rate(cost, self.key, self.plan.as_ref())
    }

    /// Uses `plan` in place of the limiter's quota.
    pub fn with_plan(self, plan: Quota) -> Self {
        self.limiter.0.common().observer.note_plans();
        Self {
            plan: Some(plan),
            ..self
        }
    }

    /// [`RedisRateLimiter::try_acquire`] for this key.
    #[inline]
    pub fn try_acquire(
        self,
        cost: u64,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<'a> {
        self.acquire(cost, Duration::ZERO)
    }

    /// [`RedisRateLimiter::acquire`] for this key.
    #[inline]
    pub fn acquire(
        self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<'a> {
        acquire(&self.limiter.0, self.demand(cost), max_wait, |_| ())
    }

    /// [`RedisRateLimiter::settle`] for this key.
    pub fn settle(self, charged: u64, actual: u64) {
        settle_directly(&self.limiter.0, &self.demand(charged), actual);
    }

    /// [`RedisRateLimiter::available`] for this key.
    pub async fn available(self) -> Result<u64, Rejection> {
        Ok(self.limiter.0.peek(&self.demand(0)).await?.0)
    }

    /// [`RedisRateLimiter::usage`] for this key. Give the key's [plan](Self::with_plan) if it has one.
    pub async fn usage(self) -> Result<Vec<Usage>, Rejection> {
        let (_, levels) = self.limiter.0.peek(&self.demand(0)).await?;
        Ok(levels.iter().map(Usage::new).collect())
    }

    /// [`RateScope::set_used`](crate::RateScope::set_used). Every replica follows within a second.
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn set_used(self, used: u64) -> Result<(), Rejection> {
        self.limiter.0.set_used(&self.demand(0), used).await
    }

    /// [`RedisRateLimiter::pause`] for this key alone. Every replica follows at once.
    pub fn pause(self, length: Duration) {
        self.limiter
            .0
            .adjust(&self.demand(0), None, Adjustment::Pause(length));
    }

    /// Gives this key its whole quota again, and ends its own pause or lock-out. Every replica follows
    /// within a second.
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn reset(self) -> Result<(), Rejection> {
        self.limiter.0.reset_key(&self.demand(0)).await
    }
}
