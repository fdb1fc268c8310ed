//! Tower's contract, and `.backpressure`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};

use axum::body::Body;
use futures::future::{BoxFuture, join_all};
use http::{Request, Response};
use tokio::time::{Instant, advance, sleep};
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_weir::{Bulkhead, BulkheadLayer, Quota, RateLayer, RateLimiter, Reason, Rejection};

use crate::support::*;

/// Not ready before a given time, and not `Clone` unless `T` is.
#[derive(Clone)]
struct Late<T>(Instant, T);

impl<T> Service<Request<Body>> for Late<T> {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        if Instant::now() >= self.0 {
            return Poll::Ready(Ok(()));
        }
        let (until, waker) = (self.0, cx.waker().clone());
        tokio::spawn(async move {
            tokio::time::sleep_until(until).await;
            waker.wake();
        });
        Poll::Pending
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        assert!(Instant::now() >= self.0, "called before it was ready");
        Box::pin(async { Ok(Response::default()) })
    }
}

#[tokio::test(start_paused = true)]
async fn of_ten_clones_one_is_ready_and_nine_sleep() {
    let service = BulkheadLayer::new(1).backpressure(FOREVER).layer(hello());
    let mut first = service.clone();
    assert!(is_ready(&mut first));
    let polls = Arc::new(AtomicUsize::new(0));
    let others = (0..9).map(|_| {
        let (mut clone, polls) = (first.clone(), polls.clone());
        tokio::spawn(std::future::poll_fn(move |cx| {
            polls.fetch_add(1, SeqCst);
            clone.poll_ready(cx)
        }))
    });
    let others: Vec<_> = others.collect();
    sleep(secs(60)).await;
    assert_eq!(polls.load(SeqCst), 9);
    drop(first);
    assert!(join_all(others).await.iter().all(Result::is_ok));
    assert_eq!(polls.load(SeqCst), 18);
}

