//! How a key's meters move from one quota to another.
//!
//! Nothing that a key has used is forgotten, or it could gain tokens by going back and forth. If the new
//! quota has no bucket, or no window, the old ones of that kind are *parked* as they are. A window whose
//! span the new quota lacks is *dormant*: it counts all that other windows grant, until it is empty.

use smallvec::SmallVec;

use super::access::Access;
use super::key::KeyState;
use super::meter::Meter;
use super::meters::Meters;
use crate::limit::grant::Kinds;
use crate::quota::value::{Part, Quota};
use crate::time::{Nanos, Time};

impl Meter {
    /// Whether a new `part` should take this meter over before any other.
    pub(crate) fn has_period_of(&self, part: Part) -> bool {
        match (self, part) {
            (Self::Bucket(bucket), Part::Bucket(rate)) => bucket.rate.period == rate.period,
            (Self::Window(window), Part::Window(rule)) => window.has_span_of(rule),
            _ => false,
        }
    }

    /// The same balance or use under `part`, if both are buckets or both are windows.
    pub(crate) fn converted(&self, now: Time, part: Part) -> Option<Self> {
        match (self, part) {
            (Self::Bucket(old), Part::Bucket(rate)) => Some(Self::Bucket(old.converted(now, rate))),
            (Self::Window(old), Part::Window(rule)) => Some(Self::Window(old.converted(now, rule))),
            _ => None,
        }
    }

    /// What it is to be charged if each part of `quota` is charged its `tokens`. That is the charge of the
    /// part with its period, or else the largest of its kind.
    #[cfg(feature = "redis")]
    pub(crate) fn charge_under(&self, quota: &Quota, tokens: [f64; Quota::MAX_PARTS]) -> f64 {
        let charges = quota.parts().iter().zip(tokens);
        let of_its_kind = charges.filter(|&(&part, _)| self.is_of(Meter::new(part).kind()));
        let rank = |&(&part, tokens): &(&Part, f64)| (self.has_period_of(part), tokens.to_bits());
        of_its_kind
            .max_by_key(rank)
            .map_or(0.0, |(_, tokens)| tokens)
    }
}

impl Meters {
    /// Each new part takes over the old meter of its kind and period. The other parts take over
    /// the remaining meters of their kind in order, and any that find none start full.
    pub(crate) fn set_quota(&mut self, now: Time, quota: &Quota) {
        self.lift_pause_from_bucket(now);
        self.drop_empty_dormant(now);
        let mut old = std::mem::take(&mut self.all).into_vec();
        let mut dormant = old.split_off(self.first_dormant());

        let mut heirs = SmallVec::<[Option<Meter>; Quota::MAX_PARTS]>::new();
        for &part in quota.parts() {
            let same_period = [&mut old, &mut dormant].into_iter().find_map(|meters| {
                let index = meters.iter().position(|meter| meter.has_period_of(part))?;
                meters.remove(index).converted(now, part)
            });
            heirs.push(same_period);
        }
        let mut parked = Vec::new();
        for meter in old {
            let mut unpaired = heirs
                .iter_mut()
                .zip(quota.parts())
                .filter(|(heir, _)| heir.is_none());
            let paired =
                unpaired.find_map(|(heir, &part)| Some((heir, meter.converted(now, part)?)));
            if let Some((heir, converted)) = paired {
                *heir = Some(converted);
            }
            match meter {
                Meter::Provider(_) => self.all.push(meter),
                Meter::Bucket(_) if quota.is_unlimited() => {}
                _ if !meter.is_of(Kinds::of(quota)) => parked.push(meter),
                Meter::Window(_) if !meter.is_full(now) => dormant.push(meter),
                _ => {}
            }
        }
        let heirs = heirs.into_iter().zip(quota.parts());
        let new = heirs.map(|(heir, &part)| heir.unwrap_or(Meter::new(part)));
        self.all.insert_many(0, new);
        self.present = self.all.len() as u8;
        self.parked = parked.len() as u8;
        self.all.extend(parked);
        let excess = dormant.len().saturating_sub(Quota::MAX_PARTS);
        self.all.extend(dormant.drain(excess..));
        self.renew_pause(now);
    }

    #[inline]
    pub(super) fn drop_empty_dormant(&mut self, now: Time) {
        for index in (self.first_dormant()..self.all.len()).rev() {
            if self.all[index].is_full(now) {
                self.all.remove(index);
            }
        }
    }

