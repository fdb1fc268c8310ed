//! Several limits in one layer.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use tower_layer::Layer;

use super::common::LimitLayer;
use super::conflicts::Setting;
use crate::layer::marker::sealed::Mode;
use crate::layer::marker::{Errors, HttpRequest, InCall, ReadBodies, Responses};
use crate::layer::policy::Policy;
use crate::layer::service::LimitService;
use crate::rejection::Rejection;

/// Several limits that charge a request together or not at all. [`LimitLayer::and`] makes one.
///
/// Each limit keeps its own key, cost, plan, wait and headers, so give it those settings before you
/// join it. If one limit refuses, or the request is dropped while it waits, the others get back what
/// they charged. `Retry-After` then allows for all of them.
///
/// The order in which you join limits does not matter. A request waits for all its tokens first and
/// for its slots last, so it never holds a slot while it waits for tokens.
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
/// let limits = requests.and(tokens).and(streams).read_refused_bodies();
/// let app: Router = Router::new().route("/chat", post("hello")).layer(limits);
/// ```
#[must_use = "a layer does nothing until it wraps a service"]
pub struct JoinedLayer<M = InCall, R = Responses> {
    policy: Arc<Policy>,
    markers: PhantomData<(M, R)>,
}

impl<K, Q, M> LimitLayer<K, Q, M> {
    /// Joins another limit to this one, so that a request is charged to both or to neither. See
    /// [`JoinedLayer`].
    ///
    /// Layers that are only stacked do not refund each other. Stack a limit that must also count what
    /// is refused behind it, such as one in front of authentication.
    pub fn and(self, other: impl Into<JoinedLayer<M>>) -> JoinedLayer<M> {
        JoinedLayer::from(self).and(other)
    }
}

impl<K, Q, M> From<LimitLayer<K, Q, M>> for JoinedLayer<M> {
    fn from(layer: LimitLayer<K, Q, M>) -> Self {
        Self::new(layer.policy)
    }
}

impl<M> JoinedLayer<M> {
    /// Joins one more limit, or several.
    pub fn and(self, other: impl Into<Self>) -> Self {
        Self::new(self.policy.join(&other.into().policy))
    }

    /// [`LimitLayer::with_errors`], for HTTP requests. For other requests, join
    /// [typed layers](crate::TypedLayer::and).
    #[track_caller]
    pub fn with_errors(self) -> JoinedLayer<M, Errors> {
        JoinedLayer::new(self.policy.set(Setting::WithErrors, |_| {}))
    }

    /// [`LimitLayer::read_refused_bodies`].
    pub fn read_refused_bodies(self) -> JoinedLayer<M, ReadBodies> {
        JoinedLayer::new(self.policy.set(Setting::ReadRefusedBodies, |_| {}))
    }
}

impl<M, R> JoinedLayer<M, R> {
    fn new(policy: Arc<Policy>) -> Self {
        Self {
            policy,
            markers: PhantomData,
        }
    }

    /// [`LimitLayer::on_refusal`], for all the limits. Without this call, they all use the hook of
    /// the first limit that has one.
    #[track_caller]
    pub fn on_refusal(
        self,
        hook: impl Fn(&Rejection, &Parts) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        Self::new(self.policy.set_on_refusal(Arc::new(hook)))
    }

    /// [`LimitLayer::drain`], for all the limits.
    pub fn drain(&self) -> impl Future<Output = ()> + Send + Sync + use<M, R> {
        self.policy.drain()
    }
}

impl<S, M: Mode, R> Layer<S> for JoinedLayer<M, R> {
    type Service = LimitService<S, HttpRequest, M, R>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.policy.clone())
    }
}

impl<M, R> Clone for JoinedLayer<M, R> {
    fn clone(&self) -> Self {
        Self::new(self.policy.clone())
    }
}

impl<M, R> fmt::Debug for JoinedLayer<M, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinedLayer")
            .field("limits", &self.policy)
            .finish_non_exhaustive()
    }
}
