//! What one replica may grant to one key while the store is away.
//!
//! An outage must never be a second allowance. So the replica goes on from its share of the balance
//! that it last heard of, at its share of the rate. For a key that it knows nothing about, it assumes
//! that little is left. Afterwards it charges the store for what it granted.

use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::Refund;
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
    /// The same without the grants that the store has yet to be charged for. `None` if there are none.
    /// The difference is what to charge. It shrinks as a bucket refills, just as it would have there.
    without_grants: Option<Meters>,
    /// The tokens in those grants, after settling.
    granted: u64,
    /// The end of a lock-out that this replica has imposed by itself. The store knows nothing of it.
    pub(super) locked_until: Time,
}

impl Allowance {
    pub(super) fn new(quota: &Quota, known: Option<&Meters>, replicas: u32, now: Time) -> Self {
        let known = known.map(|known| {
            let mut known = known.clone();
            known.set_quota(now, quota);
            known
        });
        let mut known = known.iter().flat_map(Meters::iter);
        let share = |&part: &Part| share_of(part, known.next(), replicas.into(), now);
        Self {
            quota: *quota,
            meters: quota.parts().iter().map(share).collect(),
            without_grants: None,
            granted: 0,
            locked_until: Time::EPOCH,
        }
    }

    /// Moves to another plan, and keeps the balance.
    pub(super) fn set_quota(&mut self, quota: &Quota, replicas: u32, now: Time) {
        let share = Self::new(quota, None, replicas, now).meters.quota();
        for meters in [&mut self.meters]
            .into_iter()
            .chain(&mut self.without_grants)
        {
            meters.set_quota(now, &share);
        }
        self.quota = *quota;
    }

    pub(super) fn take(&mut self, at: Time, cost: u64) {
        self.granted = self.granted.saturating_add(cost);
        self.charge().take(at, cost);
    }

    /// Takes back as much of a refund as it has granted itself, and returns the rest. The store
    /// granted that, and a share may have no room for it.
    pub(super) fn put_back(
        &mut self,
        now: Time,
        at: Option<Time>,
        charged: u64,
        refund: u64,
    ) -> u64 {
        let charged = charged.min(self.granted);
        let own = refund.min(self.granted);
        if own > 0 {
            self.granted -= own;
            let at = at.map(|at| ChargedAt::new(at, 0, Kinds::ALL));
            self.charge().refund(
                now,
                Kinds::ALL,
                &Refund {
                    at,
                    charged,
                    tokens: own,
                },
            );
        }
        refund - own
    }

    /// The meters, for a change that the store must be told about.
    fn charge(&mut self) -> &mut Meters {
        self.without_grants
            .get_or_insert_with(|| self.meters.clone());
        &mut self.meters
    }

    pub(super) fn owes_the_store(&self) -> bool {
        self.without_grants.is_some()
    }

    /// Returns how many tokens of each part the store must be charged, and forgets them.
    pub(super) fn take_debt(&mut self, now: Time) -> Option<[f64; Quota::MAX_PARTS]> {
        let before = self.without_grants.take()?;
        let mut debt = [0.0; Quota::MAX_PARTS];
        self.granted = 0;
        for ((debt, with), without) in debt.iter_mut().zip(self.meters.iter()).zip(before.iter()) {
            *debt = match (with, without) {
                // Subtracting before dividing keeps whole tokens whole. The store rounds a charge up.
                (Meter::Bucket(with), Meter::Bucket(without)) => {
                    let after = with.owed(now);
                    let before = without.owed(now);
                    let tokens = after.abs_diff(before) as f64 / with.rate.period.as_f64();
                    if after < before { -tokens } else { tokens }
                }
                _ => used(with, now) - used(without, now),
            };
        }
        debt.iter().any(|&tokens| tokens != 0.0).then_some(debt)
    }
}

fn used(meter: &Meter, now: Time) -> f64 {
    match meter {
        Meter::Bucket(bucket) => bucket.owed(now) as f64 / bucket.rate.period.as_f64(),
        Meter::Window(window) => window.used(now) as f64,
        Meter::Pace(_) => 0.0,
    }
}

/// What a key is assumed to have left if nothing is known about it.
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
            let rate = match Some(period * replicas).filter(|&period| period < Nanos(1 << 62)) {
                Some(period) => Rate {
                    count,
                    period,
                    burst: capacity,
                },
                None => Rate {
                    count: count / replicas,
                    period,
                    burst: capacity,
                },
            };
            // Whole tokens are converted exactly, so rounding never takes one away.
            let units = missing as u128 * u128::from(rate.period)
                + (missing.fract() * rate.period.as_f64()) as u128;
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
