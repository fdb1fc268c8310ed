//! Who is asking.

use std::cell::Cell;
use std::net::IpAddr;

use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, Request};

use super::forwarded;
use super::proxies::{Proxies, Trusted, is_private};
use super::server::peer;
use crate::error::ConfigError;
use crate::key::{DEFAULT_IPV6_PREFIX, Key};
use crate::rejection::Reason;

/// How [`key_by_address`](crate::LimitLayer::key_by_address) finds a request's client.
///
/// It starts from the socket's peer, and believes a forwarding header only as you tell it to.
///
/// | In front of the server | Write |
/// |---|---|
/// | nothing | [`new`](Self::new) |
/// | proxies whose addresses you know | [`trusted_proxies`](Self::trusted_proxies) |
/// | a known number of proxies, which no client can go around | [`proxy_hops`](Self::proxy_hops) |
/// | nothing, but clients on your own network send forwarding headers | [`direct`](Self::direct) |
///
/// The server must supply the peer.
///
/// | Server | What supplies the peer |
/// |---|---|
/// | axum | feature `axum`, and `into_make_service_with_connect_info::<SocketAddr>()` |
/// | tonic | feature `tonic` |
/// | hyper | a [`SocketAddr`](std::net::SocketAddr) that you insert into the request's extensions |
///
/// ```
/// use std::net::SocketAddr;
/// use tower_weir::ClientAddress;
///
/// let client = ClientAddress::new().trusted_proxies(["10.0.0.0/8"])?.ipv6_prefix(64);
///
/// let (req, ()) = http::Request::builder()
///     .extension(SocketAddr::from(([10, 0, 0, 1], 4711)))
///     .header("x-forwarded-for", "192.0.2.1, 203.0.113.7")
///     .body(())?
///     .into_parts();
/// assert_eq!(client.ip(&req), Some([203, 0, 113, 7].into()));
/// assert!(client.key(&req).is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ClientAddress {
    proxies: Proxies,
    header: HeaderName,
    ipv6_prefix: u8,
}

/// The address or the cookie that tells who is asking is needed, and is unknown for this reason.
#[derive(Clone, Copy)]
pub(crate) struct Unidentified(pub(crate) Reason);

/// What [`ClientAddress`] can read. Users can neither name nor implement this.
pub trait AnyRequest {
    fn head(&self) -> (&HeaderMap, &Extensions);
}

impl AnyRequest for Parts {
    fn head(&self) -> (&HeaderMap, &Extensions) {
        (&self.headers, &self.extensions)
    }
}

impl<B> AnyRequest for Request<B> {
    fn head(&self) -> (&HeaderMap, &Extensions) {
        (self.headers(), self.extensions())
    }
}

impl<R: AnyRequest> AnyRequest for &R {
    fn head(&self) -> (&HeaderMap, &Extensions) {
        R::head(self)
    }
}

impl<R: AnyRequest> AnyRequest for &mut R {
    fn head(&self) -> (&HeaderMap, &Extensions) {
        R::head(self)
    }
}

impl ClientAddress {
    /// The socket's peer, with IPv6 grouped by /56.
    ///
    /// A forwarding header from a private or loopback peer shows that there is a proxy. Believing it could let
    /// clients forge their addresses, and ignoring it would make all clients one. So such a request has no address.
    pub fn new() -> Self {
        Self {
            proxies: Proxies::default(),
            header: HeaderName::from_static("x-forwarded-for"),
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
        }
    }

    /// The socket's peer, whatever headers it sends. It says that there is no proxy.
    ///
    /// ```
    /// use tower_weir::{ClientAddress, Quota, RateLayer};
    ///
    /// let for_each_service = RateLayer::new(Quota::per_second(500)).key_by_address(ClientAddress::direct());
    /// ```
    pub fn direct() -> Self {
        let mut direct = Self::new();
        direct.proxies.trusted = Some(Trusted::default());
        direct
    }

