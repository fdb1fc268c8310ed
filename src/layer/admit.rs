//! What `call` does with a request: the start of the admission path.
//!
//! Most requests find room and need nothing else, so one step is tried first, with nothing built.
//! Requests and futures are large, and a function that looks at one copies it. So each step that
//! looks is a function of its own, out of line like `call` itself, and the others only pass it on.

use tower_service::Service;

use super::LimitService;
use super::admission::{Admission, Form};
use super::follow_up::Passage;
use super::marker::sealed::{Dispose, Inspect, LetGo, Mode};
use super::policy::Reading;
use super::yielding::Yielding;
use crate::engine::Miss;
use crate::engine::bucket::Levels;
use crate::limiter::{Decision, Grant, Intent};
use crate::value::{Key, Priority};

impl<S, Q, M: Mode + LetGo<S>, R> LimitService<S, Q, M, R> {
    #[inline(always)]
    pub(super) fn admit<Req, F: Form<S, Req>>(&mut self, req: Req) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let policy = &*self.policy;
        if M::readiness(&mut self.kept).is_some() || !policy.simple || policy.in_shadow() {
            self.decide(req)
        } else if policy.address.is_some() {
            self.admit_by_address(req)
        } else {
            self.admit_at_once(req, None)
        }
    }

    #[inline(never)]
    fn admit_by_address<Req, F: Form<S, Req>>(&mut self, req: Req) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        match self.policy.address_key(F::Inspect::head(&req)) {
            None => self.decide(req),
            key => self.admit_at_once(req, key),
        }
    }

    #[inline(always)]
    fn admit_at_once<Req, F: Form<S, Req>>(&mut self, req: Req, key: Option<Key>) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        match self.policy.limiter.admit_at_once(1, key, |_, _| ()) {
            Ok(hold) => {
                let (future, yielding) =
                    (self.inner.call(req), Yielding::new(self.policy.id, Priority::Normal));
                F::new(Admission::Running { future, hold, follow_up: None, yielding })
            }
            Err(miss) => self.missed(req, miss),
        }
    }

    #[inline(never)]
    fn missed<Req, F: Form<S, Req>>(&mut self, req: Req, miss: Miss) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let Some(rejection) = self.policy.rejection(miss) else { return self.decide(req) };
        M::let_go(&mut self.inner);
        F::new(Admission::refuse(req, &self.policy, rejection, &[], R::dispose))
    }

    /// Decides any request under any settings.
    #[inline(never)]
    fn decide<Req, F: Form<S, Req>>(&mut self, mut req: Req) -> F
    where
        S: Service<Req>,
        R: Dispose<Req>,
    {
        let Self { inner, policy, kept, .. } = self;
        let mut reading = Reading::PLAIN;
        if policy.has_hooks {
            req = F::Inspect::with_parts(req, |parts| policy.run_hooks(parts, &mut reading));
        }
        let readable = policy.read_address(F::Inspect::head(&req), &mut reading);
        let redeemed = M::readiness(kept).map(|readiness| readiness.redeem(policy));
        let shadow = redeemed.as_ref().map_or_else(|| policy.in_shadow(), Option::is_none);

        if redeemed.is_none() && !shadow && readable.is_ok() {
            let mut levels = Levels::new();
            match policy.admit_as_read(&reading, &mut levels).map_err(|miss| policy.rejection(miss))
            {
                Ok(hold) => {
                    let passage = Passage::Charged;
                    return F::new(Admission::run(
                        inner, req, policy, &reading, hold, passage, levels,
                    ));
                }
                Err(Some(rejection)) => {
                    M::let_go(inner);
                    return F::new(Admission::refuse(req, policy, rejection, &levels, R::dispose));
                }
                Err(None) => {}
            }
        }

        let demand = reading.demand();
        let terms = policy.terms(Intent::Use, F::Inspect::head(&req).map(|head| head.0));
        let verdict = if let Some(verdict) = redeemed.flatten() {
            verdict
        } else if demand.is_free() || shadow {
            let (grant, charged) = match demand.is_free() {
                true => (Grant::Spent, false),
                false => policy.limiter.shadow(readable.map(|()| &demand), &terms),
            };
            let passage = if charged { Passage::Shadowed } else { Passage::Free };
            let (hold, levels) = (grant.begin(), Levels::new());
            return F::new(Admission::run(inner, req, policy, &reading, hold, passage, levels));
        } else {
            match readable.map_or_else(Decision::Refuse, |()| policy.limiter.ask(&demand, &terms)) {
                Decision::Admit(grant) => Ok(grant).into(),
                Decision::Refuse(rejection) => Err(rejection).into(),
                Decision::Wait(pending) => {
                    let inner =
                        M::let_go(inner).expect("only a service that is `Clone` waits here");
                    return F::new(Admission::wait(
                        pending,
                        inner,
                        req,
                        policy,
                        &reading,
                        R::dispose,
                    ));
                }
            }
        };
        if verdict.result.is_err() {
            M::let_go(inner);
        }
        F::new(Admission::carry_out(verdict, inner, req, policy, &reading, R::dispose))
    }
}
