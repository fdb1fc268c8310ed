//! The fields that tell a client about its quota.

use std::cmp::Reverse;
use std::time::Duration;

use http::header::Entry;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use smallvec::SmallVec;

use super::whole_seconds;
use crate::engine::bucket::Level;
use crate::value::{NANOS_PER_SECOND, Rate};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// A structured field's integers have at most 15 digits.
const LARGEST: u64 = 999_999_999_999_999;

type Text = SmallVec<[u8; 128]>;

/// Which fields a layer sends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Styles {
    pub(crate) standard: bool,
    pub(crate) x: bool,
}

impl Styles {
    pub(crate) fn any(self) -> bool {
        self.standard || self.x
    }

    pub(crate) fn write<B>(
        self,
        response: &mut Response<B>,
        name: Option<&str>,
        levels: &[Level],
        refused: bool,
    ) {
        if response.status().is_redirection() {
            return;
        }
        let headers = response.headers_mut();
        for level in levels {
            // `Retry-After` must not fall before the window ends, so a spent quota's is its wait.
            let window = match level.until_fits.filter(|wait| refused && !wait.is_zero()) {
                Some(wait) => whole_seconds(wait),
                None => whole_seconds(level.until_full),
            };
            if self.standard {
                append_draft_12(headers, name.unwrap_or("default"), level, window);
            }
            if self.x {
                keep_tightest(headers, level, window);
            }
        }
    }
}

/// Appends one item to each field of draft-ietf-httpapi-ratelimit-headers-12.
fn append_draft_12(headers: &mut HeaderMap, name: &str, level: &Level, window: u64) {
    let Rate { count, period, .. } = level.rate;
    let seconds = whole_seconds(Duration::from_nanos(period));
    let count = match seconds * NANOS_PER_SECOND {
        whole if whole == period => count.into(),
        longer => u128::from(count) * u128::from(longer) / u128::from(period),
    };
    let mut item = Text::new();
    super::quote(name, |text| item.extend_from_slice(text.as_bytes()));
    if !headers.is_empty() {
        make_unique(&mut item, headers);
    }
    let name_len = item.len();
    for (field, key, amount, window) in [
        (POLICY, b";q=", count.min(LARGEST.into()) as u64, seconds),
        (RATE_LIMIT, b";a=", level.available.min(LARGEST), window),
    ] {
        item.truncate(name_len);
        push_number(&mut item, key, amount);
        push_number(&mut item, b";w=", window);
        if let Ok(value) = HeaderValue::from_bytes(&item) {
            headers.append(field, value);
        }
    }
}

#[inline]
fn push_number(text: &mut Text, before: &[u8], number: u64) {
    text.extend_from_slice(before);
    text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// Turns `"name"` into `"name-2"` and so on, until no other quota or layer has it, ignoring case.
fn make_unique(quoted: &mut Text, headers: &HeaderMap) {
    let (lines, stem) = (headers.get_all(POLICY), quoted.len() - 1);
    for number in 2.. {
        let mut texts = lines.iter().flat_map(|line| line.as_bytes().windows(quoted.len()));
        if !texts.any(|text| text.eq_ignore_ascii_case(quoted)) {
            return;
        }
        quoted.truncate(stem);
        push_number(quoted, b"-", number);
        quoted.push(b'"');
    }
}

/// These fields hold one quota, so they show the one with the least left, then the longest wait.
fn keep_tightest(headers: &mut HeaderMap, level: &Level, window: u64) {
    if let Entry::Vacant(remaining) = headers.entry(X_REMAINING) {
        remaining.insert(level.available.into());
    } else {
        let number = |name| super::digits(headers.get(name)?.as_bytes());
        let shown = number(X_REMAINING).map(|left| (left, Reverse(number(X_RESET))));
        if shown.is_some_and(|shown| shown <= (level.available, Reverse(Some(window)))) {
            return;
        }
        headers.insert(X_REMAINING, level.available.into());
    }
    headers.insert(X_LIMIT, level.rate.burst.into());
    headers.insert(X_RESET, window.into());
}
