//! The state machine in every response future: wait, run or refuse.

use std::marker::PhantomData;
use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_service::Service;

use super::attempt::{self, Attempt, Claim, Patience, Progress, Refusal, Stage};
use super::cpu::yielding::Yielding;
use super::follow_up::FollowUp;
use super::marker::sealed::Inspect;
use super::policy::Policy;
use crate::http::grpc;
use crate::limit::class::Outcome;
use crate::limit::decision::Intent;
use crate::limit::grant::Grant;
use crate::limit::guard::InFlightGuard;
use crate::limit::interface::Limit;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

pin_project! {
    /// `I` says how to look at the request, and `T` is what a refusal turns into.
    #[project = Projection]
    pub(crate) enum Admission<S, Req, I, T>
    where
        S: Service<Req>,
    {
        Running {
            #[pin]
            future: S::Future,
            guard: InFlightGuard,
            follow_up: Option<Box<FollowUp>>,
            yielding: Yielding,
        },
        // It is boxed so that the futures of requests that do not wait stay small.
        Waiting { waiting: Option<Box<Waiting<S, Req>>>, inspect: PhantomData<I> },
        Refused { answer: Option<T> },
    }
}

pub(crate) struct Waiting<S, Req> {
    claims: OpenClaims,
    /// The first rule that made the request wait, and when it did.
    since: (usize, Instant),
    /// The `grpc-timeout` that the request came with.
    timeout: Option<Duration>,
    inner: S,
    req: Req,
    dispose: fn(Req),
}

/// Gives everything back if the request is dropped before it runs.
struct OpenClaims {
    attempt: Attempt<1>,
    policy: Arc<Policy>,
}

impl Drop for OpenClaims {
    fn drop(&mut self) {
        attempt::withdraw(&mut self.attempt.0, &self.policy);
    }
}

/// A public future around the machine.
pub(crate) trait Form<S: Service<Req>, Req> {
    type Inspect: Inspect<Req>;
    type Answer: Answer<Req>;

    fn new(admission: Admission<S, Req, Self::Inspect, Self::Answer>) -> Self;
}

/// What a refused request is answered with.
pub(crate) trait Answer<Req> {
    fn new(refusal: Refusal, req: Req, policy: &Policy, claims: &[Claim], dispose: fn(Req))
    -> Self;
}

/// What is known about a request when its inner service has answered.
pub(super) struct Ending<'a> {
    pub(super) guard: &'a mut InFlightGuard,
    pub(super) follow_up: Option<Box<FollowUp>>,
    /// How long it waited for the CPU.
    pub(super) queued: Time,
}

impl<S: Service<Req>, Req, I: Inspect<Req>, T: Answer<Req>> Admission<S, Req, I, T> {
    /// Starts every grant and calls `inner`, which must be ready.
    #[inline(always)]
    pub(super) fn run(
        inner: &mut S,
        mut req: Req,
        policy: &Arc<Policy>,
        claims: &mut [Claim],
    ) -> Self {
        let (guard, mut follow_up, yielding) = start(policy, claims);
        if let Some(follow_up) = follow_up
            .as_mut()
            .filter(|follow_up| follow_up.has_handles())
        {
            req = I::edit(req, |parts| follow_up.attach_handles(&mut parts.extensions));
        }
        Self::Running {
            future: inner.call(req),
            guard,
            follow_up,
            yielding,
        }
    }

    pub(super) fn wait(
        inner: S,
        req: Req,
        policy: &Arc<Policy>,
        attempt: Attempt,
        dispose: fn(Req),
    ) -> Self {
        let first = attempt
            .0
            .iter()
            .find(|claim| matches!(claim.stage, Stage::Waiting(_)));
        let since = (first.map_or(0, |claim| claim.rule), Instant::now());
        let timeout = I::head(&req).and_then(|(headers, _)| grpc::grpc_timeout(headers));
        let attempt = Attempt(attempt.0.into_iter().collect());
        let claims = OpenClaims {
            attempt,
            policy: policy.clone(),
        };
        let waiting = Waiting {
            claims,
            since,
            timeout,
            inner,
            req,
            dispose,
        };
        Self::Waiting {
            waiting: Some(Box::new(waiting)),
            inspect: PhantomData,
        }
    }

    #[inline(always)]
    pub(super) fn refuse(
        req: Req,
        policy: &Policy,
        mut refusal: Refusal,
        claims: &mut [Claim],
        dispose: fn(Req),
    ) -> Self {
        let rule = refusal.rule.map(|index| &policy.rules[index]);
        if let Some(rule) = rule {
            refusal.rejection = rule.refused(refusal.rejection);
        }
        claims
            .iter_mut()
            .for_each(|claim| claim.look_up_levels(&policy.rules[claim.rule]));
        // Each arm passes the request on by itself, so it is copied only if a hook looks at it.
        let answer = match rule.and_then(|rule| rule.on_refused.as_ref()) {
            Some(hook) => T::new(
                refusal,
                I::inspect(req, |req| hook(req)),
                policy,
                claims,
                dispose,
            ),
            None => T::new(refusal, req, policy, claims, dispose),
        };
        Self::Refused {
            answer: Some(answer),
        }
    }

