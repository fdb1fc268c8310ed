//! The meters of one quota, which are always charged together.

use smallvec::SmallVec;

use super::bucket::Bucket;
use super::pace::{Pace, Spacing};
use super::window::Window;
use crate::limit::usage::Levels;
use crate::quota::value::{Part, Quota};
use crate::time::{Nanos, Time};

/// What a key has used of one part of its quota.
#[derive(Clone)]
pub(crate) enum Meter {
    Bucket(Bucket),
    Window(Window),
    /// This one is no part of the quota. It holds a client to the rate that a provider accepts.
    Pace(Pace),
}

impl Meter {
    pub(crate) fn new(part: Part) -> Self {
        match part {
            Part::Bucket(rate) => Self::Bucket(Bucket { rate, mark: 0 }),
            Part::Window(rule) => Self::Window(Window::new(rule)),
        }
    }

    fn part(&self) -> Option<Part> {
        match self {
            Self::Bucket(bucket) => Some(Part::Bucket(bucket.rate)),
            Self::Window(window) => Some(Part::Window(window.rule)),
            Self::Pace(_) => None,
        }
    }

    fn due(&self, now: Time, cost: u64) -> Option<Time> {
        match self {
            Self::Bucket(bucket) => bucket.due(now, cost),
            Self::Window(window) => window.due(now, cost),
            Self::Pace(pace) => Some(pace.due(now)),
        }
    }

    fn take(&mut self, at: Time, cost: u64) {
        match self {
            Self::Bucket(bucket) => bucket.take(at, cost),
            Self::Window(window) => window.take(at, cost),
            Self::Pace(pace) => pace.take(at, cost),
        }
    }

    /// Whether a new `part` should take this meter over before any other.
    fn has_period_of(&self, part: Part) -> bool {
        match (self, part) {
            (Self::Bucket(bucket), Part::Bucket(rate)) => bucket.rate.period == rate.period,
            (Self::Window(window), Part::Window(rule)) => window.has_span_of(rule),
            _ => false,
        }
    }

    /// The same balance or use under `part`, if both are buckets or both are windows.
    fn converted(&self, now: Time, part: Part) -> Option<Self> {
        match (self, part) {
            (Self::Bucket(old), Part::Bucket(rate)) => Some(Self::Bucket(old.converted(now, rate))),
            (Self::Window(old), Part::Window(rule)) => Some(Self::Window(old.converted(now, rule))),
            _ => None,
        }
    }
}

/// A meter for each part of a quota, in the quota's order. An unlimited quota has none.
#[derive(Clone)]
pub(crate) struct Meters {
    each: SmallVec<[Meter; 1]>,
    paused_until: Time,
}

impl FromIterator<Meter> for Meters {
    fn from_iter<I: IntoIterator<Item = Meter>>(meters: I) -> Self {
        Self {
            each: meters.into_iter().collect(),
            paused_until: Time::EPOCH,
        }
    }
}

impl Meters {
    pub(crate) fn full(quota: &Quota) -> Self {
        quota.parts().iter().copied().map(Meter::new).collect()
    }

    pub(super) fn of_bucket(bucket: Bucket) -> Self {
        Self {
            each: SmallVec::from_buf([Meter::Bucket(bucket)]),
            paused_until: Time::EPOCH,
        }
    }

    /// The bucket, if there is no other meter and no pause.
    pub(crate) fn only_bucket(&self, now: Time) -> Option<&Bucket> {
        let [Meter::Bucket(only)] = &self.each[..] else {
            return None;
        };
        (self.paused_until <= now).then_some(only)
    }

    pub(super) fn is_one_bucket(&self) -> bool {
        self.only_bucket(Time::END).is_some()
    }

    fn buckets(&mut self) -> impl Iterator<Item = &mut Bucket> {
        self.each.iter_mut().filter_map(|meter| match meter {
            Meter::Bucket(bucket) => Some(bucket),
            _ => None,
        })
    }

