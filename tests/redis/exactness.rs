//! An outage is only for a Redis that is away, it is no second allowance, and nothing is lost.

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower_weir::{
    Key, OnFailure, Quota, Reason, RedisBulkhead, RedisRateLimiter, RedisStore, StoreStatus,
};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

fn limiter(store: &RedisStore, quota: &str) -> RedisRateLimiter {
    RedisRateLimiter::new(store, "api", quota.parse().unwrap()).unwrap()
}

async fn granted(rate: &RedisRateLimiter, key: &str, tries: usize) -> usize {
    join_all((0..tries).map(|_| rate.for_key(Key::new(key)).try_acquire(1)))
        .await
        .iter()
        .flatten()
        .count()
}

async fn behind_proxy(timeout: u64) -> (Server, Proxy, RedisStore) {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let store = RedisStore::new(&proxy.url).unwrap().timeout(ms(timeout));
    until_up(&store).await;
    (server, proxy, store)
}

#[tokio::test]
async fn a_connection_that_is_closed_or_cut_is_no_outage_and_a_resent_call_counts_once() {
    let (server, proxy, store) = behind_proxy(20_000).await;
    let rate = limiter(&store, "100/day");
    rate.try_acquire(1).await.unwrap();
    server.run::<()>("CLIENT KILL TYPE normal");
    rate.try_acquire(2).await.unwrap();
    proxy.set(Fault::LoseOneAnswer);
    rate.try_acquire(4).await.unwrap();
    proxy.set(Fault::LoseOneAnswer);
    rate.settle(4, 12);
    assert_eq!(rate.available().await, Ok(85));
    assert_eq!(rate.snapshot().store_failures(), 0);
}

#[tokio::test]
async fn slow_answers_and_a_long_backlog_are_no_outage() {
    let (_server, proxy, store) = behind_proxy(1500).await;
    let rate = limiter(&store, "5000/day");
    assert_eq!(granted(&rate, "many", 10_000).await, 5000);
    proxy.set(Fault::Delay(ms(1000)));
    // One limit's answer queues behind the other's, and so takes longer than the timeout.
    let other = RedisRateLimiter::new(&store, "other", Quota::per_day(9)).unwrap();
    let spaced = (0..10).map(async |n| {
        sleep(ms(100 * n)).await;
        [&rate, &other][usize::from(n == 1)].try_acquire(1).await
    });
    assert!(join_all(spaced).await.iter().all(Result::is_ok));
    assert_eq!(
        rate.snapshot().store_failures() + other.snapshot().store_failures(),
        0
    );
}

#[tokio::test]
async fn a_sharded_endpoint_and_a_least_privilege_user_are_served() {
    let acl = include_str!("../../docs/redis-reference.md")
        .lines()
        .find(|line| line.starts_with("user weir "))
        .unwrap();
    // A user who was set up for version 0.1 may not run `INFO`.
    for acl in [acl, acl.strip_suffix(" +info").unwrap()] {
        is_served_without_a_denial(acl).await;
    }
}

async fn is_served_without_a_denial(acl: &str) {
    let settings = format!("cluster-enabled yes\ncluster-port {}\n{acl}", free_port());
    let server = Server::with(free_port(), &settings, &[]).await;
    server.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually("it is ready", async || {
        server.run::<String>("CLUSTER INFO").contains("state:ok")
    })
    .await;
    let store = RedisStore::new(&format!("redis://weir:PASSWORD@127.0.0.1:{}", server.port))
        .unwrap()
        .timeout(secs(20));
    let (rate, db) = (
        limiter(&store, "9/day and 2 in any 1h"),
        RedisBulkhead::new(&store, "db", 1).unwrap(),
    );
    assert_eq!(
        join_all(["a", "b", "c"].map(|key| granted(&rate, key, 3))).await,
        [2; 3]
    );
    drop(join_all([1, 2].map(|key| db.for_key(key.into()).try_acquire(1))).await);
    store.flush().await.unwrap();
    assert_eq!(
        rate.snapshot().store_failures() + db.snapshot().store_failures(),
        0
    );
    assert_eq!(*store.status().borrow(), StoreStatus::Up);
    // A server that does not know `CLIENT SETINFO` counts an error, and one that does logs a denial.
    assert_eq!(server.run::<Vec<redis::Value>>("ACL LOG"), []);
    let errors = server.run::<String>("INFO errorstats");
    assert!(!errors.contains("errorstat_ERR"), "{errors}");
}

