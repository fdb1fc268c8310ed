//! Priorities, the reserved share, tenants, and the adaptive limit in a layer.

use std::sync::Arc;

use futures::future::join_all;
use http::Response;
use http::request::Parts;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service};
use tower_weir::{Bulkhead, BulkheadLayer, Key, Outcome, Priority, Reason};

use crate::support::*;

fn by_path(req: &Parts) -> Priority {
    match req.uri.path() {
        "/essential" => Priority::Essential,
        "/optional" => Priority::Optional,
        _ => Priority::Normal,
    }
}

/// Sends a request every `gap` ms for `span` ms, and returns the share that passes.
fn load<S, B>(service: &S, uri: &'static str, gap: u64, span: u64) -> JoinHandle<f64>
where
    S: Service<
            http::Request<axum::body::Body>,
            Response = Response<B>,
            Error: std::fmt::Debug,
            Future: Send,
        > + Clone
        + Send
        + 'static,
    B: 'static,
{
    let service = service.clone();
    tokio::spawn(async move {
        let mut calls = Vec::new();
        for _ in 0..span / gap {
            calls.push(tokio::spawn(status(&service, get(uri))));
            sleep(ms(gap)).await;
        }
        join_all(calls)
            .await
            .into_iter()
            .flatten()
            .filter(|&status| status == 200)
            .count() as f64
            / (span / gap) as f64
    })
}

/// Takes as many milliseconds as the query says.
fn timed() -> Handler {
    handler(async |req| {
        sleep(ms(req.uri().query().unwrap().parse().unwrap())).await;
        Response::default()
    })
}

fn worker_pool(workers: usize, time: u64) -> Handler {
    let pool = Arc::new(Semaphore::new(workers));
    handler(move |req| {
        let pool = pool.clone();
        async move {
            let _worker = pool.acquire().await;
            sleep(ms(time)).await;
            send(&echo_status(), req).await
        }
    })
}

#[tokio::test(start_paused = true)]
async fn higher_classes_go_first_and_take_the_lowest_seat_of_a_full_queue() {
    let service = BulkheadLayer::new(1)
        .wait(FOREVER)
        .max_queue(3)
        .priority(by_path)
        .layer(taking(ms(10)));
    let start = Instant::now();
    let paths = [
        "/normal",
        "/optional",
        "/optional",
        "/normal",
        "/essential",
        "/optional",
    ];
    let results = join_all(paths.map(async |path| {
        (
            status(&service, get(path)).await,
            start.elapsed().as_millis(),
        )
    }))
    .await;
    assert_eq!(
        results,
        [
            (200, 10),
            (200, 40),
            (503, 0),
            (200, 30),
            (200, 20),
            (503, 0)
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn an_arrival_displaces_waiters_of_any_key_but_only_of_its_own_layer() {
    let db = Bulkhead::new(1);
    let _held = ["a", "b"].map(|key| db.for_key(Key::new(key)).try_acquire(1).unwrap());
    let layer = || {
        BulkheadLayer::from(db.clone())
            .wait(FOREVER)
            .max_queue(1)
            .priority(by_path)
            .key(|req| req.uri.query().map(Key::new))
    };
    let (ours, theirs) = (layer().layer(hello()), layer().layer(hello()));
    let mut bystander = queued(status(&theirs, get("/optional?a")));
    let victim = queued(status(&ours, get("/normal?a")));
    let _winner = queued(status(&ours, get("/essential?b")));
    assert_eq!(
        (
            at_once(victim),
            at_once(status(&ours, get("/essential?a"))),
            db.queued()
        ),
        (429, 429, 2)
    );
    assert!(poll_once(&mut bystander).is_pending());
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn optional_work_at_ten_times_capacity_refuses_no_essential_work() {
    for wait in [0, 50] {
        let db = Bulkhead::new(100).reserved(20);
        let service = BulkheadLayer::from(db.clone())
            .wait(ms(wait))
            .priority(by_path)
            .layer(timed());
        let (optional, essential) = (
            load(&service, "/optional?1000", 1, 10_000),
            load(&service, "/essential?1000", 51, 10_000),
        );
        assert_eq!(essential.await.unwrap(), 1.0);
        assert!((0.075..0.09).contains(&optional.await.unwrap()));
        assert!(
            db.with_priority(Priority::Essential)
                .try_acquire(100)
                .is_ok()
        );
        assert_eq!(db.try_acquire(81).unwrap_err().reason(), Reason::TooCostly);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn a_flooding_tenant_leaves_a_modest_one_its_share() {
    let rows = [
        ("/flood?100", "/modest?100", 22),
        ("/flood?300", "/modest?10", 5),
        ("/?100", "/modest?100", 22),
    ];
    for (flood, modest, gap) in rows {
        let layer = BulkheadLayer::new(10).wait(ms(500)).max_queue(200);
        let service = layer
            .tenant(|req| {
                Some(req.uri.path())
                    .filter(|path| *path != "/")
                    .map(Key::new)
            })
            .layer(timed());
        let span = quick_or_long(2500, 10_000);
        let (flood, modest) = (
            load(&service, flood, 1, span),
            load(&service, modest, gap, span),
        );
        let (flood, modest) = (flood.await.unwrap(), modest.await.unwrap());
        assert!(modest >= 0.99 && flood > 0.02, "{modest} {flood}");
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_that_hold_the_same_take_turns() {
    let db = Bulkhead::new(1);
    let mut held = db.try_acquire(1).ok();
    let mut waiters = ["a", "a", "a", "b", "b", "c"]
        .map(|tenant| Some(queued(db.with_tenant(Key::new(tenant)).acquire(1, FOREVER))));
    for next in [0, 3, 5, 1, 4, 2] {
        drop(held.take());
        held = at_once(waiters[next].take().unwrap()).ok();
    }
    assert!(held.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_tenant_keeps_its_turn_when_it_queues_again() {
    let db = Bulkhead::new(1);
    let held = db.try_acquire(1).unwrap();
    let [first, _other, _again] =
        ["a", "b", "a"].map(|tenant| queued(db.with_tenant(Key::new(tenant)).acquire(1, FOREVER)));
    drop(held);
    assert!(at_once(first).is_ok());
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn an_adaptive_layer_finds_the_capacity_in_every_mode() {
    let bulkheads = [(); 4].map(|()| Bulkhead::adaptive(1..=1000));
    let [a, b, c, d] = bulkheads.clone().map(BulkheadLayer::from);
    let pool = || worker_pool(20, 100);
    let errors = tower::ServiceExt::map_result(d.with_errors().layer(pool()), |result| {
        Ok::<_, tower::BoxError>(
            result.unwrap_or_else(|_| Response::builder().status(503).body("".into()).unwrap()),
        )
    });
    let span = quick_or_long(6000, 20_000);
    let runs = [
        load(&a.layer(pool()), "/200", 2, span),
        load(&b.wait(ms(50)).layer(pool()), "/200", 2, span),
        load(&c.backpressure(ms(50)).layer(pool()), "/200", 2, span),
        load(&errors, "/200", 2, span),
    ];
    for (passed, bulkhead) in join_all(runs).await.into_iter().flatten().zip(bulkheads) {
        assert!(
            passed > 0.4 * 0.9 && (15..=40).contains(&bulkhead.limit()),
            "{passed} {bulkhead:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn permits_taken_directly_teach_an_adaptive_bulkhead_too() {
    for (outcome, expected) in [
        (None, 64),
        (Some(Outcome::Failure), 8),
        (Some(Outcome::Overload), 2),
    ] {
        let db = Bulkhead::adaptive(2..=64);
        join_all((0..100).map(async |_| {
            for _ in 0..20 {
                let mut permit = db.acquire(1, FOREVER).await.unwrap();
                sleep(ms(10)).await;
                outcome
                    .into_iter()
                    .for_each(|outcome| permit.report(outcome));
            }
        }))
        .await;
        assert_eq!(db.limit(), expected, "{outcome:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_key_cannot_move_an_adaptive_limit() {
    let db = Bulkhead::adaptive(2..=64);
    for _ in 0..200 {
        let mut permit = db.for_key(Key::new("a")).try_acquire(1).unwrap();
        sleep(ms(10)).await;
        permit.report(Outcome::Overload);
    }
    assert_eq!(db.limit(), 8);
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn an_adaptive_limit_is_found_in_costs() {
    let db = Bulkhead::adaptive(5..=1000);
    let service = BulkheadLayer::from(db.clone())
        .cost(|_| 5)
        .layer(worker_pool(20, 100));
    load(&service, "/200", 2, 15_000).await.unwrap();
    let passed = load(&service, "/200", 2, 10_000).await.unwrap();
    assert!(
        passed > 0.4 * 0.95 && (70..=200).contains(&db.limit()),
        "{passed} {db:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn responses_say_whether_the_service_is_overloaded() {
    for (uri, custom, expected) in [
        ("/503", false, 2),
        ("/500", false, 8),
        ("/429", false, 8),
        ("/429", true, 2),
        ("/200", false, 32),
    ] {
        let db = Bulkhead::adaptive(2..=32);
        let mut layer = BulkheadLayer::from(db.clone());
        if custom {
            layer = layer.outcome(|res| {
                if res.status == 429 {
                    Outcome::Overload
                } else {
                    Outcome::Success
                }
            });
        }
        load(
            &layer.layer(worker_pool(500, 50)),
            uri,
            1,
            quick_or_long(2500, 10_000),
        )
        .await
        .unwrap();
        assert_eq!(db.limit(), expected, "{uri}");
    }

    let db = Bulkhead::adaptive(2..=32);
    let closed_route = (BulkheadLayer::from(db.clone()), BulkheadLayer::new(0)).layer(hello());
    load(&closed_route, "/", 1, 2000).await.unwrap();
    assert_eq!(db.limit(), 8);
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn a_healthy_service_that_mostly_answers_404_is_not_throttled() {
    let service = BulkheadLayer::adaptive(1..=256).layer(worker_pool(500, 50));
    let _misses = load(&service, "/404", 1, 20_000);
    load(&service, "/200", 5, 10_000).await.unwrap();
    assert_eq!(load(&service, "/200", 5, 5000).await.unwrap(), 1.0);
}

#[tokio::test(start_paused = true)]
async fn slow_readers_are_not_taken_for_a_slow_service() {
    let db = Bulkhead::adaptive(2..=500);
    let service = BulkheadLayer::from(db.clone()).layer(worker_pool(20, 10));
    assert_eq!(load(&service, "/200", 2, 2000).await.unwrap(), 1.0);
    let before = db.limit();
    let readers = join_all((0..2000).map(async |i| {
        sleep(ms(2 * i)).await;
        let response = send(&service, get("/200")).await;
        sleep(ms(500)).await;
        assert!(db.in_flight() <= db.limit());
        response.status()
    }));
    assert!(readers.await.iter().all(|status| status.is_success()));
    assert_eq!((db.limit(), db.in_flight()), (before, 0));
}

#[tokio::test(start_paused = true)]
async fn a_fixed_limit_ends_the_adapting() {
    let db = Bulkhead::adaptive(2..=32);
    db.set_limit(3);
    load(
        &BulkheadLayer::from(db.clone()).layer(worker_pool(500, 50)),
        "/200",
        1,
        3000,
    )
    .await
    .unwrap();
    assert_eq!(db.limit(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_tenant_takes_a_seat_only_from_one_that_would_still_have_as_many() {
    let layer = BulkheadLayer::new(1).wait(FOREVER).max_queue(3);
    let service = layer
        .tenant(|req| Some(Key::new(req.uri.path())))
        .layer(hello());
    let _running = send(&service, get("/a")).await;
    let [_, newest, _] = &mut ["/a", "/a", "/b"].map(|path| queued(status(&service, get(path))));
    assert_eq!(at_once(status(&service, get("/b"))), 503);
    assert!(poll_once(newest).is_pending());
    let _seated = queued(status(&service, get("/c")));
    assert_eq!(
        (at_once(newest), at_once(status(&service, get("/d")))),
        (503, 503)
    );
}

#[tokio::test(start_paused = true)]
async fn requests_without_a_tenant_count_as_one_with_the_cost_that_they_hold() {
    let db = Bulkhead::new(5);
    let named = db.with_tenant(Key::new("a"));
    let (_three, _one) = (named.try_acquire(3).unwrap(), db.try_acquire(1).unwrap());
    let freed = db.try_acquire(1).unwrap();
    let (_first, second) = (
        queued(named.acquire(1, FOREVER)),
        queued(db.acquire(1, FOREVER)),
    );
    drop(freed);
    assert!(at_once(second).is_ok());
}

#[tokio::test(start_paused = true)]
async fn work_that_is_heavier_than_an_adaptive_limit_runs_alone() {
    let db = Bulkhead::adaptive(4..=1000).reserved(2);
    let heavy = db.try_acquire(100).unwrap();
    assert_eq!(db.limit(), 102);
    assert_eq!(db.try_acquire(1).unwrap_err().reason(), Reason::Full);
    assert!(db.with_priority(Priority::Essential).try_acquire(2).is_ok());
    drop(heavy);
    assert_eq!(db.limit(), 8);

    let light = db.try_acquire(1).unwrap();
    let waiter = queued(db.acquire(998, FOREVER));
    assert_eq!(db.try_acquire(999).unwrap_err().reason(), Reason::TooCostly);
    drop(light);
    assert!(at_once(waiter).is_ok());
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_rises_for_requests_that_are_all_heavier_than_its_start() {
    let service = BulkheadLayer::adaptive(4..=1000)
        .cost(|_| 10)
        .layer(worker_pool(500, 50));
    load(&service, "/200", 5, 5000).await.unwrap();
    assert_eq!(load(&service, "/200", 5, 1000).await.unwrap(), 1.0);
}
