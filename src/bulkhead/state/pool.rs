//! The slots of one key: who holds them, whether a claim fits, and which waiter is next.

use super::claim::{Cap, Claim};
use super::fair_queue::{FairQueue, Turn};
use super::shares::{Shares, Standing};
use crate::limit::class::Priority;
use crate::limit::decision::Order;
use crate::limit::list::{List, Nodes};
use crate::limit::queue::QueuePlace;
use crate::rejection::Reason;
use crate::time::{Nanos, Time};

#[derive(Default)]
pub(super) struct Pool {
    pub(super) held: u64,
    held_by_essential: u64,
    /// The limit that a running claim needed, if that was more than there was.
    pub(super) raised_to: u64,
    pub(super) queued: usize,
    queue: FairQueue,
    /// The queue has failed to clear in time, so its newest waiters go first until it is empty.
    pub(super) is_standing: bool,
    /// `None` until a claim names a tenant.
    shares: Option<Box<Shares>>,
}

pub(super) struct QueuedClaim {
    pub(super) claim: Claim,
    pub(super) status: WaitStatus,
}

pub(super) enum WaitStatus {
    Pending(QueuePlace),
    /// The waiter has left its queue, and is kept until its owner looks.
    Decided(Result<(), Reason>),
}

impl QueuedClaim {
    /// `None` once it is decided.
    pub(super) fn place(&self) -> Option<&QueuePlace> {
        match &self.status {
            WaitStatus::Pending(place) => Some(place),
            WaitStatus::Decided(_) => None,
        }
    }
}

/// The waiters of all of a bulkhead's pools.
pub(super) type Waiters = Nodes<QueuedClaim>;

impl Pool {
    pub(super) fn is_idle(&self) -> bool {
        self.held == 0 && self.queued == 0
    }

    pub(super) fn has_tenants(&self) -> bool {
        self.shares.is_some()
    }

    pub(super) fn advance(&mut self, now: Option<Time>) {
        if let Some((shares, now)) = self.shares.as_mut().zip(now) {
            shares.advance(now);
        }
    }

    /// Starts to share the slots. All that runs or waits so far names no tenant.
    pub(super) fn start_sharing(&mut self, now: Time) {
        let shares = self.shares.insert(Box::new(Shares::new(now)));
        for priority in Priority::LOWEST_FIRST {
            let unnamed = Claim {
                priority,
                ..Claim::plain(0)
            };
            let held = match priority {
                Priority::Optional => 0,
                Priority::Normal => self.held - self.held_by_essential,
                Priority::Essential => self.held_by_essential,
            };
            let waiters = self.queue.peers(&unnamed).map_or(0, List::len);
            if held > 0 || waiters > 0 {
                shares.on_change(&unnamed, 0, held);
                *shares.waiters(&unnamed) += waiters;
            }
        }
    }

    /// An adaptive limit would never rise for work that it never admits. So a claim that costs more
    /// than the limit raises it for as long as that claim runs, and has all of it to itself.
    fn limit_for(&self, claim: &Claim, cap: Cap) -> u64 {
        let needed = cap.needed_for(claim).min(cap.max.into()) as u64;
        cap.limit.max(self.raised_to).max(needed).min(cap.max)
    }

    fn unused_reserve(&self, cap: Cap) -> u64 {
        cap.reserved.saturating_sub(self.held_by_essential)
    }

    /// What tenants share: all the slots but the part of the reserve that nobody uses.
    fn capacity(&self, claim: &Claim, cap: Cap) -> f64 {
        cap.of(claim).limit.saturating_sub(self.unused_reserve(cap)) as f64
    }

    /// Whether `claim` can have the `more` slots that it lacks.
    pub(super) fn fits(&self, claim: &Claim, more: u64, cap: Cap) -> bool {
        let limit = self.limit_for(claim, cap.of(claim));
        let unreserved = match claim.priority {
            Priority::Essential => u64::MAX,
            _ => limit
                .saturating_sub(cap.reserved)
                .saturating_sub(self.held - self.held_by_essential),
        };
        more <= limit.saturating_sub(self.held).min(unreserved)
            && self.is_within_share(claim, more, cap)
    }

    fn is_within_share(&self, claim: &Claim, more: u64, cap: Cap) -> bool {
        let Some(shares) = &self.shares else {
            return true;
        };
        (claim.is_essential() && more <= self.unused_reserve(cap))
            || shares.allows(claim, more, self.capacity(claim, cap))
    }

    fn standing(&self, claim: &Claim) -> Standing {
        match &self.shares {
            Some(shares) => shares.standing(claim.tenant_id()),
            None => Standing::default(),
        }
    }

    /// The next waiter among the light tenants, or among the heavy ones.
    fn first(&self, is_heavy: bool, waiters: &Waiters) -> Option<usize> {
        let peers = self.queue.first(is_heavy)?;
        let (oldest, newest) = (peers.front()?, peers.back()?);
        // A waiter that keeps its order is passed only until it reaches the front.
        let is_loose = |id: usize| waiters[id].claim.order != Order::Kept;
        let swaps = self.is_standing && is_loose(oldest) && is_loose(newest);
        Some(if swaps { newest } else { oldest })
    }

