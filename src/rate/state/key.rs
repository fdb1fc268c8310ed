//! All that a rate limit knows about one key.
//!
//! A caller runs [`KeyState::serve`] first, and then the operation that it came for.

use super::access::Access;
use super::bucket::Bucket;
use super::meters::Meters;
use super::pace::{PaceFinder, ProviderAnswer};
use super::provider::Provider;
use super::shortage::Shortage;
use super::wait_queue::{Standing, WaitQueue};
use crate::limit::grant::{ChargedAt, Kinds, Receipt};
use crate::limit::interface::Refund;
use crate::limit::usage::{Levels, hold_back};
use crate::quota::value::Quota;
use crate::time::{Nanos, Time};

pub(crate) struct KeyState {
    pub(crate) meters: Meters,
    pub(super) queue: Option<Box<WaitQueue>>,
    pub(super) extras: Option<Box<Extras>>,
}

/// What few keys need.
#[derive(Default)]
pub(super) struct Extras {
    /// After a plan changes, a key counts as new only once its old bucket would have refilled, which
    /// is at this time. Otherwise switching plans would give free tokens.
    pub(super) keep_until: Time,
    /// The serial of the last reset.
    reset: u64,
    /// Until when the charges that it wiped would have counted.
    wiped_until: Time,
    /// The quota again, charged only by requests that have ended, because those in flight may yet be refunded.
    pub(super) kept: Option<Meters>,
    pub(super) locked_until: Time,
    /// The time of the latest booking that has been charged. Each one moves it, if only by 1 ns.
    booked_until: Time,
}

impl Extras {
    fn is_idle(&self, now: Time) -> bool {
        self.keep_until <= now
            && self.booked_until <= now
            && self.locked_until <= now
            && self.wiped_until <= now
            && self.kept.as_ref().is_none_or(|kept| kept.is_full(now))
    }
}

/// A [`Receipt`] for a fixed time, with its id in the queue if it stands behind waiters.
pub(crate) struct Booking {
    pub(crate) receipt: Receipt,
    queued_as: Option<usize>,
    /// The key's latest booking before this one.
    previous: Time,
}

impl KeyState {
    pub(crate) fn new(mut meters: Meters, on_plan: bool) -> Self {
        meters.on_plan = on_plan;
        Self {
            meters,
            queue: None,
            extras: None,
        }
    }

    /// Whether it is no different from a key that has never been seen.
    pub(crate) fn is_idle(&self, now: Time) -> bool {
        self.queue.is_none()
            && self.meters.is_full(now)
            && self
                .meters
                .provider()
                .is_none_or(|provider| provider.is_idle(now))
            && self
                .extras
                .as_ref()
                .is_none_or(|extras| extras.is_idle(now))
    }

    /// Whether it has used nothing, so that it makes no difference which plan it was on.
    pub(crate) fn is_unused(&self, now: Time) -> bool {
        self.queue.is_none() && !self.remembers_buckets(now) && self.meters.is_full(now)
    }

    /// The bucket, if the key's whole state is one bucket on the default quota.
    pub(crate) fn bare_bucket(&self, now: Time) -> Option<&Bucket> {
        let has_more = self.queue.is_some() || self.extras.is_some() || self.meters.on_plan;
        self.meters.only_bucket(now).filter(|_| !has_more)
    }

    /// Brings the state up to date.
    pub(crate) fn serve(&mut self, access: &mut Access<'_>) {
        if self.queue.is_some() {
            self.serve_queue(access);
        }
        self.meters.expire(access.now);
        self.extras.take_if(|extras| extras.is_idle(access.now));
        if self
            .meters
            .provider()
            .is_some_and(|provider| provider.is_idle(access.now))
        {
            self.meters.forget_provider();
        }
    }

    pub(crate) fn was_reset_since(&self, charge: &ChargedAt) -> bool {
        self.extras
            .as_ref()
            .is_some_and(|extras| charge.is_before(extras.reset))
    }

    /// When a newcomer's tokens would come, if that is by `deadline`. It charges nothing.
    pub(crate) fn due(
        &mut self,
        access: &mut Access<'_>,
        cost: u64,
        deadline: Time,
    ) -> Result<Time, Shortage> {
        let now = access.now;
        let due = Shortage::check(self.behind_waiters(access), now, cost, Time::END)?;
        let due = due.max(self.first_due().unwrap_or(now));
        match self.locked_until(now) {
            Some(end) => Err(Shortage::LockedUntil(end.max(due))),
            None if due > deadline => Err(Shortage::TooLate(Some(due))),
            None => Ok(due),
        }
    }

