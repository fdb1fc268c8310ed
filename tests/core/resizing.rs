//! Running work that changes its cost.

use axum::body::Body;
use http::{Request, Response};
use tower::{BoxError, Layer, service_fn};
use tower_weir::{Bulkhead, BulkheadLayer, Key, Outcome, Reason, Slot};

use crate::support::*;

#[test]
fn growing_passes_waiters_and_shrinking_serves_them() {
    let db = Bulkhead::new(10);
    let mut permit = db.try_acquire(4).unwrap();
    let mut waiter = queued(db.acquire(7, FOREVER));
    permit.try_resize(10).unwrap();
    assert_eq!(
        permit.try_resize(11).unwrap_err().reason(),
        Reason::TooCostly
    );
    assert!(poll_once(&mut waiter).is_pending());

    permit.try_resize(3).unwrap();
    let _served = at_once(waiter).unwrap();
    assert_eq!(permit.try_resize(4).unwrap_err().reason(), Reason::Full);
    drop(permit);
    assert_eq!(db.in_flight(), 7);
}

#[test]
fn a_permit_of_no_slots_can_grow_within_its_key_and_the_reserve() {
    let db = Bulkhead::new(10).reserved(2);
    let user = db.for_key(Key::new("ada"));
    let mut permit = user.try_acquire(0).unwrap();
    for cost in [8, 0, 0, 5] {
        permit.try_resize(cost).unwrap();
        assert_eq!(
            (user.in_flight(), db.snapshot().keys()),
            (cost, (cost > 0).into())
        );
    }
    assert_eq!(permit.try_resize(9).unwrap_err().status(), 429);

    let mut empty = user.try_acquire(0).unwrap();
    let drained = queued(db.drain());
    assert_eq!(empty.try_resize(1).unwrap_err().reason(), Reason::Draining);
    permit.try_resize(6).unwrap();
    permit.try_resize(0).unwrap();
    at_once(drained);
}

#[test]
fn an_adaptive_limit_is_as_before_once_resized_work_has_ended() {
    let db = Bulkhead::adaptive(1..=100);
    let mut permit = db.try_acquire(2).unwrap();
    permit.report(Outcome::Success);
    permit.try_resize(50).unwrap();
    assert!(db.try_acquire(1).is_err());
    permit.try_resize(1).unwrap();
    drop(permit);
    assert_eq!((db.limit(), db.in_flight()), (8, 0));
}

#[tokio::test]
async fn a_slot_grows_in_all_of_its_bulkheads_or_in_none() {
    let [large, small] = [10, 5].map(Bulkhead::new);
    let layers = [&large, &small].map(|db| BulkheadLayer::from(db.clone()).with_handle());
    let inner = service_fn(async |req: Request<Body>| {
        let slot: &Slot = req.extensions().get().unwrap();
        slot.try_resize(4)?;
        assert!(slot.try_resize(6).is_err());
        assert_eq!([large.in_flight(), small.in_flight()], [4, 4]);
        Ok::<_, BoxError>(Response::new(Body::empty()))
    });
    assert_eq!(
        status(&layers[0].layer(layers[1].layer(inner)), get("/")).await,
        200
    );
    assert_eq!([large.in_flight(), small.in_flight()], [0, 0]);
}
