//! The limiter behind a section of the file.

use std::sync::Arc;

use super::file::schema::Section;
use crate::bulkhead::limiter::{Bulkhead, Size};
use crate::limit::interface::Limit;
use crate::rate::limiter::RateLimiter;

#[derive(Clone)]
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub enum AnyLimiter {
    Rate(RateLimiter),
    Bulkhead(Bulkhead),
    #[cfg(feature = "redis")]
    RedisRate(crate::RedisRateLimiter),
    #[cfg(feature = "redis")]
    RedisBulkhead(crate::RedisBulkhead),
}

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
limiter!(crate::RedisRateLimiter, RedisRate, is_rate = true);
#[cfg(feature = "redis")]
limiter!(crate::RedisBulkhead, RedisBulkhead, is_rate = false);

impl AnyLimiter {
    pub(super) fn local(name: &str, section: &Section) -> Self {
        match (section.size(), section.quota()) {
            (Some(Size::Fixed(limit)), _) => Self::Bulkhead(Bulkhead::new(limit).named(name)),
            (Some(Size::Adaptive(range)), _) => {
                Self::Bulkhead(Bulkhead::adaptive(range).named(name))
            }
            (None, Some(quota)) => Self::Rate(RateLimiter::new(quota).named(name)),
            (None, None) => unreachable!("the file was checked when it was read"),
        }
    }

    pub(super) fn as_limit(&self) -> Arc<dyn Limit> {
        match self {
            Self::Rate(rate) => Arc::new(rate.core.clone()),
            Self::Bulkhead(bulkhead) => Arc::new(bulkhead.core.clone()),
            #[cfg(feature = "redis")]
            Self::RedisRate(rate) => Arc::new(rate.0.clone()),
            #[cfg(feature = "redis")]
            Self::RedisBulkhead(bulkhead) => Arc::new(bulkhead.0.clone()),
        }
    }
}
