//! One request's attempt to be admitted by all of its limits, or else by none.
//!
//! The limits are asked in the policy's order, until one refuses or makes the request wait.

use super::bid::{Bid, Patience, Stage, TimeLeft};
use super::policy::Policy;
use super::protocol::Protocol;
use super::rule::Gate;
use crate::rejection::Rejection;

pub(super) enum Progress {
    Admitted,
    Waiting,
    /// Every grant has been given back.
    Refused(Refusal),
}

#[derive(Clone)]
pub struct Refusal {
    /// The rule that refused, unless the request was blocked before any was asked.
    pub(super) rule: Option<usize>,
    pub(super) rejection: Rejection,
}

#[inline(always)]
pub(super) fn ask<P: Protocol>(
    bids: &mut [Bid],
    policy: &Policy<P>,
    patience: Patience<impl TimeLeft>,
) -> Progress {
    ask_some(bids, policy, patience, |_| true)
}

/// A request that has waited goes to its stores last, because tokens that it took there
/// and gave back could make another waiter book a later time.
pub(super) fn ask_again<P: Protocol>(
    bids: &mut [Bid],
    policy: &Policy<P>,
    patience: Patience<impl TimeLeft>,
) -> Progress {
    match ask_some(bids, policy, patience, |gate| !gate.is_shared()) {
        Progress::Admitted => ask(bids, policy, patience),
        progress => progress,
    }
}

#[inline(always)]
fn ask_some<P: Protocol>(
    bids: &mut [Bid],
    policy: &Policy<P>,
    patience: Patience<impl TimeLeft>,
    is_asked: impl Fn(&Gate) -> bool,
) -> Progress {
    let is_joined = bids.len() > 1;
    let mut place = 0;
    while let Some(bid) = bids.get(place) {
        let gate = policy.gate(bid);
        // Shared rate limits are asked out of turn, and `place` stays until its own bid has been asked.
        let index = match is_joined && gate.is_shared_rate() && is_asked(gate) {
            true => next_in_a_store(bids, policy).unwrap_or(place),
            false => place,
        };
        place += usize::from(index == place);
        let bid = &mut bids[index];
        let gate = policy.gate(bid);
        if let Stage::Unasked | Stage::Short = bid.stage
            && is_asked(gate)
            && let Err(rejection) = bid.ask(gate, patience, is_joined)
        {
            return refuse(bids, policy, index, rejection);
        }
        if let Stage::Asking { .. } | Stage::Queued(_) = bid.stage {
            return Progress::Waiting;
        }
    }
    Progress::Admitted
}

/// The shared rate limit to ask next: the client's own before everyone's, and then the one with the least
/// room. A request that it grants fits the others too, so a flood takes no tokens that it must give back.
#[cold]
fn next_in_a_store<P: Protocol>(bids: &[Bid], policy: &Policy<P>) -> Option<usize> {
    let rank = |(index, bid): (usize, &Bid)| {
        let (gate, demand) = (policy.gate(bid), &bid.demand);
        let is_new = match bid.stage {
            _ if !gate.is_shared_rate() => return None,
            Stage::Granted | Stage::Waived(_) | Stage::Shadowed(_) => return None,
            Stage::Unasked => true,
            Stage::Asking { .. } | Stage::Short | Stage::Queued(_) => false,
        };
        let levels = gate.levels(demand);
        let last_heard = levels.iter().map(|level| level.available).min();
        let room = last_heard.unwrap_or_else(|| gate.common().limit_for(demand));
        let requests = room / demand.cost.max(1);
        Some((is_new, demand.key.is_none(), requests, index))
    };
    let (.., index) = bids.iter().enumerate().filter_map(rank).min()?;
    Some(index)
}

/// Ends an attempt that the limit of the bid at `index` has refused.
#[cold]
pub(super) fn refuse<P: Protocol>(
    bids: &mut [Bid],
    policy: &Policy<P>,
    index: usize,
    mut rejection: Rejection,
) -> Progress {
    for (at, bid) in bids.iter_mut().enumerate() {
        let gate = policy.gate(bid);
        bid.withdraw(gate);
        if at == index {
            continue;
        }
        // A retry must get past the other limits too, so the longest wait is the one to report.
        bid.reply.levels = gate.levels(&bid.demand);
        let waits = bid.reply.levels.iter().filter_map(|level| level.until_fits);
        if let Some(wait) = waits.max() {
            rejection = rejection.no_sooner_than(wait);
        }
    }
    let rule = Some(bids[index].rule);
    Progress::Refused(Refusal { rule, rejection })
}
