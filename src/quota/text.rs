//! A quota as people write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::calendar::Calendar;
use super::count::{Count, period_of};
use super::duration::parse_duration;
use super::value::{MAX_PERIOD, Part, Quota, Span, WindowRule};
use crate::error::{ConfigError, excerpt};
use crate::time::Nanos;

const MAX_LEN: usize = 512;
const PUNCTUATION: [char; 3] = [' ', ',', ';'];

impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXAMPLES: &str =
            r#"a quota looks like "100/s", "60/min burst 10" or "5 in any 10min""#;
        parse(text).map_err(|cause| ConfigError(format!("{cause}; {EXAMPLES}")))
    }
}

fn parse(text: &str) -> Result<Quota, String> {
    if text.len() > MAX_LEN {
        return Err(format!("the text is longer than {MAX_LEN} bytes"));
    }
    let words: Vec<_> = text.split_whitespace().map(lower_case).collect();
    let text = words.join(" ");
    if text == "unlimited" {
        return Ok(Quota::UNLIMITED);
    }
    let mut quotas = text.split(" and ").flat_map(split_list);
    quotas.try_fold(Quota::UNLIMITED, |all, one| {
        all.checked_and(parse_one(one.trim_matches(PUNCTUATION))?)
            .ok_or_else(|| "at most four quotas can be joined".into())
    })
}

/// An `M` by itself stays, because as a period it is a month to some tools and a minute to others.
fn lower_case(word: &str) -> String {
    let is_no_letter = |c: char| !c.is_alphabetic();
    let lower = |letters: &str| match letters.trim_end_matches(is_no_letter) {
        "M" => letters.into(),
        _ => letters.to_lowercase(),
    };
    word.split_inclusive(is_no_letter).map(lower).collect()
}

/// Splits at each semicolon or comma that a count follows, unless it stands between digits, as in `1,000`.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let is_digit = |c: char| c.is_ascii_digit();
    let ends_quota = move |&(at, mark): &(usize, &str)| {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let is_in_number = mark == "," && before.ends_with(is_digit) && after.starts_with(is_digit);
        after.trim_start().starts_with(is_digit) && !is_in_number
    };
    let ends = text.match_indices([';', ',']).filter(ends_quota);
    let ends = ends.map(|(at, _)| at).chain([text.len()]);
    ends.scan(0, |start, end| {
        Some(&text[std::mem::replace(start, end)..end])
    })
}

