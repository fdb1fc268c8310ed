//! Services, bodies and servers that the test programs share.

#![allow(dead_code, unused_imports)]

pub mod bodies;
mod effort;
mod example;
pub mod pairs;
pub mod settlements;
pub mod tenants;

pub use effort::{quick_or_long, sample};
pub use example::{Example, cargo, signal};

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt, service_fn};

pub const FOREVER: Duration = Duration::MAX;

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Keeps a paused clock from jumping ahead while the test waits for a server, until the result is dropped.
/// tokio does not advance it while a blocking task runs.
pub fn hold_the_clock() -> std::sync::mpsc::Sender<()> {
    let (running, ended) = std::sync::mpsc::channel();
    tokio::task::spawn_blocking(move || ended.recv());
    running
}

pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls a future once, so that it joins its queue.
#[track_caller]
pub fn queued<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll_once(&mut future).is_pending(), "it did not wait");
    future
}

#[track_caller]
pub fn at_once<F: Future>(future: F) -> F::Output {
    let Poll::Ready(output) = poll_once(&mut Box::pin(future)) else {
        panic!("it waited")
    };
    output
}

pub fn is_ready(service: &mut impl Service<Request<Body>>) -> bool {
    matches!(
        service.poll_ready(&mut Context::from_waker(Waker::noop())),
        Poll::Ready(Ok(()))
    )
}

/// Waits for something that other tasks or processes bring about.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(ms(5)).await;
        }
    };
    tokio::time::timeout(secs(30), waiting)
        .await
        .unwrap_or_else(|_| panic!("never happened: {what}"));
}

/// Counts how much runs at once.
#[derive(Clone, Default)]
pub struct Meter(Arc<[AtomicU64; 3]>);

pub struct Running(Meter, u64);

impl Meter {
    pub fn enter(&self, cost: u64) -> Running {
        let [now, peak, total] = &*self.0;
        peak.fetch_max(now.fetch_add(cost, SeqCst) + cost, SeqCst);
        total.fetch_add(1, SeqCst);
        Running(self.clone(), cost)
    }

    pub fn now(&self) -> u64 {
        self.0[0].load(SeqCst)
    }

    pub fn peak(&self) -> u64 {
        self.0[1].load(SeqCst)
    }

    pub fn total(&self) -> u64 {
        self.0[2].load(SeqCst)
    }

    /// A service that takes `time`, and is counted meanwhile.
    pub fn service(&self, time: Duration) -> Handler {
        let meter = self.clone();
        handler(move |_| {
            let running = meter.enter(1);
            async move {
                if !time.is_zero() {
                    tokio::time::sleep(time).await;
                }
                drop(running);
                Response::new("hello".into())
            }
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.0[0].fetch_sub(self.1, SeqCst);
    }
}

pub type Handler = BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>;

pub fn handler<F>(f: impl Fn(Request<Body>) -> F + Clone + Send + Sync + 'static) -> Handler
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    Handler::new(service_fn(move |req| futures::FutureExt::map(f(req), Ok)))
}

pub fn taking(time: Duration) -> Handler {
    Meter::default().service(time)
}

pub fn hello() -> Handler {
    taking(Duration::ZERO)
}

/// Answers with the status in the request's path, such as `/503`.
pub fn echo_status() -> Handler {
    handler(async |req| {
        Response::builder()
            .status(&req.uri().path()[1..])
            .body("hello".into())
            .unwrap()
    })
}

/// Answers with the status in the path, and the request's own headers.
pub fn mirror() -> Handler {
    handler(async |req| {
        let headers = req.headers().clone();
        let mut response: Response<_> = send(&echo_status(), req).await;
        *response.headers_mut() = headers;
        response
    })
}

pub fn get(uri: &str) -> Request<Body> {
    with_headers(uri, &[])
}

pub fn with_headers(uri: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let builder = headers
        .iter()
        .fold(Request::get(uri), |builder, &(name, value)| {
            builder.header(name, value.as_bytes())
        });
    builder.body(Body::empty()).unwrap()
}

/// Calls a clone of the service, as a server does.
pub fn send<S, B>(service: &S, req: Request<Body>) -> impl Future<Output = Response<B>> + use<S, B>
where
    S: Service<Request<Body>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
{
    futures::FutureExt::map(service.clone().oneshot(req), Result::unwrap)
}

pub fn status<S, B>(service: &S, req: Request<Body>) -> impl Future<Output = u16> + use<S, B>
where
    S: Service<Request<Body>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
{
    futures::FutureExt::map(send(service, req), |response| response.status().as_u16())
}

/// How many of `n` requests at once get a 200.
pub async fn passing<S, B>(service: &S, n: usize, req: impl Fn(usize) -> Request<Body>) -> usize
where
    S: Service<Request<Body>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
{
    let statuses = futures::future::join_all((0..n).map(|i| status(service, req(i)))).await;
    statuses.into_iter().filter(|&status| status == 200).count()
}

pub fn refused_for<B>(response: &Response<B>) -> Option<tower_weir::Reason> {
    Some(
        response
            .extensions()
            .get::<tower_weir::Rejection>()?
            .reason(),
    )
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response
        .headers()
        .get(name)
        .map(|value| value.to_str().unwrap())
}

pub async fn text(response: Response<impl http_body::Body<Error: std::fmt::Debug>>) -> String {
    String::from_utf8(
        response
            .into_body()
            .collect()
            .await
            .unwrap()
            .to_bytes()
            .into(),
    )
    .unwrap()
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Serves on a free port, and returns the base URL.
pub async fn serve(app: Router) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(
        axum::serve(
            listener,
            app.into_make_service_with_connect_info::<SocketAddr>(),
        )
        .into_future(),
    );
    format!("http://{address}")
}

/// A client with its own connections.
pub fn client() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).build_http()
}

pub fn http2_client() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new())
        .http2_only(true)
        .build_http()
}
