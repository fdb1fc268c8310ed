//! Instants and spans as the limiters count them, in whole nanoseconds.
//!
//! All the arithmetic saturates, because clients choose costs and operators choose periods.

use std::ops::{Add, AddAssign, Div, Mul, Sub};
use std::time::Duration;

/// An instant on a limiter's own clock, in Unix time.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) u64);

/// An instant on the clock of Redis. Only the store can compare it with a [`Time`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StoreTime(pub(crate) u64);

/// A length of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Nanos(pub(crate) u64);

impl Time {
    pub(crate) const EPOCH: Self = Self(0);
    /// The last time there is, in the year 2262. Stopping here keeps `time × count` under 2^127.
    pub(crate) const END: Self = Self(u64::MAX / 2);

    #[inline]
    pub(crate) fn after(self, wait: Duration) -> Self {
        (self + wait.into()).min(Self::END)
    }

    /// How long it is until `then`, which is zero if that has passed.
    #[inline]
    pub(crate) fn until(self, then: Self) -> Duration {
        (then - self).into()
    }
}

impl Nanos {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const SECOND: Self = Self::from_millis(1000);
    pub(crate) const FOREVER: Self = Self(Time::END.0);

    pub(crate) const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    pub(crate) fn as_f64(self) -> f64 {
        self.0 as f64
    }
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Self {
        let whole = Self::SECOND * duration.as_secs();
        (whole + Self(duration.subsec_nanos().into())).min(Self::FOREVER)
    }
}

impl From<Nanos> for Duration {
    #[inline]
    fn from(span: Nanos) -> Self {
        Self::from_nanos(span.0)
    }
}

impl From<Nanos> for u128 {
    #[inline]
    fn from(span: Nanos) -> Self {
        span.0.into()
    }
}

macro_rules! operators {
    ($($left:ident $op:ident::$name:ident $right:ident = $output:ident by $method:ident;)*) => {$(
        impl $op<$right> for $left {
            type Output = $output;

            #[inline]
            fn $name(self, other: $right) -> $output {
                $output(self.0.$method(other.0))
            }
        }
    )*};
}

operators! {
    Time Add::add Nanos = Time by saturating_add;
    Time Sub::sub Nanos = Time by saturating_sub;
    Time Sub::sub Time = Nanos by saturating_sub;
    Nanos Add::add Nanos = Nanos by saturating_add;
    Nanos Sub::sub Nanos = Nanos by saturating_sub;
    StoreTime Sub::sub Nanos = StoreTime by saturating_sub;
    StoreTime Add::add Nanos = StoreTime by saturating_add;
}

impl AddAssign for Nanos {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<u64> for Nanos {
    type Output = Self;

    #[inline]
    fn mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Div<u64> for Nanos {
    type Output = Self;

    #[inline]
    fn div(self, divisor: u64) -> Self {
        Self(self.0 / divisor)
    }
}
