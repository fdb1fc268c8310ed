//! What becomes of a request once its limits have been asked: it waits, runs or is refused.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::attempt::Refusal;
use super::bid::Bid;
use super::decide::Verdict;
use super::exchange::Takes;
use super::follow_up::FollowUp;
use super::held::Held;
use super::policy::{Policy, PolicyRef};
use super::protocol::Protocol;
use super::readiness::LetGo;
use super::waiting::Waiting;

pin_project! {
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

impl<S: Service<Req>, Req, P: Takes<Req>> Admission<S, Req, P> {
    /// `inner` must be ready. `policy` has come from `source`.
    #[inline(always)]
    pub(super) fn new<M: LetGo<S>>(
        verdict: Verdict<P>,
        policy: &Arc<Policy<P>>,
        source: &PolicyRef<P>,
        inner: &mut S,
        req: Req,
    ) -> Self {
        match verdict {
            Verdict::Run(held) => Self::run(inner, req, held, policy),
            Verdict::Wait(attempt) => Self::Waiting {
                waiting: Some(Waiting::new::<M>(attempt, source, inner, req)),
            },
            Verdict::Refuse(mut refused) => {
                M::let_go(inner);
                let (refusal, attempt) = &mut *refused;
                Self::refuse(req, &attempt.policy, refusal.clone(), &mut attempt.bids)
            }
        }
    }

    #[inline(always)]
    fn run(inner: &mut S, req: Req, held: Held<P>, policy: &Arc<Policy<P>>) -> Self {
        let has_handles = held
            .follow_up
            .as_ref()
            .is_some_and(|follow_up| follow_up.has_handles());
        let may_be_watched = held.guard.can_stall() || held.follow_up.is_some();
        if has_handles || (may_be_watched && (P::has_upload(&req) || P::is_http_10(&req))) {
            return Self::equip_and_run(inner, req, held, policy);
        }
        Self::Running {
            future: inner.call(req),
            held,
        }
    }

    #[inline(never)]
    fn equip_and_run(
        inner: &mut S,
        mut req: Req,
        mut held: Held<P>,
        policy: &Arc<Policy<P>>,
    ) -> Self {
        if P::is_http_10(&req) {
            let follow_up = held.follow_up.get_or_insert_with(|| FollowUp::new(policy));
            follow_up.is_http_10 = true;
        }
        if P::has_upload(&req) {
            req = P::watch_upload(req, &mut held, policy);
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
    fn refuse(mut req: Req, policy: &Policy<P>, mut refusal: Refusal, bids: &mut [Bid]) -> Self {
        for bid in &mut *bids {
            bid.look_up_levels(policy.gate(bid));
        }
        if let Some(bid) = bids.iter().find(|bid| Some(bid.rule) == refusal.rule) {
            let rule = &policy.rules[bid.rule];
            refusal.rejection = rule.gate.refused(refusal.rejection);
            if let Some(hook) = &rule.hooks.on_refused
                && let Some(key) = bid.demand.key
            {
                req = P::show(req, |head| hook(head, key)).0;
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
        match self.as_mut().project() {
            Projection::Running { future, held } => {
                let timed = ready!(held.yielding.poll_turn(cx));
                let poll = future.poll(cx);
                held.yielding.polled(timed, poll.is_ready());
                // The handler has had one poll in which to see its body fail, and its answer to that is dropped.
                if let Poll::Ready(answer) = P::poll_interruption(held, cx) {
                    drop(poll);
                    self.set(Self::Refused { answer: None });
                    return Poll::Ready(refused(answer));
                }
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
        let waiting = slot.take().expect("polled after it ended");
        let (waiting, decided) = waiting.poll(cx);
        let Poll::Ready(decided) = decided else {
            *slot = Some(waiting);
            return Poll::Pending;
        };
        let Waiting {
            mut attempt,
            mut inner,
            req,
            is_in_server,
            ..
        } = *waiting;
        self.set(match decided? {
            Some(refusal) => Self::refuse(req, &attempt.policy, refusal, &mut attempt.bids),
            None => {
                let held = Held::start(&attempt.policy, &mut attempt.bids, is_in_server);
                Self::run(&mut inner, req, held, &attempt.policy)
            }
        });
        Poll::Ready(Ok(()))
    }
}
