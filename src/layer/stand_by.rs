//! Where a request with several limits waits, and what it gives back meanwhile.

use std::time::Duration;

use super::attempt::Progress;
use super::bid::{Asker, Patience, TimeLeft};
use super::open_attempt::{MAX_CONTESTS, OpenAttempt};
use super::pair::Pair;
use super::protocol::Protocol;
use crate::rejection::{Reason, Rejection};

/// The head of a line may be a service that is never polled again. So after this long in a line,
/// `poll_ready` asks the limits itself.
const LONGEST_LINE_FOR_READINESS: Duration = Duration::from_secs(1);

impl<P: Protocol> OpenAttempt<P> {
    /// The bid at `index` has just joined its limit's queue.
    pub(super) fn stand_by(&mut self, index: usize, patience: Patience<impl TimeLeft>) -> Progress {
        self.note_arrival();
        let before = self.awaited.replace(index);
        let moved_back_from = before.filter(|&before| before > index);
        self.tally = None;
        // Others in its line may not need the limit that it now waits for.
        self.line.take_if(|line| !line.indexes.contains(&index));
        let other = self.other_limit_of_line(index).or(moved_back_from);
        let Some(other) = other.or_else(|| self.tightest_limit_but(index)) else {
            return self.let_go(index..index + 1, patience);
        };
        let pair = Pair::new(&self.bids, &self.policy, other, index);
        let indexes = pair.indexes;
        let standing = pair.tally(index);

        self.contests = self.contests.saturating_add(standing.has_rivals.into());
        let keeps_earlier = (standing.has_rivals && self.contests >= MAX_CONTESTS)
            || self.has_been_granted_by(index);
        let first_kept = if keeps_earlier { 0 } else { index };
        if let refused @ Progress::Refused(_) = self.let_go(first_kept..index + 1, patience) {
            return refused;
        }

        self.tally = Some(standing.tally);
        if self.line.is_some() {
            // Among rivals, a line would get too few turns with its head alone.
            self.line
                .take_if(|_| standing.has_rivals && !standing.is_one_too_many);
            return Progress::Waiting;
        }
        // A waiter takes nothing of its client's own limit, so that would not stop the client from
        // filling this queue. Only as many of its requests may be in it as that limit could let start.
        let is_a_flood = standing.is_one_too_many && self.bids[other].demand.key.is_some();
        if moved_back_from.is_some() || (is_a_flood && self.gate(other).may_wait()) {
            self.line_up(indexes, patience)
        } else if is_a_flood {
            self.refuse(other, Rejection::by_capacity(Reason::QueueFull, true))
        } else {
            Progress::Waiting
        }
    }

    fn other_limit_of_line(&self, queued: usize) -> Option<usize> {
        let indexes = self.line.as_ref()?.indexes;
        indexes.into_iter().find(|&index| index != queued)
    }

    /// Whether an earlier bid holds some of the limit that the bid at `index` waits for. Giving that back
    /// would only grant it to this bid, and so on for ever.
    fn has_been_granted_by(&self, index: usize) -> bool {
        let pool = |at: usize| {
            (
                self.gate(at).common().serial,
                self.bids[at].demand.charged_key(),
            )
        };
        (0..index).any(|earlier| {
            pool(earlier) == pool(index) && !self.bids[earlier].reply.grant.is_empty()
        })
    }

    /// The keyed limit with the least room for such requests, or else the tightest that may wait.
    fn tightest_limit_but(&self, queued: usize) -> Option<usize> {
        let candidates = (0..self.bids.len()).filter(|&index| {
            let (gate, demand) = (self.gate(index), &self.bids[index].demand);
            index != queued && gate.limits(demand) && (demand.key.is_some() || gate.may_wait())
        });
        candidates.min_by_key(|&index| {
            let demand = &self.bids[index].demand;
            (
                demand.key.is_none(),
                self.gate(index).common().limit_for(demand) / demand.cost,
            )
        })
    }

    pub(super) fn line_up(
        &mut self,
        [first, second]: [usize; 2],
        patience: Patience<impl TimeLeft>,
    ) -> Progress {
        let arrival = self.note_arrival();
        let mut max_wait = self.remaining(patience).wait_left;
        max_wait = max_wait.min((patience.time_left)().unwrap_or(Duration::MAX));
        if patience.asker == Asker::PollReady {
            max_wait = max_wait.min(LONGEST_LINE_FOR_READINESS);
        }
        self.line = Pair::new(&self.bids, &self.policy, first, second).line_up(arrival, max_wait);
        match &self.line {
            None => return self.refuse(first, Rejection::of(Reason::QueueFull)),
            Some(line) if !line.is_head() => self.withdraw(),
            Some(_) if self.queued().is_none() => return self.advance(patience),
            Some(_) => {}
        }
        Progress::Waiting
    }
}