fn parse_one(text: &str) -> Result<Quota, String> {
    let Some((rate, burst)) = text.split_once("burst") else {
        return parse_without_burst(text);
    };
    let quota = parse_without_burst(rate.trim_end_matches(PUNCTUATION))?;
    if let [Part::Window(_)] = quota.parts() {
        return Err(r#"a window has no burst; join it to a bucket with "and""#.into());
    }
    let burst = Count::parse_burst(burst.trim_start_matches([' ', '=', ':']))?;
    Ok(quota.burst(burst))
}

fn parse_without_burst(text: &str) -> Result<Quota, String> {
    let (count, between, period) =
        split_period(text).ok_or_else(|| format!("{} has no period", excerpt(text)))?;
    let count = Count::parse("count", count)?;
    let period = &tidy_period(period)?;
    let in_window = || {
        count
            .whole()
            .ok_or("a window's count must be a whole number")
    };
    if let Some(calendar) = period.strip_prefix("calendar") {
        let count = in_window()?;
        let span = Span::Calendar(Calendar::parse(calendar)?);
        Ok(Quota::of(Part::Window(WindowRule { count, span })))
    } else if [" in ", " within "].contains(&between) {
        Ok(Quota::sliding(in_window()?, parse_period(period)?))
    } else {
        bucket(&count, parse_period(period)?)
    }
}

/// Drops an article, and the point of Ruby's `5.minutes`.
fn tidy_period(text: &str) -> Result<String, String> {
    let mut articles = ["any ", "an ", "a ", "one "].into_iter();
    let period = articles
        .find_map(|article| text.strip_prefix(article))
        .unwrap_or(text);
    let mut words = period.split(|c: char| !c.is_alphabetic());
    if words.any(|word| word == "M") {
        return Err(format!(
            r#"the period {} is ambiguous: write "min" or "month" for the "M""#,
            excerpt(period)
        ));
    }
    Ok(match period.split_once('.') {
        Some((amount, unit)) if unit.starts_with(char::is_alphabetic) => format!("{amount} {unit}"),
        _ => period.into(),
    })
}

/// Returns the count, what stands between, and the period.
fn split_period(text: &str) -> Option<(&str, &str, &str)> {
    const BETWEEN: [&str; 8] = [
        " in ", " within ", "/", " per ", " every ", " each ", " an ", " a ",
    ];
    // The first of these in the text ends the count. A later one can be part of a time zone's name.
    let found = BETWEEN
        .into_iter()
        .filter_map(|between| Some((text.find(between)?, between)));
    match found.min() {
        Some((at, between)) => Some((&text[..at], between, text[at + between.len()..].trim())),
        None => {
            let count = text.trim_end_matches(char::is_alphabetic);
            Some((count, "/", period_of(&text[count.len()..])?))
        }
    }
}

/// A fifth of a token each second is exactly one token in five seconds.
fn bucket(count: &Count, period: Duration) -> Result<Quota, String> {
    if let Some(count) = count.whole() {
        return Ok(Quota::new(count, period));
    }
    let period = Nanos::from(period) * count.denominator;
    if period > MAX_PERIOD {
        return Err("the fraction is too fine for so long a period".into());
    }
    let burst = (count.numerator / count.denominator).max(1);
    Ok(Quota::new(count.numerator, period.into()).burst(burst))
}

fn parse_period(text: &str) -> Result<Duration, String> {
    // `humantime` needs an amount, and does not know `mo`.
    let mut in_full = text.to_owned();
    if text.starts_with(char::is_alphabetic) {
        in_full.insert(0, '1');
    }
    if text.ends_with("mo") {
        in_full.push_str("nth");
    }
    match parse_duration(&in_full) {
        Some(Duration::ZERO) => Err("the period is zero".into()),
        Some(period) => Ok(period),
        None if text.contains(" in ") || text.contains(" from day") => Err(
            r#"a time zone or a billing day needs "calendar", as in "9 per calendar day""#.into(),
        ),
        None => Err(format!(
            "the period {} is not a length of time",
            excerpt(text)
        )),
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unlimited() {
            return f.write_str("unlimited");
        }
        for (i, part) in self.parts().iter().enumerate() {
            write!(f, "{}{}", if i > 0 { " and " } else { "" }, part.count())?;
            let (amount, unit) = in_largest_unit(part.usual_period());
            match (part, part.calendar()) {
                (_, Some(calendar)) => write!(f, " per {calendar}")?,
                (Part::Bucket(_), _) if amount == 1 => write!(f, "/{unit}")?,
                (Part::Bucket(_), _) => write!(f, "/{amount}{unit}")?,
                (Part::Window(_), _) => write!(f, " in any {amount}{unit}")?,
            }
            if part.capacity() != part.count() {
                write!(f, " burst {}", part.capacity())?;
            }
        }
        Ok(())
    }
}

fn in_largest_unit(Nanos(nanos): Nanos) -> (u64, &'static str) {
    const UNITS: [(u64, &str); 6] = [
        (86_400_000_000_000, "day"),
        (3_600_000_000_000, "h"),
        (60_000_000_000, "min"),
        (1_000_000_000, "s"),
        (1_000_000, "ms"),
        (1_000, "us"),
    ];
    let unit = UNITS
        .into_iter()
        .find(|&(length, _)| nanos.is_multiple_of(length));
    unit.map_or((nanos, "ns"), |(length, name)| (nanos / length, name))
}

#[cfg(feature = "serde")]
impl serde::Serialize for Quota {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Quota {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}
