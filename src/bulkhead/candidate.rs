//! A request for slots that a store grants. The local bulkhead only orders the queue and counts the work.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::core::{BulkheadCore, Locked};
use super::state::claim::Claim;
use crate::limit::decision::Demand;
use crate::limit::guard::Guard;
use crate::limit::queue::{Bound, Signal};
use crate::rejection::{Reason, Rejection};

/// Dropping it leaves the queue.
pub(crate) struct Candidate {
    core: Arc<BulkheadCore>,
    /// Its plan is this replica's share of the slots.
    claim: Claim,
    /// `None` unless it is in the queue.
    id: Option<usize>,
    signal: Arc<Signal>,
    /// What its pool held at its last turn.
    held: u64,
}

impl BulkheadCore {
    /// A bulkhead for [`Candidate`]s, which grants nothing by itself.
    pub(crate) fn gated() -> Arc<Self> {
        let core = Self::new(u64::MAX, None);
        core.with(|state| state.slots.is_gated = true);
        Arc::new(core)
    }
}

impl Candidate {
    pub(crate) fn new(
        core: &Arc<BulkheadCore>,
        demand: &Demand,
        share: u64,
        max_wait: Duration,
    ) -> Self {
        let claim = Claim {
            plan: Some(share.max(demand.cost)),
            max_wait: max_wait.into(),
            ..core.claim(demand)
        };
        core.with_newcomer(&claim, |state| state.slots.announce(&claim));
        Self {
            core: core.clone(),
            claim,
            id: None,
            signal: Arc::default(),
            held: 0,
        }
    }

    pub(crate) fn join(&mut self, bound: Bound<'_>) -> Result<(), Reason> {
        let (id, signal) = self
            .core
            .with(|state| state.slots.join(self.claim, bound))?;
        self.id = Some(id);
        self.signal = signal;
        Ok(())
    }

    /// Returns `None` if another request comes first. Otherwise it returns how many slots of the share it
    /// must leave free for other tenants.
    pub(crate) fn turn(&mut self) -> Option<f64> {
        self.core.with(|state| {
            self.held = state.slots.held(self.claim.key);
            state.slots.turn(&self.claim, self.id)
        })
    }

    pub(crate) async fn next_turn(&mut self) -> Result<f64, Reason> {
        self.core.with(|state| state.slots.review(&self.claim));
        poll_fn(|cx| {
            self.signal.register(cx.waker());
            if let Some(id) = self.id
                && !self.core.with(|state| state.slots.is_pending(id))
            {
                return Poll::Ready(Err(Reason::QueueFull));
            }
            self.turn()
                .map_or(Poll::Pending, |margin| Poll::Ready(Ok(margin)))
        })
        .await
    }

    /// Ends when this replica has freed slots since the last turn. Only the first waiter is told.
    pub(crate) async fn released(&self) {
        poll_fn(|cx| {
            self.signal.register(cx.waker());
            match self.core.with(|state| state.slots.held(self.claim.key)) < self.held {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }

    /// Counts its work as running, even above the share.
    pub(crate) fn take(&mut self, waited: Duration) -> Guard {
        self.core.clone().with(|state| self.start(state, waited))
    }

    /// The same, if that keeps the running work within `share`.
    pub(crate) fn take_within(&mut self, share: u64, waited: Duration) -> Result<Guard, Reason> {
        let claim = Claim {
            plan: Some(share),
            ..self.claim
        };
        self.core.clone().with(|state| {
            state.slots.check_room(&claim)?;
            Ok(self.start(state, waited))
        })
    }

    fn start(&mut self, state: &mut Locked, waited: Duration) -> Guard {
        state.slots.force(&self.claim);
        if let Some(id) = self.id.take() {
            _ = state.slots.leave(id);
            state.slots.on_shortfall(&self.claim, waited.into());
        }
        self.core.lend(state, self.claim)
    }

    /// A refusal with this replica's retry hint.
    pub(crate) fn refusal(&self, reason: Reason) -> Rejection {
        self.core
            .with(|state| self.core.refusal(state, &self.claim, reason))
    }
}

impl Drop for Candidate {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.core.with(|state| _ = state.slots.leave(id));
        }
    }
}
