//! The limiter behind a rule.

use std::fmt;
use std::time::Duration;

use crate::bulkhead::limiter::Bulkhead;
use crate::limit::common::Common;
use crate::limit::decision::{Decision, Demand, Reply, Terms};
use crate::limit::interface::{Limit, RateLimit, Sending};
use crate::limit::snapshot::Snapshot;
use crate::rate::limiter::RateLimiter;
#[cfg(feature = "redis")]
use crate::redis::{bulkhead::limiter::RedisBulkhead, rate::limiter::RedisRateLimiter};
use crate::rejection::Rejection;

/// The admission path calls it without a virtual call, and the limits file can tell its kind.
#[derive(Clone)]
pub enum AnyLimiter {
    Rate(RateLimiter),
    Bulkhead(Bulkhead),
    #[cfg(feature = "redis")]
    RedisRate(RedisRateLimiter),
    #[cfg(feature = "redis")]
    RedisBulkhead(RedisBulkhead),
}

macro_rules! with_limit {
    ($any:expr, |$limit:ident| $body:expr) => {
        match $any {
            AnyLimiter::Rate(RateLimiter { core: $limit, .. }) => $body,
            AnyLimiter::Bulkhead(Bulkhead { core: $limit }) => $body,
            #[cfg(feature = "redis")]
            AnyLimiter::RedisRate(RedisRateLimiter($limit)) => $body,
            #[cfg(feature = "redis")]
            AnyLimiter::RedisBulkhead(RedisBulkhead($limit)) => $body,
        }
    };
}

impl Limit for AnyLimiter {
    #[inline]
    fn common(&self) -> &Common {
        with_limit!(self, |limit| limit.common())
    }

    #[inline]
    fn decide(&self, demand: &Demand, terms: &Terms<'_>, reply: &mut Reply) -> Decision {
        with_limit!(self, |limit| limit.decide(demand, terms, reply))
    }

    fn check(&self, demand: &Demand, max_wait: Duration) -> Result<(), Rejection> {
        with_limit!(self, |limit| limit.check(demand, max_wait))
    }

    fn queued_for(&self, demand: &Demand) -> usize {
        with_limit!(self, |limit| limit.queued_for(demand))
    }

    fn snapshot(&self) -> Snapshot {
        with_limit!(self, |limit| Limit::snapshot(limit))
    }

    fn set_max_keys(&self, max: usize) {
        with_limit!(self, |limit| Limit::set_max_keys(limit, max));
    }

    fn send_what_is_owed(&self) -> Option<Sending> {
        match self {
            Self::Rate(RateLimiter {
                saver: Some(saver), ..
            }) => Some(saver.save()),
            _ => with_limit!(self, |limit| limit.send_what_is_owed()),
        }
    }

    fn as_rate(&self) -> Option<&dyn RateLimit> {
        with_limit!(self, |limit| limit.as_rate())
    }
}

impl fmt::Debug for AnyLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        with_limit!(self, |limit| limit.fmt(f))
    }
}
