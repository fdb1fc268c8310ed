//! The layer that applies a whole limits file.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use crate::http::body::ResponseBody;
use crate::layer::admit::ServiceParts;
use crate::layer::future::ResponseFuture;
use crate::layer::marker::{InCall, ReadBodies};
use crate::layer::policy::Policy;

/// Applies every limit of a file that has a `match`. [`Limits::layer`](crate::Limits::layer) makes one.
///
/// A request is charged to all the limits that cover it, or to none. It finishes under the limits that
/// admitted it, whatever is reloaded meanwhile. The layer serves HTTP and gRPC, and it
/// [reads refused bodies](crate::LimitLayer::read_refused_bodies) so that connections survive.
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
pub struct PolicyLayer(pub(super) Arc<ArcSwap<Policy>>);

/// A service behind a [`PolicyLayer`].
///
/// ```
/// use tower::Layer;
/// use tower_weir::{Limits, PolicyService};
///
/// let limits = Limits::new("bulkhead.all = { match = 'all', limit = 64 }".parse()?);
/// let service: PolicyService<axum::Router> = limits.layer()?.layer(axum::Router::new());
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct PolicyService<S> {
    inner: S,
    policy: Arc<ArcSwap<Policy>>,
}

impl<S> Layer<S> for PolicyLayer {
    type Service = PolicyService<S>;

    fn layer(&self, inner: S) -> PolicyService<S> {
        PolicyService {
            inner,
            policy: self.0.clone(),
        }
    }
}

impl<S> PolicyService<S> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service. Calls that you make on it directly are not limited.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for PolicyService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
    ReqBody: Body + Send + 'static,
    ResBody: Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, req: Request<ReqBody>) -> Self::Future {
        let (inner, policy) = (&mut self.inner, &*self.policy.load());
        ServiceParts::<_, InCall, ReadBodies> {
            inner,
            policy,
            kept: &mut (),
            refusal: PhantomData,
        }
        .decide(req)
    }
}

impl fmt::Debug for PolicyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyLayer").finish_non_exhaustive()
    }
}

impl<S: fmt::Debug> fmt::Debug for PolicyService<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyService")
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
