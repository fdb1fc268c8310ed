//! The limiters' twins, whose state is in Redis.

mod batch;
mod bulkhead;
mod lease;
mod link;
mod rate;
mod rate_decision;
mod rate_line;
mod rate_script;
mod remote;
mod store;

use std::task::{Context, Poll, Waker};

pub use bulkhead::{RedisBulkhead, RedisBulkheadScope};
pub use lease::Lease;
pub use link::StoreStatus;
pub use rate::{RedisRateLimiter, RedisRateScope};
pub use store::{OnFailure, RedisStore};

use self::remote::{OnDrop, store_down};
use super::{Decision, Grant, Intent, Limiter, Pending, Terms, Verdict};

/// A service can be left pending and never be polled again. So a decision for `poll_ready` gets a
/// task of its own, or it would keep the front of its line for ever.
pub(super) fn decision(pending: Pending, terms: &Terms<'_>) -> Decision {
    if terms.intent != Intent::Hold {
        return Decision::Wait(pending);
    }
    let task = tokio::spawn(pending);
    let abort = task.abort_handle();
    let withdraw = OnDrop(Some(move || abort.abort()));
    Decision::Wait(Box::pin(async move {
        let _withdraw = withdraw;
        task.await.unwrap_or_else(|_| Verdict { result: Err(store_down()), levels: None })
    }))
}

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
