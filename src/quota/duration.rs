//! A length of time as people write it.

use std::time::Duration;

/// Reads text such as `1h 30min`.
///
/// `humantime` panics if its sum overflows by exactly one second, so it gets one term at a time.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let mut total = Duration::ZERO;
    let mut rest = text;
    loop {
        let unit = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let end = rest[unit..]
            .find(|c: char| c.is_ascii_digit())
            .map_or(rest.len(), |n| unit + n);
        total = total.checked_add(humantime::parse_duration(&rest[..end]).ok()?)?;
        rest = &rest[end..];
        if rest.is_empty() {
            return Some(total);
        }
    }
}
