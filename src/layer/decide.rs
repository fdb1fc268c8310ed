//! The one path of every request: it is read, each of its limits is asked, and their grants start.

use std::sync::Arc;

use smallvec::SmallVec;

use super::attempt::{self, Progress, Refusal};
use super::bid::{Asker, Bid, Patience, TimeLeft};
use super::exchange::Takes;
use super::held::Held;
use super::open_attempt::{Bids, OpenAttempt};
use super::pair::may_have_a_line;
use super::policy::{Policy, Selection};
use super::protocol::Protocol;
use crate::rejection::{Reason, Rejection};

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
            Progress::Waiting => unreachable!("only an open attempt can wait"),
            Progress::Refused(refusal) => Self::refuse(refusal, policy, bids),
        }
    }

    fn refuse(refusal: Refusal, policy: &Arc<Policy<P>>, bids: &mut [Bid]) -> Self {
        Self::Refuse(Box::new((refusal, OpenAttempt::taking(policy, bids))))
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
        Err(reason) => Verdict::refuse(blocked(reason), policy, &mut []),
    }
}

/// A refusal by the selector, which asks no limit.
pub(super) fn blocked(reason: Reason) -> Refusal {
    Refusal {
        rule: None,
        rejection: Rejection::of(reason),
    }
}

/// Reads a request that is waiting already, under a policy that is new to it.
pub(super) fn read_again<P: Protocol>(policy: &Policy<P>, req: &P::Head) -> Result<Bids, Reason> {
    let mut selection = Selection::new();
    match &policy.selector {
        Some(selector) => selector(req, &mut selection)?,
        None => selection.extend(0..policy.rules.len()),
    }
    let mut bids: Bids = selection.into_iter().map(Bid::new).collect();
    read(&mut bids, policy, req);
    Ok(bids)
}

#[inline(always)]
fn read<P: Protocol>(bids: &mut [Bid], policy: &Policy<P>, req: &P::Head) {
    for bid in bids {
        policy.rules[bid.rule].hooks.read(req, &mut bid.demand);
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
        read(bids, policy, req);
    }
    let patience = Patience::new(Asker::in_call(is_in_server), || P::grpc_timeout(req?));
    if !may_have_a_line(bids, policy) {
        match attempt::ask(bids, policy, patience) {
            Progress::Admitted => return Verdict::Run(Held::start(policy, bids, is_in_server)),
            Progress::Refused(refusal) => return Verdict::refuse(refusal, policy, bids),
            Progress::Waiting => {}
        }
    }
    begin_to_wait(bids, policy, patience)
}

#[cold]
#[inline(never)]
fn begin_to_wait<P: Protocol>(
    bids: &mut [Bid],
    policy: &Arc<Policy<P>>,
    patience: Patience<impl TimeLeft>,
) -> Verdict<P> {
    let is_in_server = patience.asker == Asker::Server;
    let mut open = Box::new(OpenAttempt::taking(policy, bids));
    match open.begin(patience) {
        Progress::Waiting => Verdict::Wait(open),
        decided => Verdict::new(decided, policy, &mut open.bids, is_in_server),
    }
}
