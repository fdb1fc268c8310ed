//! The one path of every request: it is read, each of its limits is asked, and their grants start.

use std::sync::Arc;

use smallvec::SmallVec;

use super::attempt::{self, Asker, Bid, OpenAttempt, Patience, Progress, Refusal};
use super::exchange::Takes;
use super::held::Held;
use super::policy::{Policy, Selection};
use super::protocol::Protocol;
use crate::rejection::Rejection;

/// What the limits have said about a request.
pub(super) enum Verdict<P: Protocol> {
    Run(Held<P>),
    Wait(Box<OpenAttempt<P>>),
    Refuse(Box<(Refusal, OpenAttempt<P>)>),
}

impl<P: Protocol> Verdict<P> {
    #[inline(always)]
    pub(super) fn new(
        progress: Progress,
        policy: &Arc<Policy<P>>,
        bids: &mut [Bid],
        is_in_server: bool,
    ) -> Self {
        match progress {
            Progress::Admitted => Self::Run(Held::start(policy, bids, is_in_server)),
            Progress::Waiting => Self::Wait(Box::new(OpenAttempt::taking(policy, bids))),
            Progress::Refused(refusal) => {
                Self::Refuse(Box::new((refusal, OpenAttempt::taking(policy, bids))))
            }
        }
    }
}

/// `req` is `None` if no rule reads requests.
#[inline]
pub(super) fn decide<Req, P: Takes<Req>>(
    policy: &Arc<Policy<P>>,
    req: Option<&P::Head>,
    is_in_server: bool,
) -> Verdict<P> {
    let Some((selector, head)) = policy.selector.as_ref().zip(req) else {
        return decide_among(policy.rules.len(), |index| index, policy, req, is_in_server);
    };
    let mut selection = Selection::new();
    match selector(head, &mut selection) {
        Ok(()) => decide_among(
            selection.len(),
            |index| selection[index],
            policy,
            req,
            is_in_server,
        ),
        Err(reason) => {
            let rejection = Rejection::by_capacity(reason, false);
            Verdict::new(
                Progress::Refused(Refusal {
                    rule: None,
                    rejection,
                }),
                policy,
                &mut [],
                is_in_server,
            )
        }
    }
}

/// Few layers have more than two limits, and the compiler unrolls the loops over an array.
#[inline(never)]
fn decide_among<Req, P: Takes<Req>>(
    count: usize,
    rule: impl Fn(usize) -> usize,
    policy: &Arc<Policy<P>>,
    req: Option<&P::Head>,
    is_in_server: bool,
) -> Verdict<P> {
    let bid = |index| Bid::new(rule(index));
    match count {
        1 => decide_bids(&mut [bid(0)], policy, req, is_in_server),
        2 => decide_bids(&mut [bid(0), bid(1)], policy, req, is_in_server),
        _ => decide_bids(
            &mut (0..count).map(bid).collect::<SmallVec<[_; 4]>>(),
            policy,
            req,
            is_in_server,
        ),
    }
}

#[inline(always)]
fn decide_bids<Req, P: Takes<Req>>(
    bids: &mut [Bid],
    policy: &Arc<Policy<P>>,
    req: Option<&P::Head>,
    is_in_server: bool,
) -> Verdict<P> {
    if let Some(req) = req {
        for bid in &mut *bids {
            policy.rules[bid.rule].hooks.read(req, &mut bid.demand);
        }
    }
    let patience = Patience {
        time_left: || P::grpc_timeout(req?),
        asker: Asker::in_call(is_in_server),
    };
    Verdict::new(
        attempt::ask(bids, policy, patience),
        policy,
        bids,
        is_in_server,
    )
}
