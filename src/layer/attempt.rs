//! One request's attempt to be admitted by all of its limits, or else by none.
//!
//! The limits are asked in the policy's order, each of them once. Rate limits that need time are
//! waited for together. A bulkhead is asked only once nothing before it is queueing, so slots are not
//! held in vain. If any limit refuses, or the attempt is given up, every grant goes back.

use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use smallvec::SmallVec;

use super::policy::Policy;
use super::protocol::Protocol;
use super::rule::Gate;
use crate::limit::admit::{admit, give_back};
use crate::limit::decision::{Decision, Demand, Pending, Terms};
use crate::limit::grant::Grant;
use crate::limit::usage::Levels;
use crate::rejection::{Reason, Rejection};

/// What a request wants of one rule, and how far that has got.
pub struct Bid {
    pub(super) rule: usize,
    pub(super) demand: Demand,
    pub(super) stage: Stage,
    /// For the response's headers. They are empty until someone has looked them up.
    pub(super) levels: Levels,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Unasked,
    Waiting(Pin<Box<dyn Future<Output = Result<Stage, Rejection>> + Send + Sync>>),
    Granted(Grant),
    /// Only shadow mode lets the request pass.
    Waived(Reason),
    /// The limit is still deciding, but in shadow mode the request does not wait for it.
    Shadowed(Pending),
}

pub(super) enum Progress {
    Admitted,
    Waiting,
    /// Every grant has been given back.
    Refused(Refusal),
}

pub struct Refusal {
    /// The rule that refused, unless the request was blocked before any was asked.
    pub(super) rule: Option<usize>,
    pub(super) rejection: Rejection,
}

/// What limits a request's wait, besides each rule's own setting.
#[derive(Clone, Copy)]
pub(super) struct Patience<F> {
    /// How long the caller will still wait for an answer. It is called only if a limit may wait.
    pub(super) time_left: F,
    pub(super) is_unattended: bool,
}

/// Asks every limit that can be asked now.
#[inline]
pub(super) fn ask<P: Protocol>(
    bids: &mut [Bid],
    policy: &Policy<P>,
    patience: Patience<impl Fn() -> Option<Duration> + Copy>,
) -> Progress {
    let mut progress = Progress::Admitted;
    let mut slots_must_wait = false;
    for (index, bid) in bids.iter_mut().enumerate() {
        let gate = &policy.rules[bid.rule].gate;
        if let Stage::Unasked = bid.stage {
            if slots_must_wait && gate.holds_slots {
                break;
            }
            if let Err(rejection) = bid.ask(gate, patience) {
                return refuse(bids, policy, index, rejection);
            }
        }
        if let Stage::Waiting(_) = bid.stage {
            progress = Progress::Waiting;
            slots_must_wait |= gate.may_wait();
        }
    }
    progress
}

#[cold]
fn refuse<P: Protocol>(
    bids: &mut [Bid],
    policy: &Policy<P>,
    index: usize,
    mut rejection: Rejection,
) -> Progress {
    bids[index].stage = Stage::Unasked;
    for (_, other) in bids
        .iter_mut()
        .enumerate()
        .filter(|&(other, _)| other != index)
    {
        let gate = &policy.rules[other.rule].gate;
        other.withdraw(gate);
        // A retry must get past the other limits too, so the longest wait is the one to report.
        other.levels = gate.levels(&other.demand);
        if let Some(wait) = other
            .levels
            .iter()
            .filter_map(|level| level.until_fits)
            .max()
        {
            rejection = rejection.no_sooner_than(wait);
        }
    }
    let rule = Some(bids[index].rule);
    Progress::Refused(Refusal { rule, rejection })
}

/// An attempt that outlives a call. Dropping it gives everything back.
pub(super) struct OpenAttempt<P: Protocol> {
    pub(super) policy: Arc<Policy<P>>,
    pub(super) bids: SmallVec<[Bid; 1]>,
}

impl<P: Protocol> OpenAttempt<P> {
    /// Carries on after [`ask`] has returned `Waiting`.
    pub(super) fn poll(
        &mut self,
        patience: Patience<impl Fn() -> Option<Duration> + Copy>,
        cx: &mut Context<'_>,
    ) -> Progress {
        loop {
            let mut has_moved = false;
            for (index, bid) in self.bids.iter_mut().enumerate() {
                if let Stage::Waiting(pending) = &mut bid.stage
                    && let Poll::Ready(result) = pending.as_mut().poll(cx)
                {
                    has_moved = true;
                    match result {
                        Ok(stage) => bid.stage = stage,
                        Err(rejection) => {
                            return refuse(&mut self.bids, &self.policy, index, rejection);
                        }
                    }
                }
            }
            match ask(&mut self.bids, &self.policy, patience) {
                // A limit that has only just been asked has yet to be polled.
                Progress::Waiting if has_moved => {}
                progress => return progress,
            }
        }
    }

    pub(super) fn withdraw(&mut self) {
        for bid in self.bids.iter_mut().rev() {
            bid.withdraw(&self.policy.rules[bid.rule].gate);
        }
    }
}

impl<P: Protocol> Drop for OpenAttempt<P> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Bid {
    #[inline]
    pub(super) fn new(rule: usize) -> Self {
        Self {
            rule,
            demand: Demand::ONE,
            stage: Stage::Unasked,
            levels: Levels::new(),
        }
    }

    #[inline]
    fn ask(
        &mut self,
        gate: &Gate,
        patience: Patience<impl Fn() -> Option<Duration>>,
    ) -> Result<(), Rejection> {
        let is_shadowed = gate.shadow.is_on();
        // Nobody can know when a slot would have come, so in shadow mode a wait for one is a refusal.
        let terms = match gate.may_wait() && !(is_shadowed && gate.holds_slots) {
            true => gate.terms((patience.time_left)(), patience.is_unattended),
            false => Terms {
                is_unattended: patience.is_unattended,
                ..Terms::NOW
            },
        };
        let levels = (gate.headers.any() && !is_shadowed).then_some(&mut self.levels);
        self.stage = match admit(&*gate.limit, &self.demand, &terms, levels) {
            Decision::Admit(grant) => Stage::Granted(grant),
            Decision::Refuse(rejection) if is_shadowed => Stage::Waived(rejection.reason),
            Decision::Refuse(rejection) => return Err(rejection),
            Decision::Wait(pending) if is_shadowed => Stage::Shadowed(pending),
            Decision::Wait(pending) => wait_unless_shadowed(gate, pending),
        };
        Ok(())
    }

    fn withdraw(&mut self, gate: &Gate) {
        self.levels.clear();
        if let Stage::Granted(grant) = take(&mut self.stage) {
            give_back(&*gate.limit, &self.demand, grant);
        }
    }

    /// Looks up the levels, if the rule sends headers and they did not come with the decision.
    pub(super) fn look_up_levels(&mut self, gate: &Gate) {
        if gate.headers.any() && self.levels.is_empty() {
            self.levels = gate.levels(&self.demand);
        }
    }
}

/// Switching shadow mode on lets every waiter through.
fn wait_unless_shadowed(gate: &Gate, pending: Pending) -> Stage {
    let shadow = gate.shadow.clone();
    let reason = if gate.holds_slots {
        Reason::Full
    } else {
        Reason::RateLimited
    };
    Stage::Waiting(Box::pin(async move {
        match shadow.unless_on(pending).await {
            Some(result) => result.map(Stage::Granted),
            None => Ok(Stage::Waived(reason)),
        }
    }))
}
