//! What a handler can take from a request's extensions.

use std::fmt;
use std::sync::Arc;

use http::Extensions;
use smallvec::SmallVec;

use super::bill::Bill;
#[cfg(feature = "tracing")]
use super::handle_names::on_missing;
use crate::limit::guard::Resize;
use crate::limit::labels::Kind;
use crate::limit::shared_slots::SharedSlots;
use crate::rejection::Rejection;

/// Keeps a request's bulkhead slots for work that outlives the response, such as a WebSocket or
/// `spawn_blocking`. The slots are freed once the response has ended and every clone is dropped.
///
/// [`with_handle`](crate::LimitLayer::with_handle) and [`cost_by_body`](crate::BulkheadLayer::cost_by_body) put it in
/// the request's extensions. It covers every bulkhead layer on the request's way that has one of those settings.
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
pub struct Slot(Vec<Arc<SharedSlots>>);

impl Slot {
    /// Changes the request's cost, as [`Permit::try_resize`](crate::Permit::try_resize) does.
    ///
    /// If any of its bulkheads counts bytes, this applies to those alone. Otherwise it applies to all.
    /// A bulkhead does not count a request that came with a cost of 0, whatever it is resized to.
    ///
    /// ```
    /// use axum::{Extension, Router, body::Bytes, routing::post};
    /// use tower_weir::{BulkheadLayer, Rejection, Slot};
    ///
    /// async fn thumbnail(Extension(slot): Extension<Slot>, png: Bytes) -> Result<(), Rejection> {
    ///     let decoded_size = 40 << 20; // from the picture's header
    ///     slot.try_resize(png.len() as u64 + decoded_size)?;
    ///     // ...decode it...
    ///     Ok(())
    /// }
    ///
    /// let memory = BulkheadLayer::new(256 << 20).cost_by_body();
    /// # #[cfg(feature = "axum")]
    /// let app: Router = Router::new().route("/thumbnail", post(thumbnail).layer(memory));
    /// ```
    ///
    /// # Errors
    ///
    /// Refuses if a bulkhead has no room, and then the request keeps the slots that it has.
    pub fn try_resize(&self, cost: u64) -> Result<(), Rejection> {
        let counts_bytes = self.0.iter().any(|slots| slots.counts_bytes);
        let chosen = || {
            self.0
                .iter()
                .filter(|slots| slots.counts_bytes == counts_bytes)
        };
        // All grow before any shrinks, because only growth can be undone for certain.
        let mut grown = SmallVec::<[_; 2]>::new();
        for slots in chosen() {
            match slots.resize(Resize::AtLeast(cost)) {
                Ok(before) => grown.extend(before.map(|before| (slots, before))),
                Err(rejection) => {
                    for (slots, before) in grown {
                        slots.resize(Resize::To(before))?;
                    }
                    return Err(rejection);
                }
            }
        }
        chosen().try_for_each(|slots| slots.resize(Resize::To(cost)).map(drop))
    }

    #[cfg(feature = "axum")]
    pub(crate) fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_else(|| {
            on_missing(Kind::Bulkhead, None);
            Self(Vec::new())
        })
    }

    pub(super) fn attach(extensions: &mut Extensions, slots: Arc<SharedSlots>) {
        extensions.get_or_insert(Self(Vec::new())).0.push(slots);
    }
}

/// Lets a handler say what its request really cost, even after the response has started.
///
/// [`with_handle`](crate::LimitLayer::with_handle) puts it in the request's extensions. It covers
/// every rate limit on the request's way that has that setting, and [`for_limit`](Self::for_limit)
/// picks one.
///
/// The charge is final once the response has started and every clone of this is dropped. If nothing was
/// [settled](Self::settle) or [recorded](Self::record) by then, the estimate stays charged. That happens when a
/// handler fails, or when the server drops it because the client has hung up.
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
    /// again. A further charge counts from now, and a refund undoes the newest charges first.
    pub fn settle(&self, actual: u64) {
        self.0.iter().for_each(|bill| bill.settle(actual));
    }

    /// Says what the request has cost so far. The last such cost is settled when the charge is dropped, so a client
    /// that hangs up on a stream pays for what it got.
    ///
    /// Until then the estimate stays charged, and keeps room for the rest of the stream. A cost above it is
    /// charged at once.
    ///
    /// ```
    /// use futures::{Stream, StreamExt};
    /// use tower_weir::Charge;
    ///
    /// fn metered(charge: Charge, tokens: impl Stream<Item = String>) -> impl Stream<Item = String> {
    ///     let mut sent = 0;
    ///     charge.record(sent);
    ///     tokens.inspect(move |_| {
    ///         sent += 1;
    ///         charge.record(sent);
    ///     })
    /// }
    /// ```
    pub fn record(&self, so_far: u64) {
        self.0.iter().for_each(|bill| bill.record(so_far));
    }

    /// The part of this charge that belongs to the limit called `name`. If that limit did not charge
    /// the request, settling the result does nothing. If no layer gives handles for such a limit, as when
    /// the name is misspelt, the `tracing` feature logs a warning.
    ///
    /// ```
    /// # fn complete(charge: tower_weir::Charge) {
    /// charge.for_limit("tokens").settle(412); // a limit on requests still counts 1
    /// # }
    /// ```
    #[must_use]
    pub fn for_limit(&self, name: &str) -> Self {
        let is_named = |bill: &&Arc<Bill>| bill.limit.common().observer.name() == Some(name);
        let bills: Vec<_> = self.0.iter().filter(is_named).cloned().collect();
        if bills.is_empty() {
            on_missing(Kind::Rate, Some(name));
        }
        Self(bills)
    }

    #[cfg(feature = "axum")]
    pub(crate) fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_else(|| {
            on_missing(Kind::Rate, None);
            Self(Vec::new())
        })
    }

    /// A request that was not charged has no bill, but still gets a handle.
    pub(super) fn attach(extensions: &mut Extensions, bill: Option<Arc<Bill>>) {
        extensions.get_or_insert(Self(Vec::new())).0.extend(bill);
    }
}

#[cfg(not(feature = "tracing"))]
fn on_missing(_: Kind, _: Option<&str>) {}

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
