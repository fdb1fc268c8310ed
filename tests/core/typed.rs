//! Services whose requests, responses and errors are their own.

use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_weir::{
    Bulkhead, BulkheadLayer, Key, Priority, Quota, RateLayer, RateLimiter, Reason, Rejection,
};

struct Job {
    owner: u64,
    rows: u64,
}

#[derive(Debug, PartialEq)]
struct Refused(Reason);

impl From<Rejection> for Refused {
    fn from(rejection: Rejection) -> Self {
        Self(rejection.reason())
    }
}

async fn half(job: Job) -> Result<u64, Refused> {
    Ok(job.rows / 2)
}

#[tokio::test(start_paused = true)]
async fn a_key_a_cost_a_plan_and_a_settlement_come_from_the_services_own_types() {
    let rate = RateLimiter::new(Quota::per_hour(10));
    let layer = RateLayer::from(rate.clone())
        .typed()
        .key(|job: &Job| Some(job.owner.into()))
        .cost(|job| job.rows)
        .plan(|job| (job.owner == 2).then_some(Quota::per_hour(100)))
        .settle(|result: &Result<u64, Refused>| result.as_ref().ok().copied());
    let run = |owner, rows| layer.layer(service_fn(half)).oneshot(Job { owner, rows });
    assert_eq!(run(1, 8).await, Ok(4));
    assert_eq!(rate.for_key(1.into()).available(), 6);
    assert_eq!(run(1, 8).await, Err(Refused(Reason::RateLimited)));
    assert_eq!(run(2, 80).await, Ok(40));
}

#[tokio::test]
async fn a_priority_comes_from_the_request() {
    let class = |job: &Job| {
        if job.owner == 0 {
            Priority::Essential
        } else {
            Priority::Normal
        }
    };
    let pool = Bulkhead::new(2).reserved(1);
    let _busy = pool.try_acquire(1);
    let layer = BulkheadLayer::from(pool)
        .typed()
        .priority(class)
        .tenant(|job| Some(Key::from(job.owner)));
    let run = |owner| {
        layer
            .layer(service_fn(half))
            .oneshot(Job { owner, rows: 2 })
    };
    assert_eq!(run(1).await, Err(Refused(Reason::Full)));
    assert_eq!(run(0).await, Ok(1));
}

#[tokio::test]
async fn a_spawned_task_can_await_a_service_whose_error_is_a_box() {
    let service = BulkheadLayer::new(1)
        .typed()
        .cost(|rows: &u64| *rows)
        .layer(service_fn(async |rows: u64| Ok::<_, BoxError>(rows)));
    let task = tokio::spawn(async move {
        let fits = service.clone().oneshot(1).await.is_ok();
        (
            fits,
            service
                .oneshot(2)
                .await
                .is_err_and(|error| error.is::<Rejection>()),
        )
    });
    assert_eq!(task.await.unwrap(), (true, true));
}
