//! Tasks that make several calls to one overloaded service.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use http::request::Parts;
use http::{Response, StatusCode};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Priority};

use crate::support::*;

const NO_LIMIT: u64 = u64::MAX;

/// Ten workers of 100 ms, so it can answer 100 calls a second, or 25 tasks.
fn backend(layer: BulkheadLayer) -> Handler {
    let workers = Arc::new(Semaphore::new(10));
    let work = handler(move |_| {
        let workers = workers.clone();
        async move {
            let _worker = workers.acquire().await;
            sleep(ms(100)).await;
            Response::default()
        }
    });
    let service = layer.layer(work);
    handler(move |req| futures::FutureExt::map(send(&service, req), |res| res.map(|_| "".into())))
}

/// Makes four calls, and passes its own `x-priority` on with each.
fn frontend(backend: Handler) -> Handler {
    handler(move |req| {
        let backend = backend.clone();
        async move {
            let mut response = Response::default();
            for _ in 0..4 {
                let mut call = get("/");
                *call.headers_mut() = req.headers().clone();
                // The network between the two, which keeps a task from reusing its own slot.
                sleep(ms(fastrand::u64(1..40))).await;
                if status(&backend, call).await != 200 {
                    *response.status_mut() = StatusCode::BAD_GATEWAY;
                    break;
                }
            }
            response
        }
    })
}

fn priority(req: &Parts) -> Priority {
    if req.headers.contains_key("x-priority") {
        Priority::Essential
    } else {
        Priority::Normal
    }
}

/// The shares of ordinary and of essential tasks that finish, at five times the capacity.
async fn finished(at_the_start: Bulkhead, at_the_backend: Bulkhead) -> [f64; 2] {
    fastrand::seed(1);
    let backend = backend(BulkheadLayer::from(at_the_backend).priority(priority));
    let service = BulkheadLayer::from(at_the_start)
        .priority(priority)
        .layer(frontend(backend));
    let (mut rng, mut due, mut tasks) = (Rng::with_seed(1), Instant::now(), [vec![], vec![]]);
    for n in 0..quick_or_long(2000, 6000) {
        due += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / 125.0);
        sleep_until(due).await;
        let essential = n % 50 == 0;
        let req = if essential {
            with_headers("/", &[("x-priority", "essential")])
        } else {
            get("/")
        };
        tasks[usize::from(essential)].push(tokio::spawn(status(&service, req)));
    }
    let [ordinary, essential] = tasks.map(join_all);
    [ordinary.await, essential.await].map(|statuses| {
        let passed = statuses.iter().flatten().filter(|&&status| status == 200);
        passed.count() as f64 / statuses.len() as f64
    })
}

#[tokio::test(start_paused = true)]
async fn a_limit_where_tasks_start_finishes_far_more_than_one_at_the_busy_service() {
    let [late, _] = finished(Bulkhead::new(NO_LIMIT), Bulkhead::new(14)).await;
    let [early, _] = finished(Bulkhead::new(16), Bulkhead::new(NO_LIMIT)).await;
    println!("limit at the service: {late:.3}, limit at the start: {early:.3}");
    assert!(late < 0.08, "{late}");
    assert!(early > 0.19, "{early}");
}

#[tokio::test(start_paused = true)]
async fn a_priority_that_travels_with_the_calls_carries_its_task_through() {
    let [ordinary, essential] =
        finished(Bulkhead::new(NO_LIMIT), Bulkhead::new(20).reserved(6)).await;
    assert!(ordinary < 0.08, "{ordinary}");
    assert_eq!(essential, 1.0);
}
