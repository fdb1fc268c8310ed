//! Two limits of one request, and the line in which it waits for them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::bid::Bid;
use super::limiter::AnyLimiter;
use super::policy::Policy;
use super::protocol::Protocol;
use super::rule::Gate;
use crate::clock::{Deadline, Timer};
use crate::limit::decision::Demand;
use crate::limit::interface::Limit;
use crate::limit::labels::Gauge;
use crate::limit::line::{Arrival, LineId, LinePlace, Tally};
use crate::limit::queue::Rank;

/// Two of a request's bids, in the order in which they are asked.
pub(super) struct Pair<'a> {
    pub(super) indexes: [usize; 2],
    gates: [&'a Gate; 2],
    demands: [&'a Demand; 2],
}

/// A request's place in the line of a [`Pair`].
pub(super) struct InLine {
    pub(super) indexes: [usize; 2],
    place: LinePlace,
    /// `None` for the head.
    behind: Option<Behind>,
}

/// A request that is not yet the head. It counts as queued for the pair's first limit.
struct Behind {
    limit: Arc<AnyLimiter>,
    timer: Pin<Box<Timer>>,
}

/// How a request stands in the queue of one limit of a pair.
pub(super) struct Standing {
    pub(super) tally: Tally,
    /// More of its equals are in that queue than the other limit could let start.
    pub(super) is_one_too_many: bool,
    /// Requests that are not its equals are in that queue too.
    pub(super) has_rivals: bool,
}

pub(super) enum Turn {
    Head,
    Displaced,
    OutOfTime,
}

/// Whether a request may have to line up before it asks its limits.
#[inline(always)]
pub(super) fn may_have_a_line<P: Protocol>(bids: &[Bid], policy: &Policy<P>) -> bool {
    let has_lines = |bid: &Bid| policy.gate(bid).common().lines.are_in_use();
    policy.has_pairs && bids.iter().any(has_lines)
}

impl<'a> Pair<'a> {
    pub(super) fn new<P: Protocol>(
        bids: &'a [Bid],
        policy: &'a Policy<P>,
        one: usize,
        other: usize,
    ) -> Self {
        let indexes = [one.min(other), one.max(other)];
        Self {
            indexes,
            gates: indexes.map(|index| policy.gate(&bids[index])),
            demands: indexes.map(|index| &bids[index].demand),
        }
    }

    /// The first of a request's pairs for which an older request has lined up.
    pub(super) fn with_a_line<P: Protocol>(
        bids: &'a [Bid],
        policy: &'a Policy<P>,
        arrival: Arrival,
    ) -> Option<Self> {
        let gate = |index: usize| policy.gate(&bids[index]);
        let waits =
            |&index: &usize| gate(index).may_wait() && gate(index).limits(&bids[index].demand);
        let firsts = (0..bids.len()).filter(|&index| gate(index).common().lines.are_in_use());
        let mut pairs = firsts.filter(waits).flat_map(|first| {
            let others = (first + 1..bids.len()).filter(waits);
            others.map(move |other| Self::new(bids, policy, first, other))
        });
        pairs.find(|pair| {
            let lines = &pair.gates[0].common().lines;
            lines.has_one_before(&pair.id(0), arrival)
        })
    }

    /// What tells the request's equals apart in the limit on this side of the pair.
    fn id(&self, side: usize) -> LineId {
        let [first, second] = self.demands;
        LineId {
            other_limit: self.gates[1 - side].common().serial,
            keys: self.demands.map(Demand::charged_key),
            // Only bulkheads have classes and tenants, and they are asked last.
            priority: second.priority,
            tenant: second.tenant.or(first.tenant),
        }
    }

    /// Counts the request among its equals in the queue that its bid at `queued` has just joined.
    pub(super) fn tally(&self, queued: usize) -> Standing {
        let side = usize::from(queued == self.indexes[1]);
        let (gate, other) = (self.gates[side], self.gates[1 - side]);
        let tally = gate.common().lines.tally(self.id(side));
        let time = tally.age.min(gate.max_wait.unwrap_or_default());
        // A request joins the queue of a shared limit only once it is polled.
        let waiters = gate.limit.queued_for(self.demands[side]) + usize::from(gate.is_shared());
        Standing {
            is_one_too_many: tally.count > 1
                && tally.count > other.most_requests(self.demands[1 - side], time),
            has_rivals: waiters as u64 > tally.count,
            tally,
        }
    }

    /// Returns `None` if the line has no place.
    pub(super) fn line_up(&self, arrival: Arrival, max_wait: Duration) -> Option<InLine> {
        let limit = &self.gates[0].limit;
        let common = limit.common();
        let id = self.id(0);
        let fingerprint = |key| common.fingerprints.of(key);
        let rank = Rank {
            priority: id.priority,
            key: id.keys[0].or(id.keys[1]).map(fingerprint),
            tenant: id.tenant.map(fingerprint),
        };
        let capacity = self.gates[0].max_queue().max(self.gates[1].max_queue());
        let place = common.lines.join(id, rank, arrival, capacity)?;
        let behind = (!place.is_head()).then(|| {
            common.observer.add(Gauge::Queued, 1.0);
            Behind {
                limit: limit.clone(),
                timer: Box::pin(Deadline::after(max_wait).timer()),
            }
        });
        Some(InLine {
            indexes: self.indexes,
            place,
            behind,
        })
    }
}

impl InLine {
    pub(super) fn is_head(&self) -> bool {
        self.behind.is_none()
    }

    pub(super) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        let Some(behind) = &mut self.behind else {
            return Poll::Ready(Turn::Head);
        };
        match self.place.poll_turn(cx) {
            Poll::Pending => behind.timer.as_mut().poll(cx).map(|()| Turn::OutOfTime),
            Poll::Ready(false) => Poll::Ready(Turn::Displaced),
            Poll::Ready(true) => {
                self.behind = None;
                Poll::Ready(Turn::Head)
            }
        }
    }
}

impl Drop for Behind {
    fn drop(&mut self) {
        self.limit.common().observer.add(Gauge::Queued, -1.0);
    }
}
