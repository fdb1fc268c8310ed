use futures::future::join_all;
use tokio::time::sleep;
use tower::Layer;
use tower_weir::{BulkheadLayer, Key, Reason, RedisBulkhead, Slot};

use crate::server::*;
use crate::support::*;

fn replica(server: &Server, limit: u64) -> RedisBulkhead {
    RedisBulkhead::new(&server.store().lease(secs(600)), "db", limit).unwrap()
}

#[tokio::test]
async fn replicas_share_slots_by_cost_and_leave_nothing_behind() {
    let server = Server::start().await;
    let [a, b] = [(); 2].map(|()| replica(&server, 5));
    let held = (
        a.try_acquire(3).await.unwrap(),
        b.try_acquire(2).await.unwrap(),
        b.try_acquire(0).await.unwrap(),
    );
    let keyed = a.for_key(Key::new("k")).try_acquire(5).await.unwrap();
    assert_eq!(
        (
            b.try_acquire(1).await.unwrap_err().status().as_u16(),
            a.in_flight().await
        ),
        (503, Ok(5))
    );
    assert_eq!(
        b.for_key(Key::new("k"))
            .try_acquire(1)
            .await
            .unwrap_err()
            .status(),
        429
    );
    assert_eq!(
        a.acquire(6, FOREVER).await.unwrap_err().reason(),
        Reason::TooCostly
    );
    assert_eq!(
        a.acquire(1, ms(50)).await.unwrap_err().reason(),
        Reason::TimedOut
    );
    assert!(
        server
            .keys()
            .iter()
            .all(|key| (1..=600_000).contains(&server.run::<i64>(&format!("PTTL {key}"))))
    );
    // Away from any runtime.
    std::thread::spawn(|| drop((held, keyed))).join().unwrap();
    eventually("the keys go", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_lease_is_renewed_while_the_body_lasts() {
    let server = Server::start().await;
    let db = RedisBulkhead::new(&server.store().lease(secs(3)), "db", 1).unwrap();
    let service = BulkheadLayer::from(db.clone()).layer(hello());
    let unread = send(&service, get("/")).await;
    // Longer than one renewal would make it last.
    sleep(ms(4500)).await;
    assert_eq!(
        (status(&service, get("/")).await, db.snapshot().in_flight()),
        (503, 1)
    );
    drop(unread);
    assert_eq!(status(&service, get("/")).await, 200);
}

#[tokio::test]
async fn a_handle_keeps_the_lease_past_the_response() {
    let server = Server::start().await;
    let returns_its_slot = handler(async |req| {
        let slot = req.extensions().get::<Slot>().unwrap().clone();
        http::Response::builder()
            .extension(slot)
            .body("".into())
            .unwrap()
    });
    let service = BulkheadLayer::from(replica(&server, 1))
        .with_handle()
        .layer(returns_its_slot);
    let slot = send(&service, get("/"))
        .await
        .extensions_mut()
        .remove::<Slot>();
    assert_eq!(status(&service, get("/")).await, 503);
    drop(slot);
    assert_eq!(status(&service, get("/")).await, 200);
}

#[tokio::test]
async fn an_acquire_that_is_cancelled_at_any_point_leaks_nothing() {
    let server = Server::start().await;
    let db = replica(&server, 1000);
    for yields in (0..12).cycle().take(120) {
        let mut acquire = Box::pin(db.acquire(1, FOREVER));
        _ = poll_once(&mut acquire);
        for _ in 0..yields {
            tokio::task::yield_now().await;
        }
        drop(acquire);
    }
    assert_eq!((db.in_flight().await, server.keys().len()), (Ok(0), 0));
}

#[tokio::test]
async fn a_heavy_waiter_is_not_starved_by_a_busy_replica() {
    let server = Server::start().await;
    let (busy, patient) = (replica(&server, 4), replica(&server, 4));
    let churn = join_all((0..16).map(async |_| {
        loop {
            let _lease = busy.acquire(1, FOREVER).await.unwrap();
            sleep(ms(3)).await;
        }
    }));
    let heavy = async {
        eventually("the other replica queues", async || {
            busy.snapshot().queued() > 0
        })
        .await;
        patient.acquire(4, secs(20)).await
    };
    tokio::select! {
        _ = churn => unreachable!(),
        lease = heavy => assert!(lease.is_ok()),
    }
}

#[tokio::test]
async fn a_new_limit_reaches_waiters() {
    let server = Server::start().await;
    let db = replica(&server, 2);
    let _held = db.try_acquire(2).await.unwrap();
    for (limit, fits) in [(4, true), (1, false)] {
        db.set_limit(2).unwrap();
        let change = async {
            eventually("it queues", async || db.snapshot().queued() == 1).await;
            db.set_limit(limit).unwrap();
        };
        assert_eq!(tokio::join!(db.acquire(2, FOREVER), change).0.is_ok(), fits);
    }
}

#[tokio::test]
async fn a_service_that_is_left_pending_holds_nobody_up() {
    let server = Server::start().await;
    let db = replica(&server, 2);
    let held = db.try_acquire(2).await.unwrap();
    let mut idle = BulkheadLayer::from(db.clone())
        .backpressure(FOREVER)
        .layer(hello());
    eventually("it queues", async || {
        !is_ready(&mut idle) && db.snapshot().queued() == 1
    })
    .await;
    drop(held);
    assert!(db.acquire(1, secs(20)).await.is_ok());
    drop(idle);
    eventually("its slot is freed", async || db.in_flight().await == Ok(0)).await;
}

#[tokio::test]
async fn the_waiter_of_a_dead_replica_holds_nobody_up() {
    let server = Server::start().await;
    let db = RedisBulkhead::new(&server.store(), "db", 1).unwrap();
    server.run::<()>("ZADD weir:v1:bulkhead:db:- -1700000000000000 7-0:1:1700000000250");
    assert!(db.try_acquire(1).await.is_ok());
}

#[tokio::test]
async fn free_slots_are_kept_for_a_waiter_of_another_replica() {
    let server = Server::start().await;
    let (a, b) = (replica(&server, 4), replica(&server, 4));
    let _held = a.try_acquire(1).await.unwrap();
    tokio::select! {
        _ = b.acquire(4, FOREVER) => unreachable!(),
        () = eventually("a newcomer is refused", async || a.try_acquire(1).await.is_err()) => {}
    }
}