    /// The waiter that nobody may pass. Heavy tenants that have used their share hold nobody up.
    pub(super) fn next(&self, waiters: &Waiters, cap: Cap) -> Option<usize> {
        let heavy = self.first(true, waiters).filter(|&id| {
            let claim = &waiters[id].claim;
            self.is_within_share(claim, claim.cost, cap)
        });
        // The last of several equals wins.
        let candidates = heavy.into_iter().chain(self.first(false, waiters));
        candidates.max_by_key(|&id| waiters[id].claim.priority)
    }

    /// The same for a store's slots, of which a heavy tenant may get more than this replica's share.
    pub(super) fn front(&self, waiters: &Waiters, cap: Cap) -> Option<usize> {
        self.next(waiters, cap)
            .or_else(|| self.first(true, waiters))
    }

    /// How many slots `claim` must leave free for the light tenants, if it is beyond its share.
    #[cfg(feature = "redis")]
    pub(super) fn margin_for(&self, claim: &Claim, cap: Cap) -> f64 {
        let capacity = self.capacity(claim, cap);
        match &self.shares {
            Some(shares) if !self.is_within_share(claim, claim.cost, cap) => {
                capacity - shares.heavy_limit(capacity)
            }
            _ => 0.0,
        }
    }

    /// Whether a newcomer passes no waiter that it should follow.
    pub(super) fn is_first(&self, claim: &Claim, waiters: &Waiters, cap: Cap) -> bool {
        let is_lower = |id: usize| waiters[id].claim.priority < claim.priority;
        let heavy = || self.first(true, waiters);
        self.queued == 0
            || (self.next(waiters, cap).is_none_or(is_lower)
                && (!self.standing(claim).is_heavy || heavy().is_none_or(is_lower)))
    }

    pub(super) fn has_room_for(&self, claim: &Claim, waiters: &Waiters, cap: Cap) -> bool {
        self.fits(claim, claim.cost, cap) && self.is_first(claim, waiters, cap)
    }

    pub(super) fn oldest_peer(&self, claim: &Claim) -> Option<usize> {
        self.queue.peers(claim)?.front()
    }

    pub(super) fn on_request(&mut self, claim: &Claim, cap: Cap) {
        let capacity = self.capacity(claim, cap);
        if let Some(shares) = &mut self.shares {
            shares.on_request(claim, capacity);
            self.file(claim, Turn::Kept);
        }
    }

    pub(super) fn on_shortfall(&mut self, claim: &Claim, time: Nanos) {
        if let Some(shares) = &mut self.shares {
            shares.on_shortfall(claim, time);
        }
    }

    /// Brings the standing of a waiting tenant up to date.
    pub(super) fn review(&mut self, claim: &Claim, cap: Cap) {
        let capacity = self.capacity(claim, cap);
        if let Some(shares) = &mut self.shares {
            shares.review_some(capacity);
            shares.classify(claim.tenant_id(), None, capacity);
            self.file(claim, Turn::Kept);
        }
    }

    /// `claim` held `from` slots, and now holds `to`.
    pub(super) fn record(&mut self, claim: &Claim, from: u64, to: u64, cap: Cap) {
        let cap = cap.of(claim);
        let costing = |cost| Claim { cost, ..*claim };
        let was_the_cause = cap.needed_for(&costing(from)) >= self.raised_to.into();
        if from > 0 && (was_the_cause || self.held == from) {
            self.raised_to = 0;
        }
        if to > 0 && cap.needed_for(&costing(to)) > cap.limit.into() {
            self.raised_to = self.limit_for(&costing(to), cap);
        }
        self.held = self.held - from + to;
        if claim.is_essential() {
            self.held_by_essential = self.held_by_essential - from + to;
        }
        if let Some(shares) = &mut self.shares {
            shares.on_change(claim, from, to);
        }
        self.file(claim, if from == 0 { Turn::Used } else { Turn::Kept });
    }

    pub(super) fn enqueue(&mut self, waiter: QueuedClaim, waiters: &mut Waiters) -> usize {
        let claim = waiter.claim;
        let id = waiters.push(self.queue.peers_mut(&claim), waiter);
        self.queued += 1;
        if let Some(shares) = &mut self.shares {
            *shares.waiters(&claim) += 1;
        }
        self.file(&claim, Turn::Kept);
        id
    }

    pub(super) fn dequeue(&mut self, id: usize, waiters: &mut Waiters) {
        let claim = waiters[id].claim;
        waiters.unlink(self.queue.peers_mut(&claim), id);
        self.queued -= 1;
        self.is_standing &= self.queued > 0;
        if let Some(shares) = &mut self.shares {
            *shares.waiters(&claim) -= 1;
        }
        self.file(&claim, Turn::Kept);
    }

    fn file(&mut self, claim: &Claim, turn: Turn) {
        if !self.queue.is_empty() {
            let standing = self.standing(claim);
            self.queue.file(claim.tenant_id(), standing, turn);
        }
    }
}