    /// Takes tokens that were awaited from `since` and are due `at` that time.
    pub(crate) fn take_with_receipt(
        &mut self,
        access: &mut Access<'_>,
        (since, at): (Time, Time),
        cost: u64,
    ) -> Receipt {
        let until_full = self.meters.until_full(at);
        let mut receipt = access
            .refunds
            .issue(at, self.meters.kinds(), cost, until_full);
        self.meters.begin(receipt.at.serial);
        receipt.booked_until = self.booked_until();
        self.meters.take_when_due(since, at, cost);
        receipt
    }

    /// Books tokens for the time that [`due`](Self::due) has just promised.
    pub(crate) fn book(&mut self, access: &mut Access<'_>, cost: u64, due: Time) -> Booking {
        if self.waiters() > 0 {
            let mut receipt =
                access
                    .refunds
                    .issue(due, self.meters.kinds(), cost, Default::default());
            receipt.booked_until = due;
            let queued_as = Some(self.push(access.now, cost, due, Standing::Booked));
            return Booking {
                receipt,
                queued_as,
                previous: due,
            };
        }
        let previous = self.booked_until();
        Booking {
            receipt: self.take_ahead(access, cost, due),
            queued_as: None,
            previous,
        }
    }

    /// Takes tokens for a time that may be still to come, ahead of any waiter.
    fn take_ahead(&mut self, access: &mut Access<'_>, cost: u64, due: Time) -> Receipt {
        let mut receipt = self.take_with_receipt(access, (access.now, due), cost);
        if due > access.now {
            receipt.booked_until = self.note_booking(due);
        }
        receipt
    }

    pub(super) fn note_booking(&mut self, due: Time) -> Time {
        let latest = &mut self.extras.get_or_insert_default().booked_until;
        *latest = due.max(*latest + Nanos(1));
        *latest
    }

    fn booked_until(&self) -> Time {
        self.extras
            .as_ref()
            .map_or(Time::EPOCH, |extras| extras.booked_until)
    }

    pub(crate) fn cancel(&mut self, access: &mut Access<'_>, booking: &Booking) {
        if let Some(id) = booking.queued_as
            && self.is_booked_in_queue(id, &booking.receipt)
        {
            self.leave(access, id);
        } else {
            self.undo(access, &booking.receipt, booking.previous);
            self.rebalance(access);
        }
    }

    /// Undoes a grant. Later bookings keep their times, so the tokens that they need stay spent.
    pub(crate) fn give_back(&mut self, access: &mut Access<'_>, receipt: &Receipt) {
        self.undo(access, receipt, receipt.booked_until);
        self.rebalance(access);
    }

    fn undo(&mut self, access: &mut Access<'_>, receipt: &Receipt, previous_booking: Time) {
        let now = access.now;
        if self.was_reset_since(&receipt.at) {
            return;
        }
        let history = access.refunds.since(access.key, receipt);
        let needed_by_bookings = match &mut self.extras {
            Some(extras) if extras.booked_until == receipt.booked_until => {
                extras.booked_until = previous_booking;
                Nanos::ZERO
            }
            _ => self.booked_until() - receipt.at.local.max(now),
        };
        let forfeit = |index, bucket: &Bucket| {
            Some(history.overflow(receipt, now, index, bucket)? + needed_by_bookings)
        };
        let refund = Refund::whole(receipt.at, receipt.cost);
        self.meters
            .put_back(now, receipt.at.kinds, &refund, forfeit);
        if self.meters.provider().is_some() {
            self.meters
                .provider_or_insert()
                .undo(receipt.at.local, receipt.cost);
        }
        access.refunds.record_undo(access.key, receipt);
    }

    /// Moves an old grant to the first time at which it fits, ahead of those who wait.
    pub(crate) fn renew(
        &mut self,
        access: &mut Access<'_>,
        receipt: &Receipt,
        deadline: Time,
    ) -> Result<Receipt, Shortage> {
        let now = access.now;
        self.undo(access, receipt, receipt.booked_until);
        let due = match self.locked_until(now) {
            Some(end) => Err(Shortage::LockedUntil(end)),
            None => Shortage::check(&self.meters, now, receipt.cost, deadline),
        };
        let renewed = due.map(|due| self.take_ahead(access, receipt.cost, due));
        self.rebalance(access);
        renewed
    }

