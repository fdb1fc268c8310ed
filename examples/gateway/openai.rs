//! OpenAI's six `x-ratelimit-*` headers.

use std::time::Duration;

use http::HeaderMap;
use tower_weir::Usage;

type Names = [&'static str; 3];

pub const REQUESTS: Names = [
    "x-ratelimit-limit-requests",
    "x-ratelimit-remaining-requests",
    "x-ratelimit-reset-requests",
];
pub const TOKENS: Names = [
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset-tokens",
];

pub fn write([limit, remaining, reset]: Names) -> impl Fn(&[Usage], &mut HeaderMap) {
    move |usage, headers| {
        let seconds = usage[0].resets_in().unwrap_or_default().as_secs_f64();
        headers.insert(limit, usage[0].limit().into());
        headers.insert(remaining, usage[0].remaining().into());
        headers.insert(
            reset,
            format!("{seconds:.3}s").try_into().expect("it is ASCII"),
        );
    }
}

/// A reset is written as `20ms`, `7.66s` or `6m0s`.
pub fn read(headers: &HeaderMap, [_, remaining, reset]: Names) -> Option<(u64, Duration)> {
    let text = |name| headers.get(name)?.to_str().ok();
    Some((
        text(remaining)?.parse().ok()?,
        humantime::parse_duration(text(reset)?).ok()?,
    ))
}
