//! Readiness and `call`: the start of the admission path.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::follow_up::Passage;
use super::future::{Admission, Form};
use super::marker::sealed::{Inspect, LetGo, Mode};
use super::marker::{AnyRequest, Errors, InCall, Responses};
use super::policy::{Policy, Reading};
use super::{BoxError, ErrorFuture, ResponseFuture};
use crate::engine::Miss;
use crate::limiter::{Decision, Grant, Intent};
use crate::protocol::ResponseBody;
use crate::value::Key;

/// A service behind a [`RateLayer`](crate::RateLayer) or a [`BulkheadLayer`](crate::BulkheadLayer).
///
/// A clone shares the limit, and starts with nothing reserved.
///
/// ```
/// use tower::Layer;
/// use tower_weir::{BulkheadLayer, Limit};
///
/// let service: Limit<axum::Router> = BulkheadLayer::new(8).layer(axum::Router::new());
/// ```
pub struct Limit<S, M: Mode = InCall, R = Responses, Q = AnyRequest> {
    inner: S,
    policy: Arc<Policy>,
    kept: M::Kept,
    markers: PhantomData<(M, R, Q)>,
}

impl<S, M: Mode, R, Q> Limit<S, M, R, Q> {
    #[inline]
    pub(super) fn new(inner: S, policy: Arc<Policy>) -> Self {
        Self { inner, policy, kept: M::Kept::default(), markers: PhantomData }
    }

    #[inline]
    fn poll_room<Req>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>>
    where
        S: Service<Req>,
    {
        match M::readiness(&mut self.kept) {
            Some(readiness) => readiness.poll(&self.policy, cx, |cx| self.inner.poll_ready(cx)),
            None => self.inner.poll_ready(cx),
        }
    }

    /// Most requests find room and need nothing else, so that is tried first, with nothing built.
    ///
    /// Requests and futures are large. Each step is a function that only moves them on, which lets
    /// the compiler leave them where they are.
    #[inline]
    fn admit<Req, F: Form<S, Req>>(&mut self, req: Req) -> F
    where
        S: Service<Req>,
        M: LetGo<S>,
    {
        let policy = &*self.policy;
        if M::readiness(&mut self.kept).is_some() || !policy.simple || policy.in_shadow() {
            self.decide(req)
        } else if policy.reads_request {
            self.admit_by_address(req)
        } else {
            self.admit_at_once(req, None)
        }
    }

    #[inline(never)]
    fn admit_by_address<Req, F: Form<S, Req>>(&mut self, req: Req) -> F
    where
        S: Service<Req>,
        M: LetGo<S>,
    {
        let head = self.policy.address.as_ref().zip(F::Inspect::head(&req));
        match head.and_then(|(address, (headers, extensions))| address.key_in(headers, extensions))
        {
            None => self.decide(req),
            key => self.admit_at_once(req, key),
        }
    }

    #[inline(always)]
    fn admit_at_once<Req, F: Form<S, Req>>(&mut self, req: Req, key: Option<Key>) -> F
    where
        S: Service<Req>,
        M: LetGo<S>,
    {
        match self.policy.limiter.admit_at_once(1, key, |_, _| ()) {
            Ok(hold) => {
                F::new(Admission::Running { future: self.inner.call(req), hold, follow_up: None })
            }
            Err(miss) => self.missed(req, miss),
        }
    }

    #[inline(never)]
    fn missed<Req, F: Form<S, Req>>(&mut self, req: Req, miss: Miss) -> F
    where
        S: Service<Req>,
        M: LetGo<S>,
    {
        let Some(rejection) = self.policy.rejection(miss) else { return self.decide(req) };
        M::let_go(&mut self.inner);
        F::new(Admission::refuse(req, &self.policy, rejection, None))
    }

    #[inline(never)]
    fn decide<Req, F: Form<S, Req>>(&mut self, mut req: Req) -> F
    where
        S: Service<Req>,
        M: LetGo<S>,
    {
        let Self { inner, policy, kept, .. } = self;
        let (mut reading, mut readable) = (Reading::PLAIN, Ok(()));
        if policy.reads_request {
            req = F::Inspect::with_parts(req, |parts| readable = policy.read(parts, &mut reading));
        }
        let redeemed = M::readiness(kept).map(|readiness| readiness.redeem(policy));
        let shadow = redeemed.as_ref().map_or_else(|| policy.in_shadow(), Option::is_none);
        let demand = reading.demand();

        if redeemed.is_none() && !shadow && !policy.simple && readable.is_ok() && reading.is_plain()
        {
            let mut levels = None;
            let admitted = policy.limiter.admit_at_once(demand.cost, demand.key, |bucket, now| {
                levels = policy.headers.any().then(|| [bucket.level(now, demand.cost)].into());
            });
            match admitted.map_err(|miss| policy.rejection(miss)) {
                Ok(hold) => {
                    return F::new(Admission::run(
                        inner,
                        req,
                        policy,
                        &reading,
                        hold,
                        Passage::Charged,
                        levels,
                    ));
                }
                Err(Some(rejection)) => {
                    M::let_go(inner);
                    return F::new(Admission::refuse(req, policy, rejection, levels));
                }
                Err(None) => {}
            }
        }

        let terms = policy.terms(Intent::Use, F::Inspect::head(&req).map(|head| head.0));
        let verdict = if let Some(verdict) = redeemed.flatten() {
            verdict
        } else if demand.is_free() || shadow {
            let (grant, charged) = match demand.is_free() {
                true => (Grant::Spent, false),
                false => policy.limiter.shadow(readable.map(|()| &demand), &terms),
            };
            let passage = if charged { Passage::Shadowed } else { Passage::Free };
            return F::new(Admission::run(
                inner,
                req,
                policy,
                &reading,
                grant.begin(),
                passage,
                None,
            ));
        } else {
            match readable.map_or_else(Decision::Refuse, |()| policy.limiter.ask(&demand, &terms)) {
                Decision::Admit(grant) => Ok(grant).into(),
                Decision::Refuse(rejection) => Err(rejection).into(),
                Decision::Wait(pending) => {
                    let inner =
                        M::let_go(inner).expect("only a service that is `Clone` waits in `call`");
                    return F::new(Admission::wait(pending, inner, req, policy, &reading));
                }
            }
        };
        if verdict.result.is_err() {
            M::let_go(inner);
        }
        F::new(Admission::carry_out(verdict, inner, req, policy, &reading))
    }
}

impl<S, M, Q, ReqBody, ResBody> Service<Request<ReqBody>> for Limit<S, M, Responses, Q>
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

    #[inline]
    fn call(&mut self, req: Request<ReqBody>) -> Self::Future {
        self.admit(req)
    }
}

impl<S, M, Q, Req> Service<Req> for Limit<S, M, Errors, Q>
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

    #[inline]
    fn call(&mut self, req: Req) -> Self::Future {
        self.admit(req)
    }
}

impl<S: Clone, M: Mode, R, Q> Clone for Limit<S, M, R, Q> {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.policy.clone())
    }
}

impl<S: fmt::Debug, M: Mode, R, Q> fmt::Debug for Limit<S, M, R, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("inner", &self.inner)
            .field("limiter", &self.policy.limiter)
            .finish_non_exhaustive()
    }
}
