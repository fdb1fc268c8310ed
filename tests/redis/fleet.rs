//! Several processes on one limit. Each is this program again, running only the test that made it.

use std::process::Stdio;
use std::time::{Duration, Instant, UNIX_EPOCH};

use futures::future::join_all;
use redis::TypedCommands;
use tokio::process::{Child, Command};
use tokio::time::sleep;
use tower_weir::{OnFailure, Quota, RedisBulkhead, RedisRateLimiter, RedisStore};

use crate::server::*;
use crate::support::*;

const URL: &str = "WEIR_TEST_REPLICA_OF";

fn spawn_replica(test: &str, server: &Server) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", &format!("fleet::{test}"), "--nocapture"])
        .env(URL, server.url());
    command
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// The store, in a process that was spawned as a replica.
fn as_replica() -> Option<RedisStore> {
    Some(
        RedisStore::new(&std::env::var(URL).ok()?)
            .unwrap()
            .timeout(secs(20))
            .on_failure(OnFailure::Refuse),
    )
}

/// What three replicas printed after "result", as numbers.
async fn results_of_three(test: &str, server: &Server) -> Vec<Vec<f64>> {
    let outputs = join_all((0..3).map(|_| spawn_replica(test, server).wait_with_output())).await;
    let numbers = outputs.into_iter().flatten().map(|output| {
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{text}");
        let line = text
            .split("result ")
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap();
        line.split(' ')
            .map(|number| number.parse().unwrap())
            .collect()
    });
    numbers.collect()
}

#[tokio::test]
async fn three_processes_get_the_quota_between_them() {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    // It takes a minute to fill, so no token overflows while a process is held up.
    let quota = Quota::per_second(100).burst(6000);
    if let Some(store) = as_replica() {
        let rate = RedisRateLimiter::new(&store, "api", quota).unwrap();
        let (start, mut passed, mut last_refused) = (now(), 0, 0.0);
        // It ends on a refusal, so that the bucket is known to be empty.
        while last_refused < start + 4.0 {
            let asked = now();
            if rate.try_acquire(1).await.is_ok() {
                passed += 1;
            } else {
                last_refused = asked;
                sleep(ms(1)).await;
            }
        }
        return println!("result {passed} {last_refused} {}", now());
    }
    let server = Server::start().await;
    let (rate, asked) = (
        RedisRateLimiter::new(&server.store(), "api", quota).unwrap(),
        now(),
    );
    rate.try_acquire(6000).await.unwrap();
    let emptied = now();
    let results = results_of_three("three_processes_get_the_quota_between_them", &server).await;
    let column = |i: usize| results.iter().map(move |result| result[i]);
    let earned = |from, to| 100.0 * (column(to).fold(0.0, f64::max) - from);
    // Redis decides somewhere between a question and its answer, which gives two spans.
    let (passed, least, most) = (column(0).sum::<f64>(), earned(emptied, 1), earned(asked, 2));
    assert!(
        (least - 1.0..=most).contains(&passed),
        "{passed} of {least} to {most}"
    );
}

/// Keeps eight callers busy. Redis counts what runs, apart from the bulkhead. Returns the peak.
async fn churn(db: &RedisBulkhead, url: &str, span: Duration) -> u64 {
    let connection = redis::Client::open(url).unwrap();
    let config = redis::AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_connection_timeout(None);
    let (connection, start) = (
        connection
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .unwrap(),
        Instant::now(),
    );
    let count = async |by: i64| {
        redis::cmd("INCRBY")
            .arg("running")
            .arg(by)
            .query_async::<u64>(&mut connection.clone())
            .await
            .unwrap()
    };
    let callers = join_all((0..8).map(async |caller| {
        let (cost, mut peak) = (caller % 3 + 1, 0);
        while start.elapsed() < span {
            let _lease = db.acquire(cost as u64, secs(20)).await.unwrap();
            peak = count(cost).await.max(peak);
            sleep(ms(20)).await;
            count(-cost).await;
        }
        peak
    }));
    callers.await.into_iter().max().unwrap()
}

