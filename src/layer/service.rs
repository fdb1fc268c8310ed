//! The service that the layers make.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::admit::ServiceParts;
use super::future::{BoxError, ErrorFuture, ResponseFuture};
use super::marker::sealed::{Inspect, LetGo, Mode};
use super::marker::{AnyRequest, Errors, InCall, ReadBodies, Responses};
use super::policy::Policy;
use crate::http::body::ResponseBody;

/// A service behind a [`RateLayer`](crate::RateLayer) or a [`BulkheadLayer`](crate::BulkheadLayer).
///
/// A clone shares the limit, and starts with nothing reserved.
///
/// ```
/// use tower::Layer;
/// use tower_weir::{BulkheadLayer, LimitService};
///
/// let service: LimitService<axum::Router> = BulkheadLayer::new(8).layer(axum::Router::new());
/// assert!(!service.get_ref().has_routes());
/// let router: axum::Router = service.into_inner();
/// ```
pub struct LimitService<S, Q = AnyRequest, M: Mode = InCall, R = Responses> {
    inner: S,
    policy: Arc<Policy>,
    kept: M::Kept,
    markers: PhantomData<(Q, M, R)>,
}

impl<S, Q, M: Mode, R> LimitService<S, Q, M, R> {
    #[inline]
    pub(super) fn new(inner: S, policy: Arc<Policy>) -> Self {
        Self {
            inner,
            policy,
            kept: M::Kept::default(),
            markers: PhantomData,
        }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service. Calls that you make on it directly are not limited.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Returns the inner service, and gives back anything that `poll_ready` has reserved.
    pub fn into_inner(self) -> S {
        self.inner
    }

    #[inline(always)]
    pub(super) fn parts(&mut self) -> ServiceParts<'_, S, M, R> {
        let Self {
            inner,
            policy,
            kept,
            ..
        } = self;
        ServiceParts {
            inner,
            policy,
            kept,
            refusal: PhantomData,
        }
    }

    #[inline]
    pub(super) fn poll_room<Req>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>>
    where
        S: Service<Req>,
    {
        match M::readiness(&mut self.kept) {
            Some(readiness) => readiness.poll(&self.policy, cx, |cx| self.inner.poll_ready(cx)),
            None => self.inner.poll_ready(cx),
        }
    }
}

impl<S, M, Q, ReqBody, ResBody> Service<Request<ReqBody>> for LimitService<S, Q, M, Responses>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ResBody: Body<Data = Bytes>,
    M: Mode + LetGo<S>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.poll_room(cx)
    }

    #[inline(never)]
    fn call(&mut self, req: Request<ReqBody>) -> Self::Future {
        self.parts().admit(req)
    }
}

impl<S, M, Q, ReqBody, ResBody> Service<Request<ReqBody>> for LimitService<S, Q, M, ReadBodies>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ReqBody: Body + Send + 'static,
    ResBody: Body<Data = Bytes>,
    M: Mode + LetGo<S>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.poll_room(cx)
    }

    #[inline(never)]
    fn call(&mut self, req: Request<ReqBody>) -> Self::Future {
        self.parts().admit(req)
    }
}

impl<S, M, Q, Req> Service<Req> for LimitService<S, Q, M, Errors>
where
    S: Service<Req, Error: Into<BoxError>>,
    M: Mode + LetGo<S>,
    Q: Inspect<Req>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ErrorFuture<S, Req, Q>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.poll_room(cx).map_err(Into::into)
    }

    #[inline(never)]
    fn call(&mut self, req: Req) -> Self::Future {
        self.parts().admit(req)
    }
}

impl<S: Clone, Q, M: Mode, R> Clone for LimitService<S, Q, M, R> {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.policy.clone())
    }
}

impl<S: fmt::Debug, Q, M: Mode, R> fmt::Debug for LimitService<S, Q, M, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitService")
            .field("inner", &self.inner)
            .field("limiter", &self.policy)
            .finish_non_exhaustive()
    }
}
