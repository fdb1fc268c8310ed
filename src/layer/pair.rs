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
    indexes: [usize; 2],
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

pub(super) enum Turn {
    Head,
    Displaced,
    OutOfTime,
}

/// Whether a request may have to line up before it asks its limits.
#[inline]
pub(super) fn may_have_a_line<P: Protocol>(bids: &[Bid], policy: &Policy<P>) -> bool {
    let has_lines = |bid: &Bid| {
        policy.rules[bid.rule]
            .gate
            .limit
            .common()
            .lines
            .are_in_use()
    };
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
            gates: indexes.map(|index| &policy.rules[bids[index].rule].gate),
            demands: indexes.map(|index| &bids[index].demand),
        }
    }

    /// The first of a request's pairs for which an older request has lined up.
    pub(super) fn with_a_line<P: Protocol>(
        bids: &'a [Bid],
        policy: &'a Policy<P>,
        arrival: Arrival,
    ) -> Option<Self> {
        let gate = |index: usize| &policy.rules[bids[index].rule].gate;
        let waits =
            |&index: &usize| gate(index).may_wait() && gate(index).limits(&bids[index].demand);
        let firsts = (0..bids.len()).filter(|&index| gate(index).limit.common().lines.are_in_use());
        let mut pairs = firsts.filter(waits).flat_map(|first| {
            let others = (first + 1..bids.len()).filter(waits);
            others.map(move |other| Self::new(bids, policy, first, other))
        });
        pairs.find(|pair| {
            pair.gates[0]
                .limit
                .common()
                .lines
                .is_ahead_of(&pair.id(), pair.rank(), arrival)
        })
    }

    pub(super) fn indexes(&self) -> [usize; 2] {
        self.indexes
    }

    fn id(&self) -> LineId {
        LineId {
            other_limit: self.gates[1].limit.common().serial,
            keys: self.demands.map(Demand::charged_key),
        }
    }

    /// Counts the request among those that wait for this pair, unless `most` do already.
    pub(super) fn tally(&self, most: u64) -> Option<Tally> {
        self.gates[0].limit.common().lines.tally(self.id(), most)
    }

    fn rank(&self) -> Rank {
        let [first, second] = self.demands;
        let fingerprint = |key| self.gates[0].limit.common().fingerprints.of(key);
        Rank {
            // Only bulkheads have classes and tenants, and they are asked last.
            priority: second.priority,
            key: first.key.or(second.key).map(fingerprint),
            tenant: second.tenant.or(first.tenant).map(fingerprint),
        }
    }

    /// Returns `None` if the line has no place.
    pub(super) fn line_up(&self, arrival: Arrival, max_wait: Duration) -> Option<InLine> {
        let limit = &self.gates[0].limit;
        let common = limit.common();
        let capacity = self.gates[0].max_queue().max(self.gates[1].max_queue());
        let place = common
            .lines
            .join(self.id(), self.rank(), arrival, capacity)?;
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