    /// Believes the forwarding header from these proxies and no others. Each is a range or one
    /// address. The word `unix` trusts a peer that has no address, as on a Unix socket. The
    /// [guide](crate::guide::keys#behind-a-proxy) has the settings for common proxies.
    ///
    /// The header is read from the right, and the first address that is not trusted is the client.
    /// If something unreadable comes first, the proxy that passed it on is the client. If clients have addresses
    /// in these ranges too, add [`proxy_hops`](Self::proxy_hops), or they can pose as proxies.
    ///
    /// `0.0.0.0/0` and `::/0` trust any peer, but no entry of the header. An empty list is the same as
    /// [`direct`](Self::direct).
    ///
    /// # Errors
    ///
    /// If one of them is neither a range nor an address.
    pub fn trusted_proxies(
        mut self,
        proxies: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        self.proxies.trusted = Some(Trusted::parse(proxies)?);
        Ok(self)
    }

    /// Takes the client from the forwarding header's entry that is `hops` from the right, or from the leftmost if
    /// there are fewer. Use it when every request passes that many proxies, and each adds one entry. 0 means no proxy.
    ///
    /// By itself it believes any peer, and needs none. Add [`trusted_proxies`](Self::trusted_proxies) if a client
    /// could reach the server directly, and the peer must then be one of those.
    ///
    /// ```
    /// // A CDN adds the client, and the balancer adds the CDN.
    /// let client = tower_weir::ClientAddress::new().proxy_hops(2);
    ///
    /// let req = http::Request::get("/").header("x-forwarded-for", "1.1.1.1, 203.0.113.7, 192.0.2.9").body(())?;
    /// assert_eq!(client.ip(&req), Some([203, 0, 113, 7].into()));
    /// # Ok::<(), http::Error>(())
    /// ```
    pub fn proxy_hops(mut self, hops: usize) -> Self {
        self.proxies.hops = Some(hops);
        self
    }

