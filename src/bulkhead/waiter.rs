//! A request that waits for slots.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use super::core::{BulkheadCore, Locked};
use super::state::claim::Claim;
use crate::clock::Deadline;
use crate::limit::grant::Grant;
use crate::limit::guard::Guard;
use crate::limit::queue::Signal;
use crate::limit::stalls::Handover;
use crate::rejection::{Reason, Rejection};
use crate::time::Nanos;

/// A place in a bulkhead's queue. Dropping it leaves the queue, and frees any slots that came.
pub(super) struct Waiter {
    pub(super) core: Arc<BulkheadCore>,
    pub(super) claim: Claim,
    /// `None` once it has left.
    pub(super) id: Option<usize>,
    pub(super) signal: Arc<Signal>,
}

impl Waiter {
    /// `handover` is that of a stalled request which has just been cut for this one.
    pub(super) async fn wait(
        mut self,
        deadline: Deadline,
        mut handover: Option<Handover>,
    ) -> Result<Grant, Rejection> {
        let core = self.core.clone();
        let claim = self.claim;
        let mut is_late = claim.max_wait == Nanos::ZERO;
        let result = loop {
            let may_sleep = handover.is_none();
            // Even if the slots come sooner, the request that was cut may still hold those of a joined limit.
            if let Some(handover) = handover {
                handover.done().await;
            }
            let pause = async {
                if may_sleep {
                    is_late = deadline.limit(next_look(&core)).await.is_none();
                }
            };
            if let Some(result) = self.decided_before(pause).await {
                break Some(result);
            }
            core.with(|state| state.slots.review(&claim));
            handover = core.common.make_room(claim.key, || self.is_pending());
            if is_late && handover.is_none() {
                break self.end_if(|state, id| Some(state.slots.time_out(id)));
            }
        };
        let waited = deadline.elapsed();
        core.common.observer.waited(waited);
        let reason = match result {
            Some(Ok(guard)) => {
                core.with(|state| state.slots.on_shortfall(&claim, waited.into()));
                return Ok(guard.into());
            }
            _ if claim.max_wait == Nanos::ZERO => Reason::Full,
            Some(Err(reason)) => reason,
            None => Reason::TimedOut,
        };
        Err(core.with(|state| core.refusal(state, &claim, reason)))
    }

    async fn decided_before(
        &mut self,
        pause: impl Future<Output = ()>,
    ) -> Option<Result<Guard, Reason>> {
        let mut pause = pin!(pause);
        poll_fn(|cx| {
            self.signal.register(cx.waker());
            match self.end_if(|state, id| state.slots.poll(id)) {
                None => pause.as_mut().poll(cx).map(|()| None),
                decided => Poll::Ready(decided),
            }
        })
        .await
    }

    fn is_pending(&self) -> bool {
        self.id
            .is_some_and(|id| self.core.with(|state| state.slots.is_pending(id)))
    }

    fn end_if(
        &mut self,
        decided: impl FnOnce(&mut Locked, usize) -> Option<Result<(), Reason>>,
    ) -> Option<Result<Guard, Reason>> {
        let id = self.id?;
        self.core.with(|state| {
            let result = decided(state, id)?;
            self.id = None;
            Some(result.map(|()| self.core.lend(state, self.claim)))
        })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let result = self.end_if(|state, id| Some(state.slots.leave(id)));
        if let Some(Ok(_unused)) = result {
            self.core.common.observer.withdrawn();
        }
    }
}

/// Ends when a waiter should look for room that only the passing of time can make: a request stalls,
/// or a tenant's demand fades. In a bulkhead that has seen neither, that is never.
async fn next_look(core: &BulkheadCore) {
    let stalls = &core.common.stalls;
    if !core.with(|state| state.slots.needs_time()) {
        stalls.is_used.unless_on(pending::<()>()).await;
    }
    Deadline::after(stalls.interval()).timer().await;
}
