//! The admission state machine: wait, run or refuse.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::follow_up::{FollowUp, Passage};
use super::marker::sealed::Inspect;
use super::policy::{Policy, Reading};
use super::yielding::Yielding;
use crate::engine::bucket::{Level, Levels};
use crate::limiter::{Hold, Pending, Verdict};
use crate::value::Rejection;

pin_project! {
    /// `I` says how to look at the request, and `T` is what a refusal turns into.
    #[project = Projection]
    pub(super) enum Admission<S, Req, I, T>
    where
        S: Service<Req>,
    {
        Running { #[pin] future: S::Future, hold: Hold, follow_up: Option<Box<FollowUp>>, yielding: Yielding },
        // Boxed, so that requests that do not wait do not carry the room for it.
        Waiting { waiting: Option<Box<Waiting<S, Req>>>, inspect: PhantomData<I> },
        Refused { refusal: Option<T> },
    }
}

pub(super) struct Waiting<S, Req> {
    pending: Pending,
    verdict: Option<Verdict>,
    inner: S,
    req: Req,
    policy: Arc<Policy>,
    reading: Reading,
    dispose: fn(Req),
}

/// A public future around the machine.
pub(super) trait Form<S: Service<Req>, Req> {
    type Inspect: Inspect<Req>;
    type Refusal: Refusal<Req>;

    fn new(admission: Admission<S, Req, Self::Inspect, Self::Refusal>) -> Self;
}

/// The form that a refusal takes.
pub(super) trait Refusal<Req> {
    fn new(
        rejection: Rejection,
        req: Req,
        policy: &Policy,
        levels: &[Level],
        dispose: fn(Req),
    ) -> Self;
}

impl<S: Service<Req>, Req, I: Inspect<Req>, T: Refusal<Req>> Admission<S, Req, I, T> {
    /// Runs or refuses a request that its limiter was asked about.
    pub(super) fn carry_out(
        verdict: Verdict,
        inner: &mut S,
        req: Req,
        policy: &Arc<Policy>,
        reading: &Reading,
        dispose: fn(Req),
    ) -> Self {
        let levels = match verdict.levels {
            _ if !policy.headers.any() => Levels::new(),
            Some(known) => *known,
            None => policy.limiter.levels(&reading.demand()),
        };
        match verdict.result {
            Ok(grant) => {
                policy.limiter.observer().admitted();
                Self::run(inner, req, policy, reading, grant.begin(), Passage::Charged, levels)
            }
            Err(rejection) => Self::refuse(req, policy, rejection, &levels, dispose),
        }
    }

    /// Calls `inner`, which must be ready.
    #[inline(always)]
    pub(super) fn run(
        inner: &mut S,
        mut req: Req,
        policy: &Arc<Policy>,
        reading: &Reading,
        mut hold: Hold,
        passage: Passage,
        levels: Levels,
    ) -> Self {
        let follow_up = policy.follows_up.then(|| FollowUp::new(policy, reading, passage, levels));
        if let Some(follow_up) = follow_up.as_ref().filter(|_| policy.handle) {
            req = I::with_parts(req, |parts| {
                follow_up.attach_handle(&mut parts.extensions, &mut hold)
            });
        }
        let yielding = Yielding::new(
            policy.id.filter(|_| passage == Passage::Charged),
            reading.demand.priority,
        );
        Self::Running { future: inner.call(req), hold, follow_up, yielding }
    }

    pub(super) fn wait(
        pending: Pending,
        inner: S,
        req: Req,
        policy: &Arc<Policy>,
        reading: &Reading,
        dispose: fn(Req),
    ) -> Self {
        let waiting = Waiting {
            pending,
            verdict: None,
            inner,
            req,
            policy: policy.clone(),
            reading: *reading,
            dispose,
        };
        Self::Waiting { waiting: Some(Box::new(waiting)), inspect: PhantomData }
    }

    #[inline(always)]
    pub(super) fn refuse(
        req: Req,
        policy: &Policy,
        rejection: Rejection,
        levels: &[Level],
        dispose: fn(Req),
    ) -> Self {
        Self::Refused {
            refusal: Some(T::new(policy.refused(rejection), req, policy, levels, dispose)),
        }
    }

    /// Runs the machine to its end. `observe` sees a response that something wants to see, and then
    /// `answered` or `refused` makes the output.
    #[inline(always)]
    pub(super) fn poll<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        observe: impl FnOnce(&mut S::Response, &mut Hold, Option<&FollowUp>, u64),
        answered: impl Fn(Result<S::Response, S::Error>, &mut Hold) -> Out,
        refused: impl FnOnce(T) -> Out,
    ) -> Poll<Out> {
        // Apart from the rest, so that a plain response is never copied for the sake of a hook.
        if let Projection::Running { future, hold, follow_up: None, yielding } =
            self.as_mut().project()
            && !hold.wants_report()
            && yielding.skip()
        {
            return future.poll(cx).map(|result| answered(result, hold));
        }
        self.poll_in_full(cx, observe, answered, refused)
    }

    #[inline(never)]
    fn poll_in_full<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        observe: impl FnOnce(&mut S::Response, &mut Hold, Option<&FollowUp>, u64),
        answered: impl Fn(Result<S::Response, S::Error>, &mut Hold) -> Out,
        refused: impl FnOnce(T) -> Out,
    ) -> Poll<Out> {
        if let Projection::Waiting { waiting, .. } = self.as_mut().project() {
            match ready!(Self::poll_waiting(waiting, cx)) {
                Ok(next) => self.set(next),
                Err(error) => return Poll::Ready(answered(Err(error), &mut Hold::default())),
            }
        }
        Poll::Ready(match self.project() {
            Projection::Running { future, hold, follow_up, yielding } => {
                let timed = if yielding.skip() { None } else { ready!(yielding.poll_turn(cx)) };
                let poll = future.poll(cx);
                yielding.polled(timed, poll.is_ready(), cx);
                let mut result = ready!(poll);
                if let Ok(response) = &mut result {
                    observe(response, hold, follow_up.as_deref(), yielding.queued());
                }
                answered(result, hold)
            }
            Projection::Refused { refusal } => {
                refused(refusal.take().expect("polled after it ended"))
            }
            Projection::Waiting { .. } => unreachable!("the wait is over"),
        })
    }

    fn poll_waiting(
        slot: &mut Option<Box<Waiting<S, Req>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self, S::Error>> {
        let waiting = slot.as_mut().expect("polled after it ended");
        if waiting.verdict.is_none() {
            waiting.verdict = Some(ready!(waiting.pending.as_mut().poll(cx)));
        }
        let admitted = waiting.verdict.as_ref().is_some_and(|verdict| verdict.result.is_ok());
        let inner_ready = if admitted { ready!(waiting.inner.poll_ready(cx)) } else { Ok(()) };
        let Some(Waiting {
            verdict: Some(verdict), mut inner, req, policy, reading, dispose, ..
        }) = slot.take().map(|waiting| *waiting)
        else {
            unreachable!("it has just been decided")
        };
        Poll::Ready(
            inner_ready
                .map(|()| Self::carry_out(verdict, &mut inner, req, &policy, &reading, dispose)),
        )
    }
}
