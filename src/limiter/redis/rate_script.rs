//! What `rate.lua` is sent, and what it answers.

use std::time::Duration;

use super::batch::Numbers;
use crate::engine::bucket::{Bucket, Levels};
use crate::value::{ConfigError, Quota, Rate};

pub(super) const SOURCE: &str = include_str!("rate.lua");

/// Half of what a double holds exactly, which leaves as much again for debt.
const MOST: u128 = 1 << 52;

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Take,
    Settle,
    Cancel,
    Peek,
    Reset,
}

/// A quota that Lua's numbers can hold exactly.
#[derive(Clone, PartialEq)]
pub(super) struct ExactQuota {
    pub(super) quota: Quota,
    /// For each rate: period in microseconds, units in a token, units a microsecond, burst.
    numbers: Numbers,
}

/// The answer to [`Verb::Take`].
#[derive(Clone)]
pub(super) struct Answer {
    pub(super) admitted: bool,
    pub(super) wait: Duration,
    owed: Numbers,
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl ExactQuota {
    pub(super) fn new(quota: Quota) -> Result<Self, ConfigError> {
        let mut numbers = Numbers::new();
        for &Rate { count, period, burst } in quota.rates() {
            let (period, per_micro) = (u128::from(period), u128::from(count) * 1000);
            let (unit, rate) =
                (period / gcd(period, per_micro), per_micro / gcd(period, per_micro));
            // A burst of 0 is refused without asking Redis, so its rate does not matter.
            if count == 0 && burst > 0 {
                return Err(ConfigError(format!(
                    r#""{quota}" never refills, so its Redis keys could never expire"#
                )));
            }
            if unit * u128::from(burst.max(1)) > MOST || rate > MOST {
                return Err(ConfigError(format!(
                    "\"{quota}\" is beyond what Redis can count exactly; \
                     use a rounder count or a smaller burst"
                )));
            }
            numbers.extend([period as f64 / 1000.0, unit as f64, rate.max(1) as f64, burst as f64]);
        }
        Ok(Self { quota, numbers })
    }

    pub(super) fn op(&self, verb: Verb, cost: f64, argument: f64) -> Numbers {
        let head = [f64::from(verb as u8), cost, argument, self.quota.rates().len() as f64];
        head.into_iter().chain(self.numbers.iter().copied()).collect()
    }

    /// Seconds for each token, at the fastest of the rates.
    pub(super) fn interval(&self) -> f64 {
        self.numbers.chunks(4).map(|rate| rate[1] / rate[2] / 1e6).fold(f64::INFINITY, f64::min)
    }

    /// The buckets as they will be, `age` after an answer.
    pub(super) fn levels(&self, answer: &Answer, age: Duration, cost: u64) -> Levels {
        let rates = self.quota.rates().iter().zip(self.numbers.chunks(4)).zip(&answer.owed);
        let age = age.as_nanos().try_into().unwrap_or(crate::engine::END_OF_TIME);
        rates
            .map(|((&rate, numbers), &owed)| {
                Bucket::short_by(rate, owed as u64, numbers[1] as u64).level(age, cost)
            })
            .collect()
    }
}

impl Answer {
    pub(super) fn read(numbers: &[f64]) -> Option<Self> {
        let [admitted, wait, owed @ ..] = numbers else { return None };
        Some(Self {
            admitted: *admitted == 1.0,
            wait: Duration::from_micros(*wait as u64),
            owed: owed.into(),
        })
    }
}

pub(super) fn micros(duration: Duration) -> f64 {
    duration.as_micros().min(MOST) as f64
}
