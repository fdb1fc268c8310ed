//! What a handler can take from a request's extensions.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::Extensions;

use super::attempt::Claim;
use super::policy::Policy;
use super::rule::Rule;
use crate::limit::decision::Demand;
use crate::limit::grant::ChargeRecord;
use crate::limit::guard::{InFlightGuard, SharedGuard};
use crate::limit::interface::{Adjustment, Limit};
use crate::rate::state::access::Levels;

/// Keeps a request's bulkhead slots for work that outlives the response, such as a WebSocket or
/// `spawn_blocking`. The slots are freed once the response has ended and every clone is dropped.
///
/// [`with_handle`](crate::LimitLayer::with_handle) puts it in the request's extensions. It covers
/// every bulkhead layer on the request's way that has that setting.
///
/// ```
/// use axum::{Extension, Router, routing::post};
/// use tower_weir::{BulkheadLayer, Slot};
///
/// async fn start_export(Extension(slot): Extension<Slot>) -> &'static str {
///     tokio::task::spawn_blocking(move || {
///         let _slot = slot;
///         // ...the export...
///     });
///     "started"
/// }
///
/// let app: Router = Router::new()
///     .route("/export", post(start_export).layer(BulkheadLayer::new(2).with_handle()));
/// ```
#[derive(Clone)]
pub struct Slot(Vec<Arc<SharedGuard>>);

impl Slot {
    pub(super) fn attach(extensions: &mut Extensions, slots: Arc<SharedGuard>) {
        extensions.get_or_insert(Self(Vec::new())).0.push(slots);
    }
}

/// Lets a handler say what its request really cost, even after the response has started.
///
/// [`with_handle`](crate::LimitLayer::with_handle) puts it in the request's extensions. It covers
/// every rate limit on the request's way that has that setting, and [`for_limit`](Self::for_limit)
/// picks one.
///
/// ```
/// use axum::{Extension, Router, routing::post};
/// use tower_weir::{Charge, Quota, RateLayer};
///
/// async fn complete(Extension(charge): Extension<Charge>) -> String {
///     let (answer, tokens_used) = ("...".to_owned(), 412); // from the model
///     charge.settle(tokens_used);
///     answer
/// }
///
/// let tokens = RateLayer::new(Quota::per_minute(90_000)).cost(|_| 1000).with_handle();
/// let app: Router = Router::new().route("/complete", post(complete).layer(tokens));
/// ```
#[derive(Clone)]
pub struct Charge(Vec<Arc<Bill>>);

impl Charge {
    pub(crate) const NONE: Self = Self(Vec::new());

    /// Makes `actual` the request's whole cost, by a refund or a further charge. It can be called
    /// again as the cost grows.
    pub fn settle(&self, actual: u64) {
        self.0.iter().for_each(|bill| bill.settle(actual));
    }

    /// The part of this charge that belongs to the limit called `name`. If that limit did not charge
    /// the request, settling the result does nothing.
    ///
    /// ```
    /// use axum::Extension;
    /// use tower_weir::Charge;
    ///
    /// async fn complete(Extension(charge): Extension<Charge>) {
    ///     charge.for_limit("tokens").settle(412); // a limit on requests still counts 1
    /// }
    /// ```
    #[must_use]
    pub fn for_limit(&self, name: &str) -> Self {
        Self(
            self.0
                .iter()
                .filter(|bill| bill.rule().name() == Some(name))
                .cloned()
                .collect(),
        )
    }

    /// A request that was not charged has no bill, but still gets a handle.
    pub(super) fn attach(extensions: &mut Extensions, bill: Option<Arc<Bill>>) {
        extensions.get_or_insert(Self::NONE).0.extend(bill);
    }
}

/// What one rate limit has charged one request. The charge is final when this is dropped.
pub(super) struct Bill {
    policy: Arc<Policy>,
    rule: usize,
    demand: Demand,
    record: ChargeRecord,
    /// Each settlement swaps it and applies the difference, so racing ones add up to the last.
    cost: AtomicU64,
}

impl Bill {
    pub(super) fn new(policy: &Arc<Policy>, claim: &Claim, record: ChargeRecord) -> Arc<Self> {
        let Claim { rule, demand, .. } = *claim;
        Arc::new(Self {
            policy: policy.clone(),
            rule,
            demand,
            record,
            cost: demand.cost.into(),
        })
    }

    fn rule(&self) -> &Rule {
        &self.policy.rules[self.rule]
    }

    fn adjust_from(&self, cost: u64, adjustment: Adjustment) {
        self.record.adjust(
            &self.rule().limit,
            &Demand {
                cost,
                ..self.demand
            },
            adjustment,
        );
    }

    pub(super) fn adjust(&self, adjustment: Adjustment) {
        self.adjust_from(self.demand.cost, adjustment);
    }

    pub(super) fn settle(&self, actual: u64) {
        let charged = self.cost.swap(actual, Relaxed);
        if charged != actual {
            self.adjust_from(charged, Adjustment::Settle(actual));
        }
    }

    /// A guard that refunds the charge if the response's trailers have a status that does not count.
    pub(super) fn settle_by_trailers(self: Arc<Self>) -> InFlightGuard {
        InFlightGuard::awaiting_trailers(move |trailers| {
            if let Some(counted) = &self.rule().response.counted
                && !counted.includes_grpc_status(trailers)
            {
                self.settle(0);
            }
        })
    }

    /// The limit's levels, if a settlement has changed them. A store has yet to hear of it.
    pub(super) fn new_levels(&self) -> Option<Levels> {
        let is_settled = self.cost.load(Relaxed) != self.demand.cost;
        (is_settled && !self.rule().capabilities.shared)
            .then(|| self.rule().limit.levels(&self.demand))
    }
}

impl Drop for Bill {
    fn drop(&mut self) {
        if let (Some(length), kept @ 1..) = (self.rule().response.lock_out, self.cost.load(Relaxed))
        {
            self.adjust_from(kept, Adjustment::Keep(length));
        }
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge").finish_non_exhaustive()
    }
}
