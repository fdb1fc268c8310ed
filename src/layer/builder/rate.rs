//! What only a rate layer can be told.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, request, response};

use super::common::LimitLayer;
use super::conflicts::{Setting, Settings};
use crate::http::counted::{Counted, Status};
use crate::http::head::Head;
use crate::http::headers::UsageHook;
use crate::http::remaining::remaining;
use crate::http::response::{is_throttled, pushback};
use crate::layer::hooks::{capped, capped_count};
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::{InCall, Rate, Responses, SameBodies};
use crate::layer::protocol::Protocol;
use crate::limit::decision::Plan;
use crate::limit::usage::Usage;
use crate::quota::value::Quota;
use crate::rate::limiter::RateLimiter;
#[cfg(feature = "redis")]
use crate::redis::rate::limiter::RedisRateLimiter;

/// Limits how often requests start. A refusal is a 429, or gRPC's `RESOURCE_EXHAUSTED`.
///
/// Its methods are those of [`LimitLayer`].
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
pub type RateLayer<M = InCall, P = Responses, W = SameBodies> = LimitLayer<Rate, M, P, W>;

impl RateLayer {
    /// Makes a rate layer with a limiter of its own.
    pub fn new(quota: Quota) -> Self {
        RateLimiter::new(quota).into()
    }
}

impl From<RateLimiter> for RateLayer {
    fn from(limiter: RateLimiter) -> Self {
        Self::over(AnyLimiter::Rate(limiter), Settings::default())
    }
}

#[cfg(feature = "redis")]
impl From<RedisRateLimiter> for RateLayer {
    fn from(limiter: RedisRateLimiter) -> Self {
        let settings = Settings::from_iter([
            (true, Setting::Shared),
            (limiter.prefetches(), Setting::Prefetch),
        ]);
        Self::over(AnyLimiter::RedisRate(limiter), settings)
    }
}

impl<W> RateLayer<InCall, Responses, W> {
    /// Lets the request choose its quota. `None` means the limiter's own quota, and
    /// [`Quota::UNLIMITED`] exempts the request.
    ///
    /// When a key's plan changes, a bucket keeps its balance, capped at the new burst. A window keeps
    /// the amount used. Requests without a key share one quota for each plan.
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
    ) -> Self {
        let hook = Arc::new(move |head: &Head, _| Ok(hook(&head.parts).map(Plan::Quota)));
        self.set(Setting::Plan, |rule| rule.hooks.plan = Some(hook.clone()))
    }
}

impl<M, W> RateLayer<M, Responses, W> {
    /// Keeps the charge only for responses with these statuses, and refunds the others. A request that ends in an
    /// error or is dropped keeps its charge, so hanging up buys nothing.
    ///
    /// A status is a number, a `StatusCode`, a `tonic::Code`, or a text such as `"4xx"` or `"NOT_FOUND"`. A gRPC or
    /// gRPC-Web call counts as the HTTP status that its code stands for, so `401` covers `UNAUTHENTICATED`, and
    /// `"2xx"` covers only `OK`.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// let failed_logins = RateLayer::new(Quota::per_hour(5)).count([401, 403]);
    /// let successes = RateLayer::new(Quota::per_hour(5000)).count(["2xx"]);
    /// ```
    ///
    /// # Panics
    ///
    /// If the list is empty, or has something that is no status.
    #[track_caller]
    pub fn count(self, statuses: impl IntoIterator<Item: Status>) -> Self {
        let statuses = statuses.into_iter().map(Status::counted);
        let counted = match statuses.collect::<Result<Counted, _>>() {
            Ok(counted) => Arc::new(counted),
            Err(error) => panic!("`.count`: {error}"),
        };
        assert!(
            *counted != Counted::default(),
            "`.count` with no statuses would limit nothing"
        );
        self.set(Setting::Count, |rule| {
            rule.gate.counted = Some(counted.clone())
        })
    }

    /// Reads a request's actual cost from its response, and refunds or charges the difference.
    /// `None` lets the charge stand.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// #[derive(Clone)]
    /// struct RowsRead(u64); // put there by your handler
    ///
    /// let layer = RateLayer::new(Quota::per_minute(100_000))
    ///     .settle(|res| res.extensions.get().map(|&RowsRead(rows)| rows));
    /// ```
    #[track_caller]
    pub fn settle(
        self,
        hook: impl Fn(&response::Parts) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        let hook = Arc::new(hook);
        self.set(Setting::Settle, |rule| {
            rule.hooks.settle = Some(hook.clone())
        })
    }

