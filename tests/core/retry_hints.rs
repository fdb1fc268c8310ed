//! When a full bulkhead tells its clients to come back.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use http::Response;
use tokio::time::{Instant, advance, sleep, sleep_until};
use tower::{Layer, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, Permit, Quota, RateLayer};

use crate::support::*;

/// A full bulkhead whose slots have been held for `held` each.
async fn full(limit: u64, held: Duration) -> (Bulkhead, Permit) {
    let db = Bulkhead::new(limit);
    for _ in 0..5 {
        let _permit = db.try_acquire(1).unwrap();
        advance(held).await;
    }
    let permit = db.try_acquire(limit).unwrap();
    (db, permit)
}

fn hint(db: &Bulkhead) -> Duration {
    db.try_acquire(1).unwrap_err().retry_after().unwrap()
}

fn grpc(timeout: &str) -> http::Request<axum::body::Body> {
    with_headers(
        "/",
        &[
            ("content-type", "application/grpc"),
            ("grpc-timeout", timeout),
        ],
    )
}

#[tokio::test(start_paused = true)]
async fn the_hint_is_the_time_between_free_slots_spread_over_as_much_again() {
    for (limit, held, between) in [
        (1, ms(30), ms(30)),
        (10, secs(40), secs(4)),
        (50, ms(1), ms(1)),
    ] {
        let (db, _busy) = full(limit, held).await;
        let mut hints: Vec<_> = (0..300).map(|_| hint(&db)).collect();
        hints.sort();
        for (rank, expected) in [(0, 1.0), (150, 1.5), (299, 2.0)] {
            let factor = hints[rank].div_duration_f64(between);
            assert!(
                (factor - expected).abs() < 0.05,
                "{limit}: {factor} is not {expected}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_hint_grows_with_the_queue_and_while_slots_are_stuck() {
    let (db, _busy) = full(1, ms(100)).await;
    let waiters = [(); 9].map(|()| queued(db.acquire(1, FOREVER)));
    assert!((secs(1)..secs(2)).contains(&hint(&db)));
    drop(waiters);
    advance(secs(10)).await;
    assert!((secs(10)..secs(20)).contains(&hint(&db)));
    advance(secs(3600)).await;
    assert!(hint(&db) <= secs(60));
}

#[tokio::test(start_paused = true)]
async fn with_no_history_it_is_one_second_and_grpc_gets_no_pushback() {
    let db = Bulkhead::new(1);
    let _busy = db.try_acquire(1).unwrap();
    assert_eq!(hint(&db), secs(1));
    let service = BulkheadLayer::from(db).layer(hello());
    assert_eq!(
        header(&send(&service, get("/")).await, "retry-after-ms"),
        None
    );
    assert_eq!(
        header(&send(&service, grpc("9S")).await, "grpc-retry-pushback-ms"),
        None
    );
}

#[tokio::test(start_paused = true)]
async fn an_estimate_is_sent_in_milliseconds_unless_it_would_rule_out_a_retry() {
    let (db, _busy) = full(1, ms(30)).await;
    let service = BulkheadLayer::from(db).layer(hello());
    let millis =
        |response: &Response<_>, name| header(response, name).map(|ms| ms.parse().unwrap());

    let http = send(&service, get("/")).await;
    assert_eq!(header(&http, "retry-after"), Some("1"));
    assert!(matches!(millis(&http, "retry-after-ms"), Some(30..=60)));
    let patient = send(&service, grpc("500m")).await;
    assert!(matches!(
        millis(&patient, "grpc-retry-pushback-ms"),
        Some(30..=60)
    ));
    assert_eq!(
        millis(&send(&service, grpc("40m")).await, "grpc-retry-pushback-ms"),
        None
    );
}

/// The server has 25 slots of 20 ms, and so can answer 1,250 a second. The client sends 700.
#[tokio::test(start_paused = true)]
async fn a_client_that_obeys_can_use_a_healthy_bulkhead() {
    for quota in sample(1, [2000, 1250, 800]) {
        let work = handler(async |req| {
            sleep(ms(req.uri().query().unwrap().parse().unwrap())).await;
            Response::default()
        });
        let network = BulkheadLayer::new(25)
            .layer(work)
            .map_response(|mut res: Response<_>| {
                res.extensions_mut().clear();
                res
            });
        let pace = RateLayer::new(Quota::per_second(quota).burst(quota / 50)).wait(secs(2));
        let client = pace.obey_retry_after(secs(5)).layer(network);

        let (mut rng, mut due, mut calls) = (Rng::with_seed(1), Instant::now(), Vec::new());
        for _ in 0..7000 {
            due += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / 700.0);
            sleep_until(due).await;
            calls.push(tokio::spawn(status(
                &client,
                get(&format!("/?{}", rng.u64(10..=30))),
            )));
        }
        let served = join_all(calls)
            .await
            .into_iter()
            .flatten()
            .filter(|&status| status == 200);
        let served = served.count();
        assert!(served > 6800, "{served} of 7,000 under a quota of {quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_clients_own_refusal_is_not_taken_for_the_far_sides() {
    let db = Bulkhead::new(1);
    let worded = BulkheadLayer::from(db.clone()).on_refusal(|_, _| {
        Response::builder()
            .status(503)
            .header("retry-after", 1)
            .body("".into())
            .unwrap()
    });
    for slots in [BulkheadLayer::from(db.clone()), worded] {
        let pace = RateLayer::new(Quota::per_second(100)).obey_retry_after(secs(5));
        let client = (pace, slots).layer(hello());
        let busy = db.try_acquire(1).unwrap();
        assert_eq!(status(&client, get("/")).await, 503);
        drop(busy);
        assert_eq!(status(&client, get("/")).await, 200);
    }
}
