//! Cluster and Sentinel.

use futures::future::join_all;
use tokio::time::timeout;
use tower_weir::{Key, OnFailure, Quota, RedisBulkhead, RedisRateLimiter, RedisStore, StoreStatus};

use crate::cluster;
use crate::server::*;
use crate::support::*;

async fn cluster() -> (Vec<Server>, RedisStore) {
    let nodes = cluster::start().await;
    let store = RedisStore::cluster(nodes.iter().map(Server::url)).unwrap();
    until_up(&store).await;
    (nodes, store.on_failure(OnFailure::Refuse).prefix("{app}"))
}

/// How many of 60 keys pass. None of them may be held up.
async fn sweep(rate: &RedisRateLimiter) -> usize {
    let all = join_all((0..60).map(|n| {
        rate.for_key(Key::new(format!("{{same}}{n}")))
            .try_acquire(1)
    }));
    timeout(secs(10), all)
        .await
        .unwrap()
        .into_iter()
        .flatten()
        .count()
}

#[tokio::test]
async fn keys_spread_over_a_cluster_and_survive_a_script_flush() {
    let (nodes, store) = cluster().await;
    let store = store.timeout(secs(9));
    let rate = RedisRateLimiter::new(&store, "{api}", Quota::per_hour(2)).unwrap();
    for passes in [60, 60, 0] {
        assert_eq!(
            (sweep(&rate).await, rate.snapshot().store_failures()),
            (passes, 0)
        );
        nodes[1].run::<()>("SCRIPT FLUSH");
    }
    assert!(nodes.iter().all(|node| node.keys().len() >= 10));

    let db = RedisBulkhead::new(&store, "db", 1).unwrap();
    let leases = join_all((0..60).map(|n| db.for_key(Key::new([n / 2])).try_acquire(1))).await;
    assert_eq!(leases.iter().flatten().count(), 30);
}

#[tokio::test]
async fn a_cluster_node_that_hangs_restarts_or_fails_over_is_outlived() {
    let (mut nodes, store) = cluster().await;
    let store = store.timeout(ms(300));
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_second(1000)).unwrap();
    let recovers = async |after| eventually(after, async || sweep(&rate).await == 60).await;
    recovers("the start").await;

    nodes[2].signal("STOP");
    assert!(sweep(&rate).await < 60);
    until_down(&store).await;
    assert!(matches!(
        *store.status().borrow(),
        StoreStatus::Down { partial: true, .. }
    ));
    assert!(
        (25..55).contains(&sweep(&rate).await),
        "the other nodes go on deciding"
    );
    nodes[2].signal("CONT");
    recovers("a hang").await;

    nodes[1].kill();
    assert!(sweep(&rate).await < 60);
    nodes[1].restart().await;
    recovers("a restart").await;

    cluster::until_healthy(&nodes).await;
    let replica = cluster::add_replicas(&nodes, 1).await.remove(0);
    nodes[0].kill();
    assert!(sweep(&rate).await < 60);
    recovers("a failover").await;
    assert!(replica.script_calls() > 0);
}

#[tokio::test]
async fn after_a_failover_the_store_leaves_the_read_only_primary() {
    let old = Server::start().await;
    let new = old.replica().await;
    let settings = format!("sentinel monitor main 127.0.0.1 {} 1", old.port);
    let sentinel = Server::with(free_port(), &settings, &["--sentinel"]).await;
    let store = RedisStore::sentinel([sentinel.url()], "main")
        .unwrap()
        .timeout(secs(20))
        .on_failure(OnFailure::Refuse);
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_hour(5)).unwrap();
    rate.try_acquire(2).await.unwrap();
    eventually("it is replicated", async || new.keys().len() == 1).await;

    // By hand, because a sentinel would also disconnect the old primary's clients.
    new.run::<()>("REPLICAOF NO ONE");
    old.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    assert!(rate.try_acquire(1).await.is_err());
    sentinel.run::<()>("SENTINEL REMOVE main");
    sentinel.run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", new.port));
    until_up(&store).await;
    rate.try_acquire(1).await.unwrap();
    assert_eq!(rate.available().await, Ok(2));
}

