//! Calendar periods: where a minute, a day or a billing month starts and ends in a time zone.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use jiff::civil::DateTime;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, ToSpan};
use parking_lot::RwLock;

use crate::error::excerpt;
use crate::time::{Nanos, Time};

/// A way to cut time into periods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Calendar {
    unit: Unit,
    /// How many units make a period. It divides the next unit, and is 1 from a day upwards.
    count: u8,
    /// The day on which a month starts. It is 1 for every other unit.
    first_day: u8,
    pub(super) zone: &'static Zone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Unit {
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

/// Each unit with its usual length in seconds and its spellings, of which the first is written.
const UNITS: [(Unit, u64, &[&str]); 7] = [
    (Unit::Second, 1, &["second", "seconds", "sec", "secs", "s"]),
    (Unit::Minute, 60, &["minute", "minutes", "min", "mins", "m"]),
    (Unit::Hour, 3600, &["hour", "hours", "hr", "hrs", "h"]),
    (Unit::Day, 86_400, &["day", "days", "d"]),
    (Unit::Week, 7 * 86_400, &["week", "weeks", "w"]),
    (Unit::Month, 30 * 86_400, &["month", "months", "mo"]),
    (Unit::Year, 365 * 86_400, &["year", "years", "yr", "y"]),
];

impl Unit {
    fn seconds(self) -> u64 {
        UNITS[self as usize].1
    }

    /// Periods start with the next unit, so they must divide it. Sixty minutes become an hour.
    fn times(self, count: &str) -> Result<(Self, u8), String> {
        let next = match self {
            Self::Second | Self::Minute | Self::Hour => UNITS[self as usize + 1].0,
            _ => self,
        };
        let in_next = (next.seconds() / self.seconds()) as u8;
        let count = if count.is_empty() { "1" } else { count };
        match count.parse() {
            Ok(count) if count == in_next => Ok((next, 1)),
            Ok(count) if in_next.is_multiple_of(count) => Ok((self, count)),
            _ => Err("a calendar period is one unit, or seconds that divide a minute, minutes that divide an hour \
                or hours that divide a day"
                .into()),
        }
    }
}

#[derive(Debug)]
pub(super) struct Zone(TimeZone);

static UTC: Zone = Zone(TimeZone::UTC);

// Nothing in a time zone ever changes, and `Quota` has promised these traits.
impl std::panic::RefUnwindSafe for Zone {}

impl Zone {
    /// A `Quota` is `Copy`, so its zone must live for ever. Each zone is leaked once, and there are
    /// only a few hundred. `name` is in lower case.
    pub(super) fn named(name: &str) -> Result<&'static Self, String> {
        static LOADED: RwLock<BTreeMap<String, &Zone>> = RwLock::new(BTreeMap::new());
        if name == "utc" {
            return Ok(&UTC);
        } else if let Some(zone) = LOADED.read().get(name) {
            return Ok(zone);
        }
        // A host may lack old names such as `US/Eastern`, and a file that passes its check must load everywhere.
        let zone = TimeZone::get(name)
            .or_else(|_| TimeZoneDatabase::bundled().get(name))
            .ok()
            .filter(|zone| zone.iana_name().is_some());
        let Some(zone) = zone.map(Self) else {
            let name = excerpt(name);
            return Err(format!(
                r#"{name} is not a time zone such as "America/New_York""#
            ));
        };
        Ok(LOADED
            .write()
            .entry(zone.name().to_ascii_lowercase())
            .or_insert_with(|| Box::leak(Box::new(zone))))
    }

    fn name(&self) -> &str {
        self.0.iana_name().unwrap_or("UTC")
    }
}

impl PartialEq for Zone {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Zone {}

/// The hash of a `Part` already has the length. Like that hash, this one can never change.
impl Hash for Calendar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&[self.first_day]);
        state.write(self.zone.name().as_bytes());
    }
}

impl Calendar {
    pub(super) const fn new(unit: Unit) -> Self {
        Self {
            unit,
            count: 1,
            first_day: 1,
            zone: &UTC,
        }
    }

