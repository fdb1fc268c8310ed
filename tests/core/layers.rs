//! Sharing, waiting, and how long a slot is held.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;

use axum::body::Body;
use axum::routing;
use bytes::Bytes;
use futures::future::join_all;
use futures::{FutureExt, stream};
use http::{HeaderMap, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_weir::{Bulkhead, BulkheadLayer, Key, Quota, RateLayer, RateLimiter, ResponseBody, Slot};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_rate_limit_alone_lets_500_run_at_once_and_a_bulkhead_holds_them_at_20() {
    async fn peak(slots: u64) -> u64 {
        let meter = Meter::default();
        let layers = (
            RateLayer::new(Quota::per_second(100).burst(10)),
            BulkheadLayer::new(slots),
        );
        let service = layers.layer(meter.service(secs(5)));
        for _ in 0..5000 {
            tokio::spawn(status(&service, get("/")));
            sleep(ms(2)).await;
        }
        meter.peak()
    }
    assert!((500..=510).contains(&peak(u64::MAX).await));
    assert_eq!(peak(20).await, 20);
}

#[tokio::test(start_paused = true)]
async fn every_route_and_clone_of_one_layer_counts_against_one_limit() {
    let layer = BulkheadLayer::new(2);
    let route = || routing::get_service(taking(ms(10)));
    let app = axum::Router::new()
        .route("/0", route())
        .route("/1", route())
        .layer(layer.clone());
    let app = app.route("/2", route().layer(layer.cost(|_| 1)));
    assert_eq!(passing(&app, 24, |i| get(&format!("/{}", i % 3))).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_builder_call_changes_only_that_layer_value() {
    let base = BulkheadLayer::new(1);
    let (waiting, refusing) = (
        base.clone().wait(FOREVER).layer(taking(ms(10))),
        base.layer(taking(ms(10))),
    );
    let statuses =
        join_all([&waiting, &refusing, &waiting].map(|service| status(service, get("/")))).await;
    assert_eq!(statuses, [200, 503, 200]);
}

#[test]
fn layers_and_services_have_the_promised_traits_and_need_no_runtime() {
    fn shareable<T: Clone + Send + Sync + std::fmt::Debug>(value: T) -> T {
        value
    }
    let bare: (RateLayer, BulkheadLayer) = (
        RateLayer::new(Quota::per_hour(1)).wait(ms(1)),
        BulkheadLayer::adaptive(1..=2),
    );
    let service = shareable(shareable(bare).layer(hello()));
    assert_eq!(
        [(); 2].map(|()| at_once(status(&service, get("/")))),
        [200, 429]
    );
    shareable(
        BulkheadLayer::new(1)
            .backpressure(FOREVER)
            .with_errors()
            .layer(hello()),
    );
    assert!(ResponseBody::<Body>::default().is_end_stream());
}

#[test]
fn debug_output_names_the_limit() {
    let layer = BulkheadLayer::from(Bulkhead::new(1).named("db"));
    for text in [format!("{layer:?}"), format!("{:?}", layer.layer(hello()))] {
        assert!(text.contains(r#"name: Some("db")"#), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bulkhead_met_twice_answers_everyone_by_the_deadline() {
    let (db, start) = (Bulkhead::new(4), Instant::now());
    let layer = BulkheadLayer::from(db.clone()).wait(ms(100));
    let inner = layer.layer(hello());
    let service = layer.layer(service_fn(move |req| {
        tokio::task::yield_now().then({
            let inner = inner.clone();
            |()| inner.oneshot(req)
        })
    }));
    let statuses = join_all((0..4).map(|_| status(&service, get("/")))).await;
    assert!(statuses.contains(&503));
    assert_eq!((start.elapsed(), db.in_flight()), (ms(100), 0));
}

#[tokio::test(start_paused = true)]
async fn max_queue_bounds_the_waiters_of_a_layer_over_all_keys() {
    let (slow, by_path) = (taking(ms(10)), |req: &http::request::Parts| {
        Some(Key::new(req.uri.path()))
    });
    let (slots, rate) = (
        || BulkheadLayer::new(1),
        || RateLayer::new(Quota::per_second(1)),
    );
    let req = |i| get(&format!("/{}", i % 2));
    assert_eq!(
        passing(&slots().wait(FOREVER).layer(slow.clone()), 1100, req).await,
        1025
    );
    assert_eq!(
        passing(
            &slots().wait(FOREVER).max_queue(0).layer(slow.clone()),
            9,
            req
        )
        .await,
        1
    );
    assert_eq!(
        passing(
            &slots()
                .backpressure(FOREVER)
                .max_queue(3)
                .layer(slow.clone()),
            9,
            req
        )
        .await,
        4
    );
    assert_eq!(
        passing(
            &slots()
                .wait(FOREVER)
                .max_queue(3)
                .key(by_path)
                .layer(slow.clone()),
            9,
            req
        )
        .await,
        5
    );
    assert_eq!(
        passing(
            &rate()
                .backpressure(FOREVER)
                .max_queue(3)
                .layer(slow.clone()),
            9,
            req
        )
        .await,
        4
    );
    let keyed = rate().wait(FOREVER).max_queue(3).key(by_path).layer(slow);
    for _ in 0..2 {
        assert_eq!(passing(&keyed, 9, req).await, 5);
        sleep(secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_granted_waiter_frees_its_seat_before_it_is_polled() {
    let db = Bulkhead::new(1);
    let service = BulkheadLayer::from(db.clone())
        .wait(FOREVER)
        .max_queue(1)
        .layer(hello());
    let held = db.try_acquire(1).unwrap();
    let first = queued(status(&service, get("/")));
    drop(held);
    assert_eq!(
        join_all([first, queued(status(&service, get("/")))]).await,
        [200, 200]
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_zero_refuses_at_once_and_so_does_a_limit_of_zero() {
    let service = BulkheadLayer::new(1).wait(ms(0)).layer(taking(ms(10)));
    let _running = queued(status(&service, get("/")));
    assert_eq!(at_once(status(&service, get("/"))), 503);
    assert_eq!(
        at_once(status(
            &BulkheadLayer::new(0).wait(FOREVER).layer(hello()),
            get("/")
        )),
        503
    );
    assert_eq!(
        at_once(status(
            &BulkheadLayer::new(0).backpressure(FOREVER).layer(hello()),
            get("/")
        )),
        503
    );
}

#[tokio::test(start_paused = true)]
async fn cost_weighs_a_request_and_zero_passes_untouched() {
    let rate = RateLimiter::new(Quota::per_hour(5));
    let service = RateLayer::from(rate.clone())
        .cost(|req| req.uri.path()[1..].parse().unwrap())
        .layer(hello());
    assert_eq!(
        ["/3", "/3", "/2", "/0", "/1"].map(|path| at_once(status(&service, get(path)))),
        [200, 429, 200, 200, 429]
    );
    assert_eq!(
        (rate.snapshot().admitted(), rate.snapshot().refused()),
        (2, 2)
    );
}

#[test]
fn only_covers_whole_segments() {
    let service = BulkheadLayer::new(0)
        .only(["/search", "/shop.Cart/"])
        .layer(hello());
    for (path, expected) in [
        ("/search?q=1", 503),
        ("/search/deep", 503),
        ("/shop.Cart/Add", 503),
        ("/searches", 200),
        ("/", 200),
    ] {
        assert_eq!(at_once(status(&service, get(path))), expected, "{path}");
    }
    assert_eq!(
        at_once(status(
            &BulkheadLayer::new(0).only(["/"]).layer(hello()),
            get("/any")
        )),
        503
    );
    assert!(std::panic::catch_unwind(|| BulkheadLayer::new(1).only([""; 0])).is_err());
    for useless in ["search", "/api/*", "/users/{id}"] {
        assert!(std::panic::catch_unwind(|| BulkheadLayer::new(1).only([useless])).is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slot_comes_back_however_the_request_ends() {
    let db = Bulkhead::new(1);
    let layer = BulkheadLayer::from(db.clone());

    let panicking = layer.layer(handler(async |_| panic!("in the handler")));
    assert!(
        AssertUnwindSafe(send(&panicking, get("/")))
            .catch_unwind()
            .await
            .is_err()
    );
    assert_eq!(db.in_flight(), 0);

    let unpolled = layer.layer(hello()).call(get("/"));
    assert_eq!(db.in_flight(), 1);
    drop(unpolled);
    assert_eq!(db.in_flight(), 0);

    let mut failing = Box::pin(
        layer
            .layer(service_fn(async |_| Err::<Response<Body>, _>("broken")))
            .call(get("/")),
    );
    assert_eq!(
        (failing.as_mut().await.err(), db.in_flight()),
        (Some("broken"), 0)
    );

    let halfway = handler(async |_| {
        Response::new(Body::from_stream(stream::iter([Ok("half"), Err("broken")])))
    });
    let mut body = send(&layer.layer(halfway), get("/")).await.into_body();
    assert!(body.frame().await.unwrap().is_ok() && db.in_flight() == 1);
    assert!(body.frame().await.unwrap().is_err() && db.in_flight() == 0);

    let mut body = send(&layer.layer(hello()), get("/")).await.into_body();
    assert!(body.frame().await.is_some() && db.in_flight() == 0);

    let _empty = send(
        &layer.layer(handler(async |_| Response::default())),
        get("/"),
    )
    .await;
    let _with_errors = send(&layer.with_errors().layer(hello()), get("/")).await;
    assert_eq!(db.in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_body_keeps_its_size_and_trailers_and_holds_the_slot_until_they_are_read() {
    let db = Bulkhead::new(1);
    let with_trailers = || {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 7.into())]);
        Full::new(Bytes::from("hello")).with_trailers(std::future::ready(Some(Ok(trailers))))
    };
    let service = BulkheadLayer::from(db.clone()).layer(service_fn(move |_| async move {
        Ok::<_, Infallible>(Response::new(with_trailers()))
    }));
    let mut body = send(&service, get("/")).await.into_body();
    assert_eq!(
        (body.size_hint().lower(), body.size_hint().upper()),
        (5, with_trailers().size_hint().upper())
    );
    assert!(!body.is_end_stream());
    assert!(body.frame().await.unwrap().unwrap().is_data() && db.in_flight() == 1);
    assert_eq!(
        body.frame().await.unwrap().unwrap().trailers_ref().unwrap()["etag"],
        "7"
    );
    assert_eq!(db.in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn twenty_streams_against_a_limit_of_five_leave_five_running() {
    let endless = || StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
    let service = BulkheadLayer::new(5).layer(handler(move |_| async move {
        Response::new(Body::new(endless()))
    }));
    let responses = join_all((0..20).map(|_| send(&service, get("/")))).await;
    assert_eq!(
        responses
            .iter()
            .filter(|response| response.status() == 200)
            .count(),
        5
    );
}

#[tokio::test(start_paused = true)]
async fn a_handle_keeps_the_slots_of_every_layer_past_the_response() {
    let (outer, inner) = (Bulkhead::new(1), Bulkhead::new(1));
    let layers = (
        BulkheadLayer::from(outer.clone()).with_handle(),
        BulkheadLayer::from(inner.clone())
            .with_handle()
            .only(["/job"]),
    );
    let service = layers.layer(handler(async |req| {
        let slot = req.extensions().get::<Slot>().cloned().unwrap();
        tokio::spawn(sleep(secs(1)).map(|()| drop(slot)));
        Response::default()
    }));
    for (path, held) in [("/job", 1), ("/other", 0)] {
        assert_eq!(status(&service, get(path)).await, 200);
        assert_eq!((outer.in_flight(), inner.in_flight()), (1, held));
        sleep(secs(2)).await;
        assert_eq!((outer.in_flight(), inner.in_flight()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_never_outlasts_grpc_timeout() {
    let db = Bulkhead::new(1);
    let _held = db.try_acquire(1).unwrap();
    let service = BulkheadLayer::from(db).wait(secs(5)).layer(hello());
    let rows = [
        ("10m", 9),
        ("2S", 1950),
        ("100000u", 90),
        ("10000000n", 9),
        ("0m", 0),
        ("1M", 5000),
        ("99999999H", 5000),
        ("-1S", 5000),
        ("+1S", 5000),
        ("1s", 5000),
        ("S", 5000),
        ("", 5000),
        ("000000001S", 5000),
    ];
    for (timeout, waited) in rows {
        let start = Instant::now();
        assert_eq!(
            status(&service, with_headers("/", &[("grpc-timeout", timeout)])).await,
            503
        );
        assert_eq!(start.elapsed(), ms(waited), "{timeout}");
    }

    let service = RateLayer::new(Quota::per_second(10).burst(1))
        .wait(secs(5))
        .layer(hello());
    assert_eq!(at_once(status(&service, get("/"))), 200);
    assert_eq!(
        at_once(status(
            &service,
            with_headers("/", &[("grpc-timeout", "99m")])
        )),
        429
    );
    assert_eq!(
        status(&service, with_headers("/", &[("grpc-timeout", "100m")])).await,
        200
    );
}
