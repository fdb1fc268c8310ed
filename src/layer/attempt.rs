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
use crate::limit::decision::{Decision, Demand, Pending, Reclaim, Reply, Terms};
use crate::limit::grant::Grant;
use crate::limit::guard::Guard;
use crate::limit::shadow::{Adjustments, decide_in_background};
use crate::rejection::{Reason, Rejection};

/// What a request wants of one rule, and how far that has got.
pub struct Bid {
    pub(super) rule: usize,
    pub(super) demand: Demand,
    pub(super) stage: Stage,
    /// Its levels are for the response's headers, and are empty until someone has looked them up.
    pub(super) reply: Reply,
}

/// It gives `None` if shadow mode has been switched on, which lets every waiter through.
type Wait = Pin<Box<dyn Future<Output = Option<Result<Grant, Rejection>>> + Send + Sync>>;

pub(super) enum Stage {
    Unasked,
    Waiting(Wait),
    Granted,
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

#[derive(Clone)]
pub struct Refusal {
    /// The rule that refused, unless the request was blocked before any was asked.
    pub(super) rule: Option<usize>,
    pub(super) rejection: Rejection,
}

/// What decides how a request waits, besides each rule's own setting.
#[derive(Clone, Copy)]
pub(super) struct Patience<F> {
    /// How long the caller will still wait for an answer. It is called only if a limit may wait.
    pub(super) time_left: F,
    pub(super) asker: Asker,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Asker {
    /// `call`, with a request that a server has received.
    Server,
    /// `call`, with any other request.
    Client,
    /// `poll_ready`, which may never be polled again.
    PollReady,
    /// `call` after `poll_ready` has waited. It has no way to wait itself.
    Readiness,
}

impl Asker {
    #[inline]
    pub(super) fn in_call(is_in_server: bool) -> Self {
        if is_in_server {
            Self::Server
        } else {
            Self::Client
        }
    }
}

/// Asks every limit that can be asked now.
#[inline(always)]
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
            // Only a round trip to Redis is no queueing.
            slots_must_wait |= gate.may_wait() || !gate.is_shared();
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
        other.reply.levels = gate.levels(&other.demand);
        if let Some(wait) = other
            .reply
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
    #[cold]
    pub(super) fn taking(policy: &Arc<Policy<P>>, bids: &mut [Bid]) -> Self {
        let bids = bids
            .iter_mut()
            .map(|bid| std::mem::replace(bid, Bid::new(0)));
        Self {
            policy: policy.clone(),
            bids: bids.collect(),
        }
    }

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
                        Some(Ok(grant)) => {
                            bid.reply.grant = grant;
                            bid.stage = Stage::Granted;
                        }
                        None if self.policy.rules[bid.rule].gate.holds_slots => {
                            bid.stage = Stage::Waived(Reason::Full)
                        }
                        None => bid.stage = Stage::Waived(Reason::RateLimited),
                        Some(Err(rejection)) => {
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
            demand: Demand::one(),
            stage: Stage::Unasked,
            reply: Reply::default(),
        }
    }

    #[inline(always)]
    fn ask(
        &mut self,
        gate: &Gate,
        patience: Patience<impl Fn() -> Option<Duration>>,
    ) -> Result<(), Rejection> {
        let is_shadowed = gate.shadow.is_on();
        // Nobody can know when a slot would have come, so in shadow mode a wait for one is a refusal.
        let mut terms = match gate.may_wait() && !(is_shadowed && gate.holds_slots) {
            true => gate.terms((patience.time_left)(), patience.asker == Asker::Server),
            false => Terms::now(),
        };
        terms.is_unattended = patience.asker == Asker::PollReady;
        terms.reclaim = match patience.asker {
            _ if is_shadowed => Reclaim::Never,
            Asker::Readiness => Reclaim::AtOnce,
            _ => Reclaim::WithHandover,
        };
        terms.wants_levels = gate.headers.any() && !is_shadowed;
        self.stage = match admit(&*gate.limit, &self.demand, &terms, &mut self.reply) {
            Decision::Admit => Stage::Granted,
            Decision::Refuse(rejection) if is_shadowed => Stage::Waived(rejection.reason),
            Decision::Refuse(rejection) => return Err(rejection),
            Decision::Wait(pending) if is_shadowed => Stage::Shadowed(pending),
            Decision::Wait(pending) => {
                let shadow = gate.shadow.clone();
                Stage::Waiting(Box::pin(async move { shadow.unless_on(pending).await }))
            }
        };
        Ok(())
    }

    /// Starts a request that passes only because of shadow mode. Returns the task that is still deciding
    /// about its tokens, if there is one.
    #[cold]
    pub(super) fn start_in_shadow(&mut self, gate: &Gate) -> Option<Adjustments> {
        match std::mem::replace(&mut self.stage, Stage::Granted) {
            Stage::Waived(reason) => gate.observer().would_refuse(reason),
            Stage::Shadowed(pending) => {
                let task = decide_in_background(gate.limit.clone(), self.demand, pending);
                if !gate.holds_slots {
                    return Some(task);
                }
                self.reply.grant.slots = Guard::keeping(task);
            }
            _ => unreachable!("every limit has answered"),
        }
        None
    }

    fn withdraw(&mut self, gate: &Gate) {
        self.stage = Stage::Unasked;
        give_back(&*gate.limit, &self.demand, take(&mut self.reply).grant);
    }

    /// Looks up the levels, if the rule sends headers and they did not come with the decision.
    pub(super) fn look_up_levels(&mut self, gate: &Gate) {
        if gate.headers.any() && self.reply.levels.is_empty() {
            self.reply.levels = gate.levels(&self.demand);
        }
    }
}
