//! What only a bulkhead layer can be told.

use std::ops::RangeInclusive;
use std::sync::Arc;

use http::{request, response};

use super::common::LimitLayer;
use super::conflicts::{Setting, Settings};
use crate::bulkhead::limiter::Bulkhead;
use crate::http::head::Head;
use crate::key::Key;
use crate::layer::cpu::yielding::LayerId;
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::{Concurrency, InCall, Responses};
use crate::layer::protocol::Protocol;
use crate::limit::class::{Outcome, Priority};
use crate::limit::decision::Plan;
#[cfg(feature = "redis")]
use crate::redis::bulkhead::limiter::RedisBulkhead;

/// Limits how many requests run at once. A refusal is a 503, or gRPC's `UNAVAILABLE`.
///
/// A request runs until its response **body** ends, so streams and downloads count. The layer's
/// methods are those of [`LimitLayer`].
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
pub type BulkheadLayer<M = InCall, P = Responses> = LimitLayer<Concurrency, M, P>;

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
        let settings = Settings::from_iter([(bulkhead.range().is_some(), Setting::Adaptive)]);
        Self::over(AnyLimiter::Bulkhead(bulkhead), settings)
    }
}

#[cfg(feature = "redis")]
impl From<RedisBulkhead> for BulkheadLayer {
    fn from(bulkhead: RedisBulkhead) -> Self {
        Self::over(
            AnyLimiter::RedisBulkhead(bulkhead),
            Settings::default().with(Setting::Shared),
        )
    }
}

impl BulkheadLayer {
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
    ) -> Self {
        let hook = Arc::new(move |head: &Head, _| hook(&head.parts).map(Plan::Slots));
        self.set(Setting::Plan, |rule| rule.hooks.plan = Some(hook.clone()))
    }

    /// Gives each request a [`Priority`]. It matters when requests wait, or slots are
    /// [reserved](Bulkhead::reserved).
    #[track_caller]
    pub fn priority(
        self,
        hook: impl Fn(&request::Parts) -> Priority + Send + Sync + 'static,
    ) -> Self {
        let hook = super::http::hook(hook);
        self.set(Setting::Priority, |rule| {
            rule.hooks.priority = Some(hook.clone())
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
    ) -> Self {
        let hook = super::http::hook(hook);
        self.set(Setting::Tenant, |rule| {
            rule.hooks.tenant = Some(hook.clone())
        })
    }
}

impl<M> BulkheadLayer<M> {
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
        let hook = Arc::new(hook);
        self.set(Setting::Outcome, |rule| {
            rule.hooks.outcome = Some(hook.clone())
        })
    }
}

impl<M, P: Protocol + 'static> BulkheadLayer<M, P> {
    /// Says whether admitted requests yield while their thread is saturated, which is how the layer
    /// [sees the queue for the CPU](crate::guide::overload). It is on by default.
    ///
    /// ```
    /// let layer = tower_weir::BulkheadLayer::new(8).cpu_shedding(false);
    /// ```
    pub fn cpu_shedding(self, on: bool) -> Self {
        self.set(None, |rule| rule.gate.layer_id = on.then(LayerId::new))
    }
}
