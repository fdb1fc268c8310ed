//! What one replica may grant to one key while the store is away.
//!
//! An outage must never be a second allowance. So the replica goes on from its share of the balance
//! that it last heard of, at its share of the rate. For a key that it knows nothing about, it assumes
//! that little is left. What it grants comes off any later allowance of that key, until the store has answered for it.

use super::debt::Debts;
use crate::limit::interface::Keep;
use crate::quota::value::{Part, Quota, Rate, WindowRule};
use crate::rate::state::bucket::Bucket;
use crate::rate::state::meter::Meter;
use crate::rate::state::meters::Meters;
use crate::rate::state::window::Window;
use crate::time::{Nanos, Time};

pub(super) struct Allowance {
    /// The fleet's quota.
    pub(super) quota: Quota,
    /// This replica's share.
    pub(super) meters: Meters,
    /// What it has granted since the last answer. The journal forgets that as soon as it has paid.
    pub(super) granted: Debts,
    /// What the replica knows of the key has changed, so the share must be worked out again.
    pub(super) is_stale: bool,
    /// The share again, charged only by requests that have ended and kept their charge.
    kept: Option<Meters>,
    /// The end of a lock-out that this replica has imposed by itself.
    pub(super) locked_until: Time,
}

impl Allowance {
    /// What was heard under another plan counts only for a part of the same kind and period, because
    /// it says nothing about the others.
    pub(super) fn new(
        quota: &Quota,
        known: Option<&Meters>,
        granted: Debts,
        replicas: u64,
        now: Time,
    ) -> Self {
        let share = |&part: &Part| {
            let meter =
                known.and_then(|known| known.iter().find(|meter| meter.has_period_of(part)));
            let meter = meter.and_then(|meter| meter.converted(now, part));
            share_of(part, meter.as_ref(), replicas, now)
        };
        let mut meters: Meters = quota.parts().iter().map(share).collect();
        for debt in granted.as_slice() {
            for meter in meters.present_mut() {
                let tokens = meter.charge_under(&debt.quota, debt.tokens(now));
                meter.take(now, tokens.ceil() as u64);
            }
        }
        Self {
            quota: *quota,
            meters,
            granted,
            is_stale: false,
            kept: None,
            locked_until: Time::EPOCH,
        }
    }

    /// Takes over the lock-out of the key's last allowance.
    pub(super) fn succeed(&mut self, old: Self, now: Time) {
        self.locked_until = old.locked_until;
        self.kept = old.kept;
        if let Some(kept) = &mut self.kept {
            kept.set_quota(now, &self.meters.quota());
        }
    }

    pub(super) fn keep(&mut self, now: Time, at: Time, attempt: u64, keep: Keep) {
        let kept = self
            .kept
            .get_or_insert_with(|| Meters::full(&self.meters.quota()));
        if kept.is_used_up_by(now, at, keep.tokens, attempt) && self.locked_until <= now {
            self.locked_until = now.after(keep.lock);
        }
    }
}

fn used(meter: &Meter, now: Time) -> f64 {
    match meter {
        Meter::Bucket(bucket) => bucket.owed(now) as f64 / bucket.rate.period.as_f64(),
        Meter::Window(window) => window.used(now) as f64,
        Meter::Provider(_) => 0.0,
    }
}

fn assumed_balance(part: Part) -> u64 {
    let in_a_minute =
        u128::from(part.count()) * 60 * u128::from(Nanos::SECOND) / u128::from(part.usual_period());
    let largest = in_a_minute.max((part.capacity() / 100).into()).max(5);
    largest.min(part.capacity().into()) as u64
}

fn share_of(part: Part, known: Option<&Meter>, replicas: u64, now: Time) -> Meter {
    let capacity = part.capacity().div_ceil(replicas);
    let balance = match known.map(|meter| used(meter, now)) {
        Some(0.0) => capacity as f64,
        Some(used) => (part.capacity() as f64 - used) / replicas as f64,
        None => assumed_balance(part).div_ceil(replicas) as f64,
    };
    let missing = capacity as f64 - balance;
    match part {
        Part::Bucket(Rate { count, period, .. }) => {
            let (count, period) = match period * replicas {
                longer if longer < Nanos(1 << 62) => (count, longer),
                _ => (count / replicas, period),
            };
            let rate = Rate {
                count,
                period,
                burst: capacity,
            };
            // Whole tokens are converted exactly, so rounding never takes one away.
            let units =
                missing as u128 * u128::from(period) + (missing.fract() * period.as_f64()) as u128;
            Meter::Bucket(Bucket::owing(rate, now, units))
        }
        Part::Window(rule) => {
            let mut window = Window::new(WindowRule {
                count: capacity,
                ..rule
            });
            let expiry = match known {
                Some(Meter::Window(known)) => known.last_expiry(now),
                _ => None,
            };
            match expiry {
                Some(expiry) => window.take_until(expiry, missing.ceil() as u64),
                None => window.take(now, missing.ceil() as u64),
            }
            Meter::Window(window)
        }
    }
}
