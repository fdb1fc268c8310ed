//! The limiters' twins, whose state is in Redis.

mod batch;
mod bulkhead;
mod lease;
mod link;
mod rate;
mod rate_decision;
mod rate_script;
mod remote;
mod store;

use std::task::{Context, Poll, Waker};

pub use bulkhead::{RedisBulkhead, RedisBulkheadScope};
pub use lease::Lease;
pub use link::StoreStatus;
pub use rate::{RedisRateLimiter, RedisRateScope};
pub use store::{OnFailure, RedisStore};

use super::{Grant, Limiter, Pending, Verdict};

/// Lets a decision in shadow mode finish beside the request, which must not wait for it.
pub(super) fn detach(limiter: Limiter, mut pending: Pending) -> Grant {
    let count = move |verdict: Verdict| {
        let mut grant = limiter.observer().shadowed(verdict.result).unwrap_or_default();
        grant.begin();
        grant
    };
    if let Poll::Ready(verdict) = pending.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return count(verdict);
    }
    let (alive, request_ended) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        let _grant = count(pending.await);
        _ = request_ended.await;
    });
    Grant::Detached { _alive: alive }
}
