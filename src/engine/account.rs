//! One key's tokens: its buckets, its bookings and its line of waiters.
//!
//! Callers pass times that never go back, and call [`Account::serve`] before anything else.

use std::time::Duration;

use super::bucket::{Bucket, Buckets, Levels};
use super::line::Line;
pub(crate) use super::line::Turn;
use super::{Time, Wakeups};
use crate::value::{Quota, Reason, Rejection};

pub(crate) struct Account {
    pub(super) buckets: Buckets,
    pub(super) line: Option<Box<Line>>,
    /// The time of the latest booking that has been charged. Each one moves it, if only by 1 ns.
    pub(super) booked_until: Time,
    /// Its quota came with a request, so a change of the default leaves it alone.
    pub(super) on_plan: bool,
    /// When the bucket of its last plan would have refilled. Until then a full bucket under a
    /// smaller burst is not a new account, or going back and forth would mint the difference.
    pub(super) keep_until: Time,
}

/// What it takes to give a grant back without minting tokens.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub(super) cost: u64,
    pub(crate) at: Time,
    /// When a bucket would have been full without this grant. From then on the tokens would have
    /// overflowed anyway, so less and less comes back.
    fades_from: Time,
    /// `booked_until`, just before and just after the grant.
    booked: [Time; 2],
}

/// A [`Receipt`] for a fixed time, with its place if it stands behind waiters.
pub(crate) struct Booking {
    pub(crate) receipt: Receipt,
    place: Option<usize>,
}

#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    TooCostly,
    /// The tokens come at this time, or never.
    TooLate(Option<Time>),
}

impl Refusal {
    #[inline]
    pub(super) fn unless_due(
        buckets: &Buckets,
        now: Time,
        cost: u64,
        deadline: Time,
    ) -> Result<Time, Self> {
        match buckets.due(now, cost) {
            Some(due) if due <= deadline => Ok(due),
            None if !buckets.can_ever_fit(cost) => Err(Self::TooCostly),
            due => Err(Self::TooLate(due)),
        }
    }

    #[inline]
    pub(crate) fn rejection(self, now: Time) -> Rejection {
        match self {
            Self::TooCostly => Rejection::by_rate(Reason::TooCostly, None),
            Self::TooLate(due) => {
                let wait = due.map(|due| Duration::from_nanos(due.saturating_sub(now)));
                Rejection::by_rate(Reason::RateLimited, wait)
            }
        }
    }
}

impl Account {
    #[inline]
    pub(crate) fn new(buckets: Buckets, on_plan: bool) -> Self {
        Self { buckets, line: None, booked_until: 0, on_plan, keep_until: 0 }
    }

    /// Whether it is no different from a new account.
    #[inline]
    pub(crate) fn is_idle(&self, now: Time) -> bool {
        self.line.is_none() && self.keep_until <= now && self.buckets.is_full(now)
    }

    /// When a newcomer's tokens would come, if that is by `deadline`. It costs nothing.
    #[inline]
    pub(crate) fn due(
        &mut self,
        now: Time,
        cost: u64,
        deadline: Time,
        wakeups: &mut Wakeups,
    ) -> Result<Time, Refusal> {
        let buckets = if self.has_waiters() { self.tail(now, wakeups) } else { &self.buckets };
        Refusal::unless_due(buckets, now, cost, deadline)
    }

    /// The bucket, if it alone decides a request.
    #[inline]
    pub(crate) fn lone_bucket(&mut self, now: Time) -> Option<&mut Bucket> {
        self.buckets.lone(now).filter(|_| self.line.is_none())
    }

    /// Takes tokens that are due now.
    #[inline]
    pub(crate) fn take(&mut self, now: Time, cost: u64) {
        self.buckets.take(now, cost);
    }

    pub(crate) fn take_with_receipt(&mut self, since: Time, at: Time, cost: u64) -> Receipt {
        let fades_from = self.buckets.first_full().max(at);
        self.buckets.take_when_due(since, at, cost);
        Receipt { cost, at, fades_from, booked: [self.booked_until; 2] }
    }

    /// Books tokens for the time that [`due`](Self::due) has just promised.
    pub(crate) fn book(&mut self, now: Time, cost: u64, due: Time) -> Booking {
        if self.has_waiters() {
            let receipt = Receipt { cost, at: due, fades_from: due, booked: [due; 2] };
            return Booking { receipt, place: Some(self.book_in_line(now, cost, due)) };
        }
        let mut receipt = self.take_with_receipt(now, due, cost);
        if due > now {
            receipt.booked[1] = self.note_booking(due);
        }
        Booking { receipt, place: None }
    }

