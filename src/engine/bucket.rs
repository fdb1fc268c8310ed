//! Token arithmetic, exact and in integers.
//!
//! A token is `period` units, and each nanosecond earns `count` units, so nothing is ever rounded.
//! A bucket's whole state is the number of units that will have been earned when it is full again.
//! Time only enters as a comparison with that mark, so the same span cannot be earned twice.

use std::time::Duration;

use smallvec::SmallVec;

use super::{END_OF_TIME, Miss, Time};
use crate::value::{Quota, Rate};

#[derive(Clone, Copy)]
pub(crate) struct Bucket {
    pub(crate) rate: Rate,
    pub(super) full_at: u128,
}

/// One bucket's state, as the `RateLimit` headers report it.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    pub(crate) rate: Rate,
    pub(crate) available: u64,
    pub(crate) until_full: Duration,
    /// Until the request's cost is there. `None` if it never will be.
    pub(crate) until_fits: Option<Duration>,
}

pub(crate) type Levels = SmallVec<[Level; 1]>;

impl Bucket {
    /// A bucket that, at time 0, is `units` short of full.
    #[inline]
    pub(crate) fn owing(rate: Rate, units: u128) -> Self {
        Self { rate, full_at: units }
    }

    /// A bucket that, at time 0, is `owed / unit` tokens short of full.
    #[cfg(feature = "redis")]
    pub(crate) fn short_by(rate: Rate, owed: u64, unit: u64) -> Self {
        Self { rate, full_at: u128::from(owed) * u128::from(rate.period) / u128::from(unit) }
    }

    #[inline]
    fn earned(&self, span: Time) -> u128 {
        u128::from(span) * u128::from(self.rate.count)
    }

    #[inline]
    fn units(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.rate.period)
    }

    /// Units short of full. More than the burst is debt.
    #[inline]
    pub(crate) fn owed(&self, now: Time) -> u128 {
        self.full_at.saturating_sub(self.earned(now))
    }

    /// When `mark` units will have been earned.
    fn time_of(&self, mark: u128) -> Option<Time> {
        let time = (self.rate.count > 0).then(|| mark.div_ceil(self.rate.count.into()))?;
        Time::try_from(time).ok().filter(|&time| time <= END_OF_TIME)
    }

    /// The first time from `now` on at which `cost` tokens are there.
    #[inline]
    fn due(&self, now: Time, cost: u64) -> Option<Time> {
        let spare = self.units(self.rate.burst.checked_sub(cost)?);
        if self.owed(now) <= spare { Some(now) } else { self.time_of(self.full_at - spare) }
    }

    #[inline]
    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        self.full_at = self.full_at.max(self.earned(at)).saturating_add(self.units(cost));
    }

    #[inline]
    pub(crate) fn is_full(&self, now: Time) -> bool {
        self.full_at <= self.earned(now)
    }

    #[inline]
    pub(crate) fn fits(&self, now: Time, cost: u64) -> bool {
        self.rate.burst.checked_sub(cost).is_some_and(|spare| self.owed(now) <= self.units(spare))
    }

    #[inline]
    pub(crate) fn try_take(&mut self, now: Time, cost: u64) -> Result<(), Miss> {
        if !self.fits(now, cost) {
            return Err(self.shortage(now, cost));
        }
        self.take(now, cost);
        Ok(())
    }

    /// The refusal of a cost that does not fit now, unless it never will.
    pub(crate) fn shortage(self, now: Time, cost: u64) -> Miss {
        self.due(now, cost).map_or(Miss::Undecided, |due| Miss::Short(due - now))
    }

    fn available(&self, now: Time) -> u64 {
        let balance = self.units(self.rate.burst).saturating_sub(self.owed(now));
        (balance / u128::from(self.rate.period)) as u64
    }

    #[inline]
    pub(crate) fn level(&self, now: Time, cost: u64) -> Level {
        let wait = |time: Time| Duration::from_nanos(time.saturating_sub(now));
        Level {
            rate: self.rate,
            available: self.available(now),
            until_full: wait(self.time_of(self.full_at).unwrap_or(END_OF_TIME)),
            until_fits: self.due(now, cost).map(wait),
        }
    }

    /// The mark at which the bucket holds one token at `time`.
    fn one_left_at(&self, time: Time) -> u128 {
        self.earned(time) + self.units(self.rate.burst.saturating_sub(1))
    }

    /// The same balance under another rate, capped at its burst.
    fn converted(&self, now: Time, rate: Rate) -> Self {
        let (old, new) = (u128::from(self.rate.period), u128::from(rate.period));
        let owed = self.owed(now);
        let owed =
            (owed / old).saturating_mul(new).saturating_add((owed % old * new).div_ceil(old));
        let mut bucket = Self { rate, full_at: 0 };
        let owed = owed
            .saturating_add(bucket.units(rate.burst))
            .saturating_sub(bucket.units(self.rate.burst));
        bucket.full_at = bucket.earned(now).saturating_add(owed);
        bucket
    }
}

/// The buckets of one quota, which are charged together. An unlimited quota has none.
#[derive(Clone)]
pub(crate) struct Buckets {
    each: SmallVec<[Bucket; 1]>,
    paused_until: Time,
}

impl Buckets {
    pub(crate) fn full(quota: &Quota) -> Self {
        let each = quota.rates().iter().map(|&rate| Bucket { rate, full_at: 0 }).collect();
        Self { each, paused_until: 0 }
    }

    /// The inverse of [`mark`](Self::mark).
    #[inline]
    pub(crate) fn from_mark(rate: Rate, full_at: u128) -> Self {
        Self { each: SmallVec::from_buf([Bucket { rate, full_at }]), paused_until: 0 }
    }

