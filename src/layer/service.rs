//! The service that the layers make.

use std::fmt;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::admission::Admission;
use super::decide::{Verdict, decide};
use super::exchange::Takes;
use super::future::{ErrorFuture, ResponseFuture};
use super::marker::{Errors, InCall, Responses};
use super::policy::PolicyRef;
use super::protocol::Protocol;
use super::readiness::{LetGo, Mode};
use crate::error::BoxError;
use crate::http::body::ResponseBody;

/// A service behind a [`LimitLayer`](crate::LimitLayer), or behind the layer of a limits file.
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
pub struct LimitService<S, M: Mode = InCall, P: Protocol = Responses> {
    inner: S,
    policy: PolicyRef<P>,
    kept: M::Kept<P>,
}

impl<S, M: Mode, P: Protocol> LimitService<S, M, P> {
    #[inline]
    pub(crate) fn new(inner: S, policy: PolicyRef<P>) -> Self {
        Self {
            inner,
            policy,
            kept: Default::default(),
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

    /// A request is large, and each function that borrows it copies it, so this one only passes it on.
    #[inline(always)]
    pub(super) fn admit<Req>(&mut self, req: Req) -> Admission<S, Req, P>
    where
        S: Service<Req>,
        M: LetGo<S>,
        P: Takes<Req>,
    {
        let inner = &mut self.inner;
        if let Some(readiness) = M::readiness(&mut self.kept) {
            let (progress, mut open) = readiness.redeem(&self.policy);
            let is_in_server = open.policy.has_bulkhead && P::is_in_server(&req, &open.policy);
            let verdict = Verdict::new(progress, &open.policy, &mut open.bids, is_in_server);
            return Admission::new::<M>(verdict, &open.policy, &self.policy, inner, req);
        }
        let policy = self.policy.load();
        let is_in_server = policy.has_bulkhead && P::is_in_server(&req, &policy);
        if !policy.reads_request {
            let verdict = decide(&policy, None, is_in_server);
            return Admission::new::<M>(verdict, &policy, &self.policy, inner, req);
        }
        let (req, verdict) = P::show(req, |head| decide(&policy, Some(head), is_in_server));
        Admission::new::<M>(verdict, &policy, &self.policy, inner, req)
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

impl<S, M, ReqBody, ResBody> Service<Request<ReqBody>> for LimitService<S, M>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ReqBody: Body + Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    M: LetGo<S>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.poll_room(cx)
    }

    fn call(&mut self, req: Request<ReqBody>) -> Self::Future {
        ResponseFuture {
            admission: self.admit(req),
        }
    }
}

impl<S, M, Req> Service<Req> for LimitService<S, M, Errors>
where
    S: Service<Req, Error: Into<BoxError>>,
    M: LetGo<S>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ErrorFuture<S, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.poll_room(cx).map_err(Into::into)
    }

    fn call(&mut self, req: Req) -> Self::Future {
        ErrorFuture {
            admission: self.admit(req),
        }
    }
}

impl<S: Clone, M: Mode, P: Protocol> Clone for LimitService<S, M, P> {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.policy.clone())
    }
}

impl<S: fmt::Debug, M: Mode, P: Protocol> fmt::Debug for LimitService<S, M, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitService")
            .field("inner", &self.inner)
            .field("limits", &self.policy)
            .finish_non_exhaustive()
    }
}
