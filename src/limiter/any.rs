//! Any limiter, and anything that one grants, as the layers see them.

use std::time::Duration;

use super::observe::Observer;
#[cfg(feature = "redis")]
use super::redis::{RedisBulkhead, RedisRateLimiter};
use super::{
    Bulkhead, Decision, Demand, Grant, Hold, Intent, RateLimiter, Snapshot, Terms, Verdict,
};
use crate::engine::bucket::{Bucket, Levels};
use crate::engine::{Miss, Time};
use crate::value::{Key, Rejection};

#[derive(Clone, Debug)]
pub(crate) enum Limiter {
    Rate(RateLimiter),
    Bulkhead(Bulkhead),
    #[cfg(feature = "redis")]
    RedisRate(RedisRateLimiter),
    #[cfg(feature = "redis")]
    RedisBulkhead(RedisBulkhead),
}

impl<G: Into<Grant>, W> Decision<G, W> {
    #[inline]
    fn erase<F>(self, wait: impl FnOnce(W) -> F) -> Decision
    where
        F: Future<Output = Result<Grant, Rejection>> + Send + Sync + 'static,
    {
        match self {
            Self::Admit(grant) => Decision::Admit(grant.into()),
            Self::Refuse(rejection) => Decision::Refuse(rejection),
            Self::Wait(waiter) => {
                let waiting = wait(waiter);
                Decision::Wait(Box::pin(async { Verdict { result: waiting.await, levels: None } }))
            }
        }
    }
}

impl Limiter {
    /// Admits and counts a request that has only a cost and a key, if that takes one step. It shows
    /// `seen` a rate limit's bucket.
    #[inline(always)]
    pub(crate) fn admit_at_once(
        &self,
        cost: u64,
        key: Option<Key>,
        seen: impl FnMut(&Bucket, Time),
    ) -> Result<Hold, Miss> {
        match self {
            Self::Rate(rate) => {
                rate.take_at_once(cost, key, seen)?;
                rate.observer().admitted();
                Ok(Hold::default())
            }
            // A bulkhead with meters keeps its lane closed, so there is nothing to count.
            Self::Bulkhead(bulkhead) if key.is_none() => {
                bulkhead.take_at_once(cost).map(Hold::Permit)
            }
            _ => Err(Miss::Undecided),
        }
    }

    /// Decides, and counts nothing. The demand is not [free](Demand::is_free).
    #[inline]
    pub(crate) fn ask(&self, demand: &Demand<'_>, terms: &Terms<'_>) -> Decision {
        match self {
            Self::Rate(rate) => rate
                .ask(demand, terms)
                .erase(|waiter| async { waiter.wait().await.map(Grant::Tokens) }),
            Self::Bulkhead(bulkhead) => bulkhead
                .ask(demand, terms)
                .erase(|waiter| async { waiter.wait().await.map(Grant::Permit) }),
            #[cfg(feature = "redis")]
            Self::RedisRate(rate) => super::redis::decision(rate.ask(demand, terms), terms),
            #[cfg(feature = "redis")]
            Self::RedisBulkhead(bulkhead) => {
                super::redis::decision(bulkhead.ask(demand, terms), terms)
            }
        }
    }

    /// Decides and counts, but neither refuses nor waits. Says whether the cost is known to have
    /// been charged.
    pub(crate) fn shadow(
        &self,
        demand: Result<&Demand<'_>, Rejection>,
        terms: &Terms<'_>,
    ) -> (Grant, bool) {
        let terms = Terms { intent: Intent::Shadow, ..*terms };
        let grant = match demand.map_or_else(Decision::Refuse, |demand| self.ask(demand, &terms)) {
            Decision::Admit(grant) => self.observer().shadowed(Ok(grant)),
            Decision::Refuse(rejection) => self.observer().shadowed(Err(rejection)),
            #[cfg(feature = "redis")]
            Decision::Wait(pending) => return (super::redis::detach(self.clone(), pending), false),
            #[cfg(not(feature = "redis"))]
            Decision::Wait(_) => unreachable!("a local limiter never waits in shadow mode"),
        };
        let charged = grant.is_some();
        (grant.unwrap_or_default(), charged)
    }

    #[inline]
    pub(crate) fn observer(&self) -> &Observer {
        match self {
            Self::Rate(rate) => rate.observer(),
            Self::Bulkhead(bulkhead) => bulkhead.observer(),
            #[cfg(feature = "redis")]
            Self::RedisRate(rate) => rate.observer(),
            #[cfg(feature = "redis")]
            Self::RedisBulkhead(bulkhead) => bulkhead.observer(),
        }
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        match self {
            Self::Rate(rate) => rate.snapshot(),
            Self::Bulkhead(bulkhead) => bulkhead.snapshot(),
            #[cfg(feature = "redis")]
            Self::RedisRate(rate) => rate.snapshot(),
            #[cfg(feature = "redis")]
            Self::RedisBulkhead(bulkhead) => bulkhead.snapshot(),
        }
    }

    pub(crate) fn set_max_keys(&self, max: usize) {
        match self {
            Self::Rate(rate) => rate.set_max_keys(max),
            Self::Bulkhead(bulkhead) => bulkhead.set_max_keys(max),
            #[cfg(feature = "redis")]
            Self::RedisRate(rate) => rate.set_max_keys(max),
            #[cfg(feature = "redis")]
            Self::RedisBulkhead(bulkhead) => bulkhead.set_max_keys(max),
        }
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::Rate(_) | Self::Bulkhead(_))
    }

    pub(crate) fn is_adaptive(&self) -> bool {
        matches!(self, Self::Bulkhead(bulkhead) if bulkhead.range().is_some())
    }

    pub(crate) fn holds_slots(&self) -> bool {
        match self {
            Self::Bulkhead(_) => true,
            #[cfg(feature = "redis")]
            Self::RedisBulkhead(_) => true,
            _ => false,
        }
    }

    /// The buckets of a local rate limit, as a request of this demand would find them.
    pub(crate) fn levels(&self, demand: &Demand<'_>) -> Levels {
        let Self::Rate(rate) = self else { return Levels::new() };
        rate.levels(demand)
    }

    /// Corrects what a rate limit charged for `demand`.
    pub(crate) fn settle(&self, demand: &Demand<'_>, actual: u64) {
        match self {
            Self::Rate(rate) => rate.correct(demand, actual),
            #[cfg(feature = "redis")]
            Self::RedisRate(rate) => rate.correct(demand, actual),
            _ => {}
        }
    }

    /// Pauses the key of `demand` in a local rate limit.
    pub(crate) fn pause(&self, demand: &Demand<'_>, wait: Duration) {
        if let Self::Rate(rate) = self {
            rate.pause(demand, wait);
        }
    }
}
