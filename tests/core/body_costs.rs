//! A bulkhead whose limit is the bytes of the request bodies in flight.

use axum::body::Body;
use futures::future::join_all;
use http::{Request, Response};
use tokio::task::yield_now;
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_weir::{Bulkhead, BulkheadLayer, Key, RequestBody, Slot};

use crate::support::bodies::*;
use crate::support::*;

const MIB: u64 = 1 << 20;

#[tokio::test(start_paused = true)]
async fn a_wave_of_uploads_stays_within_the_budget_however_they_declare_themselves() {
    for declared in [Some("16777216"), None, Some("1000"), Some("0")] {
        for wait in [secs(0), secs(5)] {
            let frames = quick_or_long(16, 64);
            let memory = Bulkhead::new(256 * MIB);
            let layer = BulkheadLayer::from(memory.clone())
                .cost_by_body()
                .wait(wait);
            let service = layer.wrap_bodies().layer(endpoint(&Meter::default()));
            let headers = Vec::from_iter(declared.map(|length| ("content-length", length)));
            let statuses = join_all((0..200).map(async |_| {
                let (sender, req) = upload("/", &headers);
                let call = tokio::spawn(status(&service, req));
                for _ in 0..frames {
                    sleep(ms(1)).await;
                    sender.send((16 << 20) / frames);
                    assert!(memory.in_flight() <= 256 * MIB);
                }
                drop(sender);
                call.await.unwrap()
            }))
            .await;
            let served = statuses.iter().filter(|&&status| status == 200).count();
            let refused = statuses.iter().filter(|&&status| status == 503).count();
            assert!(
                served >= 16 && served + refused == 200,
                "{declared:?}: {statuses:?}"
            );
            assert!(
                served < 20 || !wait.is_zero(),
                "{declared:?}: {served} did not fit"
            );
            assert_eq!(
                (memory.in_flight(), memory.snapshot().refused()),
                (0, refused as u64)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_charge_is_the_declared_length_until_more_has_come() {
    let memory = Bulkhead::new(1000).named("memory");
    let layer = BulkheadLayer::from(memory.clone())
        .wrap_bodies()
        .cost_by_body();
    let service = layer.layer(endpoint(&Meter::default()));
    let (sender, req) = upload("/", &[("content-length", "300")]);
    let call = tokio::spawn(send(&service, req));
    for charged in [300, 400, 600] {
        sender.send(200);
        yield_now().await;
        assert_eq!(memory.in_flight(), charged);
    }

    let _rest = memory.try_acquire(400).unwrap();
    assert_eq!(status(&service, get("/")).await, 200, "it has no body");
    sender.send(1);
    let response = call.await.unwrap();
    assert_eq!((response.status().as_u16(), memory.in_flight()), (503, 400));
    assert!(header(&response, "retry-after").is_some());
    assert!(text(response).await.contains(r#"["memory"]"#));
    assert!(
        !sender.is_closed(),
        "the rest is read, so that the client sees its answer"
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_can_never_fit_gets_a_413_and_one_that_cannot_be_counted_a_411() {
    let layer = BulkheadLayer::new(1000)
        .cost_by_body()
        .key(|_| Some(Key::new("a")));
    let service = layer
        .clone()
        .wrap_bodies()
        .layer(endpoint(&Meter::default()));
    for headers in [
        &[][..],
        &[("content-length", "1001")],
        &[("content-length", "99999999999999999999999")],
    ] {
        let (sender, req) = upload("/", headers);
        sender.send(1001);
        let response = send(&service, req).await;
        assert_eq!(
            (response.status().as_u16(), header(&response, "retry-after")),
            (413, None)
        );
    }

    let plain = layer.layer(service_fn(async |_| {
        Ok::<_, BoxError>(Response::new(String::new()))
    }));
    let rows: [(&[_], _); 3] = [
        (&[], 411),
        (
            &[("content-length", "5"), ("transfer-encoding", "chunked")],
            411,
        ),
        (&[("content-length", "5")], 200),
    ];
    for (headers, expected) in rows {
        let of_another_type = upload("/", headers).1.map(Box::new);
        assert_eq!(
            plain
                .clone()
                .oneshot(of_another_type)
                .await
                .unwrap()
                .status(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_upload_keeps_only_what_has_arrived_when_others_need_room() {
    for other_declares in [true, false] {
        let memory = Bulkhead::new(MIB);
        let layer = BulkheadLayer::from(memory.clone())
            .cost_by_body()
            .wrap_bodies();
        let service = layer.layer(endpoint(&Meter::default()));
        let (steady, req) = upload("/", &[("content-length", "1048000")]);
        let call = tokio::spawn(send(&service, req));
        for second in 0..12 {
            steady.send(2000);
            yield_now().await;
            let (sender, req) = upload("/", &[("content-length", "5000")][..other_declares.into()]);
            sender.send(5000);
            drop(sender);
            assert_eq!(
                status(&service, req).await,
                if second < 10 { 503 } else { 200 }
            );
            sleep(secs(1)).await;
        }
        assert_eq!(
            (memory.in_flight(), memory.snapshot().reclaimed()),
            (24_000, 0)
        );
        steady.send(1_024_000);
        drop(steady);
        assert_eq!(text(call.await.unwrap()).await, "1048000");
    }
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_counts_a_body_that_outgrows_the_budget_once_and_lets_it_through() {
    let layer = BulkheadLayer::new(1000)
        .cost_by_body()
        .shadow(true)
        .wrap_bodies();
    let (sender, req) = upload("/", &[]);
    (0..5).for_each(|_| sender.send(400));
    drop(sender);
    let response = send(&layer.layer(endpoint(&Meter::default())), req).await;
    assert_eq!(text(response).await, "2000");
    assert_eq!(
        (layer.snapshot().would_refuse(), layer.snapshot().refused()),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_handler_resizes_the_bytes_and_leaves_a_count_of_requests_alone() {
    let [memory, requests] = [1000, 2].map(Bulkhead::new);
    let layer = BulkheadLayer::from(memory.clone())
        .cost_by_body()
        .and(BulkheadLayer::from(requests.clone()).with_handle());
    let inflates = service_fn(async |req: Request<RequestBody>| {
        let slot: &Slot = req.extensions().get().unwrap();
        slot.try_resize(900)?;
        assert_eq!(slot.try_resize(1001).unwrap_err().status(), 413);
        assert_eq!((memory.in_flight(), requests.in_flight()), (900, 1));
        Ok::<_, BoxError>(Response::new(Body::empty()))
    });
    let req = Request::new(Body::from("packed"));
    assert_eq!(status(&layer.wrap_bodies().layer(inflates), req).await, 200);
    assert_eq!(memory.in_flight(), 0);
}

#[tokio::test]
async fn a_small_frame_does_not_keep_the_servers_read_buffer_alive() {
    let buffer = bytes::Bytes::from(vec![7; 8192]);
    let echo = service_fn(async |req: Request<RequestBody>| {
        Ok::<_, BoxError>(Response::new(req.into_body()))
    });
    let layer = BulkheadLayer::new(1000).cost_by_body().wrap_bodies();
    let req = Request::new(Body::from(buffer.slice(..1)));
    let response = layer.layer(echo).oneshot(req).await.unwrap();
    let kept = http_body_util::BodyExt::collect(response).await.unwrap();
    assert!(buffer.is_unique());
    assert_eq!(kept.to_bytes(), [7].as_slice());
}

#[tokio::test]
async fn a_body_in_very_many_tiny_frames_pays_for_them() {
    for (frames, size, expected) in [(1000, 1, 200), (1024, 1024, 200), (20_000, 1, 413)] {
        let layer = BulkheadLayer::new(MIB).cost_by_body().wrap_bodies();
        let (sender, req) = upload("/", &[]);
        (0..frames).for_each(|_| sender.send(size));
        drop(sender);
        let service = layer.layer(endpoint(&Meter::default()));
        assert_eq!(status(&service, req).await, expected, "{frames} of {size}");
    }
}
