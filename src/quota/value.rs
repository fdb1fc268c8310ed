//! How often work may start.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use super::calendar::Calendar;
#[cfg(feature = "calendar")]
use super::calendar::{Unit, Zone};
use crate::error::ConfigError;
use crate::time::Nanos;

/// Keeps `burst × period` under 2^126, which the bucket's arithmetic relies on.
pub(super) const MAX_PERIOD: Nanos = Nanos::from_millis(100 * 365 * 86_400_000);

const ZERO_PERIOD: &str = "a quota's period cannot be zero; use `Quota::UNLIMITED` for no limit";

/// How often work may start.
///
/// | Text | Rust | Meaning |
/// |---|---|---|
/// | `100/s burst 10` | `Quota::per_second(100).burst(10)` | A token bucket. It earns 100 tokens a second and saves up at most 10. |
/// | `90000 in any 60s` | `Quota::sliding(90_000, period)` | A sliding window. No span of 60 seconds holds more than the count. |
/// | `1000 per calendar day` | `Quota::per_calendar_day(1000)` | A calendar window. The count starts afresh at midnight UTC. |
/// | `unlimited` | `Quota::UNLIMITED` | Everything is admitted. |
///
/// **`1000/day` is a bucket, and not a calendar day.** It starts with 1,000 tokens and earns 1,000
/// more during the day, so its first day can admit 2,000. Use a window for a number that a customer
/// has been promised. The [guide](crate::guide::quotas) helps you choose.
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
/// A bucket can also be written `5/10s`, `0.2/s`, `10k requests per hour` or `500 RPM`, and a sliding
/// window `5 in 10 minutes`. The word `and`, or a semicolon, joins up to four quotas. Text that can mean
/// two things, such as `1.000/day`, is an error. The [guide](crate::guide::quotas#spellings) lists the forms.
///
/// A calendar window needs the `calendar` feature. Its period is a `second`, `minute`, `hour`, `day`, `week`,
/// `month` or `year`, or a part such as `5 minutes`. It can name a billing day and a time zone:
/// `4999 per calendar month from day 17 in Europe/Berlin`.
///
/// Case and spacing do not matter, and the text can be up to 512 bytes long. `Display` writes text
/// that parses to the same quota. With the `serde` feature, a quota is serialized as that text.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    len: usize,
    parts: [Part; Self::MAX_PARTS],
}

/// One of the quotas that `and` joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Bucket(Rate),
    Window(WindowRule),
}

/// A bucket earns `count` tokens every `period`, and saves up at most `burst`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rate {
    pub(crate) count: u64,
    pub(crate) period: Nanos,
    pub(crate) burst: u64,
}

/// A window admits at most `count` tokens in each `span`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowRule {
    pub(crate) count: u64,
    pub(crate) span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Span {
    Sliding(Nanos),
    Calendar(Calendar),
}

impl Quota {
    pub(crate) const MAX_PARTS: usize = 4;

    /// Admits everything.
    pub const UNLIMITED: Self = Self {
        len: 0,
        parts: [Part::Bucket(Rate {
            count: 0,
            period: Nanos::ZERO,
            burst: 0,
        }); Self::MAX_PARTS],
    };

    /// A bucket that earns `count` tokens every `period`, and has a burst of `count`.
    ///
    /// A count of 0 never refills. A period of over 100 years is shortened to 100 years, and the
    /// count is scaled down with it.
    ///
    /// # Panics
    ///
    /// If `period` is zero. [`try_new`](Self::try_new) returns an error instead.
    pub const fn new(count: u64, period: Duration) -> Self {
        let capped = capped_nanos(period);
        let scaled = (count as u128 * capped.0 as u128 / period.as_nanos()) as u64;
        Self::of(Part::Bucket(Rate {
            count: scaled,
            period: capped,
            burst: count,
        }))
    }

    /// [`new`](Self::new), for a period that comes from a configuration.
    ///
    /// ```
    /// assert!(tower_weir::Quota::try_new(5, std::time::Duration::ZERO).is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// If `period` is zero.
    pub fn try_new(count: u64, period: Duration) -> Result<Self, ConfigError> {
        Ok(Self::new(count, above_zero(period)?))
    }

