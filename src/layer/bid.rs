//! What a request wants of one limit, and how it asks for that.

use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use super::cpu::yielding;
use super::rule::Gate;
use crate::limit::admit::{admit, check, give_back};
use crate::limit::decision::{Decision, Demand, Pending, Reclaim, Reply, Terms};
use crate::limit::grant::Grant;
use crate::limit::interface::Limit;
use crate::limit::shadow::{Adjustments, decide_in_background};
use crate::rejection::{Reason, Rejection};

pub struct Bid {
    pub(super) rule: usize,
    pub(super) demand: Demand,
    pub(super) stage: Stage,
    /// Its levels are for the response's headers, and are empty until someone has looked them up.
    pub(super) reply: Reply,
    /// It has waited for a request of its own task that was yielding, so it must not yield too.
    pub(super) is_in_batch: bool,
}

/// It gives `None` if shadow mode has been switched on, which lets every waiter through.
type Wait = Pin<Box<dyn Future<Output = Option<Result<Grant, Rejection>>> + Send + Sync>>;

pub(super) enum Stage {
    Unasked,
    /// A store is being asked whether it has room now.
    Asking {
        wait: Wait,
        is_first_try: bool,
    },
    /// The store has no room now, and has yet to be asked to queue the request.
    Short,
    /// The request waits for room. It gives back its other grants, unless rivals keep taking them.
    Queued(Wait),
    Granted,
    /// Only shadow mode lets the request pass.
    Waived(Reason),
    /// The limit is still deciding, but in shadow mode the request does not wait for it.
    Shadowed(Pending),
}

/// What decides how a request waits, besides each rule's own setting.
#[derive(Clone, Copy)]
pub(super) struct Patience<F> {
    /// How long the caller will still wait for an answer. It is called only if a limit may wait.
    pub(super) time_left: F,
    /// What is left of the waits of all the request's limits together.
    pub(super) wait_left: Duration,
    pub(super) asker: Asker,
}

/// The type of [`Patience::time_left`].
pub(super) trait TimeLeft: Fn() -> Option<Duration> + Copy {}

impl<F: Fn() -> Option<Duration> + Copy> TimeLeft for F {}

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

impl<F: TimeLeft> Patience<F> {
    #[inline]
    pub(super) fn new(asker: Asker, time_left: F) -> Self {
        Self {
            time_left,
            wait_left: Duration::MAX,
            asker,
        }
    }

