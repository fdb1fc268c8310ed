//! Layers over the limiters in Redis.

use super::bulkhead::BulkheadLayer;
use super::rate::RateLayer;
use crate::redis::bulkhead::limiter::RedisBulkhead;
use crate::redis::rate::limiter::RedisRateLimiter;

impl From<RedisRateLimiter> for RateLayer {
    fn from(limiter: RedisRateLimiter) -> Self {
        Self::over(limiter.0)
    }
}

impl From<RedisBulkhead> for BulkheadLayer {
    fn from(bulkhead: RedisBulkhead) -> Self {
        Self::over(bulkhead.0)
    }
}

impl<Q, M, R> RateLayer<Q, M, R> {
    /// The limiter behind this layer, if it is in Redis.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer, RedisRateLimiter, RedisStore};
    ///
    /// let store = RedisStore::new("redis://127.0.0.1:6379")?;
    /// let layer = RateLayer::from(RedisRateLimiter::new(&store, "api", Quota::per_second(9))?);
    /// assert_eq!(layer.redis_limiter().unwrap().quota(), Quota::per_second(9));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn redis_limiter(&self) -> Option<RedisRateLimiter> {
        self.limiter_as().map(RedisRateLimiter)
    }
}

impl<Q, M, R> BulkheadLayer<Q, M, R> {
    /// The bulkhead behind this layer, if it is in Redis.
    pub fn redis_bulkhead(&self) -> Option<RedisBulkhead> {
        self.limiter_as().map(RedisBulkhead)
    }
}
