//! The one path of every request: it is read, its limits are asked, and it waits, runs or is refused.

use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use smallvec::SmallVec;
use tokio::time::Instant;
use tower_service::Service;

use super::attempt::{self, Bid, OpenAttempt, Patience, Progress, Refusal, Stage};
use super::bill::Charged;
use super::cpu::yielding::Yielding;
use super::exchange::Takes;
use super::follow_up::FollowUp;
use super::policy::{Policy, Selection};
use super::protocol::Protocol;
use super::readiness::LetGo;
use crate::http::grpc;
use crate::limit::class::Outcome;
use crate::limit::guard::{Event, Guard};
use crate::limit::shadow::decide_in_background;
use crate::rejection::{Reason, Rejection};

pin_project! {
    /// The state machine in every response future.
    #[project = Projection]
    pub(super) enum Admission<S, Req, P>
    where
        S: Service<Req>,
        P: Protocol,
    {
        Running { #[pin] future: S::Future, held: Held<P> },
        // It is boxed so that the futures of requests that do not wait stay small.
        Waiting { waiting: Option<Box<Waiting<S, Req, P>>> },
        Refused { answer: Option<P::Answer> },
    }
}

/// What a request keeps while its inner service works.
pub(super) struct Held<P: Protocol> {
    pub(super) guard: Guard,
    pub(super) follow_up: Option<Box<FollowUp<P>>>,
    pub(super) yielding: Yielding,
}

pub(super) struct Waiting<S, Req, P: Protocol> {
    attempt: OpenAttempt<P>,
    /// The first rule that made the request wait.
    first_rule: usize,
    since: Instant,
    /// The `grpc-timeout` that the request came with.
    timeout: Option<Duration>,
    inner: S,
    req: Req,
}

impl<S: Service<Req>, Req, P: Takes<Req>> Admission<S, Req, P> {
    /// `inner` must be ready.
    #[inline]
    pub(super) fn new<M: LetGo<S>>(inner: &mut S, mut req: Req, policy: &Arc<Policy<P>>) -> Self {
        let mut bids = SmallVec::<[Bid; 4]>::new();
        let mut selected = Ok(());
        if policy.reads_request {
            req = P::show(req, |head| selected = read(policy, head, &mut bids));
        } else {
            bids.extend((0..policy.rules.len()).map(Bid::new));
        }
        let patience = Patience {
            time_left: || P::grpc_timeout(&req),
            is_unattended: false,
        };
        let progress = match selected {
            Ok(()) => attempt::ask(&mut bids, policy, patience),
            Err(reason) => Progress::Refused(Refusal {
                rule: None,
                rejection: Rejection::by_capacity(reason, false),
            }),
        };
        Self::after::<M>(progress, inner, req, policy, &mut bids)
    }

    #[inline]
    pub(super) fn after<M: LetGo<S>>(
        progress: Progress,
        inner: &mut S,
        req: Req,
        policy: &Arc<Policy<P>>,
        bids: &mut [Bid],
    ) -> Self {
        match progress {
            Progress::Admitted => Self::run(inner, req, policy, bids),
            Progress::Refused(refusal) => {
                M::let_go(inner);
                Self::refuse(req, policy, refusal, bids)
            }
            Progress::Waiting => {
                let inner = M::let_go(inner).expect("only a service that is `Clone` waits here");
                Self::wait(inner, req, policy, bids)
            }
        }
    }

    #[inline]
    fn run(inner: &mut S, mut req: Req, policy: &Arc<Policy<P>>, bids: &mut [Bid]) -> Self {
        let mut held = Held::default();
        for bid in bids {
            held.start(policy, bid);
        }
        if let Some(follow_up) = &mut held.follow_up
            && follow_up.has_handles()
        {
            req = P::edit(req, |parts| follow_up.attach_handles(&mut parts.extensions));
        }
        Self::Running {
            future: inner.call(req),
            held,
        }
    }

    #[cold]
    fn wait(inner: S, req: Req, policy: &Arc<Policy<P>>, bids: &mut [Bid]) -> Self {
        let first = bids
            .iter()
            .find(|bid| matches!(bid.stage, Stage::Waiting(_)));
        let first_rule = first.map_or(0, |bid| bid.rule);
        let bids = bids
            .iter_mut()
            .map(|bid| std::mem::replace(bid, Bid::new(0)))
            .collect();
        let attempt = OpenAttempt {
            policy: policy.clone(),
            bids,
        };
        let waiting = Waiting {
            attempt,
            first_rule,
            since: Instant::now(),
            timeout: P::grpc_timeout(&req),
            inner,
            req,
        };
        Self::Waiting {
            waiting: Some(Box::new(waiting)),
        }
    }

    #[cold]
    fn refuse(mut req: Req, policy: &Policy<P>, mut refusal: Refusal, bids: &mut [Bid]) -> Self {
        for bid in &mut *bids {
            bid.look_up_levels(&policy.rules[bid.rule].gate);
        }
        if let Some(bid) = bids.iter().find(|bid| Some(bid.rule) == refusal.rule) {
            let rule = &policy.rules[bid.rule];
            refusal.rejection = rule.gate.refused(refusal.rejection);
            if let Some(hook) = &rule.hooks.on_refused
                && let Some(key) = bid.demand.key
            {
                req = P::show(req, |head| hook(head, key));
            }
        }
        Self::Refused {
            answer: Some(P::refuse(req, refusal, policy, bids)),
        }
    }

    /// Runs the machine to its end, where `answered` or `refused` makes the output.
    #[inline]
    pub(super) fn poll<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        answered: impl FnOnce(Result<S::Response, S::Error>, &mut Held<P>) -> Out,
        refused: impl FnOnce(P::Answer) -> Out,
    ) -> Poll<Out> {
        if let Projection::Waiting { .. } = self.as_mut().project()
            && let Err(error) = ready!(self.as_mut().poll_waiting(cx))
        {
            return Poll::Ready(answered(Err(error), &mut Held::default()));
        }
        match self.project() {
            Projection::Running { future, held } => {
                let timed = ready!(held.yielding.poll_turn(cx));
                let poll = future.poll(cx);
                held.yielding.polled(timed, poll.is_ready(), cx);
                poll.map(|result| answered(result, held))
            }
            Projection::Refused { answer } => {
                Poll::Ready(refused(answer.take().expect("polled after it ended")))
            }
            Projection::Waiting { .. } => unreachable!("the wait is over"),
        }
    }

    /// Moves on to `Running` or `Refused`, unless the inner service fails.
    #[cold]
    fn poll_waiting(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let Projection::Waiting { waiting: slot } = self.as_mut().project() else {
            return Poll::Ready(Ok(()));
        };
        let waiting = slot.as_mut().expect("polled after it ended");
        let Waiting {
            timeout,
            since,
            first_rule,
            ..
        } = **waiting;
        let time_left = || Some(timeout?.saturating_sub(since.elapsed()));
        let decided = match waiting.attempt.poll(
            Patience {
                time_left,
                is_unattended: false,
            },
            cx,
        ) {
            Progress::Waiting => return Poll::Pending,
            Progress::Admitted => ready!(waiting.inner.poll_ready(cx)).map(|()| None),
            Progress::Refused(refusal) => Ok(Some(refusal)),
        };

        let Waiting {
            mut attempt,
            mut inner,
            mut req,
            ..
        } = *slot.take().expect("it has just been polled");
        let mut refusal = decided?;
        let is_too_late = timeout.is_some_and(|timeout| since.elapsed() > timeout);
        if refusal.is_none() && is_too_late && !attempt.policy.rules[first_rule].gate.shadow.is_on()
        {
            attempt.withdraw();
            refusal = Some(Refusal {
                rule: Some(first_rule),
                rejection: Rejection::by_capacity(Reason::TimedOut, false),
            });
        }
        if refusal.is_none()
            && let Some(left) = time_left()
        {
            req = P::edit(req, |parts| {
                grpc::set_grpc_timeout(&mut parts.headers, left)
            });
        }
        self.set(match refusal {
            Some(refusal) => Self::refuse(req, &attempt.policy, refusal, &mut attempt.bids),
            None => Self::run(&mut inner, req, &attempt.policy, &mut attempt.bids),
        });
        Poll::Ready(Ok(()))
    }
}

