//! Fits a token bucket into the numbers that Lua has.
//!
//! Lua counts in doubles, and Redis in microseconds. A token is `unit` units, and each microsecond
//! earns `rate` of them. Where both can be whole numbers that give exactly the quota, they are.
//! Otherwise the rate is rounded down, by less than one part in a million.

use crate::error::ConfigError;
use crate::quota::value::{Part, Quota, Rate};
use crate::rate::state::window;

/// Half of what a double holds exactly, which leaves as much again for debt.
pub(super) const MOST: u64 = 1 << 52;

#[derive(Clone, Copy)]
pub(super) struct Units {
    pub(super) unit: u64,
    pub(super) rate: f64,
    pub(super) burst: u64,
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Units {
    /// A plan cannot be refused when a request brings it. So a burst above [`MOST`] is lowered to
    /// that, and a bucket that never refills gets one token in a hundred years.
    pub(super) fn new(bucket: Rate) -> Self {
        const CENTURY: u128 = 100 * 365 * 86_400 * 1_000_000_000;
        let burst = bucket.burst.min(MOST);
        let (period, per_micro) = match bucket.count {
            0 => (CENTURY, 1000),
            count => (u128::from(bucket.period), u128::from(count) * 1000),
        };
        let divisor = gcd(period, per_micro);
        let exact = (period / divisor, per_micro / divisor);
        let rate = (1_000_000 * per_micro).div_ceil(period);
        let close = (rate.saturating_mul(period).div_ceil(per_micro), rate);
        let fits = |&(unit, rate): &(u128, u128)| {
            unit.saturating_mul(burst.max(1).into()).max(rate) <= MOST.into()
        };
        match [exact, close].into_iter().find(fits) {
            Some((unit, rate)) => Self {
                unit: unit as u64,
                rate: rate as f64,
                burst,
            },
            // The margin covers what rounding can add each time the balance is stored.
            None => Self {
                unit: 1,
                rate: per_micro as f64 / period as f64 * (1.0 - 5e-7),
                burst,
            },
        }
    }
}

/// The most that one request is charged, so that many such charges still add up exactly.
pub(crate) fn max_charge(quota: &Quota) -> u64 {
    let most = |part: &Part| match *part {
        Part::Bucket(rate) => {
            let Units { unit, burst, .. } = Units::new(rate);
            (MOST / 256 / unit).max(2 * burst)
        }
        Part::Window(_) => u64::MAX,
    };
    quota
        .parts()
        .iter()
        .map(most)
        .fold(window::max_charge(quota.max_cost()), u64::min)
}

/// Refuses a quota that Redis would count differently from what it says.
pub(crate) fn check(quota: &Quota) -> Result<(), ConfigError> {
    for part in quota.parts() {
        let cause = match part {
            Part::Bucket(Rate {
                count: 0,
                burst: 1..,
                ..
            }) => "never refills, so its Redis keys could never expire",
            _ if part.capacity() > MOST => "is above 2^52 tokens, which Redis cannot count exactly",
            _ => continue,
        };
        return Err(ConfigError(format!(r#""{quota}" {cause}"#)));
    }
    Ok(())
}
