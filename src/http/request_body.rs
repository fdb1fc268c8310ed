//! The request bodies that a layer can wrap without changing their type.

use std::any::{Any, TypeId};
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use parking_lot::Mutex;

use super::body::Polled;
use crate::error::BoxError;

/// The body that the inner service gets under [`wrap_bodies`](crate::LimitLayer::wrap_bodies).
///
/// It gives the frames of the body that it was made from. If the layer ends the request, it gives an
/// error that downcasts to [`Rejection`](crate::Rejection).
///
/// ```
/// use http::{Request, Response};
/// use http_body_util::BodyExt;
/// use tower::{BoxError, Layer, service_fn};
/// use tower_weir::{BulkheadLayer, RequestBody};
///
/// async fn upload(req: Request<RequestBody>) -> Result<Response<String>, BoxError> {
///     let bytes = req.into_body().collect().await?.to_bytes();
///     Ok(Response::new(format!("{} bytes", bytes.len())))
/// }
///
/// let service = BulkheadLayer::new(8).wrap_bodies().layer(service_fn(upload));
/// ```
// The lock only makes it `Sync`, as hyper's own body is.
#[derive(Default)]
pub struct RequestBody(Mutex<Option<UnsyncBoxBody<Bytes, BoxError>>>);

impl RequestBody {
    pub(crate) fn new(
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        let body = (!body.is_end_stream()).then(|| body.map_err(Into::into).boxed_unsync());
        Self(Mutex::new(body))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let body = self.get_mut().0.get_mut().as_mut();
        body.map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .lock()
            .as_ref()
            .map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}

/// A body that can hold any other.
pub(super) trait Wrappable: Body<Data = Bytes> + Default + Send + Unpin + 'static {
    fn holding(body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static) -> Self;

    /// Undoes what `holding` does to an error, so that a handler still finds the cause where it looks.
    fn unwrap_error(error: Self::Error) -> BoxError;
}

impl Wrappable for RequestBody {
    fn holding(body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static) -> Self {
        Self::new(body)
    }

    fn unwrap_error(error: BoxError) -> BoxError {
        error
    }
}

#[cfg(feature = "axum")]
impl Wrappable for axum::body::Body {
    fn holding(body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static) -> Self {
        Self::new(body)
    }

    fn unwrap_error(error: axum::Error) -> BoxError {
        error.into_inner()
    }
}

#[cfg(feature = "tonic")]
impl Wrappable for tonic::body::Body {
    fn holding(body: impl Body<Data = Bytes, Error = BoxError> + Send + 'static) -> Self {
        Self::new(body)
    }

    fn unwrap_error(error: tonic::Status) -> BoxError {
        error.into()
    }
}

/// It stands in for a closure, which cannot be generic over the type of the body.
pub(super) trait Wrapper {
    fn put_around<B: Wrappable>(self, body: &mut B);
}

#[inline]
pub(crate) fn can_wrap<B: 'static>() -> bool {
    let wrappable = [
        TypeId::of::<RequestBody>(),
        #[cfg(feature = "axum")]
        TypeId::of::<axum::body::Body>(),
        #[cfg(feature = "tonic")]
        TypeId::of::<tonic::body::Body>(),
    ];
    wrappable.contains(&TypeId::of::<B>())
}

/// It does nothing unless [`can_wrap`].
pub(super) fn wrap(body: &mut dyn Any, wrapper: impl Wrapper) {
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_mut::<axum::body::Body>() {
        return wrapper.put_around(body);
    }
    #[cfg(feature = "tonic")]
    if let Some(body) = body.downcast_mut::<tonic::body::Body>() {
        return wrapper.put_around(body);
    }
    if let Some(body) = body.downcast_mut::<RequestBody>() {
        wrapper.put_around(body);
    }
}