    /// Reads what follows the word "calendar", in lower case: `month from day 17 in europe/berlin`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches([' ', ',']);
        let after_count = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let count = &text[..text.len() - after_count.len()];
        let words: Vec<_> = after_count
            .split([' ', ','])
            .filter(|word| !word.is_empty())
            .collect();
        let (name, mut rest) = words.split_first().unwrap_or((&"", &[]));
        let Some((unit, ..)) = UNITS
            .iter()
            .find(|(.., spellings)| spellings.contains(name))
        else {
            let name = excerpt(name);
            return Err(format!(
                "{name} is not second, minute, hour, day, week, month or year"
            ));
        };
        let (unit, count) = unit.times(count)?;
        let mut first_day = None;
        let mut zone = None;
        loop {
            rest = match rest {
                [] => break,
                ["in", name, rest @ ..] if zone.is_none() => {
                    zone = Some(Zone::named(name)?);
                    rest
                }
                ["utc", rest @ ..] if zone.is_none() => {
                    zone = Some(&UTC);
                    rest
                }
                ["from", "day", ..] if unit != Unit::Month => {
                    return Err(r#"only a calendar month can start "from day""#.into());
                }
                ["from", "day", day, rest @ ..] if first_day.is_none() => {
                    let known = day.parse().ok().filter(|day| (1..=31).contains(day));
                    let unknown = || format!("{} is not a day from 1 to 31", excerpt(day));
                    first_day = Some(known.ok_or_else(unknown)?);
                    rest
                }
                _ => {
                    let text = excerpt(&rest.join(" "));
                    return Err(format!(r#"{text} is neither "from day N" nor "in ZONE""#));
                }
            };
        }
        Ok(Self {
            unit,
            count,
            first_day: first_day.unwrap_or(1),
            zone: zone.unwrap_or(&UTC),
        })
    }

    pub(crate) fn is_monthly(self) -> bool {
        self.unit == Unit::Month
    }

    pub(crate) fn set_first_day(&mut self, day: u8) {
        if self.is_monthly() {
            self.first_day = day.clamp(1, 31);
        }
    }

    /// It identifies the period, whatever the zone and the first day are.
    pub(crate) fn usual_length(self) -> Nanos {
        Nanos::SECOND * self.unit.seconds() * self.count.into()
    }

    pub(crate) fn period_at(self, time: Time) -> Range<Time> {
        let second = (time.0 / Nanos::SECOND.0) as i64;
        let seconds = match self.usual_length() / Nanos::SECOND.0 {
            Nanos(length @ ..=3600) => self.within_an_hour(second, length as i64),
            _ => self.by_the_clock(second),
        };
        // jiff reaches the year 9999, and a `u64` of nanoseconds ends in 2554.
        let Range { start, end } = seconds.expect("the time is in jiff's range");
        let instant = |second: i64| Time::EPOCH + Nanos::SECOND * second.max(0) as u64;
        instant(start)..instant(end)
    }

    /// A change of offset ends the period too, so an hour that the clock repeats counts afresh.
    fn within_an_hour(self, second: i64, length: i64) -> Result<Range<i64>, jiff::Error> {
        let zone = &self.zone.0;
        let now = Timestamp::from_second(second)?;
        let offset = zone.to_offset(now);
        let mut start = second - (second + i64::from(offset.seconds())).rem_euclid(length);
        let mut end = start + length;
        for change in zone.following(Timestamp::from_second(start)?) {
            let at = change.timestamp().as_second();
            if at >= end {
                break;
            } else if at <= second {
                start = at;
            } else {
                end = at;
            }
        }
        Ok(start..end)
    }

    /// A change of offset makes such a period longer or shorter.
    fn by_the_clock(self, second: i64) -> Result<Range<i64>, jiff::Error> {
        let zone = &self.zone.0;
        let now = zone.to_datetime(Timestamp::from_second(second)?);
        // Where midnight is skipped, the day starts when the clock jumps. Where it is repeated, the day
        // starts at the first one.
        let start = |periods_ahead| {
            let start = zone.to_timestamp(self.start_near(now, periods_ahead)?);
            start.map(|start| start.as_second())
        };
        // The period around today's date is usually right. It is the one before if the billing day
        // is still to come, and the one after if the clock has been set back across midnight.
        let this = start(0)?;
        let next = start(1)?;
        Ok(if second < this {
            start(-1)?..this
        } else if second >= next {
            next..start(2)?
        } else {
            this..next
        })
    }

    fn start_near(self, now: DateTime, periods_ahead: i64) -> Result<DateTime, jiff::Error> {
        let today = now.start_of_day();
        match self.unit {
            Unit::Hour => {
                let hours = i64::from(self.count);
                let periods = i64::from(now.hour()) / hours + periods_ahead;
                today.checked_add((periods * hours).hours())
            }
            Unit::Year => today.first_of_year().checked_add(periods_ahead.years()),
            Unit::Month => {
                let month = today.first_of_month().checked_add(periods_ahead.months())?;
                month
                    .with()
                    .day((self.first_day as i8).min(month.days_in_month()))
                    .build()
            }
            Unit::Week => {
                let since_monday = i64::from(today.weekday().to_monday_zero_offset());
                today.checked_add((7 * periods_ahead - since_monday).days())
            }
            _ => today.checked_add(periods_ahead.days()),
        }
    }
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = UNITS[self.unit as usize].2[0];
        match self.count {
            1 => write!(f, "calendar {name}")?,
            count => write!(f, "calendar {count} {name}s")?,
        }
        if self.first_day != 1 {
            write!(f, " from day {}", self.first_day)?;
        }
        if *self.zone != UTC {
            write!(f, " in {}", self.zone.name())?;
        }
        Ok(())
    }
}
