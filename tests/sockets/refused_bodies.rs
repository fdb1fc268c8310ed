//! A refusal, or a wait, must not cost a client its connection.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use futures::future::join_all;
use http::Request;
use http_body_util::BodyExt;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::{Instant, advance, sleep};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Quota, RateLayer};

use crate::support::{hello, listen, ms, secs, status};

/// Serves `app`, with hyper's own HTTP/2 connection window unless one is given.
async fn serve(app: Router, window: Option<u32>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let service = TowerToHyperService::new(app.clone());
            tokio::spawn(async move {
                let mut server = auto::Builder::new(TokioExecutor::new());
                server.http2().initial_connection_window_size(window);
                _ = server.serve_connection(TokioIo::new(socket), service).await;
            });
        }
    });
    address
}

async fn connect(address: SocketAddr) -> SendRequest<Body> {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (client, connection) = handshake(TokioExecutor::new(), TokioIo::new(socket))
        .await
        .unwrap();
    tokio::spawn(connection);
    client
}

/// A request whose body is `count` frames of `size` bytes, each sent after a pause.
fn upload(count: usize, size: usize, pause: Duration) -> Request<Body> {
    let frames = futures::stream::unfold(count, move |left| async move {
        let left = left.checked_sub(1)?;
        if !pause.is_zero() {
            sleep(pause).await;
        }
        Some((Ok::<_, Infallible>(Bytes::from(vec![0; size])), left))
    });
    Request::post("http://localhost/")
        .body(Body::from_stream(frames))
        .unwrap()
}

async fn read_body(body: Body) {
    _ = body.collect().await;
}

fn closed() -> Router {
    Router::new()
        .fallback(read_body)
        .layer(BulkheadLayer::new(0))
}

async fn status_line(socket: &mut TcpStream) -> String {
    let mut line = [0; 12];
    socket.read_exact(&mut line).await.unwrap();
    String::from_utf8(line.to_vec()).unwrap()
}

/// Many clients, Python's among them, write the whole body before they read.
#[tokio::test]
async fn an_http1_client_that_uploads_first_can_read_its_refusal() {
    let busy = Bulkhead::new(1);
    let _permit = busy.try_acquire(1).unwrap();
    let waits_first = BulkheadLayer::from(busy).wait(ms(20));
    for app in [
        closed(),
        Router::new().fallback(read_body).layer(waits_first),
    ] {
        let mut socket = TcpStream::connect(serve(app, None).await).await.unwrap();
        let head = "POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 65536\r\n\r\n";
        socket.write_all(head.as_bytes()).await.unwrap();
        for _ in 0..8 {
            sleep(ms(10)).await;
            socket.write_all(&[0; 8192]).await.unwrap();
        }
        assert_eq!(status_line(&mut socket).await, "HTTP/1.1 503");
    }
}

#[tokio::test]
async fn a_client_that_expects_100_continue_is_not_asked_for_its_body() {
    let mut socket = TcpStream::connect(serve(closed(), None).await)
        .await
        .unwrap();
    let head = "POST / HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n";
    socket.write_all(head.as_bytes()).await.unwrap();
    assert_eq!(status_line(&mut socket).await, "HTTP/1.1 503");
}

#[tokio::test]
async fn thousands_of_refusals_do_not_end_an_admitted_call_on_their_connection() {
    let app = Router::new()
        .fallback(read_body)
        .layer(BulkheadLayer::new(1));
    let client = connect(serve(app, None).await).await;
    let (finish, finished) = oneshot::channel::<()>();
    let held_open = Body::from_stream(futures::stream::once(async { finished.await.map(|()| "") }));
    let admitted = Request::post("http://localhost/").body(held_open).unwrap();
    let admitted = tokio::spawn(client.clone().send_request(admitted));
    sleep(ms(100)).await;

    for _ in 0..100 {
        let calls = (0..50).map(|_| client.clone().send_request(upload(3, 20, ms(1))));
        for response in join_all(calls).await {
            assert_eq!(response.unwrap().status(), 503);
        }
    }
    finish.send(()).unwrap();
    assert_eq!(admitted.await.unwrap().unwrap().status(), 200);
}

/// The layer cannot read a waiting request's body for it, so only the server's setting can help.
#[tokio::test]
async fn waiting_streams_keep_their_connection_under_the_window_that_the_manual_gives() {
    let layer = BulkheadLayer::new(1).wait(ms(30_000));
    let app = Router::new().fallback(read_body).layer(layer);
    let client = connect(serve(app, Some(16 << 20)).await).await;
    let calls = (0..30).map(|_| client.clone().send_request(upload(100, 20, ms(10))));
    for response in join_all(calls).await {
        assert_eq!(response.unwrap().status(), 200);
    }
}

/// How many frames are read from a refused body that never ends, and for how long.
async fn read_from_an_endless_body(
    layer: BulkheadLayer,
    prepare: fn(&mut Request<Body>),
    pause: Duration,
) -> (usize, Duration) {
    let (sender, receiver) = tokio::sync::mpsc::channel::<Bytes>(1);
    let frames = futures::stream::unfold(receiver, async |mut receiver| {
        Some((Ok::<_, Infallible>(receiver.recv().await?), receiver))
    });
    let start = Instant::now();
    let mut req = Request::new(Body::from_stream(frames));
    prepare(&mut req);
    let response = tower::ServiceExt::oneshot(layer.layer(hello()), req);
    assert_eq!(response.await.unwrap().status(), 503);
    assert_eq!(
        start.elapsed(),
        ms(0),
        "the refusal does not wait for the body"
    );
    let mut sent = 0;
    while sender.send(vec![0; 65_536].into()).await.is_ok() {
        sent += 1;
        sleep(pause).await;
    }
    (sent, start.elapsed())
}

