//! Servers that are far away, behind a sharding proxy, short of memory, or strict about who connects.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tower_weir::{Key, OnFailure, Quota, Reason, RedisRateLimiter, RedisStore};

use crate::cluster;
use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::stand_ins::sharding_proxy;
use crate::support::*;

fn api(store: &RedisStore, quota: Quota) -> RedisRateLimiter {
    RedisRateLimiter::new(store, "api", quota).unwrap()
}

async fn at_a_distance(server: &Server, round_trip: Duration) -> (Proxy, RedisStore) {
    let proxy = Proxy::to(server.port).await;
    proxy.set(Fault::Delay(round_trip));
    let store = RedisStore::new(&proxy.url).unwrap();
    (proxy, store.on_failure(OnFailure::Refuse))
}

#[tokio::test]
async fn redis_decides_from_70_ms_away_from_the_first_request_and_after_a_reconnect() {
    let server = Server::start().await;
    let (_proxy, store) = at_a_distance(&server, ms(70)).await;
    let rate = api(&store, Quota::per_hour(10));
    for _ in 0..2 {
        for _ in 0..5 {
            rate.try_acquire(1).await.unwrap();
        }
        server.run::<()>("CLIENT KILL TYPE normal");
    }
    let refusal = rate.try_acquire(1).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::RateLimited);
}

#[tokio::test]
async fn the_timeout_follows_a_server_that_moves_away_unless_it_is_set() {
    let server = Server::start().await;
    let (proxy, store) = at_a_distance(&server, ms(0)).await;
    let rate = api(&store, Quota::per_hour(100));
    eventually("it is near", async || rate.try_acquire(1).await.is_ok()).await;
    proxy.set(Fault::Delay(ms(150)));
    eventually("it is far", async || rate.try_acquire(1).await.is_ok()).await;
    proxy.set(Fault::Hang);
    let answer = timeout(secs(10), rate.try_acquire(1)).await.unwrap();
    assert_eq!(answer.unwrap_err().reason(), Reason::StoreDown);

    let (_proxy, store) = at_a_distance(&server, ms(150)).await;
    let store = store.timeout(ms(50));
    until_up(&store).await;
    let answer = api(&store, Quota::per_hour(100)).try_acquire(1).await;
    assert_eq!(answer.unwrap_err().reason(), Reason::StoreDown);
}

/// How many requests pass when 60 keys with 5 tokens each ask again and again, in changing company.
pub async fn admitted_of_300(store: RedisStore) -> usize {
    let store = store.timeout(secs(20)).on_failure(OnFailure::Refuse);
    let rate = api(&store, "5/h".parse::<Quota>().unwrap());
    let mut admitted = 0;
    for round in 0..20 {
        let keys = (0..60).map(|n| Key::from((n * 7 + round * 11) % 60));
        let answers = join_all(keys.map(|key| rate.for_key(key).try_acquire(1))).await;
        admitted += answers.iter().flatten().count();
    }
    assert_eq!(rate.snapshot().store_failures(), 0);
    admitted
}

#[tokio::test]
async fn a_sharding_proxy_keeps_the_quota_however_it_treats_keys_of_two_shards() {
    for complaint in [
        None,
        Some("-CROSSSLOT Keys in request don't hash to the same slot\r\n"),
        Some("-ERR CROSSSLOT Keys in request don't hash to the same slot\r\n"),
        Some("-ERR 'EVAL' command keys must in same slot\r\n"),
    ] {
        let shards = [Server::start().await, Server::start().await];
        let url = sharding_proxy(shards.each_ref().map(|shard| shard.port), complaint).await;
        assert_eq!(admitted_of_300(RedisStore::new(&url).unwrap()).await, 300);
        assert!(shards.iter().all(|shard| shard.keys().len() > 10));
    }
}

#[tokio::test]
async fn a_slot_that_stays_in_migration_is_no_outage_for_other_keys() {
    let nodes = cluster::start().await;
    let store = RedisStore::cluster(nodes.iter().map(Server::url)).unwrap();
    let store = store.timeout(secs(1)).on_failure(OnFailure::Refuse);
    let rate = api(&store, Quota::per_hour(1000));
    let moving = rate.for_key(Key::new("moving"));
    moving.try_acquire(10).await.unwrap();
    let index = nodes.iter().position(|node| !node.keys().is_empty());
    let (from, to) = (&nodes[index.unwrap()], &nodes[(index.unwrap() + 1) % 3]);
    let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {}", from.keys()[0]));
    from.run::<()>("FLUSHALL");
    let id = |node: &Server| node.run::<String>("CLUSTER MYID");
    to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));

    let mut status = store.status();
    status.mark_unchanged();
    moving.settle(0, 7);
    let refusal = moving.try_acquire(1).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::StoreDown);
    sleep(ms(10)).await;
    assert!(!status.has_changed().unwrap(), "{:?}", status.borrow());

    for node in [to, from] {
        node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
    store.flush().await.unwrap();
    assert_eq!(moving.available().await, Ok(993));
}

#[tokio::test]
async fn sentinels_may_have_the_password_without_the_user() {
    let primary = Server::with(free_port(), "user weir on >secret ~weir:* +@all", &[]).await;
    let settings = format!(
        "requirepass secret\nsentinel monitor main 127.0.0.1 {} 1",
        primary.port
    );
    let sentinel = Server::with(free_port(), &settings, &["--sentinel"]).await;
    let url = format!("redis://weir:secret@127.0.0.1:{}", sentinel.port);
    let store = RedisStore::sentinel([url], "main").unwrap();
    let rate = api(&store.timeout(secs(20)), Quota::per_hour(5));
    assert_eq!(rate.available().await, Ok(5));
}
