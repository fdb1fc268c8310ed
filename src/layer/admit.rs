//! What `call` does with a request.
//!
//! Most requests find room and need nothing else, so the fast path is tried first. Requests and
//! futures are large, and a function that looks at one copies it. So each step that looks is a
//! function of its own that is never inlined, and the steps between them only pass it on.

use std::marker::PhantomData;
use std::sync::Arc;

use tower_service::Service;

use super::admission::{Admission, Form};
use super::attempt::{self, Attempt, Patience, Progress, Refusal};
use super::cpu::yielding::Yielding;
use super::follow_up::FollowUp;
use super::marker::sealed::{Dispose, Inspect, LetGo, Mode};
use super::policy::Policy;
use crate::http::grpc;
use crate::key::Key;
use crate::limit::class::Priority;
use crate::limit::decision::{Intent, Miss};

/// The parts of a limited service. `M` says where requests wait, and `R` what a refusal is.
pub(crate) struct ServiceParts<'a, S, M: Mode, R> {
    pub(crate) inner: &'a mut S,
    pub(crate) policy: &'a Arc<Policy>,
    pub(crate) kept: &'a mut M::Kept,
    pub(crate) refusal: PhantomData<R>,
}

impl<S, M: Mode + LetGo<S>, R> ServiceParts<'_, S, M, R> {
    #[inline(always)]
    pub(super) fn admit<Req, F: Form<S, Req>>(self, req: Req) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let policy = &**self.policy;
        if M::readiness(self.kept).is_some() || !policy.is_plain || policy.rules[0].limit.is_on() {
            self.decide(req)
        } else if policy.reads_request {
            self.try_by_address(req)
        } else {
            self.try_fast_path(req, None)
        }
    }

    #[inline(never)]
    fn try_by_address<Req, F: Form<S, Req>>(self, req: Req) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let address = self.policy.rules[0]
            .request
            .address
            .as_ref()
            .zip(F::Inspect::head(&req));
        match address.and_then(|(address, (headers, peer))| address.key_in(headers, peer)) {
            None => self.decide(req),
            key => self.try_fast_path(req, key),
        }
    }

    #[inline(always)]
    fn try_fast_path<Req, F: Form<S, Req>>(self, req: Req, key: Option<Key>) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let rule = &self.policy.rules[0];
        let mut follow_up = rule
            .response
            .headers
            .any()
            .then(|| FollowUp::for_headers(self.policy));
        let levels = follow_up.as_deref_mut().map(FollowUp::first_levels);
        match rule.fast_path.try_start(1, key, levels) {
            Ok(guard) => {
                let future = self.inner.call(req);
                let yielding = Yielding::new(rule.layer_id, Priority::Normal);
                F::new(Admission::Running {
                    future,
                    guard,
                    follow_up,
                    yielding,
                })
            }
            // A refusal has headers too, and only the full path writes those.
            Err(_) if follow_up.is_some() => self.decide(req),
            Err(miss) => self.after_miss(req, miss),
        }
    }

    #[inline(never)]
    fn after_miss<Req, F: Form<S, Req>>(self, req: Req, miss: Miss) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        match miss.rejection() {
            Some(rejection) if !self.policy.rules[0].may_wait() => {
                M::let_go(self.inner);
                let refusal = Refusal {
                    rule: Some(0),
                    rejection,
                };
                F::new(Admission::refuse(
                    req,
                    self.policy,
                    refusal,
                    &mut [],
                    R::dispose,
                ))
            }
            _ => self.decide(req),
        }
    }

    /// Decides any request under any settings: it reads the request, asks its limits, and then runs
    /// it, refuses it or lets it wait.
    #[inline(never)]
    pub(crate) fn decide<Req, F: Form<S, Req>>(self, mut req: Req) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let Self {
            inner,
            policy,
            kept,
            ..
        } = self;
        let mut attempt = Attempt::default();
        let (progress, claims) = match M::readiness(kept) {
            Some(readiness) => readiness.redeem(policy),
            None => {
                let mut read = Ok(());
                if policy.reads_request {
                    req = F::Inspect::inspect(req, |req| read = policy.read(req, &mut attempt));
                } else {
                    read = policy.read(&(), &mut attempt);
                }
                let time_left = || grpc::grpc_timeout(F::Inspect::head(&req)?.0);
                let patience = Patience {
                    intent: Intent::Use,
                    time_left,
                };
                let progress = match read {
                    Ok(()) => attempt::ask(&mut attempt.0, policy, patience),
                    Err(rejection) => Progress::Refused(Refusal {
                        rule: None,
                        rejection,
                    }),
                };
                (progress, &mut attempt.0[..])
            }
        };
        F::new(match progress {
            Progress::Admitted => Admission::run(inner, req, policy, claims),
            Progress::Refused(refusal) => {
                M::let_go(inner);
                Admission::refuse(req, policy, refusal, claims, R::dispose)
            }
            Progress::Waiting => {
                let inner = M::let_go(inner).expect("only a service that is `Clone` waits here");
                Admission::wait(inner, req, policy, attempt, R::dispose)
            }
        })
    }
}