    pub(super) fn note_booking(&mut self, due: Time) -> Time {
        self.booked_until = due.max(self.booked_until + 1);
        self.booked_until
    }

    pub(crate) fn cancel(&mut self, now: Time, booking: &Booking, wakeups: &mut Wakeups) {
        match booking.place.filter(|&id| self.is_booked_in_line(id, &booking.receipt)) {
            Some(id) => self.leave(now, id, wakeups),
            None => self.give_back(now, &booking.receipt, wakeups),
        }
    }

    /// Undoes a grant, but for the tokens that later bookings rest on: those keep their times.
    pub(crate) fn give_back(&mut self, now: Time, receipt: &Receipt, wakeups: &mut Wakeups) {
        self.undo(now, receipt);
        self.rebalance(now, wakeups);
    }

    fn undo(&mut self, now: Time, receipt: &Receipt) {
        let faded = now.saturating_sub(receipt.fades_from);
        let [before, after] = receipt.booked;
        let rested_on = if self.booked_until == after {
            self.booked_until = before;
            0
        } else {
            self.booked_until.saturating_sub(receipt.at.max(now))
        };
        self.buckets.put_back(receipt.cost, faded.saturating_add(rested_on));
    }

    /// Moves an old grant to the present, if it still fits. It stays ahead of the line.
    pub(crate) fn renew(
        &mut self,
        now: Time,
        receipt: &Receipt,
        wakeups: &mut Wakeups,
    ) -> Result<(), Refusal> {
        self.undo(now, receipt);
        let renewed = Refusal::unless_due(&self.buckets, now, receipt.cost, now);
        let renewed = renewed.map(|_| self.take(now, receipt.cost));
        self.rebalance(now, wakeups);
        // A retry would stand behind the line, so its wait is the one to report.
        renewed.map_err(|early| self.due(now, receipt.cost, now, wakeups).err().unwrap_or(early))
    }

    /// Corrects a charge. This can leave the account in debt, but never above its burst.
    pub(crate) fn settle(&mut self, now: Time, charged: u64, actual: u64, wakeups: &mut Wakeups) {
        self.buckets.take(now, actual.saturating_sub(charged));
        self.buckets.put_back(charged.saturating_sub(actual), 0);
        self.rebalance(now, wakeups);
    }

    /// Moves to `plan`, or back to `default` without one.
    #[inline]
    pub(crate) fn follow(
        &mut self,
        now: Time,
        plan: Option<&Quota>,
        default: &Quota,
        wakeups: &mut Wakeups,
    ) {
        if plan.is_some() || self.on_plan {
            let quota = plan.unwrap_or(default);
            self.on_plan = plan.is_some();
            if self.is_idle(now) {
                // It could have been forgotten, and then it would start full.
                self.buckets = Buckets::full(quota);
            } else if !self.buckets.follows(quota) {
                self.keep_until = self.keep_until.max(now + self.buckets.refill_time());
                self.set_quota(now, quota, wakeups);
            }
        }
    }

    pub(crate) fn set_quota(&mut self, now: Time, quota: &Quota, wakeups: &mut Wakeups) {
        if !self.buckets.follows(quota) {
            self.buckets.set_quota(now, quota);
            self.retime(now, wakeups);
        }
    }

    pub(crate) fn pause(&mut self, now: Time, until: Time, wakeups: &mut Wakeups) {
        self.buckets.pause(until);
        self.retime(now, wakeups);
    }

    pub(crate) fn reset(&mut self, now: Time, wakeups: &mut Wakeups) {
        self.buckets.refill();
        (self.booked_until, self.keep_until) = (0, 0);
        self.retime(now, wakeups);
    }

    /// What a request on `plan` could take now. It changes nothing.
    pub(crate) fn available(
        &mut self,
        now: Time,
        plan: Option<&Quota>,
        wakeups: &mut Wakeups,
    ) -> u64 {
        let mut buckets = self.tail(now, wakeups).clone();
        plan.into_iter().for_each(|plan| buckets.set_quota(now, plan));
        buckets.available(now)
    }

    pub(crate) fn levels(&mut self, now: Time, cost: u64, wakeups: &mut Wakeups) -> Levels {
        self.tail(now, wakeups).levels(now, cost)
    }
}
