//! How often work may start.

use std::fmt;
use std::time::Duration;

pub(crate) const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// Keeps `burst × period` under 2^126, which the bucket's arithmetic relies on.
const MAX_PERIOD: u64 = 100 * 365 * 86_400 * NANOS_PER_SECOND;

/// How often work may start: a steady rate, and a burst that may go at once.
///
/// ```
/// use tower_weir::Quota;
///
/// let quota = Quota::per_second(100).burst(10);
/// assert_eq!(quota, "100/s burst 10".parse()?);
///
/// let both = Quota::per_second(10).and(Quota::per_hour(1000));
/// assert_eq!(both.to_string(), "10/s and 1000/h");
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
///
/// # Text
///
/// `COUNT/PERIOD`, optionally followed by `burst N`: `60/min`, `5/10s`, `1,000 per hour`,
/// `100/s, burst 10`. Several are joined by `and`, and `unlimited` is [`Quota::UNLIMITED`].
/// Case and spacing do not matter, and the text is at most 512 bytes. What `Display` writes parses
/// to the same quota.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    len: usize,
    rates: [Rate; Self::MAX_RATES],
}

/// `count` tokens every `period` nanoseconds, of which at most `burst` are saved up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rate {
    pub(crate) count: u64,
    pub(crate) period: u64,
    pub(crate) burst: u64,
}

impl Quota {
    pub(crate) const MAX_RATES: usize = 4;

    /// Admits everything.
    pub const UNLIMITED: Self =
        Self { len: 0, rates: [Rate { count: 0, period: 0, burst: 0 }; Self::MAX_RATES] };

    /// `count` tokens every `period`, with a burst of `count`.
    ///
    /// A count of 0 never refills. A period of over 100 years is scaled down to that, with its
    /// count.
    ///
    /// # Panics
    ///
    /// If `period` is zero.
    pub const fn new(count: u64, period: Duration) -> Self {
        let asked = period.as_nanos();
        assert!(asked > 0, "a quota's period cannot be zero; use `Quota::UNLIMITED` for no limit");
        let period = if asked < MAX_PERIOD as u128 { asked } else { MAX_PERIOD as u128 };
        let mut quota = Self::UNLIMITED;
        quota.len = 1;
        quota.rates[0] = Rate {
            count: (count as u128 * period / asked) as u64,
            period: period as u64,
            burst: count,
        };
        quota
    }

    /// `count` tokens a second.
    pub const fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// `count` tokens a minute.
    pub const fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// `count` tokens an hour.
    pub const fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3600))
    }

    /// Sets how many tokens can be saved up and spent at once. A burst of 0 admits nothing.
    ///
    /// After [`and`](Self::and) it applies to the last quota. It leaves `UNLIMITED` as it is.
    #[must_use]
    pub const fn burst(mut self, burst: u64) -> Self {
        if self.len > 0 {
            self.rates[self.len - 1].burst = burst;
        }
        self
    }

    /// Requires both quotas. A request is charged to all of them or to none.
    ///
    /// # Panics
    ///
    /// If that joins more than four.
    #[must_use]
    pub const fn and(self, other: Self) -> Self {
        self.checked_and(other).expect("at most four quotas can be joined")
    }

    pub(crate) const fn checked_and(mut self, other: Self) -> Option<Self> {
        if self.len + other.len > Self::MAX_RATES {
            return None;
        }
        let free = self.rates.split_at_mut(self.len).1;
        free.copy_from_slice(other.rates.split_at(free.len()).0);
        self.len += other.len;
        Some(self)
    }

    #[inline]
    pub(crate) fn rates(&self) -> &[Rate] {
        &self.rates[..self.len]
    }

    pub(crate) fn smallest_burst(&self) -> u64 {
        self.rates().iter().map(|rate| rate.burst).min().unwrap_or(u64::MAX)
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}