#[tokio::test]
async fn a_forbidden_command_is_one_steady_status_that_names_it() {
    let server = Server::with(free_port(), "user app on >pw ~* +@all -time", &[]).await;
    let store = RedisStore::new(&format!("redis://app:pw@127.0.0.1:{}", server.port))
        .unwrap()
        .timeout(secs(20));
    let (rate, cause) = (limiter(&store, "9/s"), until_down(&store).await);
    assert!(cause.contains("TIME"), "{cause}");
    let status = store.status();
    for _ in 0..50 {
        _ = rate.try_acquire(1).await;
        sleep(ms(20)).await;
    }
    assert!(!status.has_changed().unwrap());
}

#[tokio::test]
async fn a_key_of_the_wrong_type_concerns_only_itself() {
    let server = Server::start().await;
    let store = server.store().on_failure(OnFailure::Refuse);
    let db = RedisBulkhead::new(&store, "db", 1).unwrap();
    server.run::<()>("SET weir:v1:bulkhead:db:- junk");
    let (broken, other) = tokio::join!(db.try_acquire(1), db.for_key(1.into()).try_acquire(1));
    assert_eq!(broken.unwrap_err().reason(), Reason::StoreDown);
    assert!(other.is_ok() && *store.status().borrow() == StoreStatus::Up);
}

#[tokio::test]
async fn a_sentinel_url_gives_its_password_and_database_to_the_primary() {
    let primary = Server::with(free_port(), "requirepass pw", &[]).await;
    let settings = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
    let sentinel = Server::with(free_port(), &settings, &["--sentinel"]).await;
    until_up(
        &RedisStore::sentinel(
            [format!("redis://:pw@127.0.0.1:{}/2", sentinel.port)],
            "main",
        )
        .unwrap(),
    )
    .await;
}

#[test]
fn an_idle_runtime_cuts_nobody_off_and_a_last_settlement_survives_its_end() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    let (idle, server) = (runtime(), runtime().block_on(Server::start()));
    let store = server.store();
    let rate = limiter(&store, "1000/day");
    idle.block_on(rate.try_acquire(1)).unwrap();
    runtime().block_on(async {
        let _held = RedisBulkhead::new(&store, "db", 1)
            .unwrap()
            .try_acquire(1)
            .await
            .unwrap();
        rate.settle(1, 500);
        store.flush().await.unwrap();
        assert_eq!(server.keys(), ["weir:v1:rate:api:-"]);
    });
    assert_eq!(
        runtime().block_on(limiter(&server.store(), "1000/day").available()),
        Ok(500)
    );
}

#[tokio::test]
async fn an_outage_grants_a_share_of_what_is_known_to_be_left_and_is_charged_afterwards() {
    let (server, proxy, store) = behind_proxy(1000).await;
    let rate = limiter(&store.clone().replicas(2), "3000/month");
    assert_eq!(
        [
            granted(&rate, "spent", 3000).await,
            granted(&rate, "known", 2900).await
        ],
        [3000, 2900]
    );
    let outage = async |fault| {
        proxy.set(fault);
        let grants = join_all(["spent", "known", "new"].map(|key| granted(&rate, key, 200))).await;
        proxy.set(Fault::None);
        until_up(&store).await;
        store.flush().await.unwrap();
        grants
            .into_iter()
            .map(|count| count as u64)
            .collect::<Vec<_>>()
    };
    assert_eq!(outage(Fault::Hang).await, [0, 50, 15]);
    // Redis may have told the replica the true balances in between. It gets half of those at most.
    let again = outage(Fault::Cut).await;
    assert!(again[0] == 0 && again[1] <= 25, "{again:?}");
    let other = limiter(&server.store(), "3000/month");
    let left = ["spent", "known", "new"].map(|key| other.for_key(Key::new(key)).available());
    assert_eq!(
        join_all(left).await,
        [Ok(0), Ok(50 - again[1]), Ok(2985 - again[2])]
    );
}

