//! Lets a limited service be an endpoint of tower's `Balance`.

use tower::load::Load;
use tower_service::Service;

use crate::layer::protocol::Protocol;
use crate::layer::readiness::Mode;
use crate::layer::service::LimitService;
use crate::layer::typed_service::TypedService;

/// A limited service has the load of its inner service, as with tower's own limits.
///
/// Use [`backpressure`](crate::LimitLayer::backpressure), so that the balancer passes over an
/// endpoint that is full.
///
/// ```
/// use std::time::Duration;
/// use tower::balance::p2c::Balance;
/// use tower::discover::ServiceList;
/// use tower::load::{CompleteOnResponse, PendingRequests};
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_weir::BulkheadLayer;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let endpoints = [1, 2].map(|_| {
///     let backend = service_fn(async |n: u32| Ok::<_, BoxError>(n * 2));
///     let limit = BulkheadLayer::new(8).backpressure(Duration::MAX).with_errors();
///     limit.layer(PendingRequests::new(backend, CompleteOnResponse::default()))
/// });
/// assert_eq!(Balance::new(ServiceList::new(endpoints)).oneshot(21).await?, 42);
/// # Ok(()) }
/// ```
impl<S: Load, M: Mode, P: Protocol> Load for LimitService<S, M, P> {
    type Metric = S::Metric;

    fn load(&self) -> S::Metric {
        self.get_ref().load()
    }
}

impl<S: Service<Req> + Load, Req, M: Mode> Load for TypedService<S, Req, M> {
    type Metric = S::Metric;

    fn load(&self) -> S::Metric {
        self.get_ref().load()
    }
}
