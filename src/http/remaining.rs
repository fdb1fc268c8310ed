//! Reads how much a provider says is left, and for how long.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{AGE, DATE};
use http::response::Parts;

use super::headers::{RATE_LIMIT, X_REMAINING, X_RESET};
use super::text::{digits, seconds, split_backwards};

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
    let lines = || {
        headers
            .get_all(RATE_LIMIT)
            .into_iter()
            .map(|line| line.as_bytes())
    };
    let items = lines().flat_map(|line| split_backwards(line, b','));
    let of_item = |item, left, reset| named(item, b';', left).zip(named(item, b';', reset));
    // Draft 12 has `a` and `w`, drafts 8 to 11 have `r` and `t`, and draft 7 is one dictionary.
    let items = items.map(|item| of_item(item, "a", "w").or(of_item(item, "r", "t")));
    let dictionaries =
        lines().map(|line| named(line, b',', "remaining").zip(named(line, b',', "reset")));

    let texts = items.chain(dictionaries).chain(pairs).flatten();
    texts
        .filter_map(|(left, reset)| Some((digits(left)?, resets_in(reset, headers)?)))
        .min_by_key(|&(left, resets_in)| (left, Reverse(resets_in)))
}

/// The value of `name=value` in a list.
fn named<'a>(list: &'a [u8], separator: u8, name: &str) -> Option<&'a [u8]> {
    split_backwards(list, separator)
        .find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

fn resets_in(text: &[u8], headers: &HeaderMap) -> Option<Duration> {
    let reset = seconds(text)?;
    if reset < UNIX_TIME {
        return Some(reset);
    }
    // Our clock may be wrong, and the provider's date has only whole seconds.
    let mut now = SystemTime::now();
    let date = headers.get(DATE).and_then(|date| date.to_str().ok());
    if let Some(date) = date.and_then(|date| httpdate::parse_http_date(date).ok())
        && !(date..date + Duration::from_secs(1)).contains(&now)
    {
        now = date;
    }
    Some(reset.saturating_sub(now.duration_since(SystemTime::UNIX_EPOCH).ok()?))
}
