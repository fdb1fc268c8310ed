//! The fields that tell a client about its quota.

use std::cmp::Reverse;
use std::time::Duration;

use http::header::Entry;
use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::{number, whole_seconds};
use crate::engine::bucket::Level;
use crate::value::{NANOS_PER_SECOND, Rate};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// A structured field's integers have at most 15 digits.
const LARGEST: u64 = 999_999_999_999_999;

/// One item of a field, on the stack. The longest name, escaped, and three numbers fit.
struct Item {
    bytes: [u8; 224],
    len: usize,
}

impl Item {
    #[inline]
    fn push(&mut self, text: &str) {
        self.bytes[self.len..][..text.len()].copy_from_slice(text.as_bytes());
        self.len += text.len();
    }

    #[inline]
    fn push_number(&mut self, before: &str, number: u64) {
        self.push(before);
        self.push(itoa::Buffer::new().format(number));
    }

    /// Turns `"name"` into `"name-2"` and so on, until no other item has it, ignoring case.
    fn make_unique(&mut self, headers: &HeaderMap) {
        let (lines, stem) = (headers.get_all(POLICY), self.len - 1);
        for number in 2.. {
            let mut texts = lines.iter().flat_map(|line| line.as_bytes().windows(self.len));
            if !texts.any(|text| text.eq_ignore_ascii_case(&self.bytes[..self.len])) {
                return;
            }
            self.len = stem;
            self.push_number("-", number);
            self.push("\"");
        }
    }
}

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
    let mut item = Item { bytes: [0; 224], len: 0 };
    super::quote(name, |text| item.push(text));
    if !headers.is_empty() {
        item.make_unique(headers);
    }
    let name_len = item.len;
    let mut value = |key, amount: u64, window| {
        item.len = name_len;
        item.push_number(key, amount.min(LARGEST));
        item.push_number(";w=", window);
        HeaderValue::from_bytes(&item.bytes[..item.len]).expect("names are printable ASCII")
    };
    let policy = value(";q=", count.try_into().unwrap_or(u64::MAX), seconds);
    let limit = value(";a=", level.available, window);
    headers.append(POLICY, policy);
    headers.append(RATE_LIMIT, limit);
}

/// These fields hold one quota, so they show the one with the least left, then the longest wait.
fn keep_tightest(headers: &mut HeaderMap, level: &Level, window: u64) {
    if let Entry::Vacant(remaining) = headers.entry(X_REMAINING) {
        remaining.insert(number(level.available));
    } else {
        let read = |name| super::digits(headers.get(name)?.as_bytes());
        let shown = read(X_REMAINING).map(|left| (left, Reverse(read(X_RESET))));
        if shown.is_some_and(|shown| shown <= (level.available, Reverse(Some(window)))) {
            return;
        }
        headers.insert(X_REMAINING, number(level.available));
    }
    headers.insert(X_LIMIT, number(level.rate.burst));
    headers.insert(X_RESET, number(window));
}
