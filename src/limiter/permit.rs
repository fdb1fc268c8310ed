//! Claims on a bulkhead's slots: a place in line, and the slots themselves.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

use super::clock;
use super::gate::{Gate, State};
use crate::engine::Time;
use crate::engine::slots::Claim;
use crate::value::{Outcome, Reason, Rejection};

/// Slots in a [`Bulkhead`](crate::Bulkhead). Dropping it frees them.
///
/// ```
/// let db = tower_weir::Bulkhead::new(20);
///
/// let permit = db.try_acquire(4)?;
/// assert_eq!(db.in_flight(), 4);
/// drop(permit);
/// assert_eq!(db.in_flight(), 0);
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[must_use = "the slots are freed as soon as the permit is dropped"]
pub struct Permit {
    gate: Arc<Gate>,
    claim: Claim,
    started: Time,
    stage: Stage,
}

/// What an adaptive limit has yet to learn from a permit.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Untimed,
    /// Granted to a layer, which has not called its service yet.
    Unused,
    /// The outcome is what a drop will report.
    Working(Outcome),
    Draining,
}

impl Permit {
    #[inline]
    pub(super) fn untimed(gate: &Arc<Gate>, claim: Claim) -> Self {
        Self { gate: gate.clone(), claim, started: 0, stage: Stage::Untimed }
    }

    /// For slots that were just granted under the lock.
    pub(super) fn granted(gate: &Arc<Gate>, state: &mut State, claim: Claim) -> Self {
        state.admitted += 1;
        let timed = state.controller.is_some() && claim.key.is_none();
        let mut permit = Self::untimed(gate, claim);
        permit.stage = if timed { Stage::Unused } else { Stage::Untimed };
        permit
    }

    /// A layer's work counts as failed unless it gets as far as a response.
    #[inline]
    pub(super) fn begin(&mut self) {
        self.start(Outcome::Failure);
    }

    #[inline]
    pub(super) fn start(&mut self, unless_told: Outcome) {
        if self.stage == Stage::Unused {
            self.started = self.gate.clock.now();
            self.stage = Stage::Working(unless_told);
        }
    }

    #[inline]
    pub(super) fn is_timed(&self) -> bool {
        matches!(self.stage, Stage::Working(_))
    }

    /// Tells an [adaptive](crate::Bulkhead::adaptive) bulkhead that the work has ended, and how.
    ///
    /// The slots stay held until the drop. Without this call a drop counts as a success, so make it
    /// on every path that fails. Only the first call counts, and a fixed bulkhead ignores it.
    pub fn report(&mut self, outcome: Outcome) {
        if !self.is_timed() {
            return;
        }
        let (now, weight) = (self.gate.clock.now(), self.claim.weight);
        let draining = outcome == Outcome::Success;
        self.stage = if draining { Stage::Draining } else { Stage::Untimed };
        self.gate.with(|state| {
            self.gate.adapt(state, |controller| {
                controller.on_done(now, self.started, weight, outcome);
                controller.on_draining(if draining { weight } else { 0 });
            });
        });
    }

    fn release_under_lock(&self) {
        let weight = self.claim.weight;
        let ended = match self.stage {
            Stage::Working(_) if std::thread::panicking() => {
                Some((self.gate.clock.now(), Outcome::Failure))
            }
            Stage::Working(outcome) => Some((self.gate.clock.now(), outcome)),
            _ => None,
        };
        self.gate.with(|state| {
            self.gate.adapt(state, |controller| match ended {
                Some((now, outcome)) => controller.on_done(now, self.started, weight, outcome),
                None if self.stage == Stage::Draining => controller.on_drained(weight),
                None => {}
            });
            state.slots.release(&self.claim, &mut state.wakeups);
        });
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.claim.weight > 0 && !self.gate.release_in_lane(&self.claim) {
            self.release_under_lock();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("weight", &self.claim.weight).finish_non_exhaustive()
    }
}

/// A place in line. Dropping it leaves the line, and frees any slots that came meanwhile.
pub(super) struct Waiter {
    gate: Arc<Gate>,
    claim: Claim,
    id: Option<usize>,
    joined: Instant,
    deadline: Option<Instant>,
}

impl Waiter {
    pub(super) fn new(gate: &Arc<Gate>, claim: Claim, id: usize, max_wait: Duration) -> Self {
        let deadline = clock::deadline(max_wait);
        Self { gate: gate.clone(), claim, id: Some(id), joined: Instant::now(), deadline }
    }

    pub(super) async fn wait(mut self) -> Result<Permit, Rejection> {
        let deadline = self.deadline;
        let turn = poll_fn(|cx| {
            self.end_if(|state, id| state.slots.poll(id, cx.waker()))
                .map_or(Poll::Pending, Poll::Ready)
        });
        let result = clock::until(deadline, turn).await.or_else(|| self.leave());
        self.gate.observer.waited(self.joined.elapsed());
        let result = result.unwrap_or(Err(Reason::TimedOut));
        result.map_err(|reason| Rejection::by_capacity(reason, self.claim.key.is_some()))
    }

    fn leave(&mut self) -> Option<Result<Permit, Reason>> {
        self.end_if(|state, id| Some(state.slots.leave(id, &mut state.wakeups)))
    }

    fn end_if(
        &mut self,
        decided: impl FnOnce(&mut State, usize) -> Option<Result<(), Reason>>,
    ) -> Option<Result<Permit, Reason>> {
        let id = self.id?;
        self.gate.with(|state| {
            let result = decided(state, id)?;
            self.id = None;
            Some(result.map(|()| Permit::granted(&self.gate, state, self.claim)))
        })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        drop(self.leave());
    }
}
