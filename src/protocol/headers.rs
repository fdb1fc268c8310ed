//! The fields that tell a client about its quota.

use std::fmt::Write;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Response};

use super::whole_seconds;
use crate::engine::bucket::Level;
use crate::value::NANOS_PER_SECOND;

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// A structured field's integers have at most 15 digits.
const LARGEST: u64 = 999_999_999_999_999;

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
    let seconds = whole_seconds(Duration::from_nanos(level.rate.period));
    let count = u128::from(level.rate.count) * u128::from(seconds * NANOS_PER_SECOND)
        / u128::from(level.rate.period);
    let mut item = unused_name(headers, name);
    let name_len = item.len();
    for (field, key, amount, window) in [
        (POLICY, ";q=", count.min(LARGEST.into()) as u64, seconds),
        (RATE_LIMIT, ";a=", level.available.min(LARGEST), window),
    ] {
        item.truncate(name_len);
        _ = write!(item, "{key}{amount};w={window}");
        if let Ok(value) = item.as_str().try_into() {
            headers.append(field, value);
        }
    }
}

/// The first of `"name"`, `"name-2"`, … that no other quota or layer has used, ignoring case.
fn unused_name(headers: &HeaderMap, name: &str) -> String {
    let mut quoted = String::with_capacity(name.len() + 48);
    super::push_quoted(&mut quoted, name);
    let stem = quoted.len() - 1;
    let is_used = |quoted: &str| {
        let mut lines = headers.get_all(POLICY).into_iter();
        lines.any(|line| {
            line.as_bytes()
                .windows(quoted.len())
                .any(|text| text.eq_ignore_ascii_case(quoted.as_bytes()))
        })
    };
    let mut number = 1;
    while is_used(&quoted) {
        number += 1;
        quoted.truncate(stem);
        _ = write!(quoted, "-{number}\"");
    }
    quoted
}

/// These fields hold one quota, so they show the one with the least left, and then the longest wait.
fn keep_tightest(headers: &mut HeaderMap, level: &Level, window: u64) {
    let number = |name| super::digits(headers.get(name)?.as_bytes());
    let shown = number(X_REMAINING).map(|left| (left, std::cmp::Reverse(number(X_RESET))));
    if shown.is_none_or(|shown| (level.available, std::cmp::Reverse(Some(window))) < shown) {
        headers.insert(X_LIMIT, level.rate.burst.into());
        headers.insert(X_REMAINING, level.available.into());
        headers.insert(X_RESET, window.into());
    }
}