    /// A bucket that earns `count` tokens a second.
    pub const fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// A bucket that earns `count` tokens a minute.
    pub const fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// A bucket that earns `count` tokens an hour.
    pub const fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3600))
    }

    /// A bucket that earns `count` tokens in 24 hours. It starts full, so its first day can admit
    /// twice the count. For a count that starts afresh at midnight, use `per_calendar_day`.
    pub const fn per_day(count: u64) -> Self {
        Self::new(count, Duration::from_secs(86_400))
    }

    /// A sliding window, which never admits more than `count` tokens in any span of `period`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::Quota;
    ///
    /// assert_eq!(Quota::sliding(90_000, Duration::from_secs(60)), "90000 in any 60s".parse()?);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `period` is zero. [`try_sliding`](Self::try_sliding) returns an error instead.
    pub const fn sliding(count: u64, period: Duration) -> Self {
        Self::of(Part::Window(WindowRule {
            count,
            span: Span::Sliding(capped_nanos(period)),
        }))
    }

    /// [`sliding`](Self::sliding), for a period that comes from a configuration.
    ///
    /// ```
    /// assert!(tower_weir::Quota::try_sliding(5, std::time::Duration::ZERO).is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// If `period` is zero.
    pub fn try_sliding(count: u64, period: Duration) -> Result<Self, ConfigError> {
        Ok(Self::sliding(count, above_zero(period)?))
    }

    pub(crate) const fn of(part: Part) -> Self {
        let mut quota = Self::UNLIMITED;
        quota.parts[0] = part;
        quota.len = 1;
        quota
    }

    /// Sets how many tokens a bucket can save up and spend at once. A burst of 0 admits nothing.
    ///
    /// After [`and`](Self::and), it applies to the last quota. It leaves `UNLIMITED` as it is.
    ///
    /// # Panics
    ///
    /// If that quota is a window. Join a bucket to a window to limit its bursts.
    #[must_use]
    pub const fn burst(mut self, burst: u64) -> Self {
        if self.len > 0 {
            let Part::Bucket(rate) = &mut self.parts[self.len - 1] else {
                panic!("a window has no burst; join it to a bucket with `and`")
            };
            rate.burst = burst;
        }
        self
    }

    /// Requires both quotas. A request is charged to all of them or to none.
    ///
    /// # Panics
    ///
    /// If the result would have more than four quotas.
    #[must_use]
    pub const fn and(self, other: Self) -> Self {
        self.checked_and(other)
            .expect("at most four quotas can be joined")
    }

    pub(crate) const fn checked_and(mut self, other: Self) -> Option<Self> {
        if self.len + other.len > Self::MAX_PARTS {
            return None;
        }
        let free = self.parts.split_at_mut(self.len).1;
        free.copy_from_slice(other.parts.split_at(free.len()).0);
        self.len += other.len;
        Some(self)
    }

    #[allow(dead_code, reason = "only features need it")]
    pub(crate) fn with_billing_day(mut self, day: u8) -> Self {
        self.calendars()
            .for_each(|calendar| calendar.set_first_day(day));
        self
    }

    fn calendars(&mut self) -> impl Iterator<Item = &mut Calendar> {
        self.parts[..self.len]
            .iter_mut()
            .filter_map(|part| match part {
                Part::Window(WindowRule {
                    span: Span::Calendar(calendar),
                    ..
                }) => Some(calendar),
                _ => None,
            })
    }

    /// The quotas that [`and`](Self::and) joined, in order. `UNLIMITED` has none.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let quota: tower_weir::Quota = "100/s burst 10 and 5000 in any 1h".parse()?;
    /// let counts: Vec<_> = quota.iter().map(|one| (one.count(), one.period())).collect();
    /// assert_eq!(counts[1], (Some(5000), Some(Duration::from_secs(3600))));
    /// assert_eq!((quota.count(), quota.max_cost()), (None, 10));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn iter(&self) -> impl Iterator<Item = Self> + use<> {
        self.parts.into_iter().take(self.len).map(Self::of)
    }

    /// The number of tokens in each period, or `None` if this is `UNLIMITED` or several quotas.
    pub fn count(&self) -> Option<u64> {
        let [only] = self.parts() else { return None };
        Some(only.count())
    }

    /// The length of the period, or `None` if this is `UNLIMITED`, several quotas or a calendar.
    pub fn period(&self) -> Option<Duration> {
        match *self.parts() {
            [only] if !only.is_calendar() => Some(only.usual_period().into()),
            _ => None,
        }
    }

    /// The largest cost that this quota can ever admit: its smallest burst or window count.
    pub fn max_cost(&self) -> u64 {
        self.parts()
            .iter()
            .map(Part::capacity)
            .min()
            .unwrap_or(u64::MAX)
    }

    pub(crate) fn parts(&self) -> &[Part] {
        &self.parts[..self.len]
    }

    /// Whether each part of `other` has one here that refuses no later.
    #[cfg(feature = "config")]
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        let scaled = |count: u64, by: &Part| u128::from(count) * u128::from(by.usual_period());
        let is_within = |ours: &Part, theirs: &Part| {
            // In one period of a window, a bucket grants its burst on top of what it earns.
            let room = match (ours, theirs) {
                (Part::Bucket(bucket), Part::Window(_)) => {
                    theirs.count().saturating_sub(bucket.burst)
                }
                _ => theirs.count(),
            };
            ours.capacity() <= theirs.capacity()
                && scaled(ours.count(), theirs) <= scaled(room, ours)
        };
        let has_one_within = |theirs| self.parts().iter().any(|ours| is_within(ours, theirs));
        other.parts().iter().all(has_one_within)
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.len == 0
    }
}

#[cfg(feature = "calendar")]
impl Quota {
    /// A calendar window that starts afresh with each minute.
    pub const fn per_calendar_minute(count: u64) -> Self {
        Self::per_calendar(count, Unit::Minute)
    }

