//! An attempt that outlives a call, because it waits.
//!
//! A request waits for one limit at a time, and gives back what the others have granted. When that
//! limit has room, it asks the others again, so all its grants are new when it starts.
//!
//! If other requests keep each of its limits full, it would never find room in all at once. So in the end
//! it keeps the grants of the limits that are asked first, which one order in all layers makes safe.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::attempt::{Progress, ask, ask_again, refuse};
use super::bid::{Bid, Patience, Stage, TimeLeft};
use super::pair::{InLine, Pair, Turn, may_have_a_line};
use super::policy::Policy;
use super::protocol::Protocol;
use super::rule::Gate;
use crate::limit::line::{Arrival, Tally};
use crate::rejection::{Reason, Rejection};

/// How long tokens may go unused before they are asked for again. Otherwise many calls that were held
/// up, each with a token, could all start at once.
pub(super) const FRESH: Duration = Duration::from_millis(50);

/// From this many queues with rivals on, a request keeps its earlier grants.
pub(super) const MAX_CONTESTS: u8 = 3;

/// A request that has moved this often in one poll lets other tasks run.
const MAX_MOVES_PER_POLL: usize = 32;

pub(super) type Bids = SmallVec<[Bid; 1]>;

/// Dropping it gives everything back.
pub(super) struct OpenAttempt<P: Protocol> {
    pub(super) policy: Arc<Policy<P>>,
    pub(super) bids: Bids,
    /// When it began to wait.
    since: Option<(Instant, Arrival)>,
    /// The bid that it has last waited for.
    pub(super) awaited: Option<usize>,
    pub(super) line: Option<InLine>,
    /// Its time in a line has run out, so it asks the limits itself.
    has_left_line: bool,
    pub(super) tally: Option<Tally>,
    /// In how many queues it has met rivals.
    pub(super) contests: u8,
    /// How many times in a row it has waited for tokens that had lapsed.
    renewals: u32,
}

impl<P: Protocol> OpenAttempt<P> {
    pub(super) fn new(policy: Arc<Policy<P>>, bids: Bids) -> Self {
        Self {
            policy,
            bids,
            since: None,
            awaited: None,
            line: None,
            has_left_line: false,
            tally: None,
            contests: 0,
            renewals: 0,
        }
    }

    #[cold]
    pub(super) fn taking(policy: &Arc<Policy<P>>, bids: &mut [Bid]) -> Self {
        let bids = bids
            .iter_mut()
            .map(|bid| std::mem::replace(bid, Bid::new(0)));
        Self::new(policy.clone(), bids.collect())
    }

    pub(super) fn gate(&self, index: usize) -> &Gate {
        self.policy.gate(&self.bids[index])
    }

    pub(super) fn queued(&self) -> Option<usize> {
        let is_queued = |bid: &Bid| matches!(bid.stage, Stage::Queued(_));
        self.bids.iter().position(is_queued)
    }

    /// The rule that has last made the request wait, or else its first.
    pub(super) fn awaited_rule(&self) -> Option<usize> {
        Some(self.bids.get(self.awaited.unwrap_or(0))?.rule)
    }

    /// The waits of all its limits together.
    fn total_wait(&self) -> Duration {
        let limiting =
            (0..self.bids.len()).filter(|&at| self.gate(at).limits(&self.bids[at].demand));
        let waits = limiting.filter_map(|at| self.gate(at).max_wait);
        waits.fold(Duration::ZERO, Duration::saturating_add)
    }

    /// `patience`, less the time that the request has waited.
    pub(super) fn remaining<F>(&self, patience: Patience<F>) -> Patience<F> {
        let Some((since, _)) = self.since else {
            return patience;
        };
        let wait_left = match self.total_wait() {
            Duration::MAX => Duration::MAX,
            total => total.saturating_sub(since.elapsed()),
        };
        Patience {
            wait_left,
            ..patience
        }
    }

    /// Takes the first step, or goes on from a first [`ask`] that returned `Waiting`.
    pub(super) fn begin(&mut self, patience: Patience<impl TimeLeft>) -> Progress {
        match self.queued() {
            Some(index) => self.stand_by(index, patience),
            None => self.advance(patience),
        }
    }

    pub(super) fn note_arrival(&mut self) -> Arrival {
        let (_, arrival) = self
            .since
            .get_or_insert_with(|| (Instant::now(), Arrival::now()));
        *arrival
    }

    /// The pair in whose line the request would otherwise pass an older one.
    fn line_to_follow(&self) -> Option<[usize; 2]> {
        if !may_have_a_line(&self.bids, &self.policy)
            || self.has_left_line
            || self.contests >= MAX_CONTESTS
        {
            return None;
        }
        let arrival = self.since.map_or(Arrival::LAST, |(_, arrival)| arrival);
        Some(Pair::with_a_line(&self.bids, &self.policy, arrival)?.indexes)
    }

    pub(super) fn advance(&mut self, patience: Patience<impl TimeLeft>) -> Progress {
        if let Some(indexes) = self.line_to_follow() {
            self.leave_line();
            self.awaited = Some(indexes[1]);
            return match self.let_go(0..0, patience) {
                Progress::Waiting => self.line_up(indexes, patience),
                refused => refused,
            };
        }
        let remaining = self.remaining(patience);
        let progress = match self.since {
            Some(_) => ask_again(&mut self.bids, &self.policy, remaining),
            None => ask(&mut self.bids, &self.policy, remaining),
        };
        match progress {
            Progress::Waiting => match self.queued() {
                Some(index) => self.stand_by(index, patience),
                None => Progress::Waiting,
            },
            decided => {
                self.leave_line();
                decided
            }
        }
    }

