//! A quota as people write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::{ConfigError, Quota};

const MAX_LEN: usize = 512;

impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXAMPLES: &str = r#"a quota looks like "100/s", "5/10s" or "60/min burst 10""#;
        parse(text).map_err(|cause| ConfigError(format!("{cause}; {EXAMPLES}")))
    }
}

fn parse(text: &str) -> Result<Quota, String> {
    if text.len() > MAX_LEN {
        return Err(format!("the text is longer than {MAX_LEN} bytes"));
    }
    // Lower-casing would silently pick minutes, where other tools read months.
    if text.split(|c: char| !c.is_alphabetic()).any(|word| word == "M") {
        return Err(r#""M" is ambiguous: write "min" or "month", and counts in digits"#.into());
    }
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    if text == "unlimited" {
        return Ok(Quota::UNLIMITED);
    }
    text.split(" and ").try_fold(Quota::UNLIMITED, |all, one| {
        all.checked_and(parse_one(one)?).ok_or_else(|| "at most four quotas can be joined".into())
    })
}

fn parse_one(text: &str) -> Result<Quota, String> {
    let (rate, burst) = match text.split_once("burst") {
        Some((rate, burst)) => (rate.trim_end_matches([' ', ',', ';']), Some(burst)),
        None => (text, None),
    };
    let (count, period) = ["/", " per ", " every ", " an ", " a "]
        .iter()
        .find_map(|between| rate.split_once(between))
        .ok_or_else(|| format!("{text:?} has no period"))?;
    let count = count.trim();
    let count = ["requests", "request", "reqs", "req", "r"]
        .iter()
        .find_map(|noun| count.strip_suffix(noun))
        .unwrap_or(count);
    let quota = Quota::new(parse_number("count", count)?, parse_period(period.trim())?);
    Ok(match burst {
        Some(burst) => {
            quota.burst(parse_number("burst", burst.trim_start_matches([' ', '=', ':']))?)
        }
        None => quota,
    })
}

/// Separators are taken only between groups of three, so that "1,5" is not read as 15.
fn parse_number(what: &str, text: &str) -> Result<u64, String> {
    let text = text.trim();
    let groups: Vec<_> = text.split([',', '_', ' ']).collect();
    let digits = groups.concat();
    if groups[0].is_empty()
        || groups[1..].iter().any(|group| group.len() != 3)
        || !digits.bytes().all(|byte| byte.is_ascii_digit())
    {
        return Err(format!("the {what} {text:?} is not a whole number"));
    }
    digits.parse().map_err(|_| format!("the {what} {text:?} is too large"))
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let one = if text.starts_with(char::is_alphabetic) { "1" } else { "" };
    match humantime::parse_duration(&format!("{one}{text}")) {
        Ok(Duration::ZERO) => Err("the period is zero".into()),
        Ok(period) => Ok(period),
        Err(_) => Err(format!("the period {text:?} is not a length of time")),
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(&str, u64); 7] = [
            ("day", 86_400_000_000_000),
            ("h", 3_600_000_000_000),
            ("min", 60_000_000_000),
            ("s", 1_000_000_000),
            ("ms", 1_000_000),
            ("us", 1_000),
            ("ns", 1),
        ];
        if self.rates().is_empty() {
            return f.write_str("unlimited");
        }
        for (i, rate) in self.rates().iter().enumerate() {
            let (unit, nanos) =
                UNITS.into_iter().find(|(_, nanos)| rate.period % nanos == 0).unwrap_or(UNITS[6]);
            write!(f, "{}{}/", if i > 0 { " and " } else { "" }, rate.count)?;
            match rate.period / nanos {
                1 => f.write_str(unit)?,
                many => write!(f, "{many}{unit}")?,
            }
            if rate.burst != rate.count {
                write!(f, " burst {}", rate.burst)?;
            }
        }
        Ok(())
    }
}
