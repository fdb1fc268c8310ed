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
    let count =
        move |verdict: Verdict| limiter.observer().shadowed(verdict.result).unwrap_or_default();
    if let Poll::Ready(verdict) = pending.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return count(verdict);
    }
    let (alive, request_ended) = tokio::sync::oneshot::channel::<()>();
    tokio::spawn(async move {
        let _hold = count(pending.await).begin();
        _ = request_ended.await;
    });
    Grant::Guard(Box::new(alive))
}