    /// Reads this header from trusted proxies, in place of `X-Forwarded-For`.
    ///
    /// `Forwarded` is read as in RFC 7239, and any other as a list of addresses. Name the one that
    /// your proxy writes: it passes the others on just as the client sent them.
    ///
    /// ```
    /// let client = tower_weir::ClientAddress::new()
    ///     .trusted_proxies(["::1"])?
    ///     .forwarded_header(http::header::FORWARDED);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn forwarded_header(self, header: HeaderName) -> Self {
        Self { header, ..self }
    }

    /// Counts IPv6 addresses that share their first `bits` as one client.
    ///
    /// A host picks freely within a /64, and a home is often given a /56. An IPv4 client that arrives
    /// through NAT64, 6to4 or Teredo is known by its IPv4 address.
    ///
    /// # Panics
    ///
    /// If `bits` is above 128.
    #[track_caller]
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        assert!(
            bits <= 128,
            "`ipv6_prefix({bits})` is longer than an address"
        );
        Self {
            ipv6_prefix: bits,
            ..self
        }
    }

    /// The client's whole address, or `None` if the server supplied no peer or the proxy is not listed.
    ///
    /// `req` is an `http::Request`, its `Parts`, or a `tonic::Request`.
    #[inline]
    pub fn ip(&self, req: &impl AnyRequest) -> Option<IpAddr> {
        self.find(req)
            .inspect_err(|&cause| LAST_FAILURE.set(Some(cause)))
            .ok()
    }

    /// The client's key, for your own hooks: its address, or its IPv6 prefix.
    ///
    /// If a key, a tenant or a value for the limits file is `None` because this was, the request gets the same 500 as under
    /// [`key_by_address`](crate::LimitLayer::key_by_address).
    ///
    /// ```
    /// use tower_weir::{ClientAddress, Key, Quota, RateLayer};
    ///
    /// #[derive(Clone)]
    /// struct User(u64);
    ///
    /// let client = ClientAddress::new();
    /// let by_user_or_address = RateLayer::new(Quota::per_second(10)).key(move |req| match req.extensions.get() {
    ///     Some(&User(id)) => Some(Key::from(id)),
    ///     None => client.key(req),
    /// });
    /// ```
    #[inline]
    pub fn key(&self, req: &impl AnyRequest) -> Option<Key> {
        Some(self.key_of(self.ip(req)?))
    }

    #[inline]
    pub(super) fn find(&self, req: &impl AnyRequest) -> Result<IpAddr, Unidentified> {
        let (headers, extensions) = req.head();
        let peer = peer(extensions).map(|peer| peer.to_canonical());
        if self.proxies.include(peer)
            && let Some(client) = self
                .proxies
                .client_among(forwarded::hops(headers, &self.header))
        {
            return Ok(client);
        }
        let peer = peer.ok_or(Unidentified(Reason::NoAddress))?;
        let seems_a_proxy =
            is_private(peer) && !self.proxies.are_ruled_out() && forwarded::names_a_client(headers);
        if seems_a_proxy && self.proxies.are_unknown() {
            return Err(Unidentified(Reason::UnlistedProxy));
        }
        #[cfg(feature = "tracing")]
        if seems_a_proxy {
            warn_of_unread_header(&self.header);
        }
        Ok(peer)
    }

    #[inline]
    pub(crate) fn key_of(&self, client: IpAddr) -> Key {
        Key::of_address(client, self.ipv6_prefix)
    }

    /// The address, or the IPv6 prefix, that is the key of `client`.
    #[cfg(feature = "config")]
    pub(crate) fn describe(&self, client: IpAddr) -> String {
        if client.is_ipv4() {
            return client.to_string();
        }
        let prefix = ipnet::IpNet::new(client, self.ipv6_prefix).map(|range| range.trunc());
        match (crate::key::embedded_ipv4(client), prefix) {
            (Some(v4), _) => v4.to_string(),
            (None, Ok(prefix)) if self.key_of(prefix.addr()) == self.key_of(client) => {
                prefix.to_string()
            }
            _ => client.to_string(),
        }
    }

    /// Refuses a setting that would silently be ignored.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let has_none = self.proxies.are_ruled_out() || self.proxies.are_unknown();
        if self.proxies.contradict() {
            Err(
                "`.proxy_hops` contradicts `direct()` or `.trusted_proxies` on whether there is a proxy",
            )
        } else if has_none && self.header != Self::new().header {
            Err("`.forwarded_header` is never believed without `.trusted_proxies` or `.proxy_hops`")
        } else {
            Ok(())
        }
    }
}

/// The user has listed proxies, so this peer may be a client. But more often the list or the header is wrong.
#[cfg(feature = "tracing")]
fn warn_of_unread_header(header: &HeaderName) {
    static WARNING: crate::warning::Warning = crate::warning::Warning::new();
    if WARNING.is_due() {
        tracing::warn!(
            target: "tower_weir",
            "a private peer sent a forwarding header but counts as the client; if it is a proxy, it is \
             missing from `trusted_proxies` or does not write `{header}`"
        );
    }
}

thread_local! {
    /// Why `ip` last returned `None`. A user's closure has no other way to pass that on.
    static LAST_FAILURE: Cell<Option<Unidentified>> = const { Cell::new(None) };
}

/// Runs a user's closure. If that finds nothing for lack of an address, all clients would share one key.
#[inline]
pub(crate) fn unless_address_failed<T>(
    find: impl FnOnce() -> Option<T>,
) -> Result<Option<T>, Unidentified> {
    LAST_FAILURE.set(None);
    match find() {
        None => LAST_FAILURE.get().map_or(Ok(None), Err),
        found => Ok(found),
    }
}

impl Default for ClientAddress {
    fn default() -> Self {
        Self::new()
    }
}