#[tokio::test]
async fn the_store_leaves_a_deposed_primary_that_still_takes_writes() {
    let (old, new) = (Server::start().await, Server::start().await);
    let settings = format!("sentinel monitor main 127.0.0.1 {} 1", old.port);
    let sentinel = Server::with(free_port(), &settings, &["--sentinel"]).await;
    let store = RedisStore::sentinel([sentinel.url()], "main")
        .unwrap()
        .timeout(secs(20));
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_hour(5)).unwrap();
    rate.try_acquire(2).await.unwrap();

    // After `SENTINEL FAILOVER`, the old primary goes on like this until the sentinels demote it.
    sentinel.run::<()>("SENTINEL REMOVE main");
    sentinel.run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", new.port));
    eventually("it asks the new primary", async || {
        rate.available().await.unwrap() == 5
    })
    .await;
}

#[tokio::test]
async fn a_closed_connection_is_no_outage_even_if_the_sentinels_are_away() {
    let primary = Server::start().await;
    let settings = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
    let mut sentinel = Server::with(free_port(), &settings, &["--sentinel"]).await;
    let store = RedisStore::sentinel([sentinel.url()], "main")
        .unwrap()
        .timeout(secs(20));
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_hour(5)).unwrap();
    rate.try_acquire(2).await.unwrap();

    sentinel.kill();
    primary.run::<()>("CLIENT KILL TYPE normal");
    assert_eq!(rate.available().await, Ok(3));
}

#[tokio::test]
async fn when_the_primary_dies_the_store_follows_the_sentinels() {
    let mut old = Server::start().await;
    let new = old.replica().await;
    let settings = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 2000",
        old.port
    );
    let sentinel = Server::with(free_port(), &settings, &["--sentinel"]).await;
    let store = RedisStore::sentinel([sentinel.url()], "main")
        .unwrap()
        .timeout(secs(20))
        .lease(secs(600));
    let db = RedisBulkhead::new(&store, "db", 5).unwrap();
    let _held = db.try_acquire(2).await.unwrap();
    eventually("it knows the replica", async || {
        sentinel.run::<String>("INFO sentinel").contains("slaves=1")
    })
    .await;
    old.kill();
    eventually("the lease is on the new primary", async || {
        db.in_flight().await == Ok(2)
    })
    .await;
    assert!(new.script_calls() > 0);
}

#[tokio::test]
async fn a_key_that_migrates_between_nodes_keeps_its_balance_and_is_no_outage() {
    let (nodes, store) = cluster().await;
    let rate = RedisRateLimiter::new(&store.timeout(secs(20)), "api", Quota::per_hour(5)).unwrap();
    rate.try_acquire(1).await.unwrap();
    let index = nodes
        .iter()
        .position(|node| !node.keys().is_empty())
        .unwrap();
    let (from, to) = (&nodes[index], &nodes[(index + 1) % 3]);
    let id = |node: &Server| node.run::<String>("CLUSTER MYID");
    let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {}", from.keys()[0]));

    to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    let keys = from
        .run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 9"))
        .join(" ");
    from.run::<()>(&format!(
        "MIGRATE 127.0.0.1 {}  0 20000 KEYS {keys}",
        to.port
    ));
    rate.try_acquire(1).await.unwrap();

    for node in [to, from] {
        node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
    assert_eq!(
        (rate.available().await, rate.snapshot().store_failures()),
        (Ok(3), 0)
    );
}

#[tokio::test]
async fn a_client_for_one_node_reaches_the_whole_cluster() {
    let nodes = cluster::start().await;
    let client = redis::Client::open(nodes[0].url()).unwrap();
    let store = RedisStore::from(client).on_failure(OnFailure::Refuse);
    until_up(&store).await;
    let rate = RedisRateLimiter::new(&store, "api", "1/hour".parse().unwrap()).unwrap();
    eventually("every key is found", async || {
        let scopes = (0..60).map(|n| rate.for_key(Key::new(format!("{n}"))));
        let answers = join_all(scopes.map(|scope| scope.available())).await;
        answers.iter().all(|answer| matches!(answer, Ok(1)))
    })
    .await;
}