#[tokio::test]
async fn three_processes_never_pass_a_shared_bulkhead() {
    if let Some(store) = as_replica() {
        let (db, url) = (
            RedisBulkhead::new(&store, "db", 20).unwrap(),
            std::env::var(URL).unwrap(),
        );
        let mut redis = redis::Client::open(&*url).unwrap();
        let mut peak = 0;
        // No process can fill it alone, so each goes on until the fleet has done that a few times.
        for _ in 0..60 {
            let highest = churn(&db, &url, secs(1)).await;
            peak = highest.max(peak);
            if redis.incr("fillings", u8::from(highest >= 20)).unwrap() >= 6 {
                break;
            }
        }
        return println!("result {peak}");
    }
    let results = results_of_three(
        "three_processes_never_pass_a_shared_bulkhead",
        &Server::start().await,
    )
    .await;
    assert_eq!(
        results.iter().map(|result| result[0]).fold(0.0, f64::max),
        20.0
    );
}

#[tokio::test]
async fn a_killed_process_gives_its_slots_back_within_the_lease_time() {
    let lease = ms(1500);
    if let Some(store) = as_replica() {
        let _held = RedisBulkhead::new(&store.lease(lease), "db", 20)
            .unwrap()
            .try_acquire(3)
            .await
            .unwrap();
        return sleep(secs(60)).await;
    }
    let server = Server::start().await;
    let db = RedisBulkhead::new(&server.store().lease(secs(600)), "db", 20).unwrap();
    let mut doomed = spawn_replica(
        "a_killed_process_gives_its_slots_back_within_the_lease_time",
        &server,
    );
    eventually("it holds its slots", async || db.in_flight().await == Ok(3)).await;
    let _busy = db.try_acquire(1).await.unwrap();
    doomed.kill().await.unwrap();
    churn(&db, &server.url(), lease + ms(100)).await;
    assert!(db.try_acquire(19).await.is_ok());
}

#[tokio::test]
async fn two_replicas_of_the_example_share_a_quota() {
    let server = Server::start().await;
    let args = [
        "--redis",
        &server.url(),
        "--quota",
        "6/hour",
        "--timeout",
        "20s",
    ];
    let mut replicas = [
        Example::serve("fleet", &args).await,
        Example::serve("fleet", &args).await,
    ];
    for replica in &mut replicas {
        replica.logged("Up").await;
    }
    let mut passed = 0;
    for replica in replicas.iter().cycle().take(12) {
        passed += passing(&client(), 1, |_| replica.get("/search")).await;
    }
    assert_eq!(passed, 6);
}

#[cfg(feature = "config")]
#[tokio::test]
async fn a_limits_file_shares_and_reloads_its_limits() {
    use tower::Layer;
    let server = Server::start().await;
    let file = |quota: &str, limit: u64, timeout: &str| {
        let redis = format!(
            "[redis]\nurl = '{}'\ntimeout = '{timeout}'\non_failure = 'Refuse'\nprefix = 'shop'",
            server.url()
        );
        format!("{redis}\n[rate.api]\nquota = '{quota}'\nshared = true\n[bulkhead.db]\nlimit = {limit}\nshared = true").parse().unwrap()
    };
    let replicas = [(); 2].map(|()| tower_weir::Limits::new(file("9/h", 1, "20s")));
    let services = replicas
        .each_ref()
        .map(|limits| (limits.rate("api").unwrap(), limits.bulkhead("db").unwrap()).layer(hello()));
    let _unread = send(&services[0], get("/")).await;
    assert_eq!(status(&services[1], get("/")).await, 503);
    assert!(
        server.keys().iter().all(|key| key.starts_with("shop:")) && replicas[0].store().is_some()
    );

    replicas[1].reload(file("3/h", 9, "20s")).unwrap();
    assert_eq!(passing(&services[1], 9, |_| get("/")).await, 3);
    assert!(
        replicas[1]
            .reload(file("3/h", 9, "10s"))
            .unwrap_err()
            .to_string()
            .contains("restart")
    );
}