    /// Whether `quota` has buckets, and they differ from the last that the key had.
    pub(super) fn would_convert_buckets(&self, quota: &Quota) -> bool {
        let is_bucket = |part: &Part| matches!(part, Part::Bucket(_));
        let old = self.all.iter().filter_map(Meter::part).filter(is_bucket);
        Kinds::of(quota).buckets && old.ne(quota.parts().iter().copied().filter(is_bucket))
    }

    /// Forgets the buckets if they are all full, so that those of the next quota start full too.
    pub(super) fn forget_full_buckets(&mut self, now: Time) {
        let buckets = || self.all.iter().filter(|meter| meter.is_of(Kinds::BUCKETS));
        if !buckets().all(|bucket| bucket.is_full(now)) {
            return;
        }
        let count = buckets().count() as u8;
        match self.kinds().buckets {
            true => self.present -= count,
            false => self.parked -= count,
        }
        self.all.retain(|meter| !meter.is_of(Kinds::BUCKETS));
    }

    /// Parks the parts of `quota` that are of these kinds, where the key has no meter of the kind left.
    pub(crate) fn park_missing(&mut self, quota: &Quota, kinds: Kinds) {
        let known = Meter::kinds(&self.all);
        let meters = quota.parts().iter().copied().map(Meter::new);
        for meter in meters.filter(|meter| meter.is_of(kinds) && !meter.is_of(known)) {
            self.all.insert(self.first_dormant(), meter);
            self.parked += 1;
        }
    }
}

impl KeyState {
    /// Moves to `plan`, or back to `default` if there is none.
    pub(crate) fn follow(
        &mut self,
        access: &mut Access<'_>,
        plan: Option<&Quota>,
        default: &Quota,
    ) {
        if plan.is_none() && !self.meters.on_plan {
            return;
        }
        let quota = plan.unwrap_or(default);
        self.meters.on_plan = plan.is_some();
        if self.meters.follows(quota) {
            return;
        }
        access.refunds.record_new_quota(access.key, access.now);
        self.forget_full_buckets(access.now);
        let refill_time = self.meters.refill_time();
        if refill_time > Nanos::ZERO && self.meters.would_convert_buckets(quota) {
            let keep_until = &mut self.extras.get_or_insert_default().keep_until;
            *keep_until = (access.now + refill_time).max(*keep_until);
        }
        self.convert(access, quota);
    }

    /// Moves to a new default quota, unless the key is on a plan.
    pub(crate) fn follow_default(&mut self, access: &mut Access<'_>, quota: &Quota) {
        self.serve(access);
        if !self.meters.on_plan {
            self.forget_full_buckets(access.now);
            self.convert(access, quota);
        }
    }

    pub(super) fn remembers_buckets(&self, now: Time) -> bool {
        self.extras
            .as_ref()
            .is_some_and(|extras| extras.keep_until > now)
    }

    /// A key whose buckets have refilled could have been forgotten, and then it would start full. Call
    /// [`convert`](Self::convert) next.
    fn forget_full_buckets(&mut self, now: Time) {
        if !self.remembers_buckets(now) {
            self.meters.forget_full_buckets(now);
        }
    }

    /// Changes the default quota of the key that stands for "no key".
    pub(crate) fn set_quota(&mut self, access: &mut Access<'_>, quota: &Quota) {
        access.refunds.record_new_quota(access.key, access.now);
        self.convert(access, quota);
    }

    fn convert(&mut self, access: &mut Access<'_>, quota: &Quota) {
        self.meters.set_quota(access.now, quota);
        self.retime(access);
    }

    /// The meters as a request on `plan` would find them. The key stays on its present plan.
    pub(crate) fn preview(&mut self, access: &mut Access<'_>, plan: Option<&Quota>) -> Meters {
        let meters = self.behind_waiters(access).clone();
        self.under_plan(meters, access.now, plan)
    }

    pub(super) fn under_plan(&self, mut meters: Meters, now: Time, plan: Option<&Quota>) -> Meters {
        if let Some(plan) = plan.filter(|plan| !meters.follows(plan)) {
            if !self.remembers_buckets(now) {
                meters.forget_full_buckets(now);
            }
            meters.set_quota(now, plan);
        }
        meters
    }
}
