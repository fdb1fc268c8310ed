//! What only a bulkhead layer can be told.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use http::{request, response};

use super::common::LimitLayer;
use super::conflicts::{Setting, Settings};
use crate::bulkhead::limiter::Bulkhead;
use crate::http::head::Head;
use crate::key::Key;
use crate::layer::cpu::yielding::LayerId;
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::{Concurrency, InCall, Responses, SameBodies};
use crate::layer::protocol::Protocol;
use crate::limit::class::{Outcome, Priority};
use crate::limit::decision::Plan;
use crate::limit::guard::Millis;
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
pub type BulkheadLayer<M = InCall, P = Responses, W = SameBodies> =
    LimitLayer<Concurrency, M, P, W>;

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

impl<W> BulkheadLayer<InCall, Responses, W> {
    /// Makes the limit a number of bytes, and each request's cost the size of its body. It replaces
    /// [`cost`](LimitLayer::cost), and gives the handler a [`Slot`](crate::Slot).
    ///
    /// A request is charged its declared length. A body that has none, or exceeds it, is charged as it arrives.
    /// If there is no room for that, the handler is dropped and the client gets the layer's 503. A body that can
    /// never fit gets a 413. One of unknown length that the layer [cannot wrap](LimitLayer::wrap_bodies) gets a 411.
    /// The [guide](crate::guide::isolation#bytes-in-flight) has more.
    ///
    /// ```
    /// use axum::{Router, body::Bytes, routing::post};
    /// use tower_weir::BulkheadLayer;
    ///
    /// let memory = BulkheadLayer::new(256 << 20).cost_by_body();
    /// let app: Router = Router::new().route("/upload", post(async |_: Bytes| "stored").layer(memory));
    /// ```
    #[track_caller]
    pub fn cost_by_body(self) -> Self {
        self.set(Setting::CostByBody, |rule| {
            rule.hooks.cost = Some(Arc::new(|head| Ok(head.cost_of_body())))
        })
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
    ) -> Self {
        let hook = Arc::new(move |head: &Head, _| Ok(hook(&head.parts).map(Plan::Slots)));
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

    /// Shares the slots fairly between tenants. Requests without a tenant count as one.
    ///
    /// A tenant that is alone can use every slot. Tenants that want more than their fair share get what the
    /// others leave, less a margin for the others' peaks. See the [guide](crate::guide::isolation#noisy-tenants).
    /// Every made-up tenant gets a share, so take it from something that has been verified.
    /// [`tenant_weight`](Self::tenant_weight) has an example.
    #[track_caller]
    pub fn tenant(
        self,
        hook: impl Fn(&request::Parts) -> Option<Key> + Send + Sync + 'static,
    ) -> Self {
        let hook = super::http::key_hook(hook);
        self.set(Setting::Tenant, |rule| {
            rule.hooks.tenant = Some(hook.clone())
        })
    }

    /// Gives a request's [tenant](Self::tenant) a weight. Tenants that want more than there is get slots in
    /// the ratio of their weights. The default is 1, and 0 counts as 1.
    ///
    /// ```
    /// use tower_weir::{BulkheadLayer, Key};
    ///
    /// #[derive(Clone)]
    /// struct Org { id: u64, is_paid: bool } // put there by your authentication layer
    ///
    /// let layer = BulkheadLayer::new(100)
    ///     .tenant(|req| Some(Key::from(req.extensions.get::<Org>()?.id)))
    ///     .tenant_weight(|req| if req.extensions.get().is_some_and(|org: &Org| org.is_paid) { 4 } else { 1 });
    /// ```
    #[track_caller]
    pub fn tenant_weight(
        self,
        hook: impl Fn(&request::Parts) -> u32 + Send + Sync + 'static,
    ) -> Self {
        let hook = super::http::hook(hook);
        self.set(Setting::TenantWeight, |rule| {
            rule.hooks.tenant_weight = Some(hook.clone())
        })
    }
}

impl<M, W> BulkheadLayer<M, Responses, W> {
    /// Sets how long a client may stall before it can lose its slots. The default is 10 seconds, and
    /// [`Duration::MAX`] means never.
    ///
    /// An upload is stalled when the handler has waited this long for less than 1 KiB. A download is stalled when
    /// the server has been unable to send for three times as long. A stalled request is cut only when another
    /// one needs its slots. See the [guide](crate::guide::isolation#stalled-clients).
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    pub fn stall_timeout(self, timeout: Duration) -> Self {
        assert!(
            !timeout.is_zero(),
            "`.stall_timeout` must be above zero; `Duration::MAX` turns it off"
        );
        self.set(Setting::StallTimeout, |rule| {
            rule.gate.stall_timeout = Millis::new(timeout)
        })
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
        let hook = Arc::new(hook);
        self.set(Setting::Outcome, |rule| {
            rule.hooks.outcome = Some(hook.clone())
        })
    }
}

impl<M, P: Protocol + 'static, W> BulkheadLayer<M, P, W> {
    /// Says whether admitted requests yield while their thread is saturated, which is how the layer
    /// [sees the queue for the CPU](crate::guide::overload). It is on by default.
    pub fn cpu_shedding(self, on: bool) -> Self {
        self.set(None, |rule| rule.gate.layer_id = on.then(LayerId::new))
    }
}
