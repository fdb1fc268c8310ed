//! The one way to ask a limiter, for layers and direct callers alike.

use std::pin::pin;
use std::time::Duration;

use super::class::Outcome;
use super::decision::{Decision, Demand, Reply, Terms};
use super::grant::Grant;
use super::guard::Guard;
use super::interface::Limit;
use crate::rejection::{Reason, Rejection};

/// Decides any demand. Nothing is reported until the grant starts or the refusal is delivered.
#[inline(always)]
pub(crate) fn admit(
    limit: &impl Limit,
    demand: &Demand,
    terms: &Terms<'_>,
    reply: &mut Reply,
) -> Decision {
    let common = limit.common();
    match common.screen(demand) {
        Ok(true) => {}
        Ok(false) => return Decision::Admit,
        Err(reason) => return Decision::Refuse(Rejection::of(reason)),
    }
    let mut decision = limit.decide(demand, terms, reply);
    if common.revokes(&reply.grant) {
        reply.grant = Grant::default();
        decision = Decision::Refuse(draining());
    }
    decision
}

/// [`Limit::check`] for any demand.
pub(crate) fn check(
    limit: &impl Limit,
    demand: &Demand,
    max_wait: Duration,
) -> Result<(), Rejection> {
    match limit.common().screen(demand) {
        Ok(true) => limit.check(demand, max_wait),
        Ok(false) => Ok(()),
        Err(reason) => Err(Rejection::of(reason)),
    }
}

/// A decision that takes time. A drain ends it.
///
/// It takes a closure, because an async block would store a captured future twice.
pub(crate) fn wait<L, F>(limit: &L, waiting: impl FnOnce() -> F + Send + Sync + 'static) -> Decision
where
    L: Limit + Clone + 'static,
    F: Future<Output = Result<Grant, Rejection>> + Send + Sync + 'static,
{
    let limit = limit.clone();
    Decision::Wait(Box::pin(async move {
        let common = limit.common();
        match common.draining.unless_on(pin!(waiting())).await {
            Some(Ok(grant)) if common.revokes(&grant) => Err(draining()),
            Some(result) => result,
            None => Err(draining()),
        }
    }))
}

fn draining() -> Rejection {
    Rejection::of(Reason::Draining)
}

/// Undoes a grant, because another limit has refused the request or its caller has left.
pub(crate) fn give_back(limit: &impl Limit, demand: &Demand, grant: Grant) {
    if grant.is_empty() {
        return;
    }
    if let Some(receipt) = &grant.tokens
        && let Some(rate) = limit.as_rate()
    {
        rate.give_back(demand, receipt);
    }
    limit.common().observer.withdrawn();
}

/// [`acquire`] without a wait, for a local limiter.
#[inline]
pub(crate) fn try_acquire(limit: &impl Limit, demand: &Demand) -> Result<Guard, Rejection> {
    let observer = &limit.common().observer;
    let mut reply = Reply::default();
    match admit(limit, demand, &Terms::now(), &mut reply) {
        Decision::Admit => {
            reply.grant.start(observer, demand.cost, Outcome::Success);
            Ok(reply.grant.slots)
        }
        Decision::Refuse(rejection) => Err(observer.refused(rejection)),
        Decision::Wait(_) => unreachable!("a local limit does not wait for no time"),
    }
}

/// Decides and counts for a caller that uses a limiter without a layer. `finish` makes its result.
///
/// Copies cost a prefetched decision a third of its time. So callers return this future as it is, the reply
/// stays on the stack, and this is no `async fn`, which would store the demand twice.
#[inline(always)]
#[expect(clippy::manual_async_fn)]
pub(crate) fn acquire<T>(
    limit: &impl Limit,
    demand: Demand,
    max_wait: Duration,
    finish: impl FnOnce(&mut Guard) -> T,
) -> impl Future<Output = Result<T, Rejection>> {
    async move {
        let common = limit.common();
        let refused = |rejection| common.observer.refused(rejection);
        let start = |grant: &mut Grant| {
            grant.start(&common.observer, demand.cost, Outcome::Success);
            finish(&mut grant.slots)
        };
        let pending = {
            let mut reply = Reply::default();
            match admit(limit, &demand, &common.direct_terms(max_wait), &mut reply) {
                Decision::Admit => return Ok(start(&mut reply.grant)),
                Decision::Refuse(rejection) => return Err(refused(rejection)),
                Decision::Wait(pending) => pending,
            }
        };
        Ok(start(&mut pending.await.map_err(refused)?))
    }
}
