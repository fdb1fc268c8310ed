//! The service that changes a request's body into one that a layer can watch.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::Request;
use http_body::Body;
use tower_service::Service;

use crate::error::BoxError;
use crate::http::request_body::RequestBody;

/// The service of a layer with [`wrap_bodies`](crate::LimitLayer::wrap_bodies). It takes any request body,
/// and passes a [`RequestBody`] on.
///
/// ```
/// use tower::Layer;
/// use tower_weir::{BulkheadLayer, LimitService, WrapBodies};
///
/// let layer = BulkheadLayer::new(8).wrap_bodies();
/// let service: WrapBodies<LimitService<axum::Router>> = layer.layer(axum::Router::new());
/// ```
#[derive(Clone, Debug)]
pub struct WrapBodies<S>(pub(crate) S);

impl<S, B> Service<Request<B>> for WrapBodies<S>
where
    S: Service<Request<RequestBody>>,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, req: Request<B>) -> S::Future {
        self.0.call(req.map(RequestBody::new))
    }
}
