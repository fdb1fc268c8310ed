//! A stalled client loses its slots when another needs them, and nobody else does.

use std::convert::Infallible;

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_weir::{
    Bulkhead, BulkheadLayer, Key, Outcome, Reason, Rejection, RequestBody, ResponseBody,
};

use crate::support::bodies::*;
use crate::support::*;

type Limited = BoxCloneSyncService<Request<Body>, Response<ResponseBody<Body>>, BoxError>;

fn limited(layer: BulkheadLayer) -> (Limited, Meter) {
    let meter = Meter::default();
    (
        Limited::new(layer.wrap_bodies().layer(endpoint(&meter))),
        meter,
    )
}

async fn start(service: &Limited, req: Request<Body>) -> JoinHandle<Response<ResponseBody<Body>>> {
    let call = tokio::spawn(send(service, req));
    tokio::task::yield_now().await;
    call
}

async fn probe(service: &Limited) -> u16 {
    status(service, get("/")).await
}

fn reason(error: BoxError) -> Reason {
    error.downcast::<Rejection>().unwrap().reason()
}

#[tokio::test(start_paused = true)]
async fn the_longest_stalled_upload_is_dropped_before_its_slot_is_reused() {
    let layer = BulkheadLayer::new(3);
    let (service, meter) = limited(layer.clone());
    let mut uploads = Vec::new();
    for _ in 0..3 {
        let (sender, req) = upload("/", &[]);
        uploads.push((sender, start(&service, req).await));
    }
    for index in [1, 2, 0] {
        sleep(ms(100)).await;
        uploads[index].0.send(2000);
    }
    sleep(ms(9700)).await;
    assert_eq!(probe(&service).await, 503);

    sleep(secs(3600)).await;
    assert_eq!(layer.snapshot().in_flight(), 3, "nobody has needed them");
    assert_eq!(probe(&service).await, 200);
    let (sender, cut) = uploads.remove(1);
    assert!(sender.is_closed());
    assert_eq!(cut.await.unwrap().status(), 408);
    assert_eq!(
        (meter.peak(), meter.now(), layer.snapshot().reclaimed()),
        (3, 2, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn an_upload_must_bring_a_kibibyte_in_each_timeout() {
    for (bytes_a_second, is_cut) in [(1, true), (90, true), (120, false), (2000, false)] {
        let (service, _) = limited(BulkheadLayer::new(1));
        let (sender, req) = upload("/", &[]);
        let _call = start(&service, req).await;
        let mut others_served = 0;
        for _ in 0..30 {
            sleep(secs(1)).await;
            sender.send(bytes_a_second);
            sleep(ms(1)).await;
            others_served += u32::from(probe(&service).await == 200);
        }
        assert_eq!(
            others_served,
            if is_cut { 21 } else { 0 },
            "{bytes_a_second}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_download_that_nobody_reads_is_dropped_and_then_gives_errors() {
    for frames_read in [0, 3] {
        let (service, meter) = limited(BulkheadLayer::new(1));
        let mut body = send(&service, get("/endless")).await.into_body();
        for _ in 0..frames_read {
            sleep(secs(29)).await;
            assert_eq!(probe(&service).await, 503);
            body.frame().await.unwrap().unwrap();
        }
        sleep(secs(30)).await;
        assert_eq!((at_once(probe(&service)), meter.peak()), (200, 1));
        for _ in 0..2 {
            assert!(!http_body::Body::is_end_stream(&body));
            assert_eq!(
                reason(body.frame().await.unwrap().unwrap_err()),
                Reason::Stalled
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_handlers_and_quiet_streams_keep_their_slots() {
    let (service, _) = limited(BulkheadLayer::new(3));
    let (_unread, req) = upload("/slow-first", &[]);
    let _before_reading = start(&service, req).await;
    let _after_reading = start(&service, upload("/slow", &[]).1).await;
    let events = send(&service, get("/events")).await;
    let _listening = queued(events.into_body().collect());
    for _ in 0..30 {
        sleep(secs(100)).await;
        assert_eq!(probe(&service).await, 503);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_gets_the_slot_of_one_that_stalls_while_it_waits() {
    for (path, stalls_after) in [("/", 10), ("/endless", 30)] {
        let db = Bulkhead::new(1);
        let (service, meter) = limited(BulkheadLayer::from(db.clone()).wait(secs(60)));
        let held = db.try_acquire(1).unwrap();
        let (_sender, req) = upload(path, &[]);
        let _stalling = start(&service, req).await;
        let waiter = start(&service, get("/")).await;
        drop(held);
        let began = Instant::now();
        assert_eq!(waiter.await.unwrap().status(), 200);
        assert!((stalls_after..=stalls_after + 1).contains(&began.elapsed().as_secs()));
        assert_eq!(meter.peak(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_costly_request_cuts_as_many_as_it_needs_and_only_of_its_own_key() {
    let layer = BulkheadLayer::new(4)
        .key(|req| req.headers.get("key").map(Key::new))
        .cost(|req| req.uri.query().map_or(1, |cost| cost.parse().unwrap()));
    let (service, _) = limited(layer.clone());
    let mut senders = Vec::new();
    for key in ["other", "own", "own", "own", "own"] {
        let (sender, req) = upload("/", &[("key", key)]);
        start(&service, req).await;
        senders.push(sender);
        sleep(ms(1)).await;
    }
    sleep(secs(10)).await;
    assert_eq!(
        status(&service, with_headers("/?5", &[("key", "own")])).await,
        429
    );
    assert_eq!(
        layer.snapshot().reclaimed(),
        0,
        "that one could never have fitted"
    );
    assert_eq!(
        status(&service, with_headers("/?3", &[("key", "own")])).await,
        200
    );
    let closed: Vec<_> = senders.iter().map(Sender::is_closed).collect();
    assert_eq!(closed, [false, true, true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_cut_frees_the_slots_of_all_joined_limits_and_is_worded_by_the_hook() {
    let [short, long] = [2, 100].map(|seconds| BulkheadLayer::new(1).stall_timeout(secs(seconds)));
    let long = long.outcome(|_| Outcome::Success);
    let layer = short
        .clone()
        .and(long.clone().wrap_bodies())
        .on_refusal(|rejection, req| {
            Response::new(format!("{} {}", rejection.reason().as_str(), req.uri).into())
        });
    let service = Limited::new(layer.layer(endpoint(&Meter::default())));
    let (_sender, req) = upload("/photos", &[]);
    let cut = start(&service, req).await;
    sleep(secs(2)).await;
    assert_eq!(text(send(&service, get("/")).await).await, "0");
    assert_eq!(text(cut.await.unwrap()).await, "stalled /photos");
    assert_eq!(
        [short, long].map(|layer| layer.snapshot().reclaimed()),
        [1, 0]
    );
}

#[tokio::test(start_paused = true)]
async fn direct_callers_and_readiness_take_slots_back_too() {
    let db = Bulkhead::new(1);
    let (service, _) = limited(db.clone().into());
    let _unread = send(&service, get("/endless")).await;
    sleep(secs(30)).await;
    drop(db.try_acquire(1).unwrap());

    let (_sender, req) = upload("/", &[]);
    start(&service, req).await;
    drop(db.acquire(1, FOREVER).await.unwrap());

    let ready = BulkheadLayer::from(db.clone())
        .backpressure(FOREVER)
        .wrap_bodies();
    let ready = ready.layer(endpoint(&Meter::default()));
    let _unread = send(&ready, get("/endless")).await;
    assert_eq!(status(&ready, get("/")).await, 200);
    assert_eq!(db.snapshot().reclaimed(), 3);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_cut_in_a_client_in_shadow_mode_or_without_a_timeout() {
    let one = || BulkheadLayer::new(1);
    for layer in [
        one().client_side(),
        one().shadow(true),
        one().stall_timeout(FOREVER),
    ] {
        let (service, _) = limited(layer.clone());
        let mut unread = send(&service, get("/endless")).await.into_body();
        sleep(secs(3600)).await;
        probe(&service).await;
        unread.frame().await.unwrap().unwrap();
        assert_eq!(layer.snapshot().reclaimed(), 0);
    }

    let meter = Meter::default();
    let client = one().layer(handler(move |req| answer(meter.enter(1), req)));
    let _read_slowly = send(&client, get("http://example.com/endless")).await;
    sleep(secs(3600)).await;
    assert_eq!(status(&client, get("http://example.com/")).await, 503);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_stream_may_be_silent_only_between_messages() {
    const MESSAGE: &[u8] = b"\0\0\0\0\x02hi";
    let rows: [(_, _, _, &[&[u8]], _); 9] = [
        ("/", "application/grpc", Version::HTTP_2, &[], true),
        ("/", "application/grpc", Version::HTTP_2, &[MESSAGE], false),
        (
            "/",
            "application/grpc+proto",
            Version::HTTP_2,
            &[b"\x01\0", b"\0\0\x02h", b"i\0\0\0\0\0"],
            false,
        ),
        (
            "/",
            "application/grpc",
            Version::HTTP_2,
            &[MESSAGE, b"\0\0\0\0\x02h"],
            true,
        ),
        (
            "/",
            "application/grpc",
            Version::HTTP_2,
            &[MESSAGE, b"\0"],
            true,
        ),
        ("/", "application/grpc", Version::HTTP_11, &[MESSAGE], true),
        (
            "/",
            "application/grpc-web",
            Version::HTTP_2,
            &[MESSAGE],
            true,
        ),
        ("/echo", "application/grpc", Version::HTTP_2, &[], false),
        (
            "/echo",
            "application/grpc",
            Version::HTTP_2,
            &[b"\0\0"],
            true,
        ),
    ];
    for (path, content_type, version, frames, is_cut) in rows {
        let (service, _) = limited(BulkheadLayer::new(1));
        let (sender, mut req) = upload(path, &[("content-type", content_type)]);
        *req.version_mut() = version;
        let call = send(&service, req);
        let call = tokio::spawn(async {
            let response = call.await;
            header(&response, "grpc-status") == Some("14")
                || response.into_body().collect().await.is_err()
        });
        for frame in frames {
            sleep(ms(1)).await;
            sender.send_bytes(frame);
        }
        sleep(secs(100)).await;
        assert_eq!(probe(&service).await == 200, is_cut, "{path} {frames:?}");
        drop(sender);
        assert_eq!(call.await.unwrap(), is_cut);
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_has_taken_the_body_gets_an_error_and_not_an_end() {
    let (report, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let hands_it_on = service_fn(move |req: Request<RequestBody>| {
        let report = report.clone();
        let reading =
            tokio::spawn(async move { report.send(req.into_body().collect().await.err()) });
        async {
            Ok::<_, BoxError>(Response::new(Body::from(
                reading.await?.is_ok().to_string(),
            )))
        }
    });
    let service = Limited::new(BulkheadLayer::new(1).wrap_bodies().layer(hands_it_on));
    let (_sender, req) = upload("/", &[]);
    start(&service, req).await;
    sleep(secs(11)).await;
    assert_eq!(probe(&service).await, 200);
    assert_eq!(
        reports.recv().await.flatten().map(reason),
        Some(Reason::Stalled)
    );
}

/// A body of two frames, whose size is known.
struct Two(u64);

impl http_body::Body for Two {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<http_body::Frame<Bytes>, Infallible>>> {
        let frame = (self.0 > 0).then(|| Ok(http_body::Frame::data("x".into())));
        self.0 = self.0.saturating_sub(1);
        frame.into()
    }

    fn size_hint(&self) -> http_body::SizeHint {
        http_body::SizeHint::with_exact(self.0)
    }
}

/// An HTTP/2 client that grants no window gets the server to take one frame, and no more.
#[tokio::test(start_paused = true)]
async fn a_small_response_that_sticks_after_its_first_frame_loses_its_slot_and_stays_whole() {
    let two = service_fn(async |_| Ok::<_, Infallible>(Response::new(Two(2))));
    let service = BulkheadLayer::new(1).layer(two);
    let mut body = send(&service, received(get("/"))).await.into_body();
    body.frame().await.unwrap().unwrap();
    sleep(secs(29)).await;
    assert_eq!(status(&service, get("/")).await, 503);
    sleep(secs(1)).await;
    assert_eq!(status(&service, get("/")).await, 200);
    assert_eq!(body.collect().await.unwrap().to_bytes(), "x");
}

#[tokio::test(start_paused = true)]
async fn a_small_echo_does_not_hide_a_stalled_upload() {
    let echo = service_fn(async |req: Request<RequestBody>| {
        let small = http_body_util::Limited::new(req.into_body(), 100);
        Ok::<_, BoxError>(Response::new(Body::new(small)))
    });
    let service = Limited::new(BulkheadLayer::new(1).wrap_bodies().layer(echo));
    let (_sender, req) = upload("/", &[]);
    let reading = tokio::spawn(send(&service, req).await.into_body().collect());
    sleep(secs(11)).await;
    assert_eq!(probe(&service).await, 200);
    assert!(reading.await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn cut_requests_do_not_lower_an_adaptive_limit() {
    let db = Bulkhead::adaptive(1..=8);
    let service = BulkheadLayer::from(db.clone())
        .wrap_bodies()
        .layer(service_fn(async |req| {
            sleep(ms(10)).await;
            endpoint(&Meter::default()).oneshot(req).await
        }));
    let service = Limited::new(service);
    for _ in 0..200 {
        probe(&service).await;
    }
    let mut senders = Vec::new();
    for _ in 0..400 {
        let (sender, req) = upload("/", &[]);
        senders.push((sender, start(&service, req).await));
        sleep(ms(1500)).await;
        assert_eq!(db.limit(), 8);
    }
    assert_eq!(db.snapshot().reclaimed(), 392);
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn axum_still_recognises_the_error_of_an_outer_size_limit() {
    let app = axum::Router::new()
        .fallback(async |_: Bytes| ())
        .layer(BulkheadLayer::new(1));
    let too_long = http_body_util::Limited::new(Body::from("too long"), 4);
    let response = app.oneshot(Request::new(too_long)).await.unwrap();
    assert_eq!(response.status(), 413);
}

/// axum's `Multipart` reads ahead until nothing is left, and then hands over a field.
#[tokio::test(start_paused = true)]
async fn a_handler_that_has_read_ahead_and_is_busy_keeps_its_slot() {
    let busy = service_fn(async |mut req: Request<RequestBody>| {
        _ = futures::poll!(req.frame());
        sleep(secs(3600)).await;
        Ok::<_, BoxError>(Response::new(Body::new(req.into_body())))
    });
    let service = Limited::new(BulkheadLayer::new(1).wrap_bodies().layer(busy));
    let (sender, req) = upload("/", &[]);
    let call = start(&service, req).await;
    sender.send_bytes(b"the next field");
    drop(sender);
    sleep(secs(60)).await;
    assert_eq!(probe(&service).await, 503);
    assert_eq!(text(call.await.unwrap()).await, "the next field");
}

#[tokio::test(start_paused = true)]
async fn a_steady_reader_keeps_its_slot_however_large_the_frames_are() {
    let content = Bytes::from_iter((0..=250).cycle().take(8 << 20));
    let frames = [content.clone(), content.clone()];
    let large = service_fn(move |_: Request<RequestBody>| {
        let frames = futures::stream::iter(frames.clone().map(Ok::<_, BoxError>));
        std::future::ready(Ok(Response::new(Body::from_stream(frames))))
    });
    let service = Limited::new(BulkheadLayer::new(1).wrap_bodies().layer(large));
    let mut body = send(&service, get("/")).await.into_body();
    let mut read = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.unwrap().into_data().unwrap();
        sleep(ms(data.len() as u64 / 200)).await;
        assert_eq!(probe(&service).await, 503);
        read.extend_from_slice(&data);
    }
    assert!(read == content.repeat(2));
}

/// Without a length, an HTTP/1.0 response ends when its connection closes, whether or not it was cut.
#[tokio::test(start_paused = true)]
async fn a_download_is_cut_only_if_its_client_can_tell() {
    for (length, next) in [(None, 503), (Some(u64::MAX), 200)] {
        let inner = endpoint(&Meter::default()).map_response(move |mut response| {
            let length = length.map(|length| (http::header::CONTENT_LENGTH, length.into()));
            response.headers_mut().extend(length);
            response
        });
        let service = Limited::new(BulkheadLayer::new(1).wrap_bodies().layer(inner));
        let mut req = get("/endless");
        *req.version_mut() = Version::HTTP_10;
        let _unread = send(&service, req).await;
        sleep(secs(60)).await;
        assert_eq!(probe(&service).await, next);
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_around_a_whole_router_watches_http2_too() {
    let meter = Meter::default();
    let service = BulkheadLayer::new(1).layer(handler(move |req| answer(meter.enter(1), req)));
    let mut req = get("https://example.com/endless");
    *req.version_mut() = Version::HTTP_2;
    let _unread = send(&service, req).await;
    sleep(secs(30)).await;
    assert_eq!(status(&service, get("/")).await, 200);
}
