//! Why a request was refused, and for how long.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::assert_name;
use crate::time::Nanos;

/// A limit's refusal.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{Quota, RateLimiter, Reason};
///
/// let rate = RateLimiter::new(Quota::per_minute(1));
/// rate.try_acquire(1)?;
///
/// let rejection = rate.try_acquire(1).unwrap_err();
/// assert_eq!(rejection.reason(), Reason::RateLimited);
/// assert!(rejection.retry_after() > Some(Duration::from_secs(30)));
/// assert_eq!(rejection.status(), 429);
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub(crate) reason: Reason,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) basis: Basis,
    /// The caller used up its own allowance, as opposed to the service being full.
    pub(crate) own_allowance: bool,
    pub(crate) name: Option<Arc<str>>,
}

/// What a rejection's wait rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Basis {
    Exact,
    /// How fast slots have been coming free.
    Estimate,
    Guess,
}

/// The cause of a [`Rejection`].
///
/// ```
/// use tower_weir::{Bulkhead, Reason};
///
/// let rejection = Bulkhead::new(8).try_acquire(9).unwrap_err();
/// assert_eq!(rejection.reason(), Reason::TooCostly);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The tokens are not there, and will not come within the allowed wait.
    RateLimited,
    /// The bulkhead has no free slots.
    Full,
    /// Too many requests are waiting, or a more deserving one took this one's place.
    QueueFull,
    /// No slot came free within the allowed wait.
    TimedOut,
    /// The cost is above the burst or the limit, so it can never fit.
    TooCostly,
    /// A bulkhead already has work in flight for as many keys as it may hold.
    TooManyKeys,
    /// The shared store did not answer, and is set to refuse meanwhile.
    StoreDown,
    /// The limit is by client address, and the server did not supply one.
    NoAddress,
    /// The service is [shutting down](crate::Bulkhead::drain). Another replica can take the request.
    Draining,
    /// The key used up its quota, and is [locked out](crate::RateLayer::lock_out) for a while.
    LockedOut,
    /// The limits file blocks this request.
    Blocked,
    /// The request's body is larger than a bulkhead that [counts bytes](crate::BulkheadLayer::cost_by_body) can ever hold.
    TooLarge,
    /// A bulkhead counts bytes, and can neither tell nor measure the length of the request's body.
    LengthRequired,
    /// The client [stalled](crate::BulkheadLayer::stall_timeout), and another request needed its slots.
    Stalled,
    /// The limit is by client address, and the request came through a proxy that its
    /// [`ClientAddress`](crate::ClientAddress) was not told about.
    UnlistedProxy,
    /// The limit is by a cookie, and the request has two of that name with different values.
    AmbiguousCookie,
}

impl Rejection {
    /// Makes a refusal of your own, so that your own load shedder can answer as the layers do.
    ///
    /// `retry_after` is `None` if waiting cannot help. The reason decides the
    /// [status](Self::status).
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{Reason, Rejection};
    ///
    /// let rejection = Rejection::new(Reason::Full, Some(Duration::from_secs(2))).named("memory");
    /// assert_eq!(rejection.status(), 503);
    /// assert_eq!(rejection.to_string(), "too many requests in flight (memory)");
    /// ```
    pub fn new(reason: Reason, retry_after: Option<Duration>) -> Self {
        let own_allowance = matches!(
            reason,
            Reason::RateLimited | Reason::TooCostly | Reason::LockedOut
        );
        Self {
            own_allowance,
            ..Self::by_rate(reason, retry_after)
        }
    }

    /// Names the limit that refused. Clients see the name.
    ///
    /// # Panics
    ///
    /// If the name is not 1 to 64 printable ASCII characters.
    #[must_use]
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        assert_name(name);
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    #[inline]
    pub(crate) fn by_rate(reason: Reason, retry_after: Option<Duration>) -> Self {
        Self {
            reason,
            retry_after,
            basis: Basis::Exact,
            own_allowance: true,
            name: None,
        }
    }

    /// Nobody knows when there will be room, so the wait is a hint.
    #[inline]
    pub(crate) fn by_capacity(reason: Reason, keyed: bool) -> Self {
        let hopeless = reason.is_about_the_body()
            || reason.is_about_who_is_asking()
            || matches!(reason, Reason::TooCostly | Reason::Blocked);
        let retry_after = (!hopeless).then_some(Duration::from_secs(1));
        Self {
            reason,
            retry_after,
            basis: if hopeless { Basis::Exact } else { Basis::Guess },
            own_allowance: keyed && reason.can_be_one_clients_fault(),
            name: None,
        }
    }

    /// The same, where no key has used up an allowance of its own.
    #[inline]
    pub(crate) fn of(reason: Reason) -> Self {
        Self::by_capacity(reason, false)
    }

