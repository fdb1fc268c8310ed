//! The fields that tell a client about its quota.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use smallvec::SmallVec;

use super::caching::may_be_shared;
use super::refusal::{RETRY_AFTER_MS, is_our_refusal};
use super::text::{
    items_in, number, number_in, quote, split_backwards, unquote, whole_millis, whole_seconds,
};
use crate::limit::usage::{Level, Usage};
use crate::quota::value::{Part, Quota};
use crate::time::Nanos;

pub(super) const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
pub(super) const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
pub(super) const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// A structured field's integers have at most 15 digits.
const LARGEST: u64 = 999_999_999_999_999;

/// Its first argument is the limit's name.
pub(crate) type UsageHook = Arc<dyn Fn(&str, &[Usage], &mut HeaderMap) + Send + Sync>;

/// Which fields one limit sends.
#[derive(Default)]
pub(crate) struct QuotaHeaders {
    pub(crate) standard: bool,
    pub(crate) x: bool,
    pub(crate) custom: Option<UsageHook>,
    /// What was last added to the limit's name to tell it from another's, as in `"default-2"`. It is
    /// remembered so that the name stays the same on responses which the other limit never saw.
    suffix: AtomicU64,
}

impl Clone for QuotaHeaders {
    fn clone(&self) -> Self {
        self.or(&Self::default())
    }
}

/// What the limit did with the request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Admitted,
    Refused,
}

impl QuotaHeaders {
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.standard || self.x || self.custom.is_some()
    }

    pub(crate) fn or(&self, other: &Self) -> Self {
        Self {
            standard: self.standard || other.standard,
            x: self.x || other.x,
            custom: self.custom.clone().or(other.custom.clone()),
            ..Self::default()
        }
    }

    pub(crate) fn write<B>(
        &self,
        response: &mut Response<B>,
        name: Option<&str>,
        levels: &[Level],
        role: Role,
        taken: &mut TakenNames,
    ) {
        if levels.is_empty() || !may_show_balance(response) {
            return;
        }
        let is_refusal = !response.status().is_success() && is_our_refusal(response.extensions());
        let is_rate_refusal = is_refusal && response.status() == StatusCode::TOO_MANY_REQUESTS;
        let headers = response.headers_mut();
        let name = name.unwrap_or("default");
        if self.standard {
            let mut suffix = self.suffix.load(Relaxed).max(1);
            for (index, level) in levels.iter().enumerate() {
                let mut item = Item::named(name);
                let used = item.make_unique(suffix, |name| taken.claim(name, headers));
                append_draft_12(headers, item, level, role);
                if index == 0 && used != suffix {
                    self.suffix.store(used, Relaxed);
                }
                suffix = used + 1;
            }
        }
        if self.x && role == Role::Refused {
            let wait = |level: &&Level| level.until_fits.unwrap_or(Duration::MAX);
            if let Some(slowest) = levels.iter().max_by_key(wait) {
                insert_x(headers, slowest, role);
            }
        } else if self.x && !(is_rate_refusal && headers.contains_key(X_LIMIT)) {
            levels
                .iter()
                .for_each(|level| keep_tightest(headers, level));
        }
        if is_refusal && role == Role::Admitted {
            levels.iter().for_each(|level| delay_retry(headers, level));
        }
        if let Some(hook) = &self.custom {
            let usage: SmallVec<[_; Quota::MAX_PARTS]> = levels.iter().map(Usage::new).collect();
            hook(name, &usage, headers);
        }
    }
}

/// The draft leaves the fields off redirects, but a 304 is the answer itself. A shared cache would show one
/// client's balance to others.
fn may_show_balance<B>(response: &Response<B>) -> bool {
    let status = response.status();
    let is_redirect = status.is_redirection() && status != StatusCode::NOT_MODIFIED;
    !is_redirect && !may_be_shared(response.headers())
}

/// The names in one response's `RateLimit-Policy`, which must differ whatever their case.
#[derive(Default)]
pub(crate) struct TakenNames(Option<HashSet<Vec<u8>>>);

impl TakenNames {
    /// Returns whether the name was free. Most responses get only one, which needs no set.
    fn claim(&mut self, name: &[u8], headers: &HeaderMap) -> bool {
        if self.0.is_none() && !headers.contains_key(POLICY) {
            return true;
        }
        let bare = |name: &[u8]| unquote(name).to_ascii_lowercase();
        let names = self.0.get_or_insert_with(|| {
            items_in(headers, &POLICY)
                .filter_map(|item| split_backwards(item, b';').last())
                .map(bare)
                .collect()
        });
        names.insert(bare(name))
    }
}

