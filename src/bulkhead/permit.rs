//! Slots that have been granted.

use std::fmt;
use std::mem::replace;
use std::sync::Arc;

use super::core::{BulkheadCore, Locked};
use super::state::adaptive::samples::Sample;
use super::state::slots::Claim;
use crate::limit::class::Outcome;
use crate::limit::guard::InFlightGuard;
use crate::limit::observe::Observer;
use crate::time::Time;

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
    core: Arc<BulkheadCore>,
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
    /// The slots that the same request holds in other bulkheads.
    carried: InFlightGuard,
}

impl Record {
    fn new(claim: Claim, granted: Option<Time>) -> Self {
        Self {
            claim,
            stage: Stage::Idle,
            granted,
            carried: InFlightGuard::default(),
        }
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Idle,
    /// Since when, and what a drop will report.
    Working(Time, Outcome),
    Streaming,
}

impl Permit {
    /// For slots from the fast path, or for none.
    #[inline]
    pub(super) fn plain(core: &Arc<BulkheadCore>, weight: u64) -> Self {
        Self {
            core: core.clone(),
            ticket: weight,
        }
    }

    pub(crate) fn observer(&self) -> &Observer {
        &self.core.common.observer
    }

    /// For slots that were just taken under the lock.
    pub(super) fn granted(core: &Arc<BulkheadCore>, state: &mut Locked, claim: Claim) -> Self {
        state.admitted += 1;
        let timed = state.controller.is_some() && claim.key.is_none();
        let granted = (state.untimed == 0).then(|| core.clock.now());
        state.untimed = match granted {
            Some(now) => state.retry_hint.on_timed_grant(now, state.admitted),
            None => state.untimed - 1,
        };
        if claim.is_plain() && claim.weight < TIMED && !timed && granted.is_none() {
            return Self::plain(core, claim.weight);
        }
        let index = state.records.insert(Record::new(claim, granted)) as u64;
        Self {
            core: core.clone(),
            ticket: RECORDED | if timed { TIMED } else { 0 } | index,
        }
    }

    /// Makes this permit keep `other` until it is dropped.
    pub(crate) fn carrying(mut self, mut other: InFlightGuard) -> Self {
        let index = self.index().unwrap_or_else(|| {
            let record = Record::new(Claim::plain(self.ticket), None);
            let index = self.core.with(|state| state.records.insert(record));
            self.ticket = RECORDED | index as u64;
            index
        });
        let swap = |guard| {
            self.core
                .with(|state| replace(&mut state.records[index].carried, guard))
        };
        // Joining two guards takes other bulkheads' locks, so it is done outside this one.
        other.add(swap(InFlightGuard::default()));
        swap(other);
        self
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
            let stage = Stage::Working(self.core.clock.now(), unless_told);
            self.core.with(|state| state.records[index].stage = stage);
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
        let Some(index) = self.index().filter(|_| self.is_timed()) else {
            return;
        };
        self.ticket &= !TIMED;
        let (now, streaming) = (self.core.clock.now(), outcome == Outcome::Success);
        self.core.with(|state| {
            let Record {
                claim: Claim { weight, .. },
                stage,
                ..
            } = state.records[index];
            let Stage::Working(since, _) = stage else {
                return;
            };
            state.records[index].stage = if streaming {
                Stage::Streaming
            } else {
                Stage::Idle
            };
            self.core.adapt(state, |controller| {
                controller.on_done(
                    now,
                    Sample {
                        started: since,
                        queued,
                        weight,
                        outcome,
                    },
                );
                controller.on_stream_start(if streaming { weight } else { 0 });
            });
        });
    }

    fn release_under_lock(&self) {
        let carried = self.core.with(|state| {
            let Record {
                claim,
                stage,
                granted,
                carried,
            } = match self.index() {
                Some(index) => state.records.remove(index),
                None => Record::new(Claim::plain(self.ticket), None),
            };
            if let Some(granted) = granted {
                state
                    .retry_hint
                    .on_timed_release(self.core.clock.now().saturating_sub(granted));
            }
            self.core.adapt(state, |controller| match stage {
                Stage::Idle => {}
                Stage::Working(since, outcome) => {
                    let outcome = if std::thread::panicking() {
                        Outcome::Failure
                    } else {
                        outcome
                    };
                    let sample = Sample {
                        started: since,
                        queued: 0,
                        weight: claim.weight,
                        outcome,
                    };
                    controller.on_done(self.core.clock.now(), sample);
                }
                Stage::Streaming => controller.on_stream_end(claim.weight),
            });
            state.slots.release(&claim, &mut state.wakeups);
            carried
        });
        drop(carried);
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.ticket >= RECORDED || (self.ticket > 0 && !self.core.try_release(self.ticket)) {
            self.release_under_lock();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recorded = |index| self.core.with(|state| state.records[index].claim.weight);
        f.debug_struct("Permit")
            .field("weight", &self.index().map_or(self.ticket, recorded))
            .finish()
    }
}
