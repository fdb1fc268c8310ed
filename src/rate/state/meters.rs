//! The meters of one quota, which are always charged together.

use smallvec::SmallVec;

use super::bucket::Bucket;
use super::meter::Meter;
use super::provider::Provider;
use crate::limit::grant::Kinds;
use crate::limit::interface::Refund;
use crate::limit::usage::Levels;
use crate::quota::value::{Part, Quota, Span};
use crate::time::{Nanos, Time};

/// A meter for each part of a quota, in the quota's order. An unlimited quota has none.
#[derive(Clone)]
pub(crate) struct Meters {
    /// Those of the present quota, then the parked ones, then the dormant ones. See [`super::plans`].
    pub(crate) all: SmallVec<[Meter; 1]>,
    pub(super) present: u8,
    pub(super) parked: u8,
    /// The quota came with a request, so a change of the default quota leaves it alone.
    pub(super) on_plan: bool,
    pub(super) paused_until: Time,
}

impl FromIterator<Meter> for Meters {
    fn from_iter<I: IntoIterator<Item = Meter>>(meters: I) -> Self {
        Self::new(meters.into_iter().collect())
    }
}

impl Meters {
    fn new(all: SmallVec<[Meter; 1]>) -> Self {
        Self {
            present: all.len() as u8,
            all,
            parked: 0,
            on_plan: false,
            paused_until: Time::EPOCH,
        }
    }

    pub(crate) fn full(quota: &Quota) -> Self {
        quota.parts().iter().copied().map(Meter::new).collect()
    }

    pub(super) fn of_bucket(bucket: Bucket) -> Self {
        Self::new(SmallVec::from_buf([Meter::Bucket(bucket)]))
    }

    pub(crate) fn only_bucket(&self, now: Time) -> Option<&Bucket> {
        let [Meter::Bucket(only)] = &self.all[..] else {
            return None;
        };
        (self.paused_until <= now && self.present == 1).then_some(only)
    }

    pub(super) fn is_one_bucket(&self) -> bool {
        self.only_bucket(Time::END).is_some()
    }

    #[inline]
    fn present(&self) -> &[Meter] {
        &self.all[..self.present.into()]
    }

    #[inline]
    pub(crate) fn present_mut(&mut self) -> &mut [Meter] {
        &mut self.all[..self.present.into()]
    }

    #[inline]
    pub(super) fn first_dormant(&self) -> usize {
        (self.present + self.parked).into()
    }

    pub(super) fn kinds(&self) -> Kinds {
        Meter::kinds(self.present())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Meter> {
        self.present().iter()
    }

    fn parts(&self) -> impl Iterator<Item = Part> {
        self.iter().filter_map(Meter::part)
    }

    pub(crate) fn quota(&self) -> Quota {
        self.parts()
            .map(Quota::of)
            .fold(Quota::UNLIMITED, Quota::and)
    }

    pub(crate) fn follows(&self, quota: &Quota) -> bool {
        self.parts().eq(quota.parts().iter().copied())
    }

    pub(super) fn can_ever_fit(&self, cost: u64) -> bool {
        self.parts().all(|part| cost <= part.capacity())
    }

    /// The first time from `now` on at which every meter has `cost` tokens.
    pub(crate) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        let start = now.max(self.paused_until);
        self.iter()
            .try_fold(start, |due, meter| Some(due.max(meter.due(now, cost)?)))
    }

    /// Lets the windows forget what no longer counts. No later call may ask about an earlier time.
    pub(crate) fn expire(&mut self, now: Time) {
        for meter in &mut self.all {
            if let Meter::Window(window) = meter {
                window.expire(now);
            }
        }
        self.drop_empty_dormant(now);
    }

    /// Notes the serial of the charge that follows, so that an empty window refunds no older one.
    pub(super) fn begin(&mut self, serial: u64) {
        for meter in &mut self.all {
            if let Meter::Window(window) = meter {
                window.begin(serial);
            }
        }
    }

