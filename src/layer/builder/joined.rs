//! Several limits in one layer.

use super::blueprint::Blueprint;
use super::common::{LimitLayer, OneLimit};
use crate::layer::marker::{InCall, Joined, Responses, SameBodies, WrappedBodies};
use crate::layer::protocol::Protocol;

/// Several limits that charge a request together or not at all. [`LimitLayer::and`] makes one.
///
/// Each limit keeps its own key, cost, plan, wait and headers, so give it those settings before you
/// join it. A setting that you give afterwards applies to all of them. If one limit refuses, or the request is
/// dropped while it waits, the others get back what they charged. `Retry-After` then allows for all of them.
///
/// The order in which you join limits does not matter. A request waits for one limit at a time, holds
/// nothing of the others meanwhile, and starts when all have room. Each wait is bounded by its limit's
/// setting, and all of them by the sum of those settings. A limit without a wait can therefore refuse a
/// request that has waited for another, if its room has been taken since.
///
/// If other requests keep each of its limits full, it would never find room in all at once. So from the
/// third queue in which it meets such requests, it keeps what one limit has granted while it waits for
/// the next.
///
/// One client cannot fill a shared queue by waiting. It may have only as many requests there as its
/// own limit could let start. The rest wait behind those if that limit has a wait, and otherwise get a 429.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_weir::{BulkheadLayer, Key, Quota, RateLayer};
///
/// fn user(req: &http::request::Parts) -> Option<Key> {
///     req.headers.get("x-user").map(Key::new)
/// }
///
/// let requests = RateLayer::new(Quota::per_minute(600)).key(user);
/// let tokens = RateLayer::new(Quota::per_minute(100_000)).key(user).cost(|_| 1000);
/// let streams = BulkheadLayer::new(5).key(user);
///
/// let limits = requests.and(tokens).and(streams);
/// let app: Router = Router::new().route("/chat", post("hello")).layer(limits);
/// ```
pub type JoinedLayer<M = InCall, P = Responses, W = SameBodies> = LimitLayer<Joined, M, P, W>;

/// A joined layer wraps bodies if either part does. Users can neither name nor implement this.
pub trait Bodies {
    type Or<Other>;
}

impl Bodies for SameBodies {
    type Or<Other> = Other;
}

impl Bodies for WrappedBodies {
    type Or<Other> = Self;
}

impl<K, M, P: Protocol + 'static, W: Bodies> LimitLayer<K, M, P, W> {
    /// Joins another limit to this one, so that a request is charged to both or to neither. See
    /// [`JoinedLayer`]. They all use the first [`on_refusal`](LimitLayer::on_refusal) that one of them has.
    ///
    /// Layers that are only stacked do not refund each other. Stack a limit that must also count what
    /// is refused behind it, such as one in front of authentication.
    pub fn and<K2, W2>(self, other: LimitLayer<K2, M, P, W2>) -> JoinedLayer<M, P, W::Or<W2>> {
        let Blueprint { mut rules, wording } = Blueprint::clone(&self.blueprint);
        rules.extend_from_slice(&other.blueprint.rules);
        let wording = P::join(wording, other.blueprint.wording.clone());
        LimitLayer::from_blueprint(Blueprint { rules, wording })
    }
}

impl<K: OneLimit, M, P: Protocol + 'static, W> From<LimitLayer<K, M, P, W>>
    for JoinedLayer<M, P, W>
{
    fn from(layer: LimitLayer<K, M, P, W>) -> Self {
        Self::from_blueprint(Blueprint::clone(&layer.blueprint))
    }
}
