//! How often work may start, across a fleet.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::RedisStore;
use super::rate_decision::{Shared, share};
use super::rate_script::{ExactQuota, SOURCE, Verb};
use super::remote::{Question, Remote, store_down};
use crate::limiter::observe::{Kind, Observer};
use crate::limiter::{Demand, Pending, RateLimiter, Snapshot, Terms};
use crate::value::{ConfigError, Key, Quota, Rejection};

/// A [`RateLimiter`] whose buckets are in Redis. All that have one name and store share them.
///
/// Its calls need a tokio runtime. See the [guide](crate::guide::redis).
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
pub struct RedisRateLimiter(Arc<Shared>);

impl RedisRateLimiter {
    /// Makes this process's handle on the limit called `name`.
    ///
    /// # Errors
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the quota is outside the
    /// [range](crate::guide::redis#range-and-precision) that Redis can count exactly.
    pub fn new(store: &RedisStore, name: &str, quota: Quota) -> Result<Self, ConfigError> {
        Ok(Self(Arc::new(Shared {
            quota: Arc::new(ExactQuota::new(quota)?).into(),
            remote: Remote::new(store, Kind::Rate, name, quota.smallest_burst(), SOURCE)?,
            quota_changed: Default::default(),
            local: RateLimiter::new(share(&quota, store.replicas)),
        })))
    }

    /// [`RateLimiter::try_acquire`], in one round trip.
    pub async fn try_acquire(&self, cost: u64) -> Result<(), Rejection> {
        self.scope(None).try_acquire(cost).await
    }

    /// [`RateLimiter::acquire`]. Waiters keep their order within a replica, and replicas take
    /// turns.
    pub async fn acquire(&self, cost: u64, max_wait: Duration) -> Result<(), Rejection> {
        self.scope(None).acquire(cost, max_wait).await
    }

    /// [`RateLimiter::settle`]. It is sent in the background, in order with later calls.
    pub fn settle(&self, charged: u64, actual: u64) {
        self.scope(None).settle(charged, actual);
    }

    /// [`RateLimiter::available`].
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn available(&self) -> Result<u64, Rejection> {
        self.scope(None).available().await
    }

    /// The same verbs, for one key's bucket.
    pub fn for_key(&self, key: Key) -> RedisRateScope<'_> {
        self.scope(Some(key))
    }

    fn scope(&self, key: Option<Key>) -> RedisRateScope<'_> {
        RedisRateScope { limiter: self, key, plan: None }
    }

    /// This replica's default quota.
    pub fn quota(&self) -> Quota {
        self.0.quota.lock().quota
    }

    /// Changes this replica's default quota. Each key moves to it at its next request, and keeps
    /// its balance, capped at the new burst.
    ///
    /// # Errors
    ///
    /// If Redis cannot count the quota exactly. The old one then stays.
    pub fn set_quota(&self, quota: Quota) -> Result<(), ConfigError> {
        let exact = Arc::new(ExactQuota::new(quota)?);
        let mut current = self.0.quota.lock();
        if std::mem::replace(&mut *current, exact).quota != quota {
            self.0.local.set_quota(share(&quota, self.0.remote.store.replicas));
            self.0.quota_changed.notify_waiters();
            self.observer().configured(quota.smallest_burst(), quota);
        }
        Ok(())
    }

    /// This process's state and counts.
    pub fn snapshot(&self) -> Snapshot {
        self.0.remote.snapshot(self.0.local.snapshot(), self.quota().smallest_burst())
    }

    #[cfg(feature = "config")]
    pub(crate) fn check(quota: Quota) -> Result<(), ConfigError> {
        ExactQuota::new(quota).map(drop)
    }

    pub(in crate::limiter) fn observer(&self) -> &Observer {
        &self.0.remote.observer
    }

    pub(in crate::limiter) fn set_max_keys(&self, max: usize) {
        self.0.local.set_max_keys(max);
    }

    pub(in crate::limiter) fn ask(&self, demand: &Demand<'_>, terms: &Terms<'_>) -> Pending {
        let (shared, question) = (self.0.clone(), Question::new(demand, terms));
        Box::pin(async move { shared.decide(question, true).await })
    }

    pub(in crate::limiter) fn correct(&self, demand: &Demand<'_>, actual: u64) {
        let Shared { remote, local, .. } = &*self.0;
        let key = demand.account();
        match self.0.quota_for(demand.plan).filter(|_| remote.batcher.is_open()) {
            Some(quota) if quota.quota == Quota::UNLIMITED => {}
            Some(quota) => remote
                .batcher
                .tell(key, quota.op(Verb::Settle, actual as f64 - demand.cost as f64, 0.0)),
            None => {
                let plan = demand.plan.map(|plan| share(plan, remote.store.replicas));
                local.correct(&Demand { key, plan: plan.as_ref(), ..*demand }, actual);
            }
        }
        remote.forget(key);
    }
}

