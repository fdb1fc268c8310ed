//! One server that stops, hangs, restarts or forgets.

use futures::future::join_all;
use tokio::task::unconstrained;
use tokio::time::timeout;
use tower::Layer;
use tower_weir::{
    BulkheadLayer, OnFailure, Quota, RateLayer, Reason, RedisBulkhead, RedisRateLimiter, RedisStore,
};

use crate::server::*;
use crate::support::*;

fn five_an_hour(store: &RedisStore) -> RedisRateLimiter {
    RedisRateLimiter::new(store, "api", Quota::per_hour(5)).unwrap()
}

#[test]
fn a_server_starts_while_redis_is_down_and_joins_it_later() {
    let port = free_port();
    let store = RedisStore::new(&format!("redis://127.0.0.1:{port}"))
        .unwrap()
        .timeout(secs(20));
    let service = RateLayer::from(five_an_hour(&store)).layer(hello());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        assert_eq!(passing(&service, 9, |_| get("/")).await, 5);
        assert!(until_down(&store).await.contains(&port.to_string()));
        let server = Server::with(port, "", &[]).await;
        until_up(&store).await;
        assert_eq!(
            passing(&service, 9, |_| get("/")).await,
            0,
            "Redis is charged for the outage"
        );
        assert_eq!(server.keys().len(), 1);
    });
}

#[tokio::test]
async fn the_user_chooses_what_happens_during_an_outage() {
    let down = RedisStore::new(&format!("redis://127.0.0.1:{}", free_port())).unwrap();
    let rows = [
        (OnFailure::Local, 1, 5),
        (OnFailure::Local, 2, 3),
        (OnFailure::Allow, 1, 9),
        (OnFailure::Refuse, 1, 0),
    ];
    for (choice, replicas, passes) in rows {
        let store = down.clone().prefix(&format!("{choice:?}{replicas}"));
        let store = store.on_failure(choice).replicas(replicas);
        let (rate, slots) = (
            RateLayer::from(five_an_hour(&store)),
            BulkheadLayer::from(RedisBulkhead::new(&store, "db", 5).unwrap()),
        );
        for (service, refusal) in [
            (rate.layer(taking(ms(200))), 429),
            (slots.layer(taking(ms(200))), 503),
        ] {
            let refusal = if choice == OnFailure::Refuse {
                503
            } else {
                refusal
            };
            let statuses = join_all((0..9).map(|_| status(&service, get("/")))).await;
            let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
            assert_eq!(
                (count(200), count(refusal)),
                (passes, 9 - passes),
                "{choice:?}"
            );
        }
        assert_eq!(
            (
                rate.snapshot().store_failures(),
                slots.snapshot().store_failures()
            ),
            (9, 9)
        );
    }
}

#[tokio::test]
async fn a_hung_server_costs_one_timeout_and_leaks_no_lease() {
    let server = Server::start().await;
    let store = server
        .store()
        .timeout(ms(500))
        .on_failure(OnFailure::Refuse)
        .lease(secs(600));
    let (rate, db) = (
        five_an_hour(&store),
        RedisBulkhead::new(&store, "db", 5).unwrap(),
    );
    until_up(&store).await;
    let held = db.try_acquire(1).await.unwrap();

    server.signal("STOP");
    let both = timeout(secs(10), async {
        tokio::join!(rate.try_acquire(1), db.try_acquire(2))
    })
    .await
    .unwrap();
    assert_eq!(
        [both.0.unwrap_err(), both.1.unwrap_err()].map(|e| e.reason()),
        [Reason::StoreDown; 2]
    );
    assert!(until_down(&store).await.contains("no answer"));
    assert!(at_once(rate.try_acquire(1)).is_err() && at_once(db.try_acquire(1)).is_err());
    drop(held);

    server.signal("CONT");
    eventually("both leases are released", async || {
        !server.keys().iter().any(|key| key.ends_with("db:-"))
    })
    .await;
    until_up(&store).await;
    rate.try_acquire(1).await.unwrap();
}

