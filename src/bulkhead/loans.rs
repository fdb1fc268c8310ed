//! Follows slots from their grant to their release.

use std::sync::Arc;
use std::time::Duration;

use super::core::{BulkheadCore, Loan, Locked, RECORDED, Work};
use super::state::adaptive::samples::Sample;
use super::state::claim::Claim;
use crate::limit::class::Outcome;
use crate::limit::guard::{Event, Guard, Issuer, Resize, Ticket};
use crate::limit::labels::Enforcement;
use crate::limit::stalls::Lister;
use crate::rejection::{Reason, Rejection};
use crate::time::{Nanos, Time};

fn index(ticket: Ticket) -> usize {
    (ticket % RECORDED) as usize
}

impl Locked {
    fn record(&mut self, claim: Claim, granted: Option<Time>) -> Ticket {
        let index = self.loans.insert(Loan {
            claim,
            used: 0,
            work: Work::Untimed,
            granted,
        });
        // A billion loans do not fit into memory.
        RECORDED | index as Ticket
    }
}

impl BulkheadCore {
    /// The guard of work that holds no slots yet, but may be resized.
    pub(super) fn lend_nothing(self: &Arc<Self>, claim: Claim) -> Guard {
        let ticket = self.with_newcomer(&claim, |state| state.record(claim, None));
        Guard::new(self.clone(), ticket)
    }

    /// The guard of slots that were just taken under the lock.
    pub(super) fn lend(self: &Arc<Self>, state: &mut Locked, claim: Claim) -> Guard {
        state.admitted += 1;
        let granted = (state.untimed == 0).then(|| self.clock.now());
        state.untimed = match granted {
            Some(now) => state.retry_hint.on_timed_grant(now, state.admitted),
            None => state.untimed - 1,
        };
        let teaches = state.controller.is_some() && claim.key.is_none();
        if claim.is_plain() && claim.cost < RECORDED.into() && !teaches && granted.is_none() {
            return Guard::new(self.clone(), claim.cost as Ticket);
        }

        let listens = if teaches { Guard::LISTENS } else { 0 };
        Guard::new(self.clone(), listens | state.record(claim, granted))
    }

    /// Only the first report counts.
    fn report(&self, state: &mut Locked, index: usize, outcome: Outcome, queued: Nanos) {
        let loan = &mut state.loans[index];
        let Work::Running { started, .. } = loan.work else {
            return;
        };
        let cost = loan.claim.cost;
        let streams = outcome == Outcome::Success;
        loan.work = if streams {
            Work::Streaming(cost)
        } else {
            Work::Untimed
        };
        let sample = Sample {
            started,
            queued,
            cost,
            outcome,
        };
        self.adapt(state, |controller| {
            controller.on_done(self.clock.now(), sample);
            if streams {
                controller.on_stream_start(cost);
            }
        });
    }

    fn end_loan(&self, state: &mut Locked, index: usize) -> Claim {
        let loan = state.loans.remove(index);
        if let Some(granted) = loan.granted {
            state
                .retry_hint
                .on_timed_release(self.clock.now() - granted);
        }
        self.adapt(state, |controller| match loan.work {
            Work::Untimed => {}
            Work::Running {
                started,
                unless_told,
            } => {
                let outcome = if std::thread::panicking() {
                    Outcome::Failure
                } else {
                    unless_told
                };
                let sample = Sample {
                    started,
                    queued: Nanos::ZERO,
                    cost: loan.claim.cost,
                    outcome,
                };
                controller.on_done(self.clock.now(), sample);
            }
            Work::Streaming(cost) => controller.on_stream_end(cost),
        });
        loan.claim
    }

    /// Returns the cost before the change, or why it failed and what it asked for.
    fn try_resize(&self, ticket: Ticket, change: Resize) -> Result<u64, (Reason, Claim)> {
        self.with(|state| {
            let Loan { claim, used, .. } = &mut state.loans[index(ticket)];
            let before = claim.cost;
            let (cost, now_used) = match change {
                Resize::To(cost) => (cost, cost),
                Resize::AtLeast(cost) => (cost.max(before), cost.max(*used)),
                Resize::ToUsed => (*used, *used),
            };
            // A drain does not wait for work that holds nothing, so it may have ended.
            let result = match before == 0 && cost > 0 && self.common.draining.is_on() {
                true => Err(Reason::Draining),
                false => state.slots.try_resize(claim, cost),
            };
            result.map_err(|reason| (reason, Claim { cost, ..*claim }))?;
            *used = now_used;
            Ok(before)
        })
    }

    fn release_under_lock(&self, ticket: Ticket) {
        self.with(|state| {
            let claim = match ticket {
                ..RECORDED => Claim::plain(ticket.into()),
                _ => self.end_loan(state, index(ticket)),
            };
            state.slots.release(&claim);
        });
        self.common.on_release();
    }
}

impl Issuer for BulkheadCore {
    fn on_event(&self, ticket: Ticket, event: Event<'_>) {
        match event {
            Event::Started { unless_told } => {
                let work = Work::Running {
                    started: self.clock.now(),
                    unless_told,
                };
                self.with(|state| state.loans[index(ticket)].work = work);
            }
            Event::Answered { outcome, queued } => {
                self.with(|state| self.report(state, index(ticket), outcome, queued))
            }
            Event::Interrupted => self.with(|state| {
                let work = &mut state.loans[index(ticket)].work;
                if let Work::Running { .. } = work {
                    *work = Work::Untimed;
                }
            }),
            Event::Polled { .. } | Event::Data(_) | Event::Trailers(_) => {}
        }
    }

    fn release(&self, ticket: Ticket) {
        if ticket >= RECORDED || !self.try_release(ticket.into()) {
            self.release_under_lock(ticket);
        }
    }

    fn list(&self, ticket: Ticket, stall_timeout: Duration, lister: &mut Lister) {
        let pool = match ticket {
            ..RECORDED => None,
            _ => self.with(|state| state.loans[index(ticket)].claim.key),
        };
        lister.list(&self.common.stalls, pool, stall_timeout);
    }

    fn record(&self, ticket: Ticket) -> Ticket {
        match ticket {
            ..RECORDED => self.with(|state| state.record(Claim::plain(ticket.into()), None)),
            _ => ticket,
        }
    }

    fn resize(
        &self,
        ticket: Ticket,
        change: Resize,
        enforcement: Enforcement,
    ) -> Result<u64, Rejection> {
        let mut result = self.try_resize(ticket, change);
        if let Err((Reason::Full, claim)) = result
            && enforcement == Enforcement::Refused
        {
            // Growing never waits, so slots that are not free at once go to a later request.
            self.common.make_room(claim.key, || {
                result = result.or_else(|_| self.try_resize(ticket, change));
                result.is_err()
            });
            result = result.or_else(|_| self.try_resize(ticket, change));
        }
        self.common.on_release();
        result.map_err(|(reason, claim)| {
            let rejection = self.with(|state| self.refusal(state, &claim, reason));
            self.common.observer.enforce(rejection, enforcement)
        })
    }
}
