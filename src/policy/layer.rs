//! The layer that applies a whole limits file.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use tower_layer::Layer;

use crate::layer::marker::{Responses, SameBodies, WrappedBodies};
use crate::layer::policy::{LivePolicy, PolicyRef};
use crate::layer::service::LimitService;
use crate::layer::wrap_bodies::WrapBodies;

/// Applies every limit of a file that has a `match`. [`Limits::layer`](crate::Limits::layer) makes one.
///
/// A request is charged to all the limits that cover it, or to none. It finishes under the limits that
/// admitted it, whatever is reloaded meanwhile. The layer serves HTTP and gRPC.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_weir::Limits;
///
/// let limits = Limits::new(r#"
///     [rate.login]
///     match = { method = "POST", path = "/login" }
///     key = "ip"
///     quota = "5 in any 10min"
/// "#.parse()?);
///
/// let app: Router = Router::new().route("/login", post("welcome")).layer(limits.layer()?);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[must_use = "a layer does nothing until it wraps a service"]
pub struct PolicyLayer<W = SameBodies> {
    policy: Arc<LivePolicy<Responses>>,
    bodies: PhantomData<W>,
}

impl PolicyLayer {
    pub(super) fn new(policy: Arc<LivePolicy<Responses>>) -> Self {
        Self {
            policy,
            bodies: PhantomData,
        }
    }

    /// [`LimitLayer::wrap_bodies`](crate::LimitLayer::wrap_bodies), which a plain hyper server needs.
    ///
    /// ```
    /// let limits = tower_weir::Limits::new("bulkhead.all = { match = 'all', limit = 64 }".parse()?);
    /// let layer = limits.layer()?.wrap_bodies();
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn wrap_bodies(self) -> PolicyLayer<WrappedBodies> {
        PolicyLayer {
            policy: self.policy,
            bodies: PhantomData,
        }
    }
}

impl<W> Clone for PolicyLayer<W> {
    fn clone(&self) -> Self {
        Self {
            policy: self.policy.clone(),
            bodies: PhantomData,
        }
    }
}

impl<S> Layer<S> for PolicyLayer<WrappedBodies> {
    type Service = WrapBodies<LimitService<S>>;

    fn layer(&self, inner: S) -> Self::Service {
        WrapBodies(PolicyLayer::new(self.policy.clone()).layer(inner))
    }
}

impl<S> Layer<S> for PolicyLayer {
    type Service = LimitService<S>;

    fn layer(&self, inner: S) -> LimitService<S> {
        LimitService::new(inner, PolicyRef::Live(self.policy.clone()))
    }
}

impl<W> fmt::Debug for PolicyLayer<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyLayer").finish_non_exhaustive()
    }
}