/// Adds a bid for each rule that applies to the request.
#[inline]
fn read<P: Protocol>(
    policy: &Policy<P>,
    req: &P::Head,
    bids: &mut SmallVec<[Bid; 4]>,
) -> Result<(), Reason> {
    match &policy.selector {
        Some(selector) => {
            let mut selection = Selection::new();
            selector(req, &mut selection)?;
            bids.extend(selection.iter().copied().map(Bid::new));
        }
        None => bids.extend((0..policy.rules.len()).map(Bid::new)),
    }
    for bid in bids {
        policy.rules[bid.rule].hooks.read(req, &mut bid.demand);
    }
    Ok(())
}

impl<P: Protocol> Held<P> {
    /// Turns what a limit has answered into what the request keeps of it.
    #[inline]
    fn start(&mut self, policy: &Arc<Policy<P>>, bid: &mut Bid) {
        let rule = &policy.rules[bid.rule];
        let gate = &rule.gate;
        let mut guard = Guard::default();
        let mut charge = None;
        match take(&mut bid.stage) {
            Stage::Granted(mut grant) => {
                guard = grant.start(gate.observer(), Outcome::Failure);
                charge = grant.charged_at().map(Charged::At);
                if !guard.is_empty() && gate.layer_id.is_some() && !gate.shadow.is_on() {
                    self.yielding = Yielding::new(gate.layer_id, bid.demand.priority);
                }
            }
            Stage::Waived(reason) => gate.observer().would_refuse(reason),
            Stage::Shadowed(pending) => {
                let task = decide_in_background(gate.limit.clone(), bid.demand, pending);
                match gate.holds_slots {
                    true => guard = Guard::keeping(task),
                    false => charge = Some(Charged::Undecided(task)),
                }
            }
            Stage::Unasked | Stage::Waiting(_) => unreachable!("every limit has answered"),
        }
        if rule.follows_up() {
            self.follow_up
                .get_or_insert_with(|| FollowUp::new(policy))
                .add(bid, &mut guard, charge);
        }
        self.guard.add(guard);
    }

    /// Tells the adaptive limits that have no hook of their own how the work ended.
    #[inline]
    pub(super) fn report(&mut self, outcome: impl FnOnce() -> Outcome) {
        if self.guard.listens() {
            self.guard.notify(Event::Answered {
                outcome: outcome(),
                queued: self.yielding.queued(),
            });
        }
    }
}

impl<P: Protocol> Default for Held<P> {
    #[inline]
    fn default() -> Self {
        Self {
            guard: Guard::default(),
            follow_up: None,
            yielding: Yielding::default(),
        }
    }
}