    #[allow(dead_code, reason = "only a shared store needs it")]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Meter> {
        self.each.iter()
    }

    pub(crate) fn quota(&self) -> Quota {
        self.each
            .iter()
            .filter_map(Meter::part)
            .map(Quota::of)
            .fold(Quota::UNLIMITED, Quota::and)
    }

    pub(crate) fn follows(&self, quota: &Quota) -> bool {
        self.each
            .iter()
            .filter_map(Meter::part)
            .eq(quota.parts().iter().copied())
    }

    pub(super) fn can_ever_fit(&self, cost: u64) -> bool {
        self.each
            .iter()
            .filter_map(Meter::part)
            .all(|part| cost <= part.capacity())
    }

    /// The first time from `now` on at which every meter has `cost` tokens.
    pub(crate) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        let start = now.max(self.paused_until);
        self.each
            .iter()
            .try_fold(start, |due, meter| Some(due.max(meter.due(now, cost)?)))
    }

    /// Lets the windows forget what no longer counts. No later call may ask about an earlier time.
    pub(crate) fn expire(&mut self, now: Time) {
        for meter in &mut self.each {
            if let Meter::Window(window) = meter {
                window.expire(now);
            }
        }
    }

    /// Takes tokens whether or not they are available.
    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        self.each.iter_mut().for_each(|meter| meter.take(at, cost));
    }

    /// Takes tokens that have been awaited from `since` until `due`.
    pub(super) fn take_when_due(&mut self, since: Time, due: Time, cost: u64) {
        for meter in &mut self.each {
            let just_before = (due - Nanos(1)).max(since);
            match meter {
                // This bucket rounded `due` up. An earlier charge keeps what that nanosecond earned.
                Meter::Bucket(bucket) if !bucket.fits(just_before, cost) => {
                    bucket.take(just_before, cost);
                }
                other => other.take(due, cost),
            }
        }
    }

    /// Moves a copy of the meters on to the time when a waiter will have been served.
    pub(super) fn project(&mut self, since: Time, due: Time, cost: u64) {
        self.expire(due);
        self.take_when_due(since, due, cost);
        self.paused_until = self.paused_until.max(due);
    }

    /// How long each bucket takes to be full.
    pub(crate) fn until_full(&self, now: Time) -> [Nanos; Quota::MAX_PARTS] {
        std::array::from_fn(|index| match self.each.get(index) {
            Some(Meter::Bucket(bucket)) => bucket.until_full(now).unwrap_or(Nanos::FOREVER),
            _ => Nanos::ZERO,
        })
    }

    /// Returns `refund` of the `charged` tokens that were taken `at` that time, if it is known.
    /// Each bucket gets that much less as it earns in the time that `forfeit` gives, or nothing.
    pub(crate) fn put_back(
        &mut self,
        now: Time,
        at: Option<Time>,
        (charged, refund): (u64, u64),
        forfeit: impl Fn(usize, &Bucket) -> Option<Nanos>,
    ) {
        for (index, meter) in self.each.iter_mut().enumerate() {
            match meter {
                Meter::Bucket(bucket) => {
                    if let Some(forfeit) = forfeit(index, bucket) {
                        bucket.put_back(refund, forfeit);
                    }
                }
                Meter::Window(window) => window.put_back(at, now, charged, refund),
                Meter::Pace(_) => {}
            }
        }
        if now < self.paused_until {
            self.pause(self.paused_until);
        }
    }

    /// Corrects a charge. This can leave a debt, but never more than a full meter.
    pub(crate) fn settle(&mut self, now: Time, at: Option<Time>, charged: u64, actual: u64) {
        match charged.checked_sub(actual) {
            Some(refund) => self.put_back(now, at, (charged, refund), |_, _| Some(Nanos::ZERO)),
            None => self.take(now, actual - charged),
        }
    }

    pub(super) fn refill(&mut self) {
        self.set_pace(None);
        self.paused_until = Time::EPOCH;
        for meter in &mut self.each {
            match meter {
                Meter::Bucket(bucket) => bucket.mark = 0,
                Meter::Window(window) => window.clear(),
                Meter::Pace(_) => {}
            }
        }
    }

    /// How long the slowest bucket takes from empty to full.
    pub(super) fn refill_time(&mut self) -> Nanos {
        let time = |bucket: &mut Bucket| bucket.time_to_earn(bucket.units(bucket.rate.burst));
        self.buckets()
            .map(|bucket| time(bucket).unwrap_or(Nanos::FOREVER))
            .max()
            .unwrap_or_default()
    }

    pub(crate) fn available(&self, now: Time) -> u64 {
        let available = |meter: &Meter| match meter {
            _ if now < self.paused_until => 0,
            Meter::Bucket(bucket) => bucket.available(now),
            Meter::Window(window) => window.available(now),
            Meter::Pace(pace) if pace.due(now) > now => 0,
            Meter::Pace(_) => u64::MAX,
        };
        let unlimited = if now < self.paused_until { 0 } else { u64::MAX };
        self.each.iter().map(available).min().unwrap_or(unlimited)
    }

    pub(crate) fn levels(&self, now: Time, cost: u64) -> Levels {
        let level = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => Some(bucket.level(now, cost)),
            Meter::Window(window) => Some(window.level(now, cost)),
            Meter::Pace(_) => None,
        };
        self.each.iter().filter_map(level).collect()
    }

    /// Whether nothing of the quota is used.
    pub(crate) fn is_full(&self, now: Time) -> bool {
        let is_full = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => bucket.is_full(now),
            Meter::Window(window) => window.is_empty(now),
            Meter::Pace(_) => true,
        };
        self.paused_until <= now && self.each.iter().all(is_full)
    }

    /// The used share of the emptiest meter. It only ranks keys for eviction, so a float will do.
    pub(crate) fn spent(&self, now: Time) -> f64 {
        let spent = |meter: &Meter| match meter {
            Meter::Bucket(bucket) => bucket.spent(now),
            Meter::Window(window) => window.spent(now),
            Meter::Pace(_) => 1.0,
        };
        self.each
            .iter()
            .map(spent)
            .fold(if now < self.paused_until { 1.0 } else { 0.0 }, f64::max)
    }

    /// Moves to another quota.
    ///
    /// Each new part takes over the old meter of its kind and period. The other parts take over
    /// the remaining meters of their kind in order, and any that find none start full.
    ///
    /// A window whose period the new quota lacks goes to `dormant`, and is taken from there if a
    /// later quota has that period. Otherwise, switching plans would wipe what a month has used.
    pub(crate) fn set_quota(&mut self, now: Time, quota: &Quota, dormant: &mut Vec<Window>) {
        let paused_until = self.paused_until;
        if now < paused_until
            && let Some(bucket) = self.fastest_bucket()
            && { bucket.mark } == bucket.mark_with_one_left_at(paused_until)
        {
            // A pause is stored as debt, and a slower rate would stretch it.
            bucket.mark = 0;
        }
        let mut old = std::mem::take(&mut self.each);
        let mut new = SmallVec::<[Option<Meter>; Quota::MAX_PARTS]>::new();
        for &part in quota.parts() {
            let is_heir =
                |window: &Window| matches!(part, Part::Window(rule) if window.has_span_of(rule));
            let same_period = match old.iter().position(|meter| meter.has_period_of(part)) {
                Some(index) => Some(old.remove(index)),
                None => dormant
                    .iter()
                    .position(is_heir)
                    .map(|i| Meter::Window(dormant.remove(i))),
            };
            new.push(same_period.and_then(|meter| meter.converted(now, part)));
        }
        for meter in old {
            let mut unpaired = new
                .iter_mut()
                .zip(quota.parts())
                .filter(|(new, _)| new.is_none());
            if let Some((slot, converted)) =
                unpaired.find_map(|(slot, &part)| Some((slot, meter.converted(now, part)?)))
            {
                *slot = Some(converted);
            }
            match meter {
                Meter::Bucket(_) => {}
                Meter::Window(window) => dormant.push(window),
                pace => self.each.push(pace),
            }
        }
        dormant.retain(|window| !window.is_empty(now));
        dormant.drain(..dormant.len().saturating_sub(Quota::MAX_PARTS));
        let new = new.into_iter().zip(quota.parts());
        self.each.insert_many(
            0,
            new.map(|(meter, &part)| meter.unwrap_or(Meter::new(part))),
        );
        if now < paused_until {
            self.pause(paused_until);
        }
    }

    pub(super) fn paused_until(&self) -> Time {
        self.paused_until
    }

    /// Grants nothing before `until`. The fastest bucket then holds just one token, so that callers
    /// resume at the steady rate and not all at once.
    pub(super) fn pause(&mut self, until: Time) {
        self.paused_until = self.paused_until.max(until);
        if let Some(bucket) = self.fastest_bucket() {
            bucket.mark = bucket.mark.max(bucket.mark_with_one_left_at(until));
        }
    }

    fn fastest_bucket(&mut self) -> Option<&mut Bucket> {
        let refilling = self.buckets().filter(|bucket| bucket.rate.count > 0);
        refilling.max_by(|a, b| a.earned(b.rate.period).cmp(&b.earned(a.rate.period)))
    }

    /// Lets the next grant have the turn of one that was made `at` that time and never used.
    pub(super) fn undo_pace(&mut self, at: Time) {
        if let Some(Meter::Pace(pace)) = self.each.last_mut() {
            pace.undo(at);
        }
    }

    /// Spaces grants out, or stops doing so.
    pub(super) fn set_pace(&mut self, spacing: Option<Spacing>) {
        match (self.each.last_mut(), spacing) {
            (Some(Meter::Pace(pace)), Some(spacing)) => pace.set_spacing(spacing),
            (Some(Meter::Pace(_)), None) => _ = self.each.pop(),
            (_, Some(spacing)) => self.each.push(Meter::Pace(Pace::new(spacing))),
            (_, None) => {}
        }
    }
}
