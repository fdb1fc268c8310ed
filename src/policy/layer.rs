//! The layer that applies a whole limits file.

use std::fmt;
use std::sync::Arc;

use tower_layer::Layer;

use crate::layer::marker::Responses;
use crate::layer::policy::{LivePolicy, PolicyRef};
use crate::layer::service::LimitService;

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
#[derive(Clone)]
#[must_use = "a layer does nothing until it wraps a service"]
pub struct PolicyLayer(pub(super) Arc<LivePolicy<Responses>>);

impl<S> Layer<S> for PolicyLayer {
    type Service = LimitService<S>;

    fn layer(&self, inner: S) -> LimitService<S> {
        LimitService::new(inner, PolicyRef::Live(self.0.clone()))
    }
}

impl fmt::Debug for PolicyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyLayer").finish_non_exhaustive()
    }
}
