//! Whether a response may reach other clients through a cache.

use std::time::SystemTime;

use http::header::{CACHE_CONTROL, EXPIRES};
use http::{HeaderMap, HeaderName};

use super::text::{date_in, digits, items_in, split_once};

/// Whether the response says that a shared cache, such as a CDN, may reuse it.
pub(super) fn may_be_shared(headers: &HeaderMap) -> bool {
    let mut by_cache_control = None;
    let mut by_date = false;
    for name in headers.keys() {
        if name == CACHE_CONTROL {
            by_cache_control = allows_reuse(headers, name);
        } else if name == EXPIRES {
            by_date = date_in(headers, name).is_some_and(|date| date > SystemTime::now());
        } else if is_for_cdns(name) && allows_reuse(headers, name) == Some(true) {
            return true;
        }
    }
    by_cache_control.unwrap_or(by_date)
}

/// A CDN obeys these in place of `Cache-Control`.
fn is_for_cdns(name: &HeaderName) -> bool {
    name.as_str().ends_with("-cache-control") || name == "surrogate-control"
}

/// `None` if the field's directives do not say.
fn allows_reuse(headers: &HeaderMap, name: &HeaderName) -> Option<bool> {
    let mut allows = None;
    for directive in items_in(headers, name) {
        let (word, value) = match split_once(directive, b'=') {
            Some((word, value)) => (word, Some(value)),
            None => (directive, None),
        };
        let is = |name: &str| word.eq_ignore_ascii_case(name.as_bytes());
        // With a value, `private` and `no-cache` are only about the fields that it names.
        if is("no-store") || (is("private") && value.is_none()) {
            return Some(false);
        } else if is("no-cache") && value.is_none() {
            allows = allows.max(Some(false));
        } else if ["public", "max-age", "s-maxage", "stale-while-revalidate"]
            .into_iter()
            .any(is)
        {
            allows = allows.max(Some(value.and_then(digits) != Some(0)));
        }
    }
    allows
}
