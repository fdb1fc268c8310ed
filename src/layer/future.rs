//! The futures around the admission state machine, for refusals as responses and as boxed errors.

use std::fmt;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::admission::Admission;
use super::held::Held;
use super::marker::{Errors, Responses};
use crate::error::BoxError;
use crate::http::body::ResponseBody;
use crate::http::response;
use crate::limit::class::Outcome;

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
        pub(super) admission: Admission<S, Request<B>, Responses>,
    }
}

impl<S, ReqBody, ResBody> Future for ResponseFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ReqBody: Body + Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().admission.poll(
            cx,
            |result, held| match result {
                Ok(response) if held.follow_up.is_none() && !held.guard.listens() => {
                    Ok(response
                        .map(|body| ResponseBody::admitted(body, take(&mut held.guard), None)))
                }
                result => observe(result, held),
            },
            |refusal| Ok(refusal.map(ResponseBody::refused)),
        )
    }
}

/// Shows the response to whatever needs it. Borrowing a response copies it, so few come here.
fn observe<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static, E>(
    result: Result<Response<B>, E>,
    held: &mut Held<Responses>,
) -> Result<Response<ResponseBody<B>>, E> {
    let mut response = result.inspect_err(|_| *held = Held::default())?;
    held.report(|| response::outcome(&response));
    let mut watching = None;
    if let Some(mut follow_up) = held.follow_up.take() {
        follow_up.on_response(&mut response, &mut held.guard, held.yielding.queued());
        // Such a response ends when its connection closes, so its client would take a cut one for whole.
        if follow_up.is_http_10 && !response::has_length(&response) {
            held.guard.stall_timeout = None;
        }
        watching = follow_up.upload.map(|upload| upload.watching);
    }
    Ok(response.map(|body| ResponseBody::admitted(body, take(&mut held.guard), watching)))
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
    pub struct ErrorFuture<S, Req>
    where
        S: Service<Req>,
    {
        #[pin]
        pub(super) admission: Admission<S, Req, Errors>,
    }
}

impl<S, Req> Future for ErrorFuture<S, Req>
where
    S: Service<Req, Error: Into<BoxError>>,
{
    type Output = Result<S::Response, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().admission.poll(
            cx,
            |result, held| {
                if result.is_ok() {
                    held.report(|| Outcome::Success);
                }
                *held = Held::default();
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

impl<S: Service<Req>, Req> fmt::Debug for ErrorFuture<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorFuture").finish_non_exhaustive()
    }
}