    /// Runs the machine to its end. `observe` is shown the result if anything needs to see it. Then
    /// `answered` or `refused` makes the output.
    #[inline(always)]
    pub(super) fn poll<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        observe: impl FnOnce(&mut Result<S::Response, S::Error>, Ending<'_>),
        answered: impl Fn(Result<S::Response, S::Error>, &mut InFlightGuard) -> Out,
        refused: impl FnOnce(T) -> Out,
    ) -> Poll<Out> {
        // This case is kept apart so that a plain response is never copied for the sake of a hook.
        if let Projection::Running {
            future,
            guard,
            follow_up: None,
            yielding,
        } = self.as_mut().project()
            && !guard.wants_report()
            && yielding.skip()
        {
            return future.poll(cx).map(|result| answered(result, guard));
        }
        self.poll_in_full(cx, observe, answered, refused)
    }

    #[inline(never)]
    fn poll_in_full<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        observe: impl FnOnce(&mut Result<S::Response, S::Error>, Ending<'_>),
        answered: impl Fn(Result<S::Response, S::Error>, &mut InFlightGuard) -> Out,
        refused: impl FnOnce(T) -> Out,
    ) -> Poll<Out> {
        if let Projection::Waiting { waiting, .. } = self.as_mut().project() {
            match ready!(Self::poll_waiting(waiting, cx)) {
                Ok(next) => self.set(next),
                Err(error) => return Poll::Ready(answered(Err(error), &mut Default::default())),
            }
        }
        Poll::Ready(match self.project() {
            Projection::Running {
                future,
                guard,
                follow_up,
                yielding,
            } => {
                let timed = if yielding.skip() {
                    None
                } else {
                    ready!(yielding.poll_turn(cx))
                };
                let poll = future.poll(cx);
                yielding.polled(timed, poll.is_ready(), cx);
                let mut result = ready!(poll);
                let (follow_up, queued) = (follow_up.take(), yielding.queued());
                observe(
                    &mut result,
                    Ending {
                        guard,
                        follow_up,
                        queued,
                    },
                );
                answered(result, guard)
            }
            Projection::Refused { answer } => {
                refused(answer.take().expect("polled after it ended"))
            }
            Projection::Waiting { .. } => unreachable!("the wait is over"),
        })
    }

    fn poll_waiting(
        slot: &mut Option<Box<Waiting<S, Req>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self, S::Error>> {
        let waiting = slot.as_mut().expect("polled after it ended");
        let (timeout, (first, since)) = (waiting.timeout, waiting.since);
        let time_left = || Some(timeout?.saturating_sub(since.elapsed()));
        let OpenClaims { attempt, policy } = &mut waiting.claims;
        let patience = Patience {
            intent: Intent::Join,
            time_left,
        };
        let outcome = match attempt::poll(&mut attempt.0, policy, patience, cx) {
            Progress::Waiting => return Poll::Pending,
            Progress::Admitted => ready!(waiting.inner.poll_ready(cx)).map(|()| None),
            Progress::Refused(refusal) => Ok(Some(refusal)),
        };

        let waiting = slot.take().expect("it has just been polled");
        let Waiting {
            mut claims,
            mut inner,
            mut req,
            dispose,
            ..
        } = *waiting;
        let OpenClaims {
            attempt: Attempt(claims),
            policy,
        } = &mut claims;
        let is_too_late = timeout.is_some_and(|timeout| since.elapsed() > timeout);
        let refusal = match outcome? {
            None if is_too_late && !policy.rules[first].limit.is_on() => {
                attempt::withdraw(claims, policy);
                let rejection = Rejection::by_capacity(Reason::TimedOut, false);
                Refusal {
                    rule: Some(first),
                    rejection,
                }
            }
            None => {
                if let Some(left) = time_left() {
                    req = I::edit(req, |parts| {
                        grpc::set_grpc_timeout(&mut parts.headers, left)
                    });
                }
                return Poll::Ready(Ok(Self::run(&mut inner, req, policy, claims)));
            }
            Some(refusal) => refusal,
        };
        Poll::Ready(Ok(Self::refuse(req, policy, refusal, claims, dispose)))
    }
}

/// Turns the grants of an admitted request into what it keeps while it runs.
#[inline]
fn start(
    policy: &Arc<Policy>,
    claims: &mut [Claim],
) -> (InFlightGuard, Option<Box<FollowUp>>, Yielding) {
    let (mut guard, mut follow_up, mut yielding) =
        (InFlightGuard::default(), None, Yielding::default());
    for claim in claims {
        let rule = &policy.rules[claim.rule];
        let Stage::Granted(grant) = take(&mut claim.stage) else {
            continue;
        };
        if rule.layer_id.is_some() && !matches!(grant, Grant::Free) && !rule.limit.is_on() {
            yielding = Yielding::new(rule.layer_id, claim.demand.priority);
        }
        let mut started = grant.start(&rule.limit.common().observer, Outcome::Failure);
        if rule.response.any() {
            follow_up
                .get_or_insert_with(|| FollowUp::new(policy))
                .add(claim, &mut started);
        }
        if !started.guard.is_empty() {
            guard.add(started.guard);
        }
    }
    (guard, follow_up, yielding)
}
