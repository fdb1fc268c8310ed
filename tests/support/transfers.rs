//! Real servers behind a bulkhead, and clients that move bodies at their own pace.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tower::{BoxError, Layer, service_fn};
use tower_weir::BulkheadLayer;

use crate::support::bodies::answer;
use crate::support::{Meter, client, http2_client, listen, ms};

#[derive(Clone, Copy, Debug)]
pub enum Server {
    Axum,
    Hyper,
    Tonic,
}

/// A running server, and the protocol in which to call it.
#[derive(Clone)]
pub struct Site {
    pub address: SocketAddr,
    pub version: Version,
    pub layer: BulkheadLayer,
    pub meter: Meter,
}

impl Site {
    pub async fn start(server: Server, version: Version, layer: BulkheadLayer) -> Self {
        let (listener, address) = listen().await;
        let site = Self {
            address,
            version,
            layer: layer.clone(),
            meter: Meter::default(),
        };
        let meter = site.meter.clone();
        let app = Router::new().fallback(move |req: Request<Body>| answer(meter.enter(1), req));
        match server {
            Server::Axum => _ = tokio::spawn(axum::serve(listener, app.layer(layer)).into_future()),
            Server::Tonic => {
                let mut server = tonic::transport::Server::builder()
                    .accept_http1(true)
                    .layer(layer);
                let server = server.add_routes(Routes::from(app));
                tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
            }
            Server::Hyper => {
                let meter = site.meter.clone();
                let service = layer.wrap_bodies().layer(service_fn(move |req| {
                    let answer = answer(meter.enter(1), req);
                    async { Ok::<_, Infallible>(answer.await) }
                }));
                tokio::spawn(async move {
                    while let Ok((socket, _)) = listener.accept().await {
                        let service = TowerToHyperService::new(service.clone());
                        let server = auto::Builder::new(TokioExecutor::new());
                        tokio::spawn(async move {
                            server.serve_connection(TokioIo::new(socket), service).await
                        });
                    }
                });
            }
        }
        site
    }

    /// A client with connections of its own.
    pub fn client(&self) -> Client<HttpConnector, Body> {
        if self.version == Version::HTTP_2 {
            http2_client()
        } else {
            client()
        }
    }

    pub fn request(&self, path: &str, body: Body) -> Request<Body> {
        Request::post(format!("http://{}{path}", self.address))
            .body(body)
            .unwrap()
    }

    pub async fn call(&self, path: &str, body: Body) -> Result<Response<Incoming>, BoxError> {
        Ok(self.client().request(self.request(path, body)).await?)
    }

    /// Asks again and again, and returns how long it took to be served, if that was less than `patience`.
    pub async fn time_to_be_served(&self, patience: Duration) -> Option<Duration> {
        let start = Instant::now();
        let client = self.client();
        while start.elapsed() < patience {
            let response = client
                .request(self.request("/", "hi".into()))
                .await
                .unwrap();
            if response.status() == 200 {
                return Some(start.elapsed());
            }
            assert_eq!(response.status(), 503);
            sleep((patience / 100).min(ms(200))).await;
        }
        None
    }
}

/// A body that never ends. It sends `size` bytes at once, and again after each `pause`.
pub fn dripping(size: usize, pause: Duration) -> Body {
    Body::from_stream(futures::stream::unfold(
        Duration::ZERO,
        move |delay| async move {
            sleep(delay).await;
            Some((Ok::<_, Infallible>(Bytes::from(vec![0; size])), pause))
        },
    ))
}

pub async fn read_at(bytes_a_second: f64, mut body: Incoming) -> Result<(), BoxError> {
    let mut next = Instant::now();
    while let Some(frame) = body.frame().await {
        next += Duration::from_secs_f64(
            frame?.data_ref().map_or(0, Bytes::len) as f64 / bytes_a_second,
        );
        sleep_until(next).await;
    }
    Ok(())
}