    /// Makes a further `charge` for a request on `plan`. This can leave a debt.
    pub(crate) fn charge_more(
        &mut self,
        access: &mut Access<'_>,
        charge: ChargedAt,
        tokens: u64,
        plan: Option<&Quota>,
    ) {
        if let Some(plan) = plan {
            self.meters.park_missing(plan, charge.kinds);
        }
        self.meters.begin(charge.serial);
        self.meters.take_from(charge.kinds, access.now, tokens);
        self.rebalance(access);
    }

    pub(crate) fn refund(
        &mut self,
        access: &mut Access<'_>,
        refunds: &[Refund],
        plan: Option<&Quota>,
    ) {
        for refund in refunds {
            if refund.at.is_some_and(|at| self.was_reset_since(&at)) {
                continue;
            }
            self.meters
                .refund(access.now, Kinds::of_charge(refund.at, plan), refund);
            access.refunds.record_refund(access.key, 0, refund.tokens);
        }
        self.rebalance(access);
    }

    /// Learns from a provider's answer how fast it may be called.
    pub(crate) fn learn(&mut self, access: &mut Access<'_>, answer: ProviderAnswer) {
        if !answer.refused && self.meters.provider().is_none() {
            return;
        }
        let ceiling = PaceFinder::ceiling(&self.meters.quota());
        let (now, paused_until) = (access.now, self.meters.paused_until());
        self.update_provider(access, |provider| {
            provider.learn(now, answer, paused_until, ceiling)
        });
    }

    pub(crate) fn update_provider(
        &mut self,
        access: &mut Access<'_>,
        f: impl FnOnce(&mut Provider),
    ) {
        f(self.meters.provider_or_insert());
        self.rebalance(access);
    }

    pub(crate) fn pause(&mut self, access: &mut Access<'_>, until: Time) {
        if until > self.meters.paused_until().max(access.now) {
            self.meters.pause(until);
            self.retime(access);
        }
    }

    pub(crate) fn reset(&mut self, access: &mut Access<'_>) {
        self.overwrite(access, |meters, _| meters.refill());
    }

    pub(crate) fn set_used(&mut self, access: &mut Access<'_>, used: u64) {
        let now = access.now;
        self.overwrite(access, |meters, serial| meters.set_used(now, used, serial));
    }

    /// Lets `change` replace the counts, under a new serial. A lock-out ends, and no earlier charge is refunded.
    fn overwrite(&mut self, access: &mut Access<'_>, change: impl FnOnce(&mut Meters, u64)) {
        let earlier = self.extras.take().unwrap_or_default();
        let serial = access.refunds.next_serial();
        let was_full_at = self.meters.full_at(access.now);
        change(&mut self.meters, serial);
        let until = was_full_at
            .max(self.meters.full_at(access.now))
            .max(earlier.locked_until)
            .max(earlier.wiped_until);
        if until > access.now {
            let extras = self.extras.get_or_insert_default();
            extras.reset = serial;
            extras.wiped_until = until;
        }
        self.retime(access);
    }

    /// How many tokens a request on `plan` could take now.
    pub(crate) fn available(&mut self, access: &mut Access<'_>, plan: Option<&Quota>) -> u64 {
        match self.locked_until(access.now) {
            Some(_) => 0,
            None => self.preview(access, plan).available(access.now),
        }
    }

    pub(crate) fn levels(
        &mut self,
        access: &mut Access<'_>,
        plan: Option<&Quota>,
        cost: u64,
    ) -> Levels {
        let now = access.now;
        let mut levels = match plan.filter(|plan| !self.meters.follows(plan)) {
            Some(_) => self.preview(access, plan).levels(now, cost),
            None => self.behind_waiters(access).levels(now, cost),
        };
        // Those are the levels once the waiters have been served, perhaps in a later window.
        if self.waiters() > 0 {
            let present = self.under_plan(self.meters.clone(), now, plan);
            for (level, present) in levels.iter_mut().zip(present.levels(now, cost)) {
                level.used = present.used;
                level.available = level.available.min(present.available);
            }
        }
        let locked_until = self.locked_until(now).unwrap_or(now);
        let closed_until = locked_until.max(self.meters.paused_until());
        hold_back(&mut levels, now.until(closed_until));
        levels
    }
}
