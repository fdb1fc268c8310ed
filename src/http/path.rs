//! The ways in which a router might read a path.
//!
//! Routers and proxies differ in what they decode and tidy up, so a client can spell one path in
//! many ways. A limit applies if it covers any reading of the path.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use crate::error::excerpt;

pub(crate) type Segments<'a> = Vec<Cow<'a, [u8]>>;

/// The path that the client sent. A nested axum router has taken its prefix off the URI.
pub(crate) fn as_sent(req: &http::request::Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = req.extensions.get() {
        return uri.path();
    }
    req.uri.path()
}

/// The segments as they were sent. The root has none, and a final slash makes an empty one.
pub(crate) fn split(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let rest = path.strip_prefix(b"/").unwrap_or(path);
    rest.split(|&byte| byte == b'/')
        .skip(usize::from(rest.is_empty()))
}

/// Whether every router reads the path just as [`split`] does.
pub(crate) fn is_ordinary(path: &[u8]) -> bool {
    !path.contains(&b'%') && split(path).all(|segment| !matches!(segment, b"" | b"." | b".."))
}

pub(crate) fn decode(segment: &[u8]) -> Cow<'_, [u8]> {
    percent_decode(segment).into()
}

/// Decodes first, so `%2F` separates segments. Then it drops empty and dot segments.
pub(crate) fn cleaned(path: &[u8]) -> Segments<'static> {
    resolve_dots(split(&decode(path)).map(|segment| segment.to_vec().into()))
}

/// The decoded segments as sent, then without the empty ones, then without dot segments too, and
/// lastly [`cleaned`].
pub(crate) fn readings(path: &[u8]) -> [Segments<'_>; 4] {
    let sent = || split(path).map(decode);
    let without_empty = sent().filter(|segment| !segment.is_empty()).collect();
    [
        sent().collect(),
        without_empty,
        resolve_dots(sent()),
        cleaned(path),
    ]
}

fn resolve_dots<'a>(segments: impl Iterator<Item = Cow<'a, [u8]>>) -> Segments<'a> {
    let mut resolved = Segments::new();
    for segment in segments {
        match &*segment {
            b"" | b"." => {}
            b".." => _ = resolved.pop(),
            _ => resolved.push(segment),
        }
    }
    resolved
}

/// Refuses a prefix that could never match, because it would silently limit nothing.
pub(crate) fn check_prefix(prefix: &str) -> Result<(), String> {
    if prefix.starts_with('/') && !prefix.contains(['*', '{', '?', ' ']) {
        return Ok(());
    }
    Err(format!(
        "{} is not a plain path such as \"/search\" or \"/shop.Cart/Add\"; \
         a path covers all below it, with no wildcard",
        excerpt(prefix)
    ))
}

/// Says why a prefix that is allowed is probably a mistake.
pub(crate) fn doubt_prefix(prefix: &str) -> Option<String> {
    let cause = if prefix.contains("/:") {
        "`only` has no parameters, so this matches only a literal colon"
    } else if prefix.contains('#') {
        "clients do not send the part from `#` on, so this will not match"
    } else {
        return None;
    };
    Some(format!("{}: {cause}", excerpt(prefix)))
}
