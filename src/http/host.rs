//! Which host a request is for.

use http::header::HOST;
use http::request::Parts;
use smallvec::SmallVec;

use super::text::split_once;
use crate::key::Key;

/// A host in lower case, without a port or a final dot.
pub(crate) type Host = SmallVec<[u8; 128]>;

/// The host in the URI and the one in the `Host` header. HTTP/2 sends the first, HTTP/1 usually
/// sends the second, and the first counts if there are both.
pub(crate) fn hosts(req: &Parts) -> impl Iterator<Item = Host> {
    let in_header = std::iter::once_with(|| req.headers.get(HOST)).flatten();
    let in_uri = req.uri.host().map(str::as_bytes);
    in_uri
        .into_iter()
        .chain(in_header.map(|value| value.as_bytes()))
        .map(normalize)
}

pub(crate) fn normalize(host: &[u8]) -> Host {
    let host = host.trim_ascii();
    let without_port = match host.iter().position(|&byte| byte == b']') {
        Some(bracket) => &host[..=bracket],
        None => split_once(host, b':').map_or(host, |(name, _)| name),
    };
    let mut host = Host::from_slice(without_port.strip_suffix(b".").unwrap_or(without_port));
    host.make_ascii_lowercase();
    host
}

impl Key {
    /// The key of the host that a request is for, or `None` if it names no host.
    ///
    /// It ignores case and the port, and is the same on HTTP/1 and HTTP/2. Do not read the `Host`
    /// header yourself, because HTTP/2 does not have one.
    ///
    /// ```
    /// use tower_weir::Key;
    ///
    /// let (http1, ()) = http::Request::get("/").header("host", "Example.com:8443").body(())?.into_parts();
    /// let (http2, ()) = http::Request::get("https://example.com/").body(())?.into_parts();
    /// assert_eq!(Key::from_host(&http1), Key::from_host(&http2));
    /// # Ok::<(), http::Error>(())
    /// ```
    pub fn from_host(req: &Parts) -> Option<Self> {
        hosts(req).next().map(Self::new)
    }
}
