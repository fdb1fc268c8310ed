//! A token bucket, in exact integer arithmetic.
//!
//! A token is `period` units, and each nanosecond earns `count` units, so nothing is ever rounded.
//! A bucket's whole state is its *mark*: the number of units that will have been earned when it is
//! full again. Time is only ever compared with the mark, so no span can be earned twice.

use crate::limit::usage::Level;
use crate::quota::value::{Part, Quota, Rate};
use crate::time::{Nanos, Time};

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
            mark: (u128::from(now.0) * u128::from(rate.count)).saturating_add(units),
        }
    }

    #[inline]
    pub(super) fn earned(&self, span: Nanos) -> u128 {
        u128::from(span) * u128::from(self.rate.count)
    }

    #[inline]
    fn earned_by(&self, time: Time) -> u128 {
        self.earned(time - Time::EPOCH)
    }

    #[inline]
    pub(super) fn units(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.rate.period)
    }

    /// How many units it is short of full. Anything beyond the burst is debt.
    #[inline]
    pub(crate) fn owed(&self, now: Time) -> u128 {
        self.mark.saturating_sub(self.earned_by(now))
    }

    /// How long it takes to earn `units`, if that ever happens.
    #[inline]
    pub(super) fn time_to_earn(&self, units: u128) -> Option<Nanos> {
        if units == 0 {
            return Some(Nanos::ZERO);
        }
        let span = (self.rate.count > 0).then(|| units.div_ceil(self.rate.count.into()))?;
        span.try_into()
            .map(Nanos)
            .ok()
            .filter(|&span| span <= Nanos::FOREVER)
    }

    pub(crate) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        let spare = self.units(self.rate.burst.checked_sub(cost)?);
        // Dividing what is owed, and not the mark, usually keeps the division in 64 bits.
        let wait = self.time_to_earn(self.owed(now).saturating_sub(spare))?;
        Some(now + wait).filter(|&time| time <= Time::END)
    }

    #[inline]
    pub(crate) fn until_full(&self, now: Time) -> Option<Nanos> {
        self.time_to_earn(self.owed(now))
    }

    #[inline]
    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        self.mark = self
            .mark
            .max(self.earned_by(at))
            .saturating_add(self.units(cost));
    }

    /// [`take`](Self::take), for a quota of this one bucket. Returns what a receipt says of it.
    #[inline]
    pub(crate) fn take_alone(&mut self, at: Time, cost: u64) -> [Nanos; Quota::MAX_PARTS] {
        let mut until_full = [Nanos::ZERO; Quota::MAX_PARTS];
        until_full[0] = self.until_full(at).unwrap_or(Nanos::FOREVER);
        self.take(at, cost);
        until_full
    }

    /// Puts back `cost` tokens, less what the rate earns in `forfeit`.
    pub(super) fn put_back(&mut self, cost: u64, forfeit: Nanos) {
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

    pub(super) fn available(&self, now: Time) -> u64 {
        let balance = self.units(self.rate.burst).saturating_sub(self.owed(now));
        (balance / u128::from(self.rate.period)) as u64
    }

    /// The tokens that it is short of full, rounded up.
    pub(super) fn used(&self, now: Time) -> u64 {
        let tokens = self.owed(now).div_ceil(self.rate.period.into());
        tokens.try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn level(&self, now: Time, cost: u64) -> Level {
        Level {
            part: Part::Bucket(self.rate),
            period: self.rate.period,
            used: self.used(now),
            available: self.available(now),
            until_full: self.until_full(now).map(Into::into),
            until_fits: self.due(now, cost).map(|time| now.until(time)),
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
        self.earned_by(time) + self.units(self.rate.burst.saturating_sub(1))
    }

    /// The same balance under another rate, capped at that rate's burst.
    pub(super) fn converted(&self, now: Time, rate: Rate) -> Self {
        let old = u128::from(self.rate.period);
        let new = u128::from(rate.period);
        let owed = self.owed(now);
        let owed = (owed / old)
            .saturating_mul(new)
            .saturating_add((owed % old * new).div_ceil(old))
            .saturating_add(u128::from(rate.burst) * new)
            .saturating_sub(u128::from(self.rate.burst) * new);
        Self::owing(rate, now, owed)
    }
}
