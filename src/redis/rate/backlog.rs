//! What the waiters for one key of a shared rate limit have booked, and what they have not.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::claim::Claim;
use super::tokens::SharedTokens;
use crate::quota::value::{Part, Quota};
use crate::time::{Nanos, Time};

/// How much of the rate one replica books ahead. It must cover a round trip.
pub(super) const BOOK_AHEAD: Nanos = Nanos::from_millis(50);

pub(super) struct Backlog {
    /// The quota of the latest arrival, for which `due` holds.
    quota: Option<Quota>,
    /// The cost of the waiters that have no booking yet.
    pub(super) unbooked: u128,
    /// When a request of this cost was last known to be due.
    pub(super) due: Option<(Time, u64)>,
    /// Bookings whose waiters have left or given them back, earliest first.
    spare: Vec<SharedTokens>,
    /// Tells the waiters that have a booking to look for an earlier one among those.
    pub(super) given_back: Arc<Notify>,
    /// When a waiter last asked the store about a pause.
    pub(super) looked_at: Time,
    /// During an outage, the waiters at the front go one at a time.
    pub(super) outage_turn: Arc<Semaphore>,
}

impl Default for Backlog {
    fn default() -> Self {
        Self {
            quota: None,
            unbooked: 0,
            due: None,
            spare: Vec::new(),
            given_back: Arc::default(),
            looked_at: Time::EPOCH,
            outage_turn: Arc::new(Semaphore::new(1)),
        }
    }
}

/// The nanoseconds between two tokens, at the fastest of the parts.
pub(super) fn interval<'a>(parts: impl Iterator<Item = &'a Part>) -> f64 {
    parts
        .map(|part| part.usual_period().as_f64() / part.count() as f64)
        .reduce(f64::min)
        .unwrap_or(0.0)
}

impl Backlog {
    /// Returns the earliest time at which the newcomer's tokens could come.
    pub(super) fn join(&mut self, claim: &Claim, first_due: Option<Time>) -> Time {
        let (quota, cost) = (&claim.quota, claim.cost);
        let is_same_quota = self.quota.replace(*quota) == Some(*quota);
        self.due = self
            .due
            .filter(|_| is_same_quota)
            .or(first_due.map(|due| (due, cost)));
        self.unbooked += u128::from(cost);
        let Some((due, of_cost)) = self.due else {
            return Time::EPOCH;
        };
        let spare: f64 = self
            .spare
            .iter()
            .map(|booking| booking.receipt.cost as f64)
            .sum();
        // A window can free all its tokens at once, so only buckets say how soon the next one comes.
        let buckets = quota
            .parts()
            .iter()
            .filter(|part| matches!(part, Part::Bucket(_)));
        let behind = (self.unbooked as f64 - spare - of_cost as f64) * interval(buckets);
        due + Nanos(behind as u64)
    }

    /// The earliest spare booking that suits a waiter. If none does, all are returned to be dropped.
    pub(super) fn adopt(
        &mut self,
        claim: &Claim,
        now: Time,
        deadline: Time,
    ) -> Result<SharedTokens, Vec<SharedTokens>> {
        self.take_suitable(&claim.quota, claim.cost, now, deadline)
            .ok_or_else(|| self.take_spare())
    }

    fn take_suitable(
        &mut self,
        quota: &Quota,
        cost: u64,
        now: Time,
        deadline: Time,
    ) -> Option<SharedTokens> {
        // One that is long past would let its tokens out on top of later ones.
        let suits = |spare: &SharedTokens| {
            let is_in_time = spare.due() + BOOK_AHEAD > now && spare.due() <= deadline;
            is_in_time && spare.receipt.cost == cost && spare.quota == *quota
        };
        let index = self.spare.iter().position(suits)?;
        Some(self.spare.remove(index))
    }

    /// Swaps `booking` for an earlier spare one, if there is one that suits.
    pub(super) fn trade_in(&mut self, booking: &mut SharedTokens, now: Time) {
        let sooner = booking.due() - Nanos(1);
        if let Some(earlier) = self.take_suitable(&booking.quota, booking.receipt.cost, now, sooner)
        {
            self.keep_spare(std::mem::replace(booking, earlier));
        }
    }

    pub(super) fn keep_spare(&mut self, booking: SharedTokens) {
        let index = self
            .spare
            .partition_point(|spare| spare.due() < booking.due());
        self.spare.insert(index, booking);
    }

    /// Latest first, because the store takes a booking back in full only if it is the last.
    fn take_spare(&mut self) -> Vec<SharedTokens> {
        self.due = self.due.filter(|_| self.spare.is_empty());
        self.spare.drain(..).rev().collect()
    }
}

/// Gives the spare bookings back once nobody is left to adopt them.
pub(super) fn tidy(backlog: &Mutex<Backlog>, change: impl FnOnce(&mut Backlog)) {
    let mut locked = backlog.lock();
    change(&mut locked);
    let unwanted = (locked.unbooked == 0).then(|| locked.take_spare());
    drop(locked);
    drop(unwanted);
}