    /// Replaces a guessed wait.
    #[inline]
    pub(crate) fn with_estimate(self, wait: Option<Nanos>) -> Self {
        match wait {
            Some(wait) if self.basis == Basis::Guess => Self {
                retry_after: Some(wait.into()),
                basis: Basis::Estimate,
                ..self
            },
            _ => self,
        }
    }

    /// Lengthens the wait, because another limit is known to have no room before then.
    pub(crate) fn no_sooner_than(self, wait: Duration) -> Self {
        match self.retry_after {
            Some(own) if own < wait => Self {
                retry_after: Some(wait),
                basis: Basis::Exact,
                ..self
            },
            _ => self,
        }
    }

    /// Whether the limit only lacks room for now.
    #[inline]
    pub(crate) fn is_a_shortage(&self) -> bool {
        matches!(self.reason, Reason::RateLimited | Reason::Full)
    }

    /// Why the request was refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// How long to wait before trying again, or `None` if waiting cannot help.
    ///
    /// A rate limit knows the time exactly. A bulkhead estimates it from how fast its slots have been
    /// coming free, and varies it so that clients do not return together. Until a slot has come
    /// free it says one second.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The name of the limit that refused, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

impl Reason {
    /// A name that never changes, for your own logs and responses. The metrics use it as their
    /// `reason` label.
    ///
    /// ```
    /// assert_eq!(tower_weir::Reason::LockedOut.as_str(), "locked_out");
    /// ```
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::RateLimited => "rate_limited",
            Self::Full => "full",
            Self::QueueFull => "queue_full",
            Self::TimedOut => "timed_out",
            Self::TooCostly => "too_costly",
            Self::TooManyKeys => "too_many_keys",
            Self::StoreDown => "store_down",
            Self::NoAddress => "no_address",
            Self::Draining => "draining",
            Self::LockedOut => "locked_out",
            Self::Blocked => "blocked",
            Self::TooLarge => "too_large",
            Self::LengthRequired => "length_required",
            Self::Stalled => "stalled",
            Self::UnlistedProxy => "unlisted_proxy",
            Self::AmbiguousCookie => "ambiguous_cookie",
        }
    }

    /// Whether a refusal for this reason is a 429 when the limit has a key for each client.
    pub(crate) fn can_be_one_clients_fault(self) -> bool {
        use Reason::*;
        matches!(
            self,
            RateLimited | Full | QueueFull | TimedOut | TooCostly | LockedOut
        )
    }

    pub(crate) fn is_about_the_body(self) -> bool {
        matches!(self, Self::TooLarge | Self::LengthRequired | Self::Stalled)
    }

    pub(crate) fn is_about_who_is_asking(self) -> bool {
        matches!(
            self,
            Self::NoAddress | Self::UnlistedProxy | Self::AmbiguousCookie
        )
    }

    pub(crate) fn message(self) -> &'static str {
        match self {
            Self::RateLimited => "rate limit exceeded",
            Self::Full => "too many requests in flight",
            Self::QueueFull => "too many requests waiting",
            Self::TimedOut => "timed out waiting for a free slot",
            Self::TooCostly => "the request costs more than the limit ever allows",
            Self::TooManyKeys => "too many clients in flight",
            Self::StoreDown => "the limit's store is unavailable",
            Self::Draining => "the server is shutting down",
            Self::LockedOut => "locked out after too many attempts",
            Self::Blocked => "forbidden",
            Self::TooLarge => "the body is larger than the limit ever allows",
            Self::LengthRequired => "the request must declare the length of its body",
            Self::AmbiguousCookie => "two cookies of one name have different values",
            Self::Stalled => "the client stalled while other requests needed room",
            Self::NoAddress => {
                "the server supplied no client address: under axum, enable tower-weir's `axum` \
                 feature and serve with `into_make_service_with_connect_info::<SocketAddr>()`; \
                 under tonic, enable its `tonic` feature; under hyper, insert the peer's \
                 `SocketAddr` into the request's extensions; on a Unix socket, add \
                 `unix` to the trusted proxies"
            }
            Self::UnlistedProxy => {
                "the request has a forwarding header from a private address, so it came through \
                 a proxy and all clients would count as one: list that proxy in `trusted_proxies`, \
                 or set `proxy_hops`; if there is no proxy, use `ClientAddress::direct()`, or \
                 `trusted_proxies = []` in a limits file"
            }
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason.message())?;
        self.name().map_or(Ok(()), |name| write!(f, " ({name})"))
    }
}

// With `tonic`, `integrations` supplies this impl, to put a `Status` in the chain of sources.
#[cfg(not(feature = "tonic-client"))]
impl std::error::Error for Rejection {}
