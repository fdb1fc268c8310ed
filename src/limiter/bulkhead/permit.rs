//! Claims on a bulkhead's slots: a place in line, and the slots themselves.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

use super::gate::{Gate, State};
use crate::engine::Time;
use crate::engine::samples::Sample;
use crate::engine::slots::Claim;
use crate::limiter::clock;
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
#[must_use = "the slots are freed when it is dropped, so keep it with `let _permit =`"]
pub struct Permit {
    gate: Arc<Gate>,
    /// The weight of a plain claim, or `RECORDED` and the index of a record. Two words move in
    /// registers, and a permit is moved many times on its way into a response body.
    ticket: u64,
}

const RECORDED: u64 = 1 << 63;
/// An adaptive limit waits to hear how the work ended.
const TIMED: u64 = 1 << 62;

pub(super) struct Record {
    claim: Claim,
    stage: Stage,
    /// When it was granted, if it is one of the permits that the retry hint learns from.
    granted: Option<Time>,
}

#[derive(Clone, Copy)]
enum Stage {
    Idle,
    /// Since when, and what a drop will report.
    Working(Time, Outcome),
    Streaming,
}

impl Permit {
    /// For slots from the lane, or none.
    #[inline]
    pub(super) fn plain(gate: &Arc<Gate>, weight: u64) -> Self {
        Self { gate: gate.clone(), ticket: weight }
    }

    /// For slots that were just taken under the lock.
    pub(super) fn granted(gate: &Arc<Gate>, state: &mut State, claim: Claim) -> Self {
        state.admitted += 1;
        let timed = state.controller.is_some() && claim.key.is_none();
        let granted = (state.untimed == 0).then(|| gate.clock.now());
        state.untimed = match granted {
            Some(now) => state.retry_hint.on_timed_grant(now, state.admitted),
            None => state.untimed - 1,
        };
        if claim.is_plain() && claim.weight < TIMED && !timed && granted.is_none() {
            return Self::plain(gate, claim.weight);
        }
        let index = state.records.insert(Record { claim, stage: Stage::Idle, granted }) as u64;
        Self { gate: gate.clone(), ticket: RECORDED | if timed { TIMED } else { 0 } | index }
    }

    fn index(&self) -> Option<usize> {
        (self.ticket & RECORDED != 0).then_some((self.ticket & (TIMED - 1)) as usize)
    }

    #[inline]
    pub(crate) fn is_timed(&self) -> bool {
        self.ticket & TIMED != 0
    }

    /// The work starts, and will count as `unless_told` if nobody reports on it.
    #[inline]
    pub(crate) fn start(&self, unless_told: Outcome) {
        if let Some(index) = self.index().filter(|_| self.is_timed()) {
            let stage = Stage::Working(self.gate.clock.now(), unless_told);
            self.gate.with(|state| state.records[index].stage = stage);
        }
    }

    /// Tells an [adaptive](crate::Bulkhead::adaptive) bulkhead that the work has ended, and how.
    ///
    /// The slots stay held until the drop. Without this call a drop counts as a success, so make it
    /// on every path that fails. Only the first call counts, and a fixed bulkhead ignores it.
    pub fn report(&mut self, outcome: Outcome) {
        self.report_queued(outcome, 0);
    }

    /// The work spent `queued` of its time waiting for the CPU.
    pub(crate) fn report_queued(&mut self, outcome: Outcome, queued: Time) {
        let Some(index) = self.index().filter(|_| self.is_timed()) else { return };
        self.ticket &= !TIMED;
        let (now, streaming) = (self.gate.clock.now(), outcome == Outcome::Success);
        self.gate.with(|state| {
            let Record { claim: Claim { weight, .. }, stage, .. } = state.records[index];
            let Stage::Working(since, _) = stage else { return };
            state.records[index].stage = if streaming { Stage::Streaming } else { Stage::Idle };
            self.gate.adapt(state, |controller| {
                controller.on_done(now, Sample { started: since, queued, weight, outcome });
                controller.on_stream_start(if streaming { weight } else { 0 });
            });
        });
    }

    fn release_under_lock(&self) {
        self.gate.with(|state| {
            let Record { claim, stage, granted } = match self.index() {
                Some(index) => state.records.remove(index),
                None => {
                    Record { claim: Claim::plain(self.ticket), stage: Stage::Idle, granted: None }
                }
            };
            if let Some(granted) = granted {
                state.retry_hint.on_timed_release(self.gate.clock.now().saturating_sub(granted));
            }
            self.gate.adapt(state, |controller| match stage {
                Stage::Idle => {}
                Stage::Working(since, outcome) => {
                    let outcome = if std::thread::panicking() { Outcome::Failure } else { outcome };
                    let sample =
                        Sample { started: since, queued: 0, weight: claim.weight, outcome };
                    controller.on_done(self.gate.clock.now(), sample);
                }
                Stage::Streaming => controller.on_stream_end(claim.weight),
            });
            state.slots.release(&claim, &mut state.wakeups);
        });
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.ticket >= RECORDED || (self.ticket > 0 && !self.gate.release_in_lane(self.ticket)) {
            self.release_under_lock();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recorded = |index| self.gate.with(|state| state.records[index].claim.weight);
        f.debug_struct("Permit")
            .field("weight", &self.index().map_or(self.ticket, recorded))
            .finish()
    }
}

/// A place in line. Dropping it leaves the line, and frees any slots that came meanwhile.
pub(crate) struct Waiter {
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

    pub(crate) async fn wait(mut self) -> Result<Permit, Rejection> {
        let deadline = self.deadline;
        let turn = poll_fn(|cx| {
            self.end_if(|state, id| state.slots.poll(id, cx.waker()))
                .map_or(Poll::Pending, Poll::Ready)
        });
        let result = clock::until(deadline, turn).await.or_else(|| self.leave());
        self.gate.observer.waited(self.joined.elapsed());
        let result = result.unwrap_or(Err(Reason::TimedOut));
        result
            .map_err(|reason| self.gate.with(|state| self.gate.refusal(state, &self.claim, reason)))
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