#[tokio::test]
async fn a_refund_during_an_outage_reaches_redis_in_full() {
    for quota in ["1000/month", "1000 in any 1h"] {
        let (_server, proxy, store) = behind_proxy(20_000).await;
        let rate = limiter(&store.clone().replicas(10), quota);
        rate.try_acquire(500).await.unwrap();
        proxy.set(Fault::Cut);
        rate.try_acquire(20).await.unwrap();
        // This is far more than the replica's share has room for.
        rate.settle(500, 100);
        rate.settle(20, 5);
        proxy.set(Fault::None);
        until_up(&store).await;
        assert_eq!(
            (rate.available().await, rate.snapshot().store_failures()),
            (Ok(895), 1),
            "{quota}"
        );
    }
}

#[tokio::test]
async fn waiters_keep_their_order_through_an_outage_and_return_to_redis() {
    let (_server, proxy, store) = behind_proxy(1000).await;
    let (store, order) = (store.replicas(1000), std::sync::Mutex::new(Vec::new()));
    let (rate, db) = (
        limiter(&store, "20/s burst 1"),
        RedisBulkhead::new(&store, "db", 2).unwrap(),
    );
    let _running = (rate.try_acquire(1).await, db.try_acquire(1).await);
    proxy.set(Fault::Cut);
    let waiters = join_all((0..8).map(async |n| {
        sleep(ms(100 + 20 * n)).await;
        let (tokens, slot) = tokio::join!(rate.acquire(1, FOREVER), async {
            db.acquire(1, FOREVER).await.map(drop)
        });
        order
            .lock()
            .unwrap()
            .push(tokens.and(slot).map(|()| n).unwrap());
    }));
    let recovery = async {
        sleep(ms(600)).await;
        proxy.set(Fault::None);
    };
    // At this replica's share, the tokens would take 400 s.
    timeout(secs(30), async { tokio::join!(waiters, recovery) })
        .await
        .unwrap();
    assert!(order.into_inner().unwrap().is_sorted());
}

#[tokio::test]
async fn a_waiter_that_is_dropped_during_its_booking_gives_its_token_back() {
    let (server, proxy, store) = behind_proxy(20_000).await;
    let rate = limiter(&store, "1/h");
    assert_eq!(granted(&rate, "k", 2).await, 1);
    proxy.set(Fault::Delay(ms(300)));
    assert!(
        timeout(ms(100), rate.for_key(Key::new("k")).acquire(1, FOREVER))
            .await
            .is_err()
    );
    store.flush().await.unwrap();
    let refusal = limiter(&server.store(), "1/h")
        .for_key(Key::new("k"))
        .try_acquire(1)
        .await
        .unwrap_err();
    assert!(refusal.retry_after() <= Some(secs(3600)));
}

#[tokio::test]
async fn any_count_that_a_person_might_sell_is_shared() {
    let server = Server::start().await;
    let [a, b] = [(); 2].map(|()| limiter(&server.store(), "1/s"));
    for text in [
        "4999/month",
        "1000003/day",
        "999999999989/month",
        "7/year",
        "86401/week",
    ] {
        let (key, plan): (_, Quota) = (Key::new(text), text.parse().unwrap());
        a.for_key(key)
            .with_plan(plan)
            .try_acquire(plan.max_cost())
            .await
            .unwrap();
        let refusal = b
            .for_key(key)
            .with_plan(plan)
            .try_acquire(plan.max_cost())
            .await
            .unwrap_err();
        let (wait, period) = (refusal.retry_after().unwrap(), plan.period().unwrap());
        assert!(
            (period - secs(10)..period.mul_f64(1.000_001)).contains(&wait),
            "{text}: {wait:?}"
        );
    }
    assert_eq!(a.snapshot().store_failures(), 0);
}

