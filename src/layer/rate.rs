//! What only a rate layer can be told.

use std::sync::Arc;
use std::time::Duration;

use http::{request, response};

use super::LimitLayer;
use super::marker::{AnyRequest, HttpRequest, InCall, Rate, Responses};
use crate::limiter::{Limiter, RateLimiter};
use crate::value::Quota;

/// Limits how often requests start. A refusal is a 429, or gRPC's `RESOURCE_EXHAUSTED`.
///
/// Its methods are those of [`LimitLayer`]. After one that reads the request, such as `.key`, its
/// type is `RateLayer<HttpRequest>`; see [`marker`](crate::marker).
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_weir::{Quota, RateLayer, RateLimiter};
///
/// let app: Router = Router::new()
///     .route("/", get("hello"))
///     .layer(RateLayer::new(Quota::per_second(100).burst(10)));
///
/// // Keep the limiter to change it later, or to share it with a handler.
/// let rate = RateLimiter::new(Quota::per_second(100));
/// let layer = RateLayer::from(rate.clone());
/// rate.set_quota(Quota::per_second(50));
/// ```
pub type RateLayer<Q = AnyRequest, M = InCall, R = Responses> = LimitLayer<Rate, Q, M, R>;

impl RateLayer {
    /// Makes a rate layer with a limiter of its own.
    pub fn new(quota: Quota) -> Self {
        RateLimiter::new(quota).into()
    }
}

impl From<RateLimiter> for RateLayer {
    fn from(limiter: RateLimiter) -> Self {
        Self::over(Limiter::Rate(limiter))
    }
}

#[cfg(feature = "redis")]
impl From<crate::limiter::redis::RedisRateLimiter> for RateLayer {
    fn from(limiter: crate::limiter::redis::RedisRateLimiter) -> Self {
        Self::over(Limiter::RedisRate(limiter))
    }
}

impl<Q, M, R> RateLayer<Q, M, R> {
    /// Lets the request choose its quota. `None` is the limiter's own, and [`Quota::UNLIMITED`]
    /// exempts it.
    ///
    /// A key whose plan changes keeps its balance, capped at the new burst. Requests without a key
    /// share one bucket for each plan.
    ///
    /// ```
    /// use tower_weir::{Key, Quota, RateLayer};
    ///
    /// #[derive(Clone)]
    /// struct Account { id: String, paid: bool }
    ///
    /// let layer = RateLayer::new(Quota::per_minute(10))
    ///     .key(|req| Some(Key::new(&req.extensions.get::<Account>()?.id)))
    ///     .plan(|req| req.extensions.get::<Account>()?.paid.then_some(Quota::per_minute(1000)));
    /// ```
    #[track_caller]
    pub fn plan(
        self,
        hook: impl Fn(&request::Parts) -> Option<Quota> + Send + Sync + 'static,
    ) -> RateLayer<HttpRequest, M, R> {
        self.set(|policy| policy.plan = Some(Arc::new(hook)))
    }

    /// Reads a request's actual cost from its response, and refunds or charges the difference.
    /// `None` lets the charge stand.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// // Only failed logins count.
    /// let layer = RateLayer::new(Quota::per_hour(5))
    ///     .settle(|res| res.status.is_success().then_some(0));
    /// ```
    #[track_caller]
    pub fn settle(
        self,
        hook: impl Fn(&response::Parts) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.set(|policy| policy.settle = Some(Arc::new(hook)))
    }

    /// Adds `RateLimit` and `RateLimit-Policy` to responses, as in
    /// draft-ietf-httpapi-ratelimit-headers-12. The [guide](crate::guide::keys#headers) has the
    /// format.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// let layer = RateLayer::new(Quota::per_minute(60))
    ///     .rate_limit_headers()
    ///     .x_rate_limit_headers();
    /// ```
    #[track_caller]
    pub fn rate_limit_headers(self) -> Self {
        self.set(|policy| policy.headers.standard = true)
    }

    /// Adds `X-RateLimit-Limit`, `-Remaining` and `-Reset` to responses. `Reset` is seconds from
    /// now.
    #[track_caller]
    pub fn x_rate_limit_headers(self) -> Self {
        self.set(|policy| policy.headers.x = true)
    }

    /// For clients: when the far side asks for a pause, everyone who shares the limiter (and the
    /// key) pauses that long, up to `cap`, and then resumes at the steady rate.
    ///
    /// It obeys `Retry-After` on a 429 or 503, and `grpc-retry-pushback-ms` on a call that failed
    /// before its first message. The refused call itself is not retried.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// let polite = RateLayer::new(Quota::per_second(50))
    ///     .backpressure(Duration::from_secs(120))
    ///     .obey_retry_after(Duration::from_secs(60));
    /// ```
    #[track_caller]
    pub fn obey_retry_after(self, cap: Duration) -> Self {
        self.set(|policy| policy.obey = Some(cap))
    }
}
