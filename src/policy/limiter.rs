//! Makes the limiter of a section, and hands it to code that asks for it.

use super::file::fault::Fault;
use super::reading::Reading;
use super::rules::Compiler;
use super::saved::StateSlot;
use crate::bulkhead::limiter::{Bulkhead, Size};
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

impl AnyLimiter {
    pub(super) fn local(
        compiler: &Compiler<'_>,
        reading: &Reading,
        state: &mut StateSlot,
    ) -> Result<Self, Fault> {
        let Compiler { name, section, .. } = *compiler;
        Ok(match (section.size(), section.quota()) {
            (Some(Size::Fixed(limit)), _) => Self::Bulkhead(Bulkhead::new(limit).named(name)),
            (Some(Size::Adaptive(range)), _) => {
                Self::Bulkhead(Bulkhead::adaptive(range).named(name))
            }
            (None, Some(quota)) => Self::Rate(state.limiter(compiler, reading, quota)?.named(name)),
            (None, None) => unreachable!("the file was checked when it was read"),
        })
    }
}
