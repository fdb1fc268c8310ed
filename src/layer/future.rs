//! The admission state machine: wait, run or refuse.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::BoxError;
use super::follow_up::{FollowUp, Passage};
use super::marker::sealed::Inspect;
use super::marker::{AnyRequest, HttpRequest};
use super::policy::{Policy, Reading};
use crate::engine::bucket::Levels;
use crate::limiter::{Hold, Pending, Verdict};
use crate::protocol::{ResponseBody, refusal, response};
use crate::value::{Outcome, Rejection};

pin_project! {
    /// `I` says how to look at the request, and `T` is what a refusal turns into.
    #[project = Projection]
    pub(super) enum Admission<S, Req, I, T>
    where
        S: Service<Req>,
    {
        Running { #[pin] future: S::Future, hold: Hold, follow_up: Option<Box<FollowUp>> },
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
}

/// A public future around the machine.
pub(super) trait Form<S: Service<Req>, Req> {
    type Inspect: Inspect<Req>;
    type Refusal: Refusal<Req>;

    fn new(admission: Admission<S, Req, Self::Inspect, Self::Refusal>) -> Self;
}

/// The form that a refusal takes.
pub(super) trait Refusal<Req> {
    fn new(rejection: Rejection, req: Req, policy: &Policy, levels: Option<Levels>) -> Self;
}

impl<Req> Refusal<Req> for Box<Rejection> {
    #[inline]
    fn new(rejection: Rejection, _: Req, _: &Policy, _: Option<Levels>) -> Self {
        Box::new(rejection)
    }
}

impl<B> Refusal<Request<B>> for Box<Response<Bytes>> {
    fn new(rejection: Rejection, req: Request<B>, policy: &Policy, levels: Option<Levels>) -> Self {
        let (req, _) = req.into_parts();
        let mut response = match &policy.on_refusal {
            Some(hook) => hook(&rejection, &req),
            None => refusal::respond(&rejection, &req),
        };
        if let Some(levels) = levels {
            policy.headers.write(&mut response, rejection.name(), &levels, true);
        }
        Box::new(response)
    }
}

impl<S: Service<Req>, Req, I: Inspect<Req>, T: Refusal<Req>> Admission<S, Req, I, T> {
    /// Runs or refuses a request that its limiter was asked about.
    pub(super) fn carry_out(
        verdict: Verdict,
        inner: &mut S,
        req: Req,
        policy: &Arc<Policy>,
        reading: &Reading,
    ) -> Self {
        let read = || policy.limiter.levels(&reading.demand());
        let levels = policy
            .headers
            .any()
            .then(|| verdict.levels.map(|known| *known).or_else(read))
            .flatten();
        match verdict.result {
            Ok(grant) => {
                policy.limiter.observer().admitted();
                Self::run(inner, req, policy, reading, grant.begin(), Passage::Charged, levels)
            }
            Err(rejection) => Self::refuse(req, policy, rejection, levels),
        }
    }

    /// Calls `inner`, which must be ready.
    #[inline]
    pub(super) fn run(
        inner: &mut S,
        mut req: Req,
        policy: &Arc<Policy>,
        reading: &Reading,
        mut hold: Hold,
        passage: Passage,
        levels: Option<Levels>,
    ) -> Self {
        let follow_up = policy.follows_up.then(|| FollowUp::new(policy, reading, passage, levels));
        if let Some(follow_up) = follow_up.as_ref().filter(|_| policy.handle) {
            req = I::with_parts(req, |parts| {
                follow_up.attach_handle(&mut parts.extensions, &mut hold)
            });
        }
        Self::Running { future: inner.call(req), hold, follow_up }
    }

    pub(super) fn wait(
        pending: Pending,
        inner: S,
        req: Req,
        policy: &Arc<Policy>,
        reading: &Reading,
    ) -> Self {
        let waiting = Waiting {
            pending,
            verdict: None,
            inner,
            req,
            policy: policy.clone(),
            reading: *reading,
        };
        Self::Waiting { waiting: Some(Box::new(waiting)), inspect: PhantomData }
    }

    #[inline(always)]
    pub(super) fn refuse(
        req: Req,
        policy: &Policy,
        rejection: Rejection,
        levels: Option<Levels>,
    ) -> Self {
        Self::Refused { refusal: Some(T::new(policy.refused(rejection), req, policy, levels)) }
    }

    /// Runs the machine to its end. `observe` sees a response that something wants to see, and then
    /// `answered` or `refused` makes the output.
    #[inline(always)]
    fn poll<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        observe: impl FnOnce(S::Response, &mut Hold, Option<&FollowUp>) -> S::Response,
        answered: impl Fn(Result<S::Response, S::Error>, &mut Hold) -> Out,
        refused: impl FnOnce(T) -> Out,
    ) -> Poll<Out> {
        // Apart from the rest, so that a plain response is never copied for the sake of a hook.
        if let Projection::Running { future, hold, follow_up: None } = self.as_mut().project()
            && !hold.wants_report()
        {
            return future.poll(cx).map(|result| answered(result, hold));
        }
        self.poll_in_full(cx, observe, answered, refused)
    }

    #[inline(never)]
    fn poll_in_full<Out>(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        observe: impl FnOnce(S::Response, &mut Hold, Option<&FollowUp>) -> S::Response,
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
            Projection::Running { future, hold, follow_up } => {
                let result = ready!(future.poll(cx));
                answered(result.map(|response| observe(response, hold, follow_up.as_deref())), hold)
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
        let Some(Waiting { verdict: Some(verdict), mut inner, req, policy, reading, .. }) =
            slot.take().map(|waiting| *waiting)
        else {
            unreachable!("it has just been decided")
        };
        Poll::Ready(
            inner_ready.map(|()| Self::carry_out(verdict, &mut inner, req, &policy, &reading)),
        )
    }
}

pin_project! {
    /// The future of a [`Limit`](crate::Limit) whose refusals are responses.
    ///
    /// ```
    /// use tower::{Layer, Service};
    /// use tower_weir::{BulkheadLayer, ResponseFuture};
    ///
    /// let mut service = BulkheadLayer::new(8).layer(axum::Router::new());
    /// let future: ResponseFuture<axum::Router, String> = service.call(http::Request::default());
    /// ```
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        admission: Admission<S, Request<B>, HttpRequest, Box<Response<Bytes>>>,
    }
}

impl<S: Service<Request<B>>, B> Form<S, Request<B>> for ResponseFuture<S, B> {
    type Inspect = HttpRequest;
    type Refusal = Box<Response<Bytes>>;

    #[inline]
    fn new(admission: Admission<S, Request<B>, HttpRequest, Self::Refusal>) -> Self {
        Self { admission }
    }
}

impl<S, ReqBody, ResBody> Future for ResponseFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ResBody: Body,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().admission.poll(
            cx,
            |mut response, hold, follow_up| {
                if let Some(follow_up) = follow_up {
                    response = follow_up.on_response(response, hold);
                }
                hold.report(response::outcome(&response));
                response
            },
            |result, hold| {
                let hold = std::mem::take(hold);
                result.map(|response| response.map(|body| ResponseBody::admitted(body, hold)))
            },
            |refusal| Ok(refusal.map(ResponseBody::refused)),
        )
    }
}

