//! The types of limiter that code can ask for by name.

use crate::bulkhead::limiter::Bulkhead;
use crate::layer::limiter::AnyLimiter;
use crate::rate::limiter::RateLimiter;
#[cfg(feature = "redis")]
use crate::redis::{bulkhead::limiter::RedisBulkhead, rate::limiter::RedisRateLimiter};

/// A limiter that [`Limits::limiter`](crate::Limits::limiter) can return. Users can neither name nor
/// implement this.
pub trait Limiter: Sized {
    #[doc(hidden)]
    const IS_RATE: bool;

    #[doc(hidden)]
    fn pick(any: &AnyLimiter) -> Option<Self>;
}

macro_rules! limiter {
    ($type:ty, $variant:ident, is_rate = $is_rate:expr) => {
        impl Limiter for $type {
            const IS_RATE: bool = $is_rate;

            fn pick(any: &AnyLimiter) -> Option<Self> {
                match any {
                    AnyLimiter::$variant(limiter) => Some(limiter.clone()),
                    _ => None,
                }
            }
        }
    };
}

limiter!(RateLimiter, Rate, is_rate = true);
limiter!(Bulkhead, Bulkhead, is_rate = false);
#[cfg(feature = "redis")]
limiter!(RedisRateLimiter, RedisRate, is_rate = true);
#[cfg(feature = "redis")]
limiter!(RedisBulkhead, RedisBulkhead, is_rate = false);