    /// Adds `RateLimit` and `RateLimit-Policy` to responses, as in
    /// draft-ietf-httpapi-ratelimit-headers-12. The [guide](crate::guide::keys#headers) has the
    /// format.
    #[track_caller]
    pub fn rate_limit_headers(self) -> Self {
        self.set(Setting::Headers, |rule| rule.gate.headers.standard = true)
    }

    /// Adds `X-RateLimit-Limit`, `-Remaining` and `-Reset` to responses. `Reset` is seconds from
    /// now.
    #[track_caller]
    pub fn x_rate_limit_headers(self) -> Self {
        self.set(Setting::XHeaders, |rule| rule.gate.headers.x = true)
    }

    /// Lets `hook` write headers of your own, from the key's [`Usage`] of each quota.
    ///
    /// It runs for the same [responses](crate::guide::keys#headers) that get the built-in headers, refusals included.
    /// The numbers come with the decision, so they cost no further call to Redis.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// let tokens = RateLayer::new(Quota::per_minute(90_000)).usage_headers(|usage, headers| {
    ///     headers.insert("x-tokens-used", usage[0].used().into());
    ///     headers.insert("x-tokens-left", usage[0].remaining().into());
    /// });
    /// ```
    #[track_caller]
    pub fn usage_headers(
        self,
        hook: impl Fn(&[Usage], &mut HeaderMap) + Send + Sync + 'static,
    ) -> Self {
        let hook: UsageHook = Arc::new(move |_, usage, headers| hook(usage, headers));
        self.set(Setting::UsageHeaders, |rule| {
            rule.gate.headers.custom = Some(hook.clone())
        })
    }

    /// For clients: pauses when the far side asks for it, but for no longer than `cap`. The pause holds
    /// for everyone who shares the limiter and the key. They then resume at the steady rate.
    ///
    /// On a 429 or 503 it obeys `retry-after-ms` if it is there, or else `Retry-After`. It obeys
    /// `grpc-retry-pushback-ms` on a call that failed before its first message. The refused call
    /// itself is not retried.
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
        self.set(Setting::ObeyRetryAfter, |rule| {
            rule.hooks.pause = Some(capped(cap, pushback))
        })
    }

    /// For clients: spends no more than the provider says is left, and so slows down before the first 429.
    ///
    /// It reads `RateLimit`, in today's draft and the older ones, and `X-RateLimit-Remaining` with `-Reset`. It takes
    /// its own calls in flight off that count. Once the rest is spent it waits for the reset, but for no longer than
    /// `cap`. The quota still applies, and each key follows its own count.
    ///
    /// The count must be in the unit of this layer's [`cost`](Self::cost). For other headers, use a
    /// [typed layer](crate::guide::clients#following-the-providers-count).
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// let polite = RateLayer::new(Quota::per_second(1000))
    ///     .wait(Duration::from_secs(120))
    ///     .obey_remaining(Duration::from_secs(60));
    /// ```
    #[track_caller]
    pub fn obey_remaining(self, cap: Duration) -> Self {
        self.set(Setting::ObeyRemaining, |rule| {
            rule.hooks.remaining = Some(capped_count(cap, remaining))
        })
    }

    /// For clients: finds the rate that a provider accepts, when it is not published or it changes.
    ///
    /// The quota is the ceiling. The layer slows down when the far side answers 429 or
    /// `RESOURCE_EXHAUSTED`, and now and then speeds up to see whether it may. That costs about one
    /// refused call in a hundred, and the layer does not retry it. Each key finds its own rate.
    ///
    /// Let calls [`wait`](Self::wait), or the layer itself refuses those that come too fast.
    #[track_caller]
    pub fn adapt_to_refusals(self) -> Self {
        self.set(Setting::AdaptToRefusals, |rule| {
            rule.hooks.throttled = Some(Arc::new(is_throttled))
        })
    }
}

impl<M, P: Protocol + 'static, W> RateLayer<M, P, W> {
    /// Refuses a key for `length` once requests that kept their charge have used up its quota.
    ///
    /// Use it with [`count`](Self::count), so that only failures count. Every attempt is charged
    /// before it runs, so attempts that are made in parallel cannot outrun the count.
    ///
    /// Refused requests do not lengthen a lock-out. When it ends, the quota applies as before.
    /// [`reset`](crate::RateScope::reset) clears both.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{ClientAddress, RateLayer};
    ///
    /// // Five wrong passwords in ten minutes lock an address out for fifteen.
    /// let login = RateLayer::new("5 in any 10min".parse()?)
    ///     .key_by_address(ClientAddress::new())
    ///     .count([401])
    ///     .lock_out(Duration::from_secs(15 * 60));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    #[track_caller]
    pub fn lock_out(self, length: Duration) -> Self {
        self.set(Setting::LockOut, |rule| {
            rule.gate.set_lock_out_in_code(length)
        })
    }
}
