//! What a replica owes a real server reaches it, or `flush` fails.

use futures::future::join_all;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, timeout_at};
use tower::Layer;
use tower_weir::{
    BulkheadLayer, Key, Quota, RateLayer, Reason, RedisBulkhead, RedisRateLimiter, RedisStore,
};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

fn limiter(store: &RedisStore, quota: &str) -> RedisRateLimiter {
    RedisRateLimiter::new(store, "api", quota.parse().unwrap()).unwrap()
}

/// A store whose connection the test can cut.
async fn behind_a_proxy() -> (Server, Proxy, RedisStore) {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let store = RedisStore::new(&proxy.url).unwrap().timeout(secs(1));
    until_up(&store).await;
    (server, proxy, store)
}

#[tokio::test]
async fn flush_fails_until_the_charges_of_a_dropped_limiter_have_arrived() {
    let (server, proxy, store) = behind_a_proxy().await;
    let rate = limiter(&store, "1000 in any 1h");
    proxy.set(Fault::Cut);
    rate.try_acquire(5).await.unwrap();
    drop(rate);
    assert_eq!(store.flush().await.unwrap_err().reason(), Reason::StoreDown);

    proxy.set(Fault::None);
    store.flush().await.unwrap();
    let next = limiter(&server.store(), "1000 in any 1h");
    assert_eq!(next.available().await, Ok(995));
}

#[tokio::test]
async fn flush_takes_the_refund_of_a_dropped_limiter_through_a_stall() {
    let server = Server::start().await;
    let store = server.store().timeout(ms(300));
    let rate = limiter(&store, "10000 in any 1h");
    eventually("Redis answers", async || rate.available().await.is_ok()).await;
    rate.try_acquire(3000).await.unwrap();
    server.run::<()>("CLIENT PAUSE 1000");
    rate.available().await.unwrap_err();
    rate.settle(3000, 90);
    drop(rate);
    store.flush().await.unwrap();
    let next = limiter(&server.store(), "10000 in any 1h");
    assert_eq!(next.available().await, Ok(9910));
}

#[tokio::test]
async fn a_drain_sends_what_is_owed_and_leaves_other_slots_alone() {
    let (server, proxy, store) = behind_a_proxy().await;
    let [drained, other] = ["a", "b"].map(|name| RedisBulkhead::new(&store, name, 1).unwrap());
    let rate = limiter(&store, "100 in any 1h");
    let _running = other.try_acquire(1).await.unwrap();
    let ending = drained.try_acquire(1).await.unwrap();
    rate.try_acquire(50).await.unwrap();

    proxy.set(Fault::Delay(ms(100)));
    rate.settle(50, 40);
    sleep(ms(10)).await;
    rate.settle(40, 30);
    drop(ending);
    let layer = RateLayer::from(rate).and(BulkheadLayer::from(drained));
    layer.drain().await;
    proxy.set(Fault::Hang);

    let store = server.store();
    assert_eq!(limiter(&store, "100 in any 1h").available().await, Ok(70));
    for (name, in_flight) in [("a", 0), ("b", 1)] {
        let slots = RedisBulkhead::new(&store, name, 1).unwrap();
        assert_eq!(slots.in_flight().await, Ok(in_flight));
    }
}

#[tokio::test]
async fn dropping_the_last_handle_sends_what_is_owed_before_it_returns() {
    let server = Server::start().await;
    let rate = limiter(&server.store(), "100 in any 1h");
    rate.try_acquire(50).await.unwrap();
    server.run::<()>("CLIENT PAUSE 100 WRITE");
    rate.for_key(Key::new("new")).settle(0, 5);
    drop(rate);
    assert_eq!(server.keys().len(), 2);
}

/// How many connections arrive in that time. Each is closed at once.
async fn connections(listener: &TcpListener, seconds: u64) -> usize {
    let (mut count, end) = (0, Instant::now() + secs(seconds));
    while timeout_at(end, listener.accept()).await.is_ok() {
        count += 1;
    }
    count
}

#[tokio::test]
async fn a_dropped_store_stops_connecting_whatever_it_still_owes() {
    let ((a, first), (b, second)) = (listen().await, listen().await);
    let urls = [first, second].map(|node| format!("redis://{node}"));
    let rate = limiter(&RedisStore::cluster(urls).unwrap(), "9/h");
    let both = async |seconds| tokio::join!(connections(&a, seconds), connections(&b, seconds));
    tokio::join!(rate.try_acquire(1), both(1)).0.unwrap();
    drop(rate);
    both(3).await;
    assert_eq!(both(1).await, (0, 0));
}

