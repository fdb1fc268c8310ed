//! A token bucket, in exact integer arithmetic.
//!
//! A token is `period` units, and each nanosecond earns `count` units, so nothing is ever rounded.
//! A bucket's whole state is its *mark*: the number of units that will have been earned when it is
//! full again. Time is only ever compared with the mark, so no span can be earned twice.

use super::access::{Level, between};
use crate::limit::decision::Miss;
use crate::quota::value::{Part, Rate};
use crate::time::{END_OF_TIME, Time};

/// It is packed because a `u128` would otherwise add padding to the state of every key.
#[derive(Clone, Copy)]
#[repr(Rust, packed(8))]
pub(crate) struct Bucket {
    pub(crate) rate: Rate,
    pub(super) mark: u128,
}

impl Bucket {
    /// A bucket that is `units` short of full at time `now`.
    #[inline]
    pub(crate) fn owing(rate: Rate, now: Time, units: u128) -> Self {
        Self {
            rate,
            mark: (u128::from(now) * u128::from(rate.count)).saturating_add(units),
        }
    }

    #[inline]
    pub(super) fn earned(&self, span: Time) -> u128 {
        u128::from(span) * u128::from(self.rate.count)
    }

    #[inline]
    pub(super) fn units(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.rate.period)
    }

    /// How many units it is short of full. Anything beyond the burst is debt.
    #[inline]
    pub(crate) fn owed(&self, now: Time) -> u128 {
        self.mark.saturating_sub(self.earned(now))
    }

    /// How long it takes to earn `units`, if that ever happens.
    pub(super) fn time_to_earn(&self, units: u128) -> Option<Time> {
        if units == 0 {
            return Some(0);
        }
        let time = (self.rate.count > 0).then(|| units.div_ceil(self.rate.count.into()))?;
        Time::try_from(time)
            .ok()
            .filter(|&time| time <= END_OF_TIME)
    }

    /// The first time from `now` on at which the bucket is short of at most `units`.
    fn time_when_owing(&self, now: Time, units: u128) -> Option<Time> {
        // Dividing what is owed, and not the mark, usually keeps the division in 64 bits.
        let wait = self.time_to_earn(self.owed(now).saturating_sub(units))?;
        Some(now + wait).filter(|&time| time <= END_OF_TIME)
    }

    /// The first time from `now` on at which `cost` tokens are available.
    pub(super) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        self.time_when_owing(now, self.units(self.rate.burst.checked_sub(cost)?))
    }

    pub(super) fn full_at(&self, now: Time) -> Option<Time> {
        self.time_when_owing(now, 0)
    }

    /// Takes tokens whether or not they are available.
    #[inline]
    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        self.mark = self
            .mark
            .max(self.earned(at))
            .saturating_add(self.units(cost));
    }

    /// Puts back `cost` tokens, less what the rate earns in `forfeit`.
    pub(super) fn put_back(&mut self, cost: u64, forfeit: Time) {
        self.mark = self
            .mark
            .saturating_sub(self.units(cost).saturating_sub(self.earned(forfeit)));
    }

    #[inline]
    pub(crate) fn is_full(&self, now: Time) -> bool {
        self.owed(now) == 0
    }

    #[inline]
    pub(crate) fn fits(&self, now: Time, cost: u64) -> bool {
        self.rate
            .burst
            .checked_sub(cost)
            .is_some_and(|spare| self.owed(now) <= self.units(spare))
    }

    #[inline]
    pub(crate) fn try_take(&mut self, now: Time, cost: u64) -> Result<(), Miss> {
        if !self.fits(now, cost) {
            return Err(self.miss(now, cost));
        }
        self.take(now, cost);
        Ok(())
    }

    /// The answer of a fast path for a cost that does not fit now.
    pub(crate) fn miss(self, now: Time, cost: u64) -> Miss {
        self.due(now, cost)
            .map_or(Miss::Undecided, |due| Miss::Short(due - now))
    }

    pub(super) fn available(&self, now: Time) -> u64 {
        let balance = self.units(self.rate.burst).saturating_sub(self.owed(now));
        (balance / u128::from(self.rate.period)) as u64
    }

    pub(crate) fn level(&self, now: Time, cost: u64) -> Level {
        Level {
            part: Part::Bucket(self.rate),
            period: self.rate.period,
            available: self.available(now),
            until_full: self.full_at(now).map(|time| between(now, time)),
            until_fits: self.due(now, cost).map(|time| between(now, time)),
        }
    }

    /// The share of its burst that is missing. It is above 1 in debt.
    pub(super) fn spent(&self, now: Time) -> f64 {
        match self.owed(now) {
            0 => 0.0,
            owed => owed as f64 / self.units(self.rate.burst.max(1)) as f64,
        }
    }

    /// The mark with which the bucket holds exactly one token at `time`.
    pub(super) fn mark_with_one_left_at(&self, time: Time) -> u128 {
        self.earned(time) + self.units(self.rate.burst.saturating_sub(1))
    }

    /// The same balance under another rate, capped at that rate's burst.
    pub(super) fn converted(&self, now: Time, rate: Rate) -> Self {
        let (old, new) = (u128::from(self.rate.period), u128::from(rate.period));
        let owed = self.owed(now);
        let owed = (owed / old)
            .saturating_mul(new)
            .saturating_add((owed % old * new).div_ceil(old))
            .saturating_add(u128::from(rate.burst) * new)
            .saturating_sub(u128::from(self.rate.burst) * new);
        Self::owing(rate, now, owed)
    }
}