#[tokio::test(start_paused = true)]
async fn readiness_is_taken_once_and_given_back_on_drop() {
    for max in [FOREVER, ms(0)] {
        let (db, rate) = (Bulkhead::new(5), RateLimiter::new(Quota::per_hour(5)));
        let layers = (
            RateLayer::from(rate.clone()).backpressure(max),
            BulkheadLayer::from(db.clone()).backpressure(max),
        );
        let mut service = layers.layer(hello());
        assert!((0..3).all(|_| is_ready(&mut service)));
        let _clone = service.clone();
        assert_eq!((db.in_flight(), rate.available()), (1, 4));
        drop(service);
        assert_eq!((db.in_flight(), rate.available()), (0, 5));
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_service_that_must_be_polled_first_works_in_every_mode() {
    let inner = || Buffer::new(taking(ms(10)), 1);
    let (slots, rate) = (
        || BulkheadLayer::new(2),
        || RateLayer::new(Quota::per_second(2)),
    );
    let n = |_| get("/");
    assert_eq!(passing(&slots().layer(inner()), 6, n).await, 2);
    assert_eq!(
        passing(&slots().wait(FOREVER).layer(inner()), 6, n).await,
        6
    );
    assert_eq!(
        passing(&slots().backpressure(FOREVER).layer(inner()), 6, n).await,
        6
    );
    assert_eq!(passing(&rate().layer(inner()), 6, n).await, 2);
    assert_eq!(passing(&rate().wait(FOREVER).layer(inner()), 6, n).await, 6);
    assert_eq!(
        passing(&rate().backpressure(FOREVER).layer(inner()), 6, n).await,
        6
    );
}

#[tokio::test(start_paused = true)]
async fn an_inner_service_that_is_not_ready_is_waited_for_in_every_mode() {
    let late = || Late(Instant::now() + ms(500), ());
    let (start, layer) = (Instant::now(), RateLayer::new(Quota::per_hour(3)));
    assert_eq!(status(&layer.layer(late()), get("/")).await, 200);
    assert_eq!(
        status(&layer.clone().wait(ms(1)).layer(late()), get("/")).await,
        200
    );
    assert_eq!(
        status(&layer.backpressure(ms(1)).layer(late()), get("/")).await,
        200
    );
    assert_eq!(start.elapsed(), ms(1500));
}

#[tokio::test(start_paused = true)]
async fn callers_held_up_by_the_inner_service_keep_their_tokens() {
    let service = RateLayer::new(Quota::per_second(10).burst(1))
        .backpressure(FOREVER)
        .layer(Late(Instant::now() + secs(5), ()));
    assert_eq!(passing(&service, 10, |_| get("/")).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_token_granted_at_once_is_kept_while_the_inner_service_is_not_ready() {
    let rate = RateLimiter::new(Quota::per_second(1));
    let layer = RateLayer::from(rate.clone()).backpressure(FOREVER);
    let held_up = queued(status(
        &layer.layer(Late(Instant::now() + secs(5), ())),
        get("/"),
    ));
    sleep(ms(4500)).await;
    rate.try_acquire(1).unwrap();
    assert_eq!(held_up.await, 200);
}

#[tokio::test(start_paused = true)]
async fn backpressure_takes_a_service_that_is_not_clone() {
    let service = BulkheadLayer::new(1)
        .backpressure(FOREVER)
        .layer(Late(Instant::now(), AtomicUsize::new(0)));
    assert_eq!(service.oneshot(get("/")).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_or_refused_request_holds_nothing_of_the_inner_service() {
    let (db, inner) = (Bulkhead::new(1), ConcurrencyLimit::new(hello(), 1));
    let layer = BulkheadLayer::from(db.clone());
    let held = db.try_acquire(1).unwrap();

    let mut refusing = layer.layer(inner.clone());
    assert_eq!(
        refusing
            .ready()
            .await
            .unwrap()
            .call(get("/"))
            .await
            .unwrap()
            .status(),
        503
    );
    let mut waiting = layer.clone().wait(FOREVER).layer(inner.clone());
    let response = queued(waiting.ready().await.unwrap().call(get("/")));
    let mut pending = layer.backpressure(FOREVER).layer(inner.clone());
    assert!(!is_ready(&mut pending));

    assert!(is_ready(&mut inner.clone()));
    drop(held);
    assert_eq!(response.await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn after_max_it_turns_ready_and_call_decides_again() {
    let (db, start) = (Bulkhead::new(1), Instant::now());
    let mut service = BulkheadLayer::from(db.clone())
        .backpressure(ms(100))
        .with_errors()
        .layer(hello());
    let held = db.try_acquire(1).unwrap();
    let error = service
        .ready()
        .await
        .unwrap()
        .call(get("/"))
        .await
        .unwrap_err();
    assert_eq!(
        (
            error.downcast::<Rejection>().unwrap().reason(),
            start.elapsed()
        ),
        (Reason::TimedOut, ms(100))
    );

    service.ready().await.unwrap();
    drop(held);
    assert!(service.call(get("/")).await.is_ok());
    assert_eq!(db.snapshot().refused(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_limit_closed_after_the_wait_ran_out_is_not_reported_as_a_timeout() {
    let db = Bulkhead::new(1);
    let mut service = BulkheadLayer::from(db.clone())
        .backpressure(ms(100))
        .with_errors()
        .layer(hello());
    let _held = db.try_acquire(1).unwrap();
    service.ready().await.unwrap();
    db.set_limit(0);
    let rejection = service
        .call(get("/"))
        .await
        .unwrap_err()
        .downcast::<Rejection>()
        .unwrap();
    assert_eq!(rejection.reason(), db.try_acquire(1).unwrap_err().reason());
    assert_ne!(rejection.reason(), Reason::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn it_turns_ready_at_once_if_room_cannot_come_in_time() {
    let service = RateLayer::new(Quota::per_second(1))
        .backpressure(ms(100))
        .layer(hello());
    assert_eq!(
        [(); 2].map(|()| at_once(status(&service, get("/")))),
        [200, 429]
    );

    let mut stale = service.clone();
    assert!(is_ready(&mut stale));
    advance(secs(1)).await;
    assert_eq!(stale.call(get("/")).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn readiness_left_unused_does_not_pile_up() {
    let service = RateLayer::new(Quota::per_second(1).burst(2))
        .backpressure(FOREVER)
        .layer(hello());
    let mut clones = vec![service; 10];
    for clone in &mut clones {
        clone.ready().await.unwrap();
    }
    advance(secs(60)).await;
    let responses = join_all(clones.iter_mut().map(|clone| clone.call(get("/")))).await;
    assert_eq!(
        responses
            .iter()
            .flatten()
            .filter(|response| response.status() == 200)
            .count(),
        2
    );
}

#[tokio::test(start_paused = true)]
async fn stale_readiness_is_not_charged_twice() {
    for quota in [
        Quota::per_hour(1),
        Quota::per_second(1),
        Quota::per_second(0).burst(1),
    ] {
        let rate = RateLimiter::new(quota);
        let mut service = RateLayer::from(rate.clone())
            .backpressure(FOREVER)
            .layer(hello());
        service.ready().await.unwrap();
        advance(secs(10)).await;
        assert_eq!(
            (
                service.call(get("/")).await.unwrap().status().as_u16(),
                rate.available()
            ),
            (200, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_readiness_error_frees_the_slot() {
    let (db, (broken, worker)) = (Bulkhead::new(1), Buffer::pair(hello(), 1));
    drop(worker);
    let mut service = BulkheadLayer::from(db.clone())
        .backpressure(FOREVER)
        .layer(broken);
    assert!(
        ServiceExt::<Request<Body>>::ready(&mut service)
            .await
            .is_err()
    );
    assert_eq!(db.in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_outer_timeout_sees_wait_but_not_backpressure() {
    let (db, start) = (Bulkhead::new(1), Instant::now());
    let _held = db.try_acquire(1).unwrap();
    let (outer, layer) = (
        ServiceBuilder::new().timeout(ms(50)),
        BulkheadLayer::from(db.clone()),
    );
    assert!(
        outer
            .clone()
            .layer(layer.clone().wait(secs(5)))
            .service(hello())
            .oneshot(get("/"))
            .await
            .is_err()
    );
    assert_eq!((start.elapsed(), db.queued()), (ms(50), 0));
    assert_eq!(
        status(
            &outer.layer(layer.backpressure(secs(5))).service(hello()),
            get("/")
        )
        .await,
        503
    );
    assert_eq!(start.elapsed(), ms(5050));
}

#[tokio::test(start_paused = true)]
async fn call_all_is_paced_for_any_request_type() {
    let (start, double) = (
        Instant::now(),
        service_fn(async |n: u32| Ok::<_, BoxError>(n * 2)),
    );
    let service = RateLayer::new(Quota::per_second(10).burst(1))
        .with_errors()
        .backpressure(FOREVER)
        .layer(double);
    let results: Vec<u32> =
        futures::TryStreamExt::try_collect(service.call_all(futures::stream::iter(0..20)))
            .await
            .unwrap();
    assert_eq!((results.len(), results[19]), (20, 38));
    assert!((ms(1900)..=ms(2000)).contains(&start.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn readiness_whose_token_has_lapsed_waits_again() {
    let layer = RateLayer::new(Quota::per_second(10).burst(1)).backpressure(FOREVER);
    let mut idle = layer.layer(hello());
    idle.ready().await.unwrap();
    assert_eq!(status(&idle, get("/")).await, 200);
    let call = idle.ready().await.unwrap().call(get("/"));
    assert_eq!(call.await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_balancer_far_below_a_shared_rate_is_not_refused() {
    use tower::{balance::p2c::Balance, discover::ServiceList, load::Constant};

    let layer = RateLayer::new(Quota::per_second(10).burst(1)).backpressure(FOREVER);
    let backends = [(); 5].map(|()| Constant::new(layer.layer(hello()), 0));
    let mut balance = Balance::new(ServiceList::new(backends));
    for _ in 0..100 {
        sleep(ms(400)).await;
        let call = balance.ready().await.unwrap().call(get("/"));
        assert_eq!(call.await.unwrap().status(), 200);
    }
}
