//! The futures around the admission state machine, for refusals as responses and as boxed errors.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::admission::{Admission, Answer, Ending, Form};
use super::attempt::{Claim, Refusal};
use super::marker::sealed::Inspect;
use super::marker::{AnyRequest, HttpRequest};
use super::policy::Policy;
use crate::http::body::ResponseBody;
use crate::http::headers::Role;
use crate::http::{refusal, response};
use crate::limit::class::Outcome;
use crate::rejection::Rejection;

pin_project! {
    /// The future of a [`LimitService`](crate::LimitService) whose refusals are responses.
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
    type Answer = Box<Response<Bytes>>;

    #[inline]
    fn new(admission: Admission<S, Request<B>, HttpRequest, Self::Answer>) -> Self {
        Self { admission }
    }
}

impl<B> Answer<Request<B>> for Box<Response<Bytes>> {
    fn new(
        Refusal {
            rule: refuser,
            rejection,
        }: Refusal,
        req: Request<B>,
        policy: &Policy,
        claims: &[Claim],
        dispose: fn(Request<B>),
    ) -> Self {
        let (req, body) = req.into_parts();
        let is_refuser = |claim: &&Claim| Some(claim.rule) == refuser;
        let mut response = match &policy.on_refusal {
            Some(hook) => {
                let mut response = hook(&rejection, &req);
                response.extensions_mut().insert(rejection);
                response
            }
            None => {
                let shown = claims
                    .iter()
                    .find(is_refuser)
                    .map(|claim| &claim.levels[..]);
                refusal::respond(&rejection, &req, shown.unwrap_or_default())
            }
        };
        refusal::fit_to_method(&mut response, &req.method);
        for claim in claims {
            let role = if is_refuser(&claim) {
                Role::Refused
            } else {
                Role::Admitted
            };
            let rule = &policy.rules[claim.rule];
            rule.response
                .headers
                .write(&mut response, rule.name(), &claim.levels, role);
        }
        dispose(Request::from_parts(req, body));
        Box::new(response)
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
            |result,
             Ending {
                 guard,
                 follow_up,
                 queued,
             }| {
                let Ok(response) = result else { return };
                if let Some(follow_up) = follow_up {
                    follow_up.on_response(response, guard, queued);
                }
                if guard.wants_report() {
                    guard.report(response::outcome(response), queued);
                }
            },
            |result, guard| {
                // Nobody polls a body that has already ended.
                let ended = |response: &Response<ResBody>| response.body().is_end_stream();
                if !guard.is_empty() && result.as_ref().ok().is_none_or(ended) {
                    guard.release();
                }
                Ok(result?.map(|body| ResponseBody::admitted(body, std::mem::take(guard))))
            },
            |refusal| Ok(refusal.map(ResponseBody::refused)),
        )
    }
}

pin_project! {
    /// The future of a [`LimitService`](crate::LimitService) whose refusals are errors.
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
    type Answer = Box<Rejection>;

    #[inline]
    fn new(admission: Admission<S, Req, Q, Box<Rejection>>) -> Self {
        Self { admission }
    }
}

impl<Req> Answer<Req> for Box<Rejection> {
    fn new(refusal: Refusal, _: Req, _: &Policy, _: &[Claim], _: fn(Req)) -> Self {
        Box::new(refusal.rejection)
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
            |result, Ending { guard, queued, .. }| {
                if result.is_ok() {
                    guard.report(Outcome::Success, queued);
                }
            },
            |result, guard| {
                guard.release();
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

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;