pin_project! {
    /// The future of a [`Limit`](crate::Limit) whose refusals are errors.
    ///
    /// ```
    /// use tower::{Layer, Service, service_fn};
    /// use tower_weir::{BulkheadLayer, ErrorFuture};
    ///
    /// let echo = service_fn(async |n: u32| Ok::<_, std::io::Error>(n));
    /// let future: ErrorFuture<_, u32> = BulkheadLayer::new(8).with_errors().layer(echo).call(1);
    /// ```
    #[must_use = "futures do nothing unless polled"]
    pub struct ErrorFuture<S, Req, Q = AnyRequest>
    where
        S: Service<Req>,
    {
        #[pin]
        admission: Admission<S, Req, Q, Box<Rejection>>,
    }
}

impl<S: Service<Req>, Req, Q: Inspect<Req>> Form<S, Req> for ErrorFuture<S, Req, Q> {
    type Inspect = Q;
    type Refusal = Box<Rejection>;

    #[inline]
    fn new(admission: Admission<S, Req, Q, Box<Rejection>>) -> Self {
        Self { admission }
    }
}

impl<S, Req, Q> Future for ErrorFuture<S, Req, Q>
where
    S: Service<Req, Error: Into<BoxError>>,
    Q: Inspect<Req>,
{
    type Output = Result<S::Response, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().admission.poll(
            cx,
            |response, hold, _| {
                hold.report(Outcome::Success);
                response
            },
            |result, hold| {
                hold.release();
                result.map_err(Into::into)
            },
            |rejection| Err(rejection as BoxError),
        )
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<S: Service<Req>, Req, Q> fmt::Debug for ErrorFuture<S, Req, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorFuture").finish_non_exhaustive()
    }
}
