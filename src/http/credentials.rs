//! One spelling for each credential.

use std::borrow::Cow;

use http::HeaderName;
use http::header::AUTHORIZATION;

/// A server accepts `bearer  x` for `Bearer x`, so both must be one client. The usual spelling stays as it
/// is, and so keeps the key under which it is stored. So does any other value.
pub(crate) fn normalize<'a>(header: &HeaderName, value: &'a [u8]) -> Cow<'a, [u8]> {
    match header == AUTHORIZATION {
        true => respell(value.trim_ascii()).unwrap_or(value.into()),
        false => value.into(),
    }
}

/// `None` unless the scheme is a known one.
fn respell(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let (scheme, rest) = value.split_at(value.iter().position(u8::is_ascii_whitespace)?);
    let mut known = [&b"Bearer "[..], b"Basic "].into_iter();
    let usual = known.find(|usual| usual.trim_ascii().eq_ignore_ascii_case(scheme))?;
    let token = rest.trim_ascii();
    Some(match value.strip_prefix(usual) == Some(token) {
        true => Cow::Borrowed(value),
        false => Cow::Owned([usual, token].concat()),
    })
}