    /// The whole state in one number, if that is possible.
    #[inline]
    pub(crate) fn mark(&self, now: Time) -> Option<u128> {
        match self.each[..] {
            [only] if self.paused_until <= now => Some(only.full_at),
            _ => None,
        }
    }

    pub(crate) fn is_single(&self) -> bool {
        self.each.len() == 1
    }

    pub(crate) fn follows(&self, quota: &Quota) -> bool {
        self.each.iter().map(|bucket| &bucket.rate).eq(quota.rates())
    }

    pub(crate) fn can_ever_fit(&self, cost: u64) -> bool {
        self.each.iter().all(|bucket| cost <= bucket.rate.burst)
    }

    /// The first time from `now` on at which every bucket has `cost` tokens.
    #[inline]
    pub(crate) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        let start = now.max(self.paused_until);
        self.each.iter().try_fold(start, |due, bucket| Some(due.max(bucket.due(now, cost)?)))
    }

    /// The bucket, if there is just one and no pause.
    #[inline]
    pub(super) fn lone(&mut self, now: Time) -> Option<&mut Bucket> {
        let [only] = &mut self.each[..] else { return None };
        (self.paused_until <= now).then_some(only)
    }

    /// Takes tokens whether or not they are there.
    #[inline]
    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        self.each.iter_mut().for_each(|bucket| bucket.take(at, cost));
    }

    /// Takes tokens that have been awaited from `since` until `due`.
    pub(crate) fn take_when_due(&mut self, since: Time, due: Time, cost: u64) {
        // `due` was rounded up. Charging just before it keeps what the last nanosecond earned.
        self.take(due.saturating_sub(1).max(since), cost);
    }

    /// Puts back `cost` tokens, less what the rate earns in `forfeit`.
    pub(crate) fn put_back(&mut self, cost: u64, forfeit: Time) {
        for bucket in &mut self.each {
            let units = bucket.units(cost).saturating_sub(bucket.earned(forfeit));
            bucket.full_at = bucket.full_at.saturating_sub(units);
        }
    }

    pub(crate) fn refill(&mut self) {
        self.each.iter_mut().for_each(|bucket| bucket.full_at = 0);
        self.paused_until = 0;
    }

    /// How long the slowest bucket takes from empty to full.
    pub(crate) fn refill_time(&self) -> Time {
        let time = |bucket: &Bucket| bucket.time_of(bucket.units(bucket.rate.burst));
        self.each.iter().map(|bucket| time(bucket).unwrap_or(END_OF_TIME)).max().unwrap_or(0)
    }

    /// When the first bucket will be full.
    pub(crate) fn first_full(&self) -> Time {
        let times = self.each.iter().filter_map(|bucket| bucket.time_of(bucket.full_at));
        times.min().unwrap_or(END_OF_TIME)
    }

    pub(crate) fn available(&self, now: Time) -> u64 {
        if now < self.paused_until {
            return 0;
        }
        self.each.iter().map(|bucket| bucket.available(now)).min().unwrap_or(u64::MAX)
    }

    pub(crate) fn levels(&self, now: Time, cost: u64) -> Levels {
        self.each.iter().map(|bucket| bucket.level(now, cost)).collect()
    }

    #[inline]
    pub(crate) fn is_full(&self, now: Time) -> bool {
        self.paused_until <= now && self.each.iter().all(|bucket| bucket.is_full(now))
    }

    /// The share of its burst that the emptiest bucket lacks: 0 when full, over 1 in debt.
    /// It only ranks keys for eviction, so a float will do.
    #[inline]
    pub(crate) fn spent(&self, now: Time) -> f64 {
        let share = |bucket: &Bucket| match bucket.owed(now) {
            0 => 0.0,
            owed => owed as f64 / bucket.units(bucket.rate.burst.max(1)) as f64,
        };
        self.each.iter().map(share).fold(if now < self.paused_until { 1.0 } else { 0.0 }, f64::max)
    }

    /// Each new rate takes the balance of the old one with its period. The others pair up in
    /// order, and any that are left over start full.
    pub(crate) fn set_quota(&mut self, now: Time, quota: &Quota) {
        if now < self.paused_until {
            // A pause is stored as debt, which a slower rate would stretch.
            let until = self.paused_until;
            let paused =
                self.fastest().filter(|bucket| bucket.full_at == bucket.one_left_at(until));
            paused.into_iter().for_each(|bucket| bucket.full_at = 0);
        }
        let mut old = std::mem::take(&mut self.each);
        let mut heirs: SmallVec<[Option<Bucket>; Quota::MAX_RATES]> = SmallVec::new();
        for rate in quota.rates() {
            let same = old.iter().position(|bucket| bucket.rate.period == rate.period);
            heirs.push(same.map(|index| old.remove(index)));
        }
        let mut others = old.into_iter();
        for (&rate, heir) in quota.rates().iter().zip(heirs) {
            let heir = heir.or_else(|| others.next());
            self.each
                .push(heir.map_or(Bucket { rate, full_at: 0 }, |old| old.converted(now, rate)));
        }
        if now < self.paused_until {
            self.pause(self.paused_until);
        }
    }

    /// Grants nothing before `until`, and has just one token then, so that callers resume at the
    /// steady rate and not all at once.
    pub(crate) fn pause(&mut self, until: Time) {
        self.paused_until = self.paused_until.max(until);
        if let Some(bucket) = self.fastest() {
            bucket.full_at = bucket.full_at.max(bucket.one_left_at(until));
        }
    }

    fn fastest(&mut self) -> Option<&mut Bucket> {
        let refilling = self.each.iter_mut().filter(|bucket| bucket.rate.count > 0);
        refilling.max_by(|a, b| a.earned(b.rate.period).cmp(&b.earned(a.rate.period)))
    }
}
