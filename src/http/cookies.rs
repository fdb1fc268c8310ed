//! The cookies of a request.

use std::borrow::Cow;

use http::HeaderMap;
use http::header::COOKIE;

use super::address::Unidentified;
use super::path::decode;
use super::text::{split_once, unquote};
use crate::rejection::Reason;

/// Each name with its value. HTTP/2 may send them in several headers.
pub(crate) fn all(headers: &HeaderMap) -> impl Iterator<Item = (Cow<'_, [u8]>, Cow<'_, [u8]>)> {
    let lines = headers.get_all(COOKIE).into_iter();
    let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    pairs.filter_map(|pair| {
        let (name, value) = split_once(pair, b'=')?;
        Some((decode(name.trim_ascii()), normalize(value)))
    })
}

/// Servers differ in which of two cookies of one name they read, so a client could pair its real one with a
/// made-up one. Reading either, or neither, would then give it a quota that is not its own.
pub(crate) fn value<'a>(
    headers: &'a HeaderMap,
    name: &str,
) -> Result<Option<Cow<'a, [u8]>>, Unidentified> {
    let named = all(headers).filter(|cookie| cookie.0 == name.as_bytes());
    let mut values = named.map(|(_, value)| value);
    let first = values.next();
    match values.all(|other| Some(other) == first) {
        true => Ok(first),
        false => Err(Unidentified(Reason::AmbiguousCookie)),
    }
}

/// Many servers take off quotes and percent-encoding, so those must not make another client.
pub(crate) fn normalize(value: &[u8]) -> Cow<'_, [u8]> {
    match decode(value) {
        Cow::Borrowed(value) => unquote(value.trim_ascii()).into(),
        Cow::Owned(value) => unquote(value.trim_ascii()).to_vec().into(),
    }
}