#[tokio::test]
async fn work_waiting_on_redis_is_bounded() {
    let server = Server::start().await;
    let store = server.store().on_failure(OnFailure::Refuse);
    let rate = five_an_hour(&store);
    until_up(&store).await;
    server.signal("STOP");
    let mut calls: Vec<_> = (0..70_000)
        .map(|_| Box::pin(unconstrained(rate.try_acquire(1))))
        .collect();
    assert_eq!(
        calls
            .iter_mut()
            .map(poll_once)
            .filter(|poll| poll.is_pending())
            .count(),
        65_536
    );
}

#[tokio::test]
async fn a_backlog_does_not_lift_a_limit() {
    let server = Server::start().await;
    let store = server.store().on_failure(OnFailure::Allow);
    let rate = five_an_hour(&store);
    until_up(&store).await;
    server.signal("STOP");
    let _backlog: Vec<_> = (0..65_536)
        .map(|_| queued(unconstrained(rate.try_acquire(1))))
        .collect();
    for max_wait in [secs(0), secs(9)] {
        assert_eq!(
            at_once(unconstrained(rate.acquire(1, max_wait)))
                .unwrap_err()
                .reason(),
            Reason::StoreDown
        );
    }
}

#[tokio::test]
async fn after_script_flush_redis_decides_and_charges_once() {
    let server = Server::start().await;
    let rate = five_an_hour(&server.store());
    for left in [4, 3] {
        rate.try_acquire(1).await.unwrap();
        assert_eq!(
            (rate.available().await, rate.snapshot().store_failures()),
            (Ok(left), 0)
        );
        server.run::<()>("SCRIPT FLUSH");
    }
}

#[tokio::test]
async fn running_work_counts_during_an_outage_and_in_a_restarted_server() {
    let mut server = Server::start().await;
    let store = server.store().lease(secs(600));
    let db = RedisBulkhead::new(&store, "db", 5).unwrap();
    let _before = db.try_acquire(3).await.unwrap();
    server.kill();
    let _during = db.try_acquire(2).await.unwrap();
    assert_eq!(db.try_acquire(1).await.unwrap_err().reason(), Reason::Full);
    server.restart().await;
    eventually("both leases are back", async || {
        db.in_flight().await == Ok(5)
    })
    .await;
}

#[tokio::test]
async fn a_full_server_is_an_outage_until_it_takes_writes() {
    let server = Server::start().await;
    let store = server.store();
    let rate = five_an_hour(&store);
    server.run::<()>("CONFIG SET maxmemory 1");
    rate.try_acquire(1).await.unwrap();
    tokio::time::sleep(ms(300)).await;
    assert!(until_down(&store).await.contains("maxmemory"));
    server.run::<()>("CONFIG SET maxmemory 0");
    until_up(&store).await;
}

#[tokio::test]
async fn a_password_is_used_and_never_shown() {
    let server = Server::with(free_port(), "requirepass s3cret", &[]).await;
    let url = |password| format!("redis://:{password}@127.0.0.1:{}", server.port);
    let right = RedisStore::new(&url("s3cret")).unwrap().timeout(secs(20));
    assert_eq!(five_an_hour(&right).available().await, Ok(5));

    let wrong = RedisStore::new(&url("s3cret-not")).unwrap();
    let cause = until_down(&wrong).await;
    assert!(
        cause.contains(&format!("127.0.0.1:{}", server.port)),
        "{cause}"
    );
    let unreadable = [
        "redis://:s3cret@",
        "http://:s3cret@localhost",
        "redis://:s3cret@localhost/x",
        ":s3cret@localhost",
    ];
    let errors = unreadable.map(|url| RedisStore::new(url).unwrap_err());
    let shown = format!(
        "{cause} {errors:?} {:?}",
        RateLayer::from(five_an_hour(&right))
    );
    assert!(!shown.contains("s3cret"), "{shown}");
}
