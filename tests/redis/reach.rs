//! Servers that are far away, behind a sharding proxy, short of memory, or strict about who connects.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_weir::{
    Key, OnFailure, Quota, RateLayer, Reason, RedisBulkhead, RedisRateLimiter, RedisStore,
    StoreStatus,
};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::stand_ins::{lua_5_4, sharding_proxy};
use crate::support::*;
use crate::{cluster, pauses, settlements};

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
async fn admitted_of_300(store: RedisStore) -> usize {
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
        let url = sharding_proxy(shards.each_ref().map(|shard| shard.port), complaint);
        assert_eq!(admitted_of_300(RedisStore::new(&url).unwrap()).await, 300);
        assert!(shards.iter().all(|shard| shard.keys().len() > 10));
    }
}

#[tokio::test]
#[ignore = "it needs `nutcracker`"]
async fn twemproxy_keeps_the_quota() {
    let (shards, port) = ([Server::start().await, Server::start().await], free_port());
    let servers = shards
        .each_ref()
        .map(|shard| format!("  - 127.0.0.1:{}:1\n", shard.port));
    let settings = tempfile::NamedTempFile::new().unwrap();
    let pool =
        format!("weir:\n listen: 127.0.0.1:{port}\n redis: true\n hash_tag: '{{}}'\n servers:\n");
    std::fs::write(&settings, pool + &servers.concat()).unwrap();
    let _proxy = tokio::process::Command::new("nutcracker")
        .args(["--output=/dev/null", "--stats-addr=127.0.0.1"])
        .arg(format!("--stats-port={}", free_port()))
        .arg(format!("--conf-file={}", settings.path().display()))
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let store = RedisStore::new(&format!("redis://127.0.0.1:{port}")).unwrap();
    until_up(&store).await;
    assert_eq!(admitted_of_300(store).await, 300);
    assert!(shards.iter().all(|shard| shard.keys().len() > 10));
}

#[tokio::test]
#[ignore = "it needs `lua5.4`"]
async fn the_scripts_run_on_lua_5_4() {
    let server = Server::start().await;
    let store = RedisStore::new(&lua_5_4(server.port)).unwrap();
    let store = store.timeout(secs(20)).on_failure(OnFailure::Refuse);
    assert_eq!(admitted_of_300(store.clone()).await, 300);
    settlements::check(&store).await;
    pauses::check(|| store.clone()).await;

    for quota in ["3/7h", "3 in any 7h"] {
        let logins = RedisRateLimiter::new(&store, quota, quota.parse().unwrap()).unwrap();
        let layer = RateLayer::from(logins).count([401]).lock_out(secs(900));
        let service = layer.layer(echo_status());
        for _ in 0..3 {
            assert_eq!(status(&service, get("/401")).await, 401);
        }
        let refusal = send(&service, get("/200")).await;
        assert_eq!(refused_for(&refusal), Some(Reason::LockedOut));
    }

    let db = RedisBulkhead::new(&store.clone().lease(secs(1)), "db", 3).unwrap();
    let held = db.try_acquire(2).await.unwrap();
    let (waiter, ()) = tokio::join!(db.acquire(3, secs(20)), async {
        sleep(ms(500)).await;
        drop(held);
    });
    assert_eq!((waiter.is_ok(), db.in_flight().await), (true, Ok(3)));
    store.flush().await.unwrap();
    assert!(server.run::<Vec<String>>("KEYS *:replicas:*").len() > 1);
}

#[tokio::test]
async fn the_status_and_metrics_show_evictions_and_an_outage() {
    #[cfg(feature = "metrics")]
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new()
        .install_recorder()
        .unwrap();
    // The first node does not own the slot that the store probes.
    let nodes = cluster::start_with(|| "maxmemory 8mb\nmaxmemory-policy volatile-lru".into()).await;
    let (server, store) = (&nodes[0], nodes[2].store());
    assert!(server.run::<u16>("CLUSTER KEYSLOT -") > 5460);
    assert!(server.run::<u16>("CLUSTER KEYSLOT b") <= 5460);
    assert_eq!(admitted_of_300(store.clone()).await, 300);
    let (filler, status) = ("x".repeat(100_000), store.status());
    eventually("it hears of evictions", async || {
        server.run::<()>(&format!("SET {{b}}{} {filler} EX 600", fastrand::u64(..)));
        *status.borrow() == StoreStatus::Evicting
    })
    .await;
    assert_eq!(api(&store, Quota::per_hour(5)).available().await, Ok(5));

    #[cfg(feature = "metrics")]
    {
        let value = |name: &str, port: u16| {
            let (page, host) = (metrics.render(), format!(":{port}\""));
            let is_ours = |line: &&str| line.starts_with(name) && line.contains(&host);
            let line = page
                .lines()
                .find(is_ours)
                .unwrap_or_else(|| panic!("{page}"));
            line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
        };
        assert!(value("weir_store_evictions_total", server.port) > 0.0);

        let mut alone = Server::start().await;
        let (store, port) = (alone.store(), alone.port);
        until_up(&store).await;
        let rate = api(&store, Quota::per_hour(5));
        rate.try_acquire(1).await.unwrap();
        assert!(value("weir_store_call_seconds_count", port) >= 1.0);
        assert!(value("weir_store_call_seconds_sum", port) > 0.0);
        assert_eq!(value("weir_store_up", port), 1.0);
        alone.kill();
        eventually("the gauge shows the outage", async || {
            value("weir_store_up", port) == 0.0
        })
        .await;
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
