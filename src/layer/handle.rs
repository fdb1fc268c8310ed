//! What a handler can take from a request's extensions.

use std::fmt;
use std::sync::Arc;

use http::Extensions;
use parking_lot::Mutex;

use super::policy::{Policy, Reading};
use crate::limiter::Hold;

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
pub struct Slot(Vec<Arc<Mutex<Hold>>>);

impl Slot {
    /// Shares `hold` between the request and its response.
    pub(super) fn attach(extensions: &mut Extensions, hold: &mut Hold) {
        extensions.get_or_insert(Self(Vec::new())).0.push(hold.share());
    }
}

/// Lets a handler say what its request really cost, even after the response has started.
///
/// [`with_handle`](crate::LimitLayer::with_handle) puts it in the request's extensions. It covers
/// every rate layer on the request's way that has that setting.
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
    /// Makes `actual` the request's whole cost, by a refund or a further charge. It can be called
    /// again as the cost grows.
    pub fn settle(&self, actual: u64) {
        self.0.iter().for_each(|bill| bill.settle(actual));
    }

    /// A request that was not charged has no bill, but still gets a handle.
    pub(super) fn attach(extensions: &mut Extensions, bill: Option<Arc<Bill>>) {
        extensions.get_or_insert(Self(Vec::new())).0.extend(bill);
    }
}

/// What one rate layer has charged one request so far.
pub(super) struct Bill {
    policy: Arc<Policy>,
    charged: Mutex<Reading>,
}

impl Bill {
    pub(super) fn new(policy: &Arc<Policy>, charged: &Reading) -> Arc<Self> {
        Arc::new(Self { policy: policy.clone(), charged: Mutex::new(*charged) })
    }

    pub(super) fn cost(&self) -> u64 {
        self.charged.lock().demand.cost
    }

    pub(super) fn settle(&self, actual: u64) {
        let mut charged = self.charged.lock();
        if charged.demand.cost != actual {
            self.policy.limiter.settle(&charged.demand(), actual);
            charged.demand.cost = actual;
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