#[tokio::test]
async fn live_requests_go_ahead_of_a_long_journal() {
    const CLIENTS: u64 = 70_000;
    let (_server, proxy, store) = behind_a_proxy().await;
    let rate = limiter(&store, "100/day");
    proxy.set(Fault::Cut);
    for key in 0..CLIENTS {
        rate.for_key(key.into()).try_acquire(1).await.unwrap();
    }
    proxy.set(Fault::None);
    until_up(&store).await;
    for round in 0..50 {
        let keys = (0..10).map(|key| Key::from(CLIENTS + round * 10 + key));
        let answers = join_all(keys.map(|key| rate.for_key(key).try_acquire(1))).await;
        assert_eq!(answers, vec![Ok(()); 10]);
    }
    store.flush().await.unwrap();
    for key in (0..CLIENTS).step_by(1000) {
        assert_eq!(rate.for_key(key.into()).available().await, Ok(99));
    }
}

#[tokio::test]
async fn an_outage_is_charged_to_every_window_that_a_key_has_used() {
    let (_server, proxy, store) = behind_a_proxy().await;
    let rate = limiter(&store, "1000 in any 30d");
    let daily: Quota = "500 in any 1d".parse().unwrap();
    let key = rate.for_key(Key::new("ada"));
    key.try_acquire(1).await.unwrap();
    proxy.set(Fault::Cut);
    key.with_plan(daily).try_acquire(4).await.unwrap();
    key.try_acquire(20).await.unwrap();
    proxy.set(Fault::None);
    store.flush().await.unwrap();
    assert_eq!(key.available().await, Ok(975));
}

#[tokio::test]
async fn a_failure_in_an_outage_counts_towards_the_lock_out() {
    let (_server, proxy, store) = behind_a_proxy().await;
    let layer = RateLayer::from(limiter(&store, "5 in any 10min"));
    let service = layer.count([401]).lock_out(secs(900)).layer(echo_status());
    proxy.set(Fault::Cut);
    assert_eq!(status(&service, get("/401")).await, 401);
    proxy.set(Fault::None);
    until_up(&store).await;
    for _ in 0..4 {
        assert_eq!(status(&service, get("/401")).await, 401);
    }
    let refusal = send(&service, get("/200")).await;
    assert_eq!(refused_for(&refusal), Some(Reason::LockedOut));
}

#[tokio::test]
async fn a_lock_out_that_was_served_in_an_outage_does_not_start_again() {
    let (_server, proxy, store) = behind_a_proxy().await;
    let layer = RateLayer::from(limiter(&store, "1/s"));
    let service = layer.count([401]).lock_out(secs(1)).layer(echo_status());
    proxy.set(Fault::Cut);
    assert_eq!(status(&service, get("/401")).await, 401);
    sleep(ms(1500)).await;
    proxy.set(Fault::None);
    store.flush().await.unwrap();
    assert_eq!(status(&service, get("/200")).await, 200);
}

#[tokio::test]
async fn flush_goes_on_while_a_slow_redis_takes_charges() {
    let (_server, proxy, store) = behind_a_proxy().await;
    let rate = limiter(&store, "10000 in any 1h");
    proxy.set(Fault::Delay(ms(200)));
    (0..4000).for_each(|_| rate.settle(0, 1));
    store.flush().await.unwrap();
    assert_eq!(rate.available().await, Ok(6000));
}

#[tokio::test]
async fn a_charge_counts_once_if_the_next_connection_cannot_rule_out_shards() {
    for fault in [Fault::LoseOneAnswer, Fault::Hang] {
        let (server, proxy, store) = behind_a_proxy().await;
        let rate = limiter(&store, "1000 in any 1h");
        rate.try_acquire(1).await.unwrap();
        sleep(ms(200)).await;
        // Only the keys of the check for shards are left out.
        server.run::<()>("ACL SETUSER default resetkeys ~*{* ~*:rate:* ~*:call:* ~*:replicas:*");
        proxy.set(fault);
        rate.settle(0, 100);
        if fault == Fault::Hang {
            until_down(&store).await;
            proxy.set(Fault::None);
        }
        store.flush().await.unwrap();
        assert_eq!(rate.available().await, Ok(899), "{fault:?}");
    }
}
