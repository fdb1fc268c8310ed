//! Numbers, names and lists as header values.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use http::header::AsHeaderName;
use http::{HeaderMap, HeaderName, HeaderValue};

/// Reads ASCII digits, and nothing else. A number that is too large saturates.
pub(crate) fn digits(text: &[u8]) -> Option<u64> {
    let digit = |byte: &u8| byte.is_ascii_digit().then(|| u64::from(byte - b'0'));
    if text.is_empty() {
        return None;
    }
    text.iter().try_fold(0u64, |number, byte| {
        Some(number.saturating_mul(10).saturating_add(digit(byte)?))
    })
}

pub(super) fn number_in(headers: &HeaderMap, name: impl AsHeaderName) -> Option<u64> {
    digits(headers.get(name)?.as_bytes())
}

pub(super) fn date_in(headers: &HeaderMap, name: impl AsHeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(headers.get(name)?.to_str().ok()?).ok()
}

/// Reads seconds, which some servers give with a fraction. A time that is too long saturates.
pub(super) fn seconds(text: &[u8]) -> Option<Duration> {
    let is_plain = |text: &&str| {
        text.bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
    };
    let seconds = str::from_utf8(text).ok().filter(is_plain)?.parse().ok()?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// A number below 1,000, as most are, needs no allocation.
pub(super) fn number(number: u64) -> HeaderValue {
    static SMALL: LazyLock<String> =
        LazyLock::new(|| (0..1000).map(|n| format!("{n:3}")).collect());
    match number {
        ..1000 => HeaderValue::from_static(SMALL[3 * number as usize..][..3].trim_ascii_start()),
        _ => number.into(),
    }
}

/// Rounds up and is never 0, because a client that comes back early is refused again.
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs()
        .saturating_add(u64::from(wait.subsec_nanos() > 0))
        .max(1)
}

/// The same in milliseconds.
pub(super) fn whole_millis(wait: Duration) -> u64 {
    let millis = wait.as_nanos().div_ceil(1_000_000).max(1);
    millis.try_into().unwrap_or(u64::MAX)
}

/// Quotes printable ASCII. JSON and structured fields escape it the same way.
pub(super) fn quote(text: &str, mut write: impl FnMut(&str)) {
    write("\"");
    let mut written = 0;
    for (at, _) in text
        .bytes()
        .enumerate()
        .filter(|(_, byte)| matches!(byte, b'"' | b'\\'))
    {
        write(&text[written..at]);
        write("\\");
        written = at;
    }
    write(&text[written..]);
    write("\"");
}

pub(super) fn unquote(text: &[u8]) -> &[u8] {
    match text {
        [b'"', inner @ .., b'"'] => inner,
        bare => bare,
    }
}

pub(super) fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

/// The items in all the lines of a list field, from the last to the first.
pub(super) fn items_in<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter().rev();
    lines.flat_map(|line| split_backwards(line.as_bytes(), b','))
}

/// The pieces between separators that are outside quotes, trimmed, without the empty ones, from the right.
pub(super) fn split_backwards(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let pieces = std::iter::from_fn(move || {
        let text = rest?;
        let mut quoted = false;
        let cut = (0..text.len()).rfind(|&i| {
            // Going backwards, a quote inside a string is its start unless a backslash precedes it.
            quoted ^= text[i] == b'"' && !(quoted && text[..i].ends_with(b"\\"));
            text[i] == separator && !quoted
        });
        rest = cut.map(|i| &text[..i]);
        Some(text[cut.map_or(0, |i| i + 1)..].trim_ascii())
    });
    pieces.filter(|piece| !piece.is_empty())
}