    /// A calendar window that starts afresh on the hour.
    pub const fn per_calendar_hour(count: u64) -> Self {
        Self::per_calendar(count, Unit::Hour)
    }

    /// A calendar window that starts afresh at midnight UTC.
    pub const fn per_calendar_day(count: u64) -> Self {
        Self::per_calendar(count, Unit::Day)
    }

    /// A calendar window that starts afresh on Monday, at midnight UTC.
    pub const fn per_calendar_week(count: u64) -> Self {
        Self::per_calendar(count, Unit::Week)
    }

    /// A calendar window that starts afresh on the first of each month, at midnight UTC.
    pub const fn per_calendar_month(count: u64) -> Self {
        Self::per_calendar(count, Unit::Month)
    }

    /// A calendar window that starts afresh on 1 January, at midnight UTC.
    pub const fn per_calendar_year(count: u64) -> Self {
        Self::per_calendar(count, Unit::Year)
    }

    const fn per_calendar(count: u64, unit: Unit) -> Self {
        let span = Span::Calendar(Calendar::new(unit));
        Self::of(Part::Window(WindowRule { count, span }))
    }

    /// Makes each calendar in this quota follow the clocks of a time zone. It is quick enough to call for each
    /// request, and leaves `UNLIMITED` as it is.
    ///
    /// ```
    /// let monthly = tower_weir::Quota::per_calendar_month(5000).in_time_zone("Europe/Berlin")?;
    /// assert_eq!(monthly, "5000 per calendar month in Europe/Berlin".parse()?);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the zone is unknown, or the quota has no calendar. `per_day`, for example, is a bucket.
    pub fn in_time_zone(mut self, zone: &str) -> Result<Self, ConfigError> {
        let zone = Zone::named(&zone.trim().to_ascii_lowercase()).map_err(ConfigError)?;
        if !self.is_unlimited() && self.calendars().next().is_none() {
            return Err(ConfigError(format!(
                r#""{self}" has no calendar, so a time zone would change nothing; use a quota such as `per_calendar_day`"#
            )));
        }
        self.calendars().for_each(|calendar| calendar.zone = zone);
        Ok(self)
    }

    /// Makes each calendar month in this quota start on `day`. Return the result from a
    /// [`plan`](crate::RateLayer::plan) hook to give each customer their own billing day.
    ///
    /// In a month that is too short, the period starts on its last day. A day below 1 or above 31
    /// counts as 1 or 31.
    ///
    /// ```
    /// let plan = tower_weir::Quota::per_calendar_month(4999);
    /// assert_eq!(plan.billing_day(17).to_string(), "4999 per calendar month from day 17");
    /// ```
    #[must_use]
    pub fn billing_day(self, day: u8) -> Self {
        self.with_billing_day(day)
    }
}

fn above_zero(period: Duration) -> Result<Duration, ConfigError> {
    match period.is_zero() {
        true => Err(ConfigError(ZERO_PERIOD.into())),
        false => Ok(period),
    }
}

const fn capped_nanos(period: Duration) -> Nanos {
    let nanos = period.as_nanos();
    assert!(nanos > 0, "{}", ZERO_PERIOD);
    if nanos < MAX_PERIOD.0 as u128 {
        Nanos(nanos as u64)
    } else {
        MAX_PERIOD
    }
}

impl Part {
    pub(crate) fn count(&self) -> u64 {
        match self {
            Self::Bucket(Rate { count, .. }) | Self::Window(WindowRule { count, .. }) => *count,
        }
    }

    /// The most tokens that can be available at once.
    pub(crate) fn capacity(&self) -> u64 {
        match self {
            Self::Bucket(rate) => rate.burst,
            Self::Window(rule) => rule.count,
        }
    }

    pub(crate) fn usual_period(&self) -> Nanos {
        match self {
            Self::Bucket(rate) => rate.period,
            Self::Window(rule) => rule.span.usual_length(),
        }
    }

    pub(crate) fn calendar(&self) -> Option<&Calendar> {
        match self {
            Self::Window(WindowRule {
                span: Span::Calendar(calendar),
                ..
            }) => Some(calendar),
            _ => None,
        }
    }

    pub(crate) fn is_calendar(&self) -> bool {
        self.calendar().is_some()
    }
}

/// The key of a plan is made from this and is saved in state files, so it can never change.
impl Hash for Part {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let is_window = matches!(self, Self::Window(_));
        let numbers = [
            is_window.into(),
            self.count(),
            self.capacity(),
            self.usual_period().0,
        ];
        state.write(numbers.map(u64::to_le_bytes).as_flattened());
        if let Some(calendar) = self.calendar() {
            calendar.hash(state);
        }
    }
}

impl Span {
    pub(crate) fn usual_length(self) -> Nanos {
        match self {
            Self::Sliding(period) => period,
            Self::Calendar(calendar) => calendar.usual_length(),
        }
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}