    fn leave_line(&mut self) {
        self.line = None;
        self.tally = None;
    }

    pub(super) fn refuse(&mut self, index: usize, rejection: Rejection) -> Progress {
        let refused = refuse(&mut self.bids, &self.policy, index, rejection);
        self.leave_line();
        refused
    }

    /// Gives back what the limits outside `kept` have granted, and refuses the request if one of them
    /// makes its wait pointless.
    pub(super) fn let_go(
        &mut self,
        kept: Range<usize>,
        patience: Patience<impl TimeLeft>,
    ) -> Progress {
        let patience = self.remaining(patience);
        for index in (0..self.bids.len()).filter(|index| !kept.contains(index)) {
            let bid = &mut self.bids[index];
            let gate = self.policy.gate(bid);
            bid.withdraw(gate);
            bid.reply.levels.clear();
            if let Err(rejection) = bid.check(gate, patience) {
                return self.refuse(index, rejection);
            }
        }
        Progress::Waiting
    }

    /// Carries on after [`begin`](Self::begin) has returned `Waiting`.
    pub(super) fn poll(
        &mut self,
        patience: Patience<impl TimeLeft>,
        cx: &mut Context<'_>,
    ) -> Progress {
        for _ in 0..MAX_MOVES_PER_POLL {
            let progress = match self.poll_wait(cx) {
                Poll::Pending => return Progress::Waiting,
                Poll::Ready(Ok(())) => self.advance(patience),
                Poll::Ready(Err((index, rejection))) => self.refuse(index, rejection),
            };
            // A wait that has only just begun has yet to be polled.
            if !matches!(progress, Progress::Waiting) {
                return progress;
            }
        }
        cx.waker().wake_by_ref();
        Progress::Waiting
    }

    /// Ready once there is something to ask, or a refusal by the limit of the bid at that index.
    fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), (usize, Rejection)>> {
        if let Some(line) = self.line.as_mut().filter(|line| !line.is_head()) {
            match ready!(line.poll_turn(cx)) {
                Turn::Head => self.awaited = Some(line.indexes[1]),
                Turn::OutOfTime => {
                    self.line = None;
                    self.has_left_line = true;
                    self.awaited = None;
                }
                Turn::Displaced => {
                    let rejection = Rejection::of(Reason::QueueFull);
                    return Poll::Ready(Err((line.indexes[0], rejection)));
                }
            }
            return Poll::Ready(Ok(()));
        }
        let mut poll = Poll::Ready(Ok(()));
        for (index, bid) in self.bids.iter_mut().enumerate() {
            let (Stage::Asking { wait, .. } | Stage::Queued(wait)) = &mut bid.stage else {
                continue;
            };
            let Poll::Ready(outcome) = wait.as_mut().poll(cx) else {
                poll = Poll::Pending;
                continue;
            };
            let gate = self.policy.gate(bid);
            bid.conclude(gate, outcome)
                .map_err(|rejection| (index, rejection))?;
        }
        poll
    }

    /// Makes sure that an admitted request's tokens are fresh. If they have lapsed, its waits begin anew.
    pub(super) fn renew(&mut self, patience: Patience<impl TimeLeft>) -> Progress {
        // A scheduler that is always late would otherwise never let the request start.
        let fresh_for = FRESH * (1 << self.renewals.min(10));
        for index in 0..self.bids.len() {
            let bid = &mut self.bids[index];
            let gate = self.policy.gate(bid);
            if let Err(rejection) = bid.renew(gate, patience, fresh_for) {
                return self.refuse(index, rejection);
            }
            if let Stage::Queued(_) = bid.stage {
                self.renewals += 1;
                if self.contests >= MAX_CONTESTS {
                    // Its new tokens are booked ahead of the queue, so it keeps the rest only briefly.
                    return Progress::Waiting;
                }
                self.since = None;
                self.awaited = None;
                return self.stand_by(index, patience);
            }
        }
        self.renewals = 0;
        Progress::Admitted
    }

    /// Moves a waiter to the policy that has replaced its own, under which it has these `bids`. It keeps
    /// its place in a queue if it still wants the same of that limit.
    ///
    /// Returns whether it has left a queue that it may join again. The caller must then let the other
    /// waiters leave too before it calls [`begin`](Self::begin), so that they return in their order.
    pub(super) fn move_to(&mut self, policy: Arc<Policy<P>>, bids: Bids) -> bool {
        let mut new = Self::new(policy, bids);
        new.since = self.since;
        let mut must_return = false;
        if let Some(awaited) = self.awaited {
            let (old_gate, old_bid) = (self.gate(awaited), &self.bids[awaited]);
            let has_limit = |&at: &usize| Arc::ptr_eq(&new.gate(at).limit, &old_gate.limit);
            let heir = (0..new.bids.len()).find(has_limit);
            must_return = heir.is_some();
            if let Some(heir) = heir
                && self.queued().is_some()
                && new.bids[heir].demand == old_bid.demand
                && new.gate(heir).max_wait == old_gate.max_wait
            {
                let rule = new.bids[heir].rule;
                new.bids[heir] = std::mem::replace(&mut self.bids[awaited], Bid::new(0));
                new.bids[heir].rule = rule;
                must_return = false;
            }
        }
        *self = new;
        must_return
    }

    pub(super) fn withdraw(&mut self) {
        self.tally = None;
        for bid in self.bids.iter_mut().rev() {
            bid.withdraw(self.policy.gate(bid));
            bid.reply.levels.clear();
        }
    }
}

impl<P: Protocol> Drop for OpenAttempt<P> {
    fn drop(&mut self) {
        self.withdraw();
    }
}