#[tokio::test]
async fn a_reset_reaches_another_replica_within_a_second() {
    let server = Server::start().await;
    let [a, b] = [(); 2].map(|()| limiter(&server.store(), "5/day"));
    assert_eq!(granted(&b, "k", 9).await, 5);
    let refused = Instant::now();
    a.for_key(Key::new("k")).reset().await.unwrap();
    tokio::time::sleep_until(refused + secs(1)).await;
    assert_eq!(granted(&b, "k", 9).await, 5);
}

#[tokio::test]
async fn a_grant_that_goes_back_after_its_tokens_were_earned_again_mints_nothing() {
    let server = Server::start().await;
    let check = async |key, quota| {
        let rate = limiter(&server.store(), quota);
        let scope = rate.for_key(Key::new(key));
        let unused = server.unanswered(scope.try_acquire(2));
        // This is answered after the grant.
        scope.available().await.unwrap();
        sleep(ms(2050)).await;
        let emptied = Instant::now();
        scope.try_acquire(2).await.unwrap();
        drop(unused);
        assert!(
            scope.available().await.unwrap() <= emptied.elapsed().as_secs() * 2,
            "{quota}"
        );
    };
    tokio::join!(check("a", "1/s burst 2"), check("b", "2 in any 2s"));
}

#[tokio::test]
async fn a_booking_that_a_later_one_depends_on_stays_spent() {
    let server = Server::start().await;
    let store = server.store();
    let [a, b] = [(); 2].map(|()| limiter(&store, "1/h"));
    let hours_to_wait = async || {
        let refusal = limiter(&store, "1/h").try_acquire(1).await.unwrap_err();
        refusal.retry_after().unwrap().as_secs().div_ceil(3600)
    };
    a.try_acquire(1).await.unwrap();
    let mut waiters = Vec::new();
    for (replica, hours) in [(&a, 2), (&b, 3)] {
        let mut waiter = Box::pin(replica.acquire(1, FOREVER));
        eventually("it has booked", async || {
            poll_once(&mut waiter).is_pending() && hours_to_wait().await == hours
        })
        .await;
        waiters.push(waiter);
    }
    drop(waiters.remove(0));
    store.flush().await.unwrap();
    assert_eq!(hours_to_wait().await, 3);
}

#[tokio::test]
async fn a_call_with_a_settlement_is_remembered_through_a_long_outage() {
    let server = Server::start().await;
    let store = server.store();
    limiter(&store, "100/day").settle(0, 5);
    store.flush().await.unwrap();
    let records: Vec<String> = server.run("KEYS weir:v1:call:*");
    assert!(server.run::<u64>(&format!("TTL {}", records[0])) > 500);
}

#[tokio::test]
async fn a_resent_request_for_the_last_slot_gets_it() {
    let (_server, proxy, store) = behind_proxy(20_000).await;
    let db = RedisBulkhead::new(&store, "db", 1).unwrap();
    assert_eq!(db.in_flight().await, Ok(0));
    proxy.set(Fault::LoseOneAnswer);
    let _lease = db.try_acquire(1).await.unwrap();
    assert_eq!(
        (db.in_flight().await, db.snapshot().store_failures()),
        (Ok(1), 0)
    );
}

#[tokio::test]
async fn a_booking_that_is_long_past_is_not_passed_on() {
    let server = Server::start().await;
    let [rate, other] = [(); 2].map(|()| limiter(&server.store(), "2/s burst 1"));
    let (mut first, second) = loop {
        while rate.try_acquire(1).await.is_ok() {}
        let waiters = (
            queued(rate.acquire(1, FOREVER)),
            queued(rate.acquire(1, FOREVER)),
        );
        if rate.snapshot().queued() == 2 {
            break waiters;
        }
    };
    // This is answered after the first waiter's booking.
    rate.available().await.unwrap();
    _ = poll_once(&mut first);
    drop(first);

    sleep(ms(1600)).await;
    let emptied = Instant::now();
    other.try_acquire(1).await.unwrap();
    second.await.unwrap();
    assert!(emptied.elapsed() >= ms(490));
}
