//! Follows slots from their grant to their release.
//!
//! A guard's ticket is the cost of a plain claim, or else `RECORDED` and the index of a [`Loan`].

use std::sync::Arc;

use super::core::{BulkheadCore, Loan, Locked, Work};
use super::state::adaptive::samples::Sample;
use super::state::slots::Claim;
use crate::limit::class::Outcome;
use crate::limit::guard::{Event, Guard, Issuer};
use crate::time::Nanos;

const RECORDED: u64 = Guard::LISTENS >> 1;

fn index(ticket: u64) -> usize {
    (ticket % RECORDED) as usize
}

impl BulkheadCore {
    /// The guard of slots that were just taken under the lock.
    pub(super) fn lend(self: &Arc<Self>, state: &mut Locked, claim: Claim) -> Guard {
        state.admitted += 1;
        let granted = (state.untimed == 0).then(|| self.clock.now());
        state.untimed = match granted {
            Some(now) => state.retry_hint.on_timed_grant(now, state.admitted),
            None => state.untimed - 1,
        };
        let teaches = state.controller.is_some() && claim.key.is_none();
        if claim.is_plain() && claim.cost < RECORDED && !teaches && granted.is_none() {
            return Guard::new(self.clone(), claim.cost);
        }
        let index = state.loans.insert(Loan {
            claim,
            work: Work::Untimed,
            granted,
        });
        let listens = if teaches { Guard::LISTENS } else { 0 };
        Guard::new(self.clone(), listens | RECORDED | index as u64)
    }

    /// Only the first report counts.
    fn report(&self, state: &mut Locked, index: usize, outcome: Outcome, queued: Nanos) {
        let loan = &mut state.loans[index];
        let Work::Running { since, .. } = loan.work else {
            return;
        };
        let cost = loan.claim.cost;
        let streams = outcome == Outcome::Success;
        loan.work = if streams {
            Work::Streaming
        } else {
            Work::Untimed
        };
        self.adapt(state, |controller| {
            controller.on_done(
                self.clock.now(),
                Sample {
                    started: since,
                    queued,
                    cost,
                    outcome,
                },
            );
            controller.on_stream_start(if streams { cost } else { 0 });
        });
    }

    fn end_loan(&self, state: &mut Locked, index: usize) -> Claim {
        let Loan {
            claim,
            work,
            granted,
        } = state.loans.remove(index);
        if let Some(granted) = granted {
            state
                .retry_hint
                .on_timed_release(self.clock.now() - granted);
        }
        self.adapt(state, |controller| match work {
            Work::Untimed => {}
            Work::Running { since, unless_told } => {
                let outcome = if std::thread::panicking() {
                    Outcome::Failure
                } else {
                    unless_told
                };
                let sample = Sample {
                    started: since,
                    queued: Nanos::ZERO,
                    cost: claim.cost,
                    outcome,
                };
                controller.on_done(self.clock.now(), sample);
            }
            Work::Streaming => controller.on_stream_end(claim.cost),
        });
        claim
    }

    fn release_under_lock(&self, ticket: u64) {
        self.with(|state| {
            let claim = match ticket {
                ..RECORDED => Claim::plain(ticket),
                _ => self.end_loan(state, index(ticket)),
            };
            state.slots.release(&claim, &mut state.wakeups);
        });
        self.common.on_release();
    }
}

impl Issuer for BulkheadCore {
    fn on_event(&self, ticket: u64, event: Event<'_>) {
        match event {
            Event::Started { unless_told } => {
                let work = Work::Running {
                    since: self.clock.now(),
                    unless_told,
                };
                self.with(|state| state.loans[index(ticket)].work = work);
            }
            Event::Answered { outcome, queued } => {
                self.with(|state| self.report(state, index(ticket), outcome, queued))
            }
            Event::Trailers(_) => {}
        }
    }

    fn release(&self, ticket: u64) {
        if ticket >= RECORDED || !self.try_release(ticket) {
            self.release_under_lock(ticket);
        }
    }
}
