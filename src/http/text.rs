//! Numbers and names as header values.

use std::sync::LazyLock;

use http::HeaderValue;

/// Reads ASCII digits, and nothing else. A number that is too large saturates.
pub(crate) fn digits(text: &[u8]) -> Option<u64> {
    let digit = |byte: &u8| byte.is_ascii_digit().then(|| u64::from(byte - b'0'));
    text.first()?;
    text.iter().try_fold(0u64, |number, byte| {
        Some(number.saturating_mul(10).saturating_add(digit(byte)?))
    })
}

/// A number as a header value. One below 1,000, as most are, needs no allocation.
pub(super) fn number(number: u64) -> HeaderValue {
    static SMALL: LazyLock<String> =
        LazyLock::new(|| (0..1000).map(|n| format!("{n:3}")).collect());
    match number {
        ..1000 => HeaderValue::from_static(SMALL[3 * number as usize..][..3].trim_ascii_start()),
        _ => number.into(),
    }
}

/// Rounds up and is never 0, because a client that comes back early is refused again.
pub(super) fn whole_seconds(wait: std::time::Duration) -> u64 {
    wait.as_secs()
        .saturating_add(u64::from(wait.subsec_nanos() > 0))
        .max(1)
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
