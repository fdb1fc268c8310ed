//! Reads how much a provider says is left, and for how long.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{AGE, DATE};
use http::response::Parts;

use super::headers::{RATE_LIMIT, X_REMAINING, X_RESET};
use super::text::{date_in, digits, items_in, seconds, split_backwards};

/// No window lasts the 31 years from which a reset is taken for a Unix time.
const UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);

/// Of several counts it returns the lowest, and of equal ones that which lasts the longest.
pub(crate) fn remaining(response: &Parts) -> Option<(u64, Duration)> {
    let headers = &response.headers;
    // A cache has kept the count of an earlier call, which may have been someone else's.
    if headers.get(AGE).is_some_and(|age| age != "0") {
        return None;
    }
    let value = |name: &str| Some(headers.get(name)?.as_bytes().trim_ascii());
    let pairs = [
        ("ratelimit-remaining", "ratelimit-reset"),
        (X_REMAINING.as_str(), X_RESET.as_str()),
    ]
    .map(|(left, reset)| value(left).zip(value(reset)));
    // Draft 12 has `a` and `w`, drafts 8 to 11 have `r` and `t`, and draft 7 is one dictionary.
    let items = items_in(headers, &RATE_LIMIT)
        .map(|item| pair_in(item, b';', "a", "w").or(pair_in(item, b';', "r", "t")));
    let lines = headers.get_all(RATE_LIMIT).into_iter();
    let dictionaries = lines.map(|line| pair_in(line.as_bytes(), b',', "remaining", "reset"));

    let texts = items.chain(dictionaries).chain(pairs).flatten();
    texts
        .filter_map(|(left, reset)| Some((digits(left)?, resets_in(reset, headers)?)))
        .min_by_key(|&(left, resets_in)| (left, Reverse(resets_in)))
}

/// The values with these two names in a list of `name=value`.
fn pair_in<'a>(
    list: &'a [u8],
    separator: u8,
    left: &str,
    reset: &str,
) -> Option<(&'a [u8], &'a [u8])> {
    let value = |name: &str| {
        split_backwards(list, separator)
            .find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    value(left).zip(value(reset))
}

fn resets_in(text: &[u8], headers: &HeaderMap) -> Option<Duration> {
    let reset = seconds(text)?;
    if reset < UNIX_TIME {
        return Some(reset);
    }
    // Our clock may be wrong, and the provider's date has only whole seconds.
    let mut now = SystemTime::now();
    if let Some(date) = date_in(headers, DATE)
        && !(date..date + Duration::from_secs(1)).contains(&now)
    {
        now = date;
    }
    Some(reset.saturating_sub(now.duration_since(SystemTime::UNIX_EPOCH).ok()?))
}
