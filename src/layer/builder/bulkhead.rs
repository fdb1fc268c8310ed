//! What only a bulkhead layer can be told.

use std::ops::RangeInclusive;

use http::{request, response};

use super::common::LimitLayer;
use super::conflicts::Setting;
use crate::bulkhead::limiter::Bulkhead;
use crate::key::Key;
use crate::layer::marker::{AnyRequest, Concurrency, HttpRequest, InCall, Responses};
use crate::layer::rule;
use crate::limit::class::Outcome;
use crate::limit::class::Priority;

/// Limits how many requests run at once. A refusal is a 503, or gRPC's `UNAVAILABLE`.
///
/// A request runs until its response **body** ends, so streams and downloads count. The layer's
/// methods are those of [`LimitLayer`]. After one that reads the request, such as `.cost`, its type
/// is `BulkheadLayer<HttpRequest>`; see [`marker`](crate::marker).
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_weir::{Bulkhead, BulkheadLayer};
///
/// let db = Bulkhead::new(20);
/// let app: Router = Router::new()
///     .route("/search", get("results").layer(BulkheadLayer::new(8)))
///     .route("/orders", get("orders").layer(BulkheadLayer::from(db.clone())))
///     .route("/feed", get("feed").layer(BulkheadLayer::adaptive(4..=256)));
/// ```
pub type BulkheadLayer<Q = AnyRequest, M = InCall, R = Responses> =
    LimitLayer<Concurrency, Q, M, R>;

impl BulkheadLayer {
    /// Makes a bulkhead layer with a fixed limit of its own.
    pub fn new(limit: u64) -> Self {
        Bulkhead::new(limit).into()
    }

    /// Makes a bulkhead layer that finds its own limit within `range`, from how long the inner
    /// service takes to answer. See the [guide](crate::guide::overload).
    ///
    /// # Panics
    ///
    /// If the range is empty or starts at 0.
    #[track_caller]
    pub fn adaptive(range: RangeInclusive<u64>) -> Self {
        Bulkhead::adaptive(range).into()
    }
}

impl From<Bulkhead> for BulkheadLayer {
    fn from(bulkhead: Bulkhead) -> Self {
        Self::over(bulkhead)
    }
}

impl<Q, M, R> BulkheadLayer<Q, M, R> {
    /// The bulkhead behind this layer, so that other code can share or resize it. It is `None` if the
    /// bulkhead is in Redis.
    ///
    /// ```
    /// let layer = tower_weir::BulkheadLayer::new(8);
    /// layer.bulkhead().unwrap().set_limit(4);
    /// assert_eq!(layer.snapshot().limit(), 4);
    /// ```
    pub fn bulkhead(&self) -> Option<Bulkhead> {
        self.limiter_as()
    }

    /// Lets the request choose its key's limit, so that each customer can have their own cap. `None`
    /// means the bulkhead's own limit. Requests without a key share one cap for each plan.
    ///
    /// ```
    /// use tower_weir::{BulkheadLayer, Key};
    ///
    /// #[derive(Clone)]
    /// struct Account { id: u64, paid: bool }
    ///
    /// let streams = BulkheadLayer::new(1)
    ///     .key(|req| Some(Key::from(req.extensions.get::<Account>()?.id)))
    ///     .plan(|req| req.extensions.get::<Account>()?.paid.then_some(5));
    /// ```
    #[track_caller]
    pub fn plan(
        self,
        hook: impl Fn(&request::Parts) -> Option<u64> + Send + Sync + 'static,
    ) -> BulkheadLayer<HttpRequest, M, R> {
        let hook = rule::hook(hook);
        self.set(Setting::Plan, |rule| rule.request.limit = hook.clone())
    }

    /// Gives each request a [`Priority`]. It matters when requests wait, or slots are
    /// [reserved](Bulkhead::reserved).
    #[track_caller]
    pub fn priority(
        self,
        hook: impl Fn(&request::Parts) -> Priority + Send + Sync + 'static,
    ) -> BulkheadLayer<HttpRequest, M, R> {
        let hook = rule::hook(hook);
        self.set(Setting::Priority, |rule| {
            rule.request.priority = hook.clone()
        })
    }

    /// Makes waiting fair between tenants, who share the one limit.
    ///
    /// A free slot goes to the waiting tenant that holds the fewest, and a full queue drops the
    /// newest waiter of the tenant with the most. Requests without a tenant count as one.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{BulkheadLayer, Key};
    ///
    /// let layer = BulkheadLayer::new(32)
    ///     .wait(Duration::from_millis(250))
    ///     .tenant(Key::from_host);
    /// ```
    #[track_caller]
    pub fn tenant(
        self,
        hook: impl Fn(&request::Parts) -> Option<Key> + Send + Sync + 'static,
    ) -> BulkheadLayer<HttpRequest, M, R> {
        let hook = rule::hook(hook);
        self.set(Setting::Tenant, |rule| rule.request.tenant = hook.clone())
    }

    /// Says what each response means to an adaptive limit. A fixed limit does not ask.
    ///
    /// Without it, 503, 504, `UNAVAILABLE` and `DEADLINE_EXCEEDED` are overload, and any other
    /// error is a failure.
    ///
    /// ```
    /// use tower_weir::{BulkheadLayer, Outcome};
    ///
    /// let layer = BulkheadLayer::adaptive(4..=256).outcome(|res| match res.status.as_u16() {
    ///     429 | 503 => Outcome::Overload,
    ///     ..400 | 404 => Outcome::Success,
    ///     _ => Outcome::Failure,
    /// });
    /// ```
    #[track_caller]
    pub fn outcome(
        self,
        hook: impl Fn(&response::Parts) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Outcome, |rule| {
            rule.response.outcome = hook.clone()
        })
    }
}