impl fmt::Debug for RedisRateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisRateLimiter")
            .field("name", &self.observer().name())
            .field("quota", &self.quota())
            .field("store", &self.0.remote.store)
            .finish_non_exhaustive()
    }
}

/// One key of a [`RedisRateLimiter`]. It has the verbs of [`RateScope`](crate::RateScope).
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

impl RedisRateScope<'_> {
    fn demand(&self, cost: u64) -> Demand<'_> {
        Demand { cost, key: self.key, plan: self.plan.as_ref(), ..Demand::ONE }
    }

    /// Uses `plan` in place of the limiter's quota. A plan that Redis cannot count exactly is
    /// treated as if Redis were down.
    pub fn with_plan(self, plan: Quota) -> Self {
        Self { plan: Some(plan), ..self }
    }

    /// [`RedisRateLimiter::try_acquire`] for this key.
    pub async fn try_acquire(self, cost: u64) -> Result<(), Rejection> {
        self.acquire(cost, Duration::ZERO).await
    }

    /// [`RedisRateLimiter::acquire`] for this key.
    pub async fn acquire(self, cost: u64, max_wait: Duration) -> Result<(), Rejection> {
        if self.demand(cost).is_free() {
            return Ok(());
        }
        let question = Question::new(&self.demand(cost), &Terms::within(max_wait));
        let result = self.limiter.0.decide(question, false).await.result;
        self.limiter.observer().decided(result).map(|grant| drop(grant.begin()))
    }

    /// [`RedisRateLimiter::settle`] for this key.
    pub fn settle(self, charged: u64, actual: u64) {
        self.limiter.correct(&self.demand(charged), actual);
    }

    /// [`RedisRateLimiter::available`] for this key.
    pub async fn available(self) -> Result<u64, Rejection> {
        let answer = self.call(Verb::Peek).await?;
        Ok(answer.map_or(u64::MAX, |tokens| tokens as u64))
    }

    /// Fills this key's bucket. Other replicas that have just refused it do so until its retry
    /// time.
    ///
    /// # Errors
    ///
    /// If Redis does not answer.
    pub async fn reset(self) -> Result<(), Rejection> {
        self.key.into_iter().for_each(|key| self.limiter.0.local.for_key(key).reset());
        self.call(Verb::Reset).await?;
        self.limiter.0.remote.forget(self.key);
        Ok(())
    }

    /// The first number of the answer. An unlimited quota has nothing in Redis to ask about.
    async fn call(self, verb: Verb) -> Result<Option<f64>, Rejection> {
        let quota = self.limiter.0.quota_for(self.plan.as_ref()).ok_or_else(store_down)?;
        if quota.quota == Quota::UNLIMITED {
            return Ok(None);
        }
        let op = quota.op(verb, 0.0, self.plan.is_some().into());
        Ok(self
            .limiter
            .0
            .remote
            .batcher
            .call(self.key, op)
            .await
            .ok_or_else(store_down)?
            .first()
            .copied())
    }
}