fn from_a_peer(req: &mut Request<Body>) {
    req.extensions_mut()
        .insert(SocketAddr::from(([192, 0, 2, 1], 4711)));
}

#[tokio::test(start_paused = true)]
async fn reading_is_bounded_by_time() {
    let on_http2 = |req: &mut Request<Body>| {
        from_a_peer(req);
        *req.version_mut() = http::Version::HTTP_2;
    };
    let (_, time) = read_from_an_endless_body(BulkheadLayer::new(0), from_a_peer, ms(100)).await;
    assert!((secs(30)..=ms(30_100)).contains(&time), "{time:?}");
    let (_, time) = read_from_an_endless_body(BulkheadLayer::new(0), on_http2, ms(100)).await;
    assert!((secs(5)..=ms(5100)).contains(&time), "{time:?}");
    let (frames, _) = read_from_an_endless_body(BulkheadLayer::new(0), from_a_peer, secs(6)).await;
    assert_eq!(frames, 1, "a pause of five seconds ends it");
}

#[tokio::test(start_paused = true)]
async fn a_body_that_never_runs_dry_is_given_up_too() {
    let (is_read, mut reading) = oneshot::channel::<()>();
    let frames = futures::stream::repeat_with(move || {
        let _held = &is_read;
        Ok::<_, Infallible>(Bytes::from_static(b"x"))
    });
    let mut req = Request::new(Body::from_stream(frames));
    from_a_peer(&mut req);
    let service = BulkheadLayer::new(0).layer(hello());
    assert_eq!(status(&service, req).await, 503);

    // A busy task keeps paused time from moving by itself.
    for (seconds, expected) in [(29, TryRecvError::Empty), (2, TryRecvError::Closed)] {
        for _ in 0..seconds * 10 {
            advance(ms(100)).await;
        }
        assert_eq!(reading.try_recv(), Err(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_does_not_read_its_own_outgoing_stream() {
    let to_a_server =
        |req: &mut Request<Body>| *req.uri_mut() = "http://example.com/".parse().unwrap();
    let in_a_proxy = || BulkheadLayer::new(0).drop_refused_bodies();
    let sent = [
        read_from_an_endless_body(BulkheadLayer::new(0), |_| {}, ms(1)).await,
        read_from_an_endless_body(BulkheadLayer::new(0), to_a_server, ms(1)).await,
        read_from_an_endless_body(in_a_proxy(), from_a_peer, ms(1)).await,
    ];
    assert_eq!(sent, [(0, ms(0)); 3]);
}

/// Writes a whole request before it reads, and returns the answer's status line.
async fn upload_first(address: SocketAddr, size: usize) -> std::io::Result<String> {
    let mut socket = TcpStream::connect(address).await?;
    let head = format!("PUT / HTTP/1.1\r\nhost: x\r\ncontent-length: {size}\r\n\r\n");
    socket.write_all(head.as_bytes()).await?;
    for _ in 0..size / 65_536 {
        socket.write_all(&[0; 65_536]).await?;
        sleep(ms(1)).await;
    }
    Ok(status_line(&mut socket).await)
}

#[tokio::test]
async fn a_large_upload_reads_its_refusal_with_no_setting() {
    let spent = || RateLayer::new(Quota::per_hour(0));
    let router = || Router::new().fallback(read_body);
    let plain_hyper = spent().layer(tower::service_fn(async |_| {
        Ok::<_, Infallible>(http::Response::new(Body::empty()))
    }));
    let (listener, hyper_address) = listen().await;
    tokio::spawn(async move {
        let (socket, _) = listener.accept().await.unwrap();
        let service = TowerToHyperService::new(plain_hyper);
        let server = hyper::server::conn::http1::Builder::new();
        server.serve_connection(TokioIo::new(socket), service).await
    });
    let addresses = [
        hyper_address,
        serve(router().layer(spent()), None).await,
        serve(router().layer(spent().and(BulkheadLayer::new(1))), None).await,
        #[cfg(feature = "config")]
        serve(
            router().layer(policy("rate.all = { match = 'all', quota = '0/h' }")),
            None,
        )
        .await,
    ];
    for result in join_all(addresses.map(|address| upload_first(address, 20 << 20))).await {
        assert_eq!(result.unwrap(), "HTTP/1.1 429");
    }
}

#[cfg(feature = "config")]
fn policy(file: &str) -> tower_weir::PolicyLayer {
    tower_weir::Limits::new(file.parse().unwrap())
        .layer()
        .unwrap()
}

/// hyper allows 200 streams on a connection.
#[tokio::test]
async fn refused_streams_that_stay_open_do_not_fill_their_connection() {
    let refusing = |n: usize| format!("/refusing/{}", n % 8);
    let mut app = Router::new().route("/ok", axum::routing::post("ok"));
    for n in 0..8 {
        let closed = axum::routing::post("no").layer(BulkheadLayer::new(0));
        app = app.route(&refusing(n), closed);
    }
    let mut client = connect(serve(app, None).await).await;
    let call = |path: &str, body| {
        let req = Request::post(format!("http://localhost{path}"));
        req.header("content-type", "application/grpc")
            .body(body)
            .unwrap()
    };
    let start = Instant::now();
    for n in 0..400 {
        let open = Body::from_stream(futures::stream::pending::<std::io::Result<Bytes>>());
        let response = client.send_request(call(&refusing(n), open)).await.unwrap();
        assert!(response.headers().contains_key("grpc-status"));
    }
    client
        .send_request(call("/ok", Body::empty()))
        .await
        .unwrap();
    assert!(
        start.elapsed() < ms(4000),
        "a call waited for the reading of a stream to end"
    );
}
