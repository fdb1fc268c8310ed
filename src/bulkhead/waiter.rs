//! A request that waits for slots.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::core::{BulkheadCore, Locked};
use super::state::slots::Claim;
use crate::clock::Deadline;
use crate::limit::grant::Grant;
use crate::limit::guard::Guard;
use crate::limit::queue::Signal;
use crate::rejection::{Reason, Rejection};

/// A place in a bulkhead's queue. Dropping it leaves the queue, and frees any slots that came.
pub(super) struct Waiter {
    pub(super) core: Arc<BulkheadCore>,
    pub(super) claim: Claim,
    /// `None` once it has left.
    pub(super) id: Option<usize>,
    pub(super) signal: Arc<Signal>,
}

impl Waiter {
    pub(super) async fn wait(mut self, deadline: Deadline) -> Result<Grant, Rejection> {
        let decided = poll_fn(|cx| {
            self.signal.register(cx.waker());
            self.end_if(|state, id| state.slots.poll(id))
                .map_or(Poll::Pending, Poll::Ready)
        });
        let result = deadline.limit(decided).await.or_else(|| self.leave());
        self.core.common.observer.waited(deadline.elapsed());
        match result.unwrap_or(Err(Reason::TimedOut)) {
            Ok(guard) => Ok(guard.into()),
            Err(reason) => Err(self
                .core
                .with(|state| self.core.refusal(state, &self.claim, reason))),
        }
    }

    fn leave(&mut self) -> Option<Result<Guard, Reason>> {
        self.end_if(|state, id| Some(state.slots.leave(id, &mut state.wakeups)))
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
        if let Some(Ok(_unused)) = self.leave() {
            self.core.common.observer.withdrawn();
        }
    }
}