    #[inline(always)]
    fn terms(self, gate: &Gate, may_wait: bool) -> Terms<'_> {
        let is_shadowed = gate.shadow.is_on();
        let mut terms = Terms::now();
        // Nobody can know when a slot would have come, so in shadow mode a wait for one is a refusal.
        if may_wait && gate.may_wait() && !(is_shadowed && gate.holds_slots) {
            terms = gate.terms((self.time_left)(), self.asker == Asker::Server);
            terms.max_wait = terms.max_wait.min(self.wait_left);
        }
        terms.is_unattended = self.asker == Asker::PollReady;
        terms.reclaim = match self.asker {
            _ if is_shadowed => Reclaim::Never,
            Asker::Readiness => Reclaim::AtOnce,
            _ => Reclaim::WithHandover,
        };
        terms.wants_levels = gate.headers.any() && !is_shadowed;
        terms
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
            is_in_batch: false,
        }
    }

    #[inline(always)]
    pub(super) fn ask(
        &mut self,
        gate: &Gate,
        patience: Patience<impl TimeLeft>,
        is_joined: bool,
    ) -> Result<(), Rejection> {
        // A store's round trip looks the same as its queue, but only for the queue must the other
        // grants go back. So the store is first asked without a wait.
        let is_first_try = is_joined
            && gate.may_wait()
            && gate.is_shared()
            && !gate.shadow.is_on()
            && !matches!(self.stage, Stage::Short);
        let mut terms = patience.terms(gate, !is_first_try);
        terms.is_first_try = is_first_try;
        match admit(&*gate.limit, &self.demand, &terms, &mut self.reply) {
            Decision::Admit => self.stage = Stage::Granted,
            Decision::Refuse(rejection) => {
                return self.on_refusal(gate, patience, &terms, rejection);
            }
            Decision::Wait(pending) => self.on_wait(gate, &terms, pending),
        }
        Ok(())
    }

    /// Asks again with a wait, where the first question had none and one could help.
    fn on_refusal(
        &mut self,
        gate: &Gate,
        patience: Patience<impl TimeLeft>,
        refused: &Terms<'_>,
        rejection: Rejection,
    ) -> Result<(), Rejection> {
        self.is_in_batch = !refused.is_first_try
            && gate.layer_id.is_some()
            && yielding::has_paused_this_task()
            && matches!(patience.asker, Asker::Client | Asker::Server)
            && !gate.shadow.is_on();
        if !rejection.is_a_shortage() || !(refused.is_first_try || self.is_in_batch) {
            return self.follow(gate, refused, Decision::Refuse(rejection));
        }
        let mut terms = patience.terms(gate, refused.is_first_try);
        if self.is_in_batch {
            terms.max_wait = yielding::WAIT_FOR_OWN_TASK;
        }
        let decision = admit(&*gate.limit, &self.demand, &terms, &mut self.reply);
        self.follow(gate, &terms, decision)
    }

    fn follow(
        &mut self,
        gate: &Gate,
        terms: &Terms<'_>,
        decision: Decision,
    ) -> Result<(), Rejection> {
        match decision {
            Decision::Admit => self.stage = Stage::Granted,
            Decision::Refuse(rejection) if gate.shadow.is_on() => {
                self.stage = Stage::Waived(rejection.reason)
            }
            Decision::Refuse(rejection) => return Err(rejection),
            Decision::Wait(pending) => self.on_wait(gate, terms, pending),
        }
        Ok(())
    }

    fn on_wait(&mut self, gate: &Gate, terms: &Terms<'_>, pending: Pending) {
        if gate.shadow.is_on() {
            self.stage = Stage::Shadowed(pending);
            return;
        }
        let shadow = Arc::clone(&gate.shadow);
        let wait = Box::pin(async move { shadow.unless_on(pending).await });
        self.stage = match gate.is_shared() && terms.max_wait.is_zero() {
            true => Stage::Asking {
                wait,
                is_first_try: terms.is_first_try,
            },
            false => Stage::Queued(wait),
        };
    }

    pub(super) fn conclude(
        &mut self,
        gate: &Gate,
        outcome: Option<Result<Grant, Rejection>>,
    ) -> Result<(), Rejection> {
        let was_first_try = matches!(
            self.stage,
            Stage::Asking {
                is_first_try: true,
                ..
            }
        );
        self.stage = match outcome {
            // A renewed grant has been in the reply all along.
            Some(Ok(grant)) if grant.is_empty() => Stage::Granted,
            Some(Ok(grant)) => {
                self.reply.grant = grant;
                Stage::Granted
            }
            Some(Err(rejection)) if was_first_try && rejection.is_a_shortage() => Stage::Short,
            Some(Err(rejection)) => return Err(rejection),
            None if gate.holds_slots => Stage::Waived(Reason::Full),
            None => Stage::Waived(Reason::RateLimited),
        };
        Ok(())
    }

    /// Refuses what the limit would not grant within its wait. It takes nothing.
    pub(super) fn check(
        &self,
        gate: &Gate,
        patience: Patience<impl TimeLeft>,
    ) -> Result<(), Rejection> {
        if gate.shadow.is_on() {
            return Ok(());
        }
        check(
            &*gate.limit,
            &self.demand,
            patience.terms(gate, true).max_wait,
        )
    }

    /// Asks for its tokens again, if they were granted longer than `fresh_for` ago.
    pub(super) fn renew(
        &mut self,
        gate: &Gate,
        patience: Patience<impl TimeLeft>,
        fresh_for: Duration,
    ) -> Result<(), Rejection> {
        let Some(rate) = gate.limit.as_rate().filter(|_| !gate.shadow.is_on()) else {
            return Ok(());
        };
        let terms = patience.terms(gate, true);
        let decision = rate.renew(&self.demand, fresh_for, terms.max_wait, &mut self.reply);
        self.follow(gate, &terms, decision)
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
                self.reply.grant.slots.keep(task);
            }
            _ => unreachable!("every limit has answered"),
        }
        None
    }

    /// Leaves the limit's queue, and gives back what it has granted.
    pub(super) fn withdraw(&mut self, gate: &Gate) {
        self.stage = Stage::Unasked;
        give_back(&*gate.limit, &self.demand, take(&mut self.reply.grant));
    }

    pub(super) fn look_up_levels(&mut self, gate: &Gate) {
        if gate.headers.any() && self.reply.levels.is_empty() {
            self.reply.levels = gate.levels(&self.demand);
        }
    }
}
