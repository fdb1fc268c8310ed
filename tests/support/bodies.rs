//! Bodies whose frames a test sends and reads one at a time.

use std::net::SocketAddr;

use axum::body::Body;
use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, service_fn};
use tower_weir::RequestBody;

use super::Meter;

static ZEROS: [u8; 1 << 20] = [0; 1 << 20];

/// The client's end of a body. Dropping it ends the body.
pub struct Sender(mpsc::UnboundedSender<Bytes>);

impl Sender {
    pub fn send(&self, size: usize) {
        self.send_bytes(&ZEROS[..size]);
    }

    pub fn send_bytes(&self, bytes: &'static [u8]) {
        _ = self.0.unbounded_send(bytes.into());
    }

    /// Whether the server has dropped the body.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

/// Makes a request look as if a server had received it.
pub fn received<B>(mut req: Request<B>) -> Request<B> {
    req.extensions_mut()
        .insert(SocketAddr::from(([192, 0, 2, 1], 1)));
    req
}

pub fn upload(uri: &str, headers: &[(&str, &str)]) -> (Sender, Request<Body>) {
    let (sender, frames) = mpsc::unbounded();
    let body = Body::from_stream(frames.map(Ok::<_, BoxError>));
    let req = super::with_headers(uri, headers).map(|_| body);
    (Sender(sender), received(req))
}

pub type Endpoint = BoxCloneSyncService<Request<RequestBody>, Response<Body>, BoxError>;

/// What it does depends on the path. It is counted until it has ended and its response's body is dropped.
pub fn endpoint(meter: &Meter) -> Endpoint {
    let meter = meter.clone();
    Endpoint::new(service_fn(move |req| {
        futures::FutureExt::map(answer(meter.enter(1), req), Ok)
    }))
}

pub async fn answer<B>(running: super::Running, req: Request<B>) -> Response<Body>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (head, body) = req.into_parts();
    let frame = move |size| {
        let _ = &running;
        Ok::<_, BoxError>(&ZEROS[..size])
    };
    Response::new(match head.uri.path() {
        "/endless" => Body::from_stream(futures::stream::repeat(16 << 10).map(frame)),
        "/events" => {
            let one_event = futures::stream::iter([10]).chain(futures::stream::pending());
            Body::from_stream(one_event.map(frame))
        }
        "/echo" => Body::new(body),
        path => {
            if path == "/slow-first" {
                tokio::time::sleep(super::secs(3600)).await;
            }
            let Some(body) = body.collect().await.ok() else {
                return Response::builder()
                    .status(400)
                    .body("broken body".into())
                    .unwrap();
            };
            if path == "/slow" {
                tokio::time::sleep(super::secs(3600)).await;
            }
            bytes::Buf::remaining(&body.aggregate()).to_string().into()
        }
    })
}