    /// Takes tokens whether or not they are available.
    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        self.present_mut()
            .iter_mut()
            .for_each(|meter| meter.take(at, cost));
        self.take_from_dormant(at, cost);
    }

    fn take_from_dormant(&mut self, at: Time, cost: u64) {
        let first = self.first_dormant();
        if first < self.all.len() && self.kinds().windows {
            self.all[first..]
                .iter_mut()
                .for_each(|window| window.take(at, cost));
        }
    }

    /// Takes tokens as of a time that has passed, where they would still count.
    pub(super) fn take_late(&mut self, now: Time, at: Time, cost: u64) {
        self.expire(now);
        let kinds = self.kinds();
        for meter in self.all.iter_mut().filter(|meter| meter.is_of(kinds)) {
            match meter {
                Meter::Window(window) if !window.reaches_back_to(at, now) => {}
                meter => meter.take(at, cost),
            }
        }
    }

    /// Takes tokens that have been awaited from `since` until `due`.
    pub(super) fn take_when_due(&mut self, since: Time, due: Time, cost: u64) {
        for meter in self.present_mut() {
            let just_before = (due - Nanos(1)).max(since);
            match meter {
                // This bucket rounded `due` up. An earlier charge keeps what that nanosecond earned.
                Meter::Bucket(bucket) if !bucket.fits(just_before, cost) => {
                    bucket.take(just_before, cost);
                }
                other => other.take(due, cost),
            }
        }
        self.take_from_dormant(due, cost);
    }

    /// Moves a copy of the meters on to the time when a waiter will have been served.
    pub(super) fn project(&mut self, since: Time, due: Time, cost: u64) {
        self.expire(due);
        self.take_when_due(since, due, cost);
        self.paused_until = self.paused_until.max(due);
    }

    pub(crate) fn until_full(&self, now: Time) -> [Nanos; Quota::MAX_PARTS] {
        std::array::from_fn(|index| match self.present().get(index) {
            Some(Meter::Bucket(bucket)) => bucket.until_full(now).unwrap_or(Nanos::FOREVER),
            _ => Nanos::ZERO,
        })
    }

    /// Returns tokens to the meters of these kinds. Each bucket gets that much less as it earns in the
    /// time that `forfeit` gives, or nothing.
    pub(crate) fn put_back(
        &mut self,
        now: Time,
        kinds: Kinds,
        refund: &Refund,
        forfeit: impl Fn(usize, &Bucket) -> Option<Nanos>,
    ) {
        for (index, meter) in self.all.iter_mut().enumerate() {
            match meter {
                _ if !meter.is_of(kinds) => {}
                Meter::Bucket(bucket) => {
                    if let Some(forfeit) = forfeit(index, bucket) {
                        bucket.put_back(refund.tokens, forfeit);
                    }
                }
                Meter::Window(window) => window.put_back(now, refund),
                Meter::Provider(_) => {}
            }
        }
        self.renew_pause(now);
    }

    /// A refund stops at a full meter.
    pub(crate) fn refund(&mut self, now: Time, kinds: Kinds, refund: &Refund) {
        self.put_back(now, kinds, refund, |_, _| Some(Nanos::ZERO));
    }

    /// Charges the meters of these kinds, whichever quota they belong to.
    pub(crate) fn take_from(&mut self, kinds: Kinds, at: Time, cost: u64) {
        for meter in &mut self.all {
            match meter {
                Meter::Provider(provider) => provider.charge_more(at, cost),
                meter if meter.is_of(kinds) => meter.take(at, cost),
                _ => {}
            }
        }
    }

    pub(super) fn refill(&mut self) {
        self.forget_provider();
        self.paused_until = Time::EPOCH;
        self.all.truncate(self.present.into());
        self.parked = 0;
        for meter in self.present_mut() {
            match meter {
                Meter::Bucket(bucket) => bucket.mark = 0,
                Meter::Window(window) => window.clear(),
                Meter::Provider(_) => {}
            }
        }
    }

    /// Makes `used` the count of the longest quota. A shorter one cannot have used more, but may have used less.
    pub(super) fn set_used(&mut self, now: Time, used: u64, serial: u64) {
        let period = |meter: &Meter| meter.part().map(|part| part.usual_period());
        let longest = self.iter().map(period).max().flatten();
        for meter in self.present_mut() {
            let is_longest = period(meter) == longest;
            match meter {
                Meter::Bucket(bucket) if is_longest || bucket.used(now) > used => {
                    *bucket = Bucket::owing(bucket.rate, now, bucket.units(used));
                }
                Meter::Window(window) if is_longest || window.used(now) > used => {
                    window.set_used(now, used, serial);
                }
                _ => {}
            }
        }
        self.renew_pause(now);
    }

    /// How long the slowest bucket takes from empty to full.
    pub(super) fn refill_time(&self) -> Nanos {
        let time = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => bucket.time_to_earn(bucket.units(bucket.rate.burst)),
            _ => Some(Nanos::ZERO),
        };
        let times = self
            .all
            .iter()
            .map(|meter| time(meter).unwrap_or(Nanos::FOREVER));
        times.max().unwrap_or_default()
    }

    /// When nothing will be used any more.
    pub(super) fn full_at(&self, now: Time) -> Time {
        let time = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => now + bucket.until_full(now).unwrap_or(Nanos::FOREVER),
            Meter::Window(window) => window.last_expiry(now).unwrap_or(now),
            Meter::Provider(_) => now,
        };
        self.all.iter().map(time).fold(now, Time::max)
    }

    pub(super) fn most_used(&self, now: Time) -> u64 {
        let levels = self.levels(now, 0);
        let used = levels
            .iter()
            .map(|level| level.part.capacity() - level.available);
        used.max().unwrap_or(0)
    }

    /// A time at which all that is used could be charged again, without ending any sooner.
    pub(super) fn last_charge(&self, now: Time) -> Time {
        let time = |meter: &Meter| match meter {
            Meter::Window(window) => match window.rule.span {
                Span::Sliding(period) => window.last_expiry(now).unwrap_or_default() - period,
                Span::Calendar(_) => now,
            },
            _ => now,
        };
        self.iter().map(time).max().unwrap_or(now)
    }

    pub(crate) fn available(&self, now: Time) -> u64 {
        if now < self.paused_until {
            return 0;
        }
        let available = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => bucket.available(now),
            Meter::Window(window) => window.available(now),
            Meter::Provider(provider) => provider.available(now),
        };
        self.iter().map(available).min().unwrap_or(u64::MAX)
    }

    pub(crate) fn levels(&self, now: Time, cost: u64) -> Levels {
        let level = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => Some(bucket.level(now, cost)),
            Meter::Window(window) => Some(window.level(now, cost)),
            Meter::Provider(_) => None,
        };
        self.iter().filter_map(level).collect()
    }

    /// Whether nothing of the quota is used.
    pub(crate) fn is_full(&self, now: Time) -> bool {
        self.paused_until <= now && self.all.iter().all(|meter| meter.is_full(now))
    }

    /// The used share of the emptiest meter. It only ranks keys for eviction, so a float will do.
    pub(crate) fn spent(&self, now: Time) -> f64 {
        let spent = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => bucket.spent(now),
            Meter::Window(window) => window.spent(now),
            Meter::Provider(_) => 1.0,
        };
        let least = if now < self.paused_until { 1.0 } else { 0.0 };
        self.all.iter().map(spent).fold(least, f64::max)
    }

    /// A pause is stored as debt, and a slower rate would stretch it.
    pub(super) fn lift_pause_from_bucket(&mut self, now: Time) {
        let paused_until = self.paused_until;
        if now < paused_until
            && let Some(bucket) = self.fastest_bucket()
            && { bucket.mark } == bucket.mark_with_one_left_at(paused_until)
        {
            bucket.mark = 0;
        }
    }

    /// Applies a pause that has yet to end to the buckets as they are now.
    pub(super) fn renew_pause(&mut self, now: Time) {
        if now < self.paused_until {
            self.pause(self.paused_until);
        }
    }

    pub(crate) fn paused_until(&self) -> Time {
        self.paused_until
    }

    /// Grants nothing before `until`. The fastest bucket then holds just one token, so that callers
    /// resume at the steady rate and not all at once.
    pub(crate) fn pause(&mut self, until: Time) {
        self.paused_until = self.paused_until.max(until);
        if let Some(bucket) = self.fastest_bucket() {
            bucket.mark = bucket.mark.max(bucket.mark_with_one_left_at(until));
        }
    }

    fn fastest_bucket(&mut self) -> Option<&mut Bucket> {
        let meters = self.present_mut().iter_mut();
        let refilling = meters.filter_map(|meter| match meter {
            Meter::Bucket(bucket) if bucket.rate.count > 0 => Some(bucket),
            _ => None,
        });
        refilling.max_by(|a, b| a.earned(b.rate.period).cmp(&b.earned(a.rate.period)))
    }

    #[inline]
    pub(super) fn provider(&self) -> Option<&Provider> {
        match self.present().last() {
            Some(Meter::Provider(provider)) => Some(provider),
            _ => None,
        }
    }

    pub(super) fn provider_or_insert(&mut self) -> &mut Provider {
        if self.provider().is_none() {
            self.all
                .insert(self.present.into(), Meter::Provider(Box::default()));
            self.present += 1;
        }
        match self.present_mut().last_mut() {
            Some(Meter::Provider(provider)) => provider,
            _ => unreachable!("it comes last"),
        }
    }

    pub(super) fn forget_provider(&mut self) {
        if self.provider().is_some() {
            self.present -= 1;
            self.all.remove(self.present.into());
        }
    }
}