/// The seconds for which `available` is all there is, or `None` if that is for ever.
fn window(level: &Level, role: Role) -> Option<u64> {
    // `Retry-After` must not fall before the window ends, so a spent quota's window is its wait.
    let wait = level
        .until_fits
        .filter(|wait| role == Role::Refused && !wait.is_zero());
    wait.or(level.until_full).map(whole_seconds)
}

/// A request that spent a quota and was then refused further in must not be retried before that
/// quota has room again.
fn delay_retry(headers: &mut HeaderMap, level: &Level) {
    let Some(wait) = level.until_fits.filter(|wait| !wait.is_zero()) else {
        return;
    };
    for (name, ours) in [
        (RETRY_AFTER, whole_seconds(wait)),
        (RETRY_AFTER_MS, whole_millis(wait)),
    ] {
        if let Some(theirs) = number_in(headers, &name) {
            headers.insert(name, number(ours.max(theirs)));
        }
    }
}

/// One item of a field, on the stack. The longest name, escaped, and three numbers fit.
struct Item {
    bytes: [u8; 224],
    len: usize,
}

impl Item {
    fn named(name: &str) -> Self {
        let mut item = Self {
            bytes: [0; 224],
            len: 0,
        };
        quote(name, |text| item.push(text));
        item
    }

    fn push(&mut self, text: &str) {
        self.bytes[self.len..][..text.len()].copy_from_slice(text.as_bytes());
        self.len += text.len();
    }

    fn push_number(&mut self, before: &str, number: u64) {
        self.push(before);
        self.push(itoa::Buffer::new().format(number));
    }

    /// Gives the quoted name the first suffix from `suffix` on that makes it unique. 1 is no suffix.
    fn make_unique(&mut self, mut suffix: u64, mut claim: impl FnMut(&[u8]) -> bool) -> u64 {
        let stem = self.len - 1;
        loop {
            if suffix > 1 {
                self.len = stem;
                self.push_number("-", suffix);
                self.push("\"");
            }
            if claim(&self.bytes[..self.len]) {
                return suffix;
            }
            suffix += 1;
        }
    }
}

/// Appends one item to each field of draft-ietf-httpapi-ratelimit-headers-12. `item` holds only the name.
fn append_draft_12(headers: &mut HeaderMap, mut item: Item, level: &Level, role: Role) {
    let count = level.part.count();
    let seconds = whole_seconds(level.period.into());
    // The field has only whole seconds, so the count is scaled to the rounded period.
    let count = match (level.part, Nanos::SECOND * seconds) {
        (_, whole) if whole == level.period => count.into(),
        (Part::Bucket(_), longer) => {
            u128::from(count) * u128::from(longer) / u128::from(level.period)
        }
        (Part::Window(_), longer) => u128::from(count) * u128::from(longer.0 / level.period.0),
    };
    let name_len = item.len;
    let mut value = |key, amount: u64, window: Option<u64>| {
        item.len = name_len;
        item.push_number(key, amount.min(LARGEST));
        if let Some(seconds) = window {
            item.push_number(";w=", seconds);
        }
        HeaderValue::from_bytes(&item.bytes[..item.len]).expect("names are printable ASCII")
    };
    let policy = value(";q=", count.try_into().unwrap_or(u64::MAX), Some(seconds));
    let limit = value(";a=", level.available, window(level, role));
    headers.append(POLICY, policy);
    headers.append(RATE_LIMIT, limit);
}

/// These fields hold one quota, so they show the one with the least left, then the longest wait.
fn keep_tightest(headers: &mut HeaderMap, level: &Level) {
    if let Some(left) = number_in(headers, X_REMAINING) {
        let rank = |left, reset: Option<u64>| (left, Reverse(reset.unwrap_or(u64::MAX)));
        let theirs = rank(left, number_in(headers, X_RESET));
        if theirs <= rank(level.available, window(level, Role::Admitted)) {
            return;
        }
    }
    insert_x(headers, level, Role::Admitted);
}

fn insert_x(headers: &mut HeaderMap, level: &Level, role: Role) {
    headers.insert(X_REMAINING, number(level.available));
    headers.insert(X_LIMIT, number(level.part.capacity()));
    match window(level, role) {
        Some(seconds) => headers.insert(X_RESET, number(seconds)),
        None => headers.remove(X_RESET),
    };
}
