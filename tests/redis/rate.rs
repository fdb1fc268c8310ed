use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_weir::{
    BulkheadLayer, Key, Quota, RateLayer, RateLimiter, Reason, RedisBulkhead, RedisRateLimiter,
};

use crate::server::*;
use crate::support::*;

fn limiter(server: &Server, quota: &str) -> RedisRateLimiter {
    RedisRateLimiter::new(&server.store(), "api", quota.parse().unwrap()).unwrap()
}

/// Lets time pass for a bucket, by moving back the timestamp that starts its value.
fn age(server: &Server, by: Duration) {
    for key in server.keys() {
        let value: Vec<u8> = server.run(&format!("GET {key}"));
        let time = f64::from_le_bytes(value[..8].try_into().unwrap()) - by.as_micros() as f64;
        server.query::<()>(&[b"SETRANGE", key.as_bytes(), b"0", &time.to_le_bytes()]);
    }
}

#[tokio::test]
async fn the_script_agrees_with_the_local_bucket() {
    // Tokens take whole minutes, so the real time that the test takes changes no decision.
    let plans = [
        "10/h",
        "60/h burst 4",
        "30/h burst 25",
        "20/h burst 6 and 48/day burst 12",
        "96/day burst 9 and 12/h",
    ];
    let server = Server::start().await;
    let store = server.store();
    for seed in sample(3, 0..8) {
        let clock = || {
            tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .start_paused(true)
                .build()
                .unwrap()
        };
        let (mut rng, start) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut steps: Vec<_> = (0..250)
            .map(|_| {
                (
                    rng.u8(..10),
                    rng.u64(1..8),
                    plans[rng.usize(..5)].parse::<Quota>().unwrap(),
                )
            })
            .collect();
        // A new plan starts with a cost that fits. One that never can is refused without asking
        // Redis, so there, unlike here, it would not move the key to that plan.
        steps
            .iter_mut()
            .filter(|step| step.0 == 0)
            .for_each(|step| step.1 = 1);
        let (script, key) = (steps.clone(), Key::new(seed.to_string()));

        let expected = tokio::task::spawn_blocking(move || {
            clock().block_on(async {
                let (local, mut plan, mut seen) = (
                    RateLimiter::new(Quota::per_hour(1)),
                    script[0].2,
                    Vec::new(),
                );
                for (step, n, other) in script {
                    plan = if step == 0 { other } else { plan };
                    let local = local.for_key(key).with_plan(plan);
                    match step {
                        1 | 2 => tokio::time::advance(secs(n * 180)).await,
                        3 => local.settle(3, n),
                        _ => seen.push((
                            local.try_acquire(n).map_err(|e| e.retry_after()),
                            local.available(),
                        )),
                    }
                }
                seen
            })
        });
        let (mut expected, mut plan) = (expected.await.unwrap().into_iter(), steps[0].2);
        for (step, n, other) in steps {
            plan = if step == 0 { other } else { plan };
            // A new handle each time, so that the script decides, and not a remembered refusal.
            let shared = RedisRateLimiter::new(&store, "api", Quota::per_hour(1)).unwrap();
            let shared = shared.for_key(key).with_plan(plan);
            match step {
                1 | 2 => age(&server, secs(n * 180)),
                3 => {
                    shared.settle(3, n);
                    shared.available().await.unwrap();
                }
                _ => {
                    let (result, available) = expected.next().unwrap();
                    match (
                        shared.try_acquire(n).await.map_err(|e| e.retry_after()),
                        result,
                    ) {
                        (Err(Some(theirs)), Err(Some(ours))) => {
                            assert!(theirs.abs_diff(ours) <= start.elapsed() * 40, "seed {seed}")
                        }
                        (theirs, ours) => assert_eq!(theirs, ours, "seed {seed}"),
                    }
                    assert_eq!(shared.available().await, Ok(available), "seed {seed}");
                }
            }
        }
        server.run::<()>("FLUSHALL");
    }
}

#[tokio::test]
async fn a_key_lasts_until_its_bucket_is_full_and_then_expires() {
    let server = Server::start().await;
    let (rate, start) = (limiter(&server, "1/s burst 600"), Instant::now());
    rate.try_acquire(600).await.unwrap();
    assert!((590_000..=600_002).contains(&server.run::<i64>("PTTL weir:v1:rate:api:-")));
    age(&server, secs(10));
    assert!((10..=10 + start.elapsed().as_secs() + 1).contains(&rate.available().await.unwrap()));

    server.run::<()>("FLUSHALL");
    limiter(&server, "10/s").try_acquire(2).await.unwrap();
    eventually("it expires", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_backward_step_of_the_servers_clock_mints_nothing_and_stops_nothing() {
    let server = Server::start().await;
    limiter(&server, "10/h").try_acquire(10).await.unwrap();
    let future = (std::time::UNIX_EPOCH.elapsed().unwrap() + secs(7200)).as_micros() as f64;
    server.query::<()>(&[
        b"SETRANGE",
        b"weir:v1:rate:api:-",
        b"0",
        &future.to_le_bytes(),
    ]);
    assert!(limiter(&server, "10/h").try_acquire(1).await.is_err());
    age(&server, secs(360));
    assert_eq!(limiter(&server, "10/h").available().await, Ok(1));
}

/// A release must find what the one before it stored.
#[tokio::test]
async fn version_1_of_the_layout_is_read_and_written() {
    let server = Server::start().await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as f64;
    let stored = [now, 0.0, 7.0 * 360e6, 3600e6, 360e6, 1.0, 10.0]
        .map(f64::to_le_bytes)
        .concat();
    let rate = limiter(&server, "10/h");
    for (text, digest) in [
        ("user-42", "951078f2741cf4119458779ecce19902"),
        (
            "a key that is longer than sixteen bytes",
            "6ab06f45b4ad6189212b90037d112ab2",
        ),
    ] {
        let key = format!("weir:v1:rate:api:{digest}");
        server.query::<()>(&[b"SET", key.as_bytes(), &stored]);
        rate.for_key(Key::new(text)).try_acquire(1).await.unwrap();
        assert_eq!(
            rate.for_key(Key::new(text)).available().await,
            Ok(2),
            "{:?}",
            server.keys()
        );
        assert_eq!(
            server.run::<Vec<u8>>(&format!("GET {key}"))[24..],
            stored[24..]
        );
    }

    let expiry = (now / 1000.0) as u64 + 60_000;
    server.run::<()>(&format!(
        "ZADD weir:v1:bulkhead:db:- -5 held {expiry} 1-1:3 1 1-2:2"
    ));
    assert_eq!(
        RedisBulkhead::new(&server.store(), "db", 9)
            .unwrap()
            .in_flight()
            .await,
        Ok(3)
    );
}

#[tokio::test]
async fn names_prefixes_and_keys_never_collide_and_keys_are_not_in_the_clear() {
    let (server, key) = (Server::start().await, Key::new("alice"));
    for (prefix, name) in [
        ("weir", "a"),
        ("weir", "b"),
        ("weir", "a:b"),
        ("weir", "a%3Ab"),
        ("{x}", "{a}"),
    ] {
        let rate = RedisRateLimiter::new(
            &server.store().prefix(prefix),
            name,
            Quota::per_hour(if name == "a" { 60 } else { 1 }),
        )
        .unwrap();
        rate.for_key(key).try_acquire(1).await.unwrap();
    }
    let keys = server.keys();
    assert!(
        keys.len() == 5
            && keys
                .iter()
                .all(|key| !key.contains(['{', '}']) && !key.contains("alice"))
    );
    let first = keys
        .iter()
        .find(|key| key.starts_with("weir:v1:rate:a:"))
        .unwrap();
    assert!(server.run::<i64>(&format!("PTTL {first}")) <= 60_002);
}

#[tokio::test]
async fn replicas_with_different_quotas_share_one_balance() {
    let server = Server::start().await;
    let replicas = [
        limiter(&server, "10/h"),
        limiter(&server, "1000/day burst 20 and 50/min"),
    ];
    let mut passed = 0;
    for replica in replicas.iter().cycle().take(40) {
        passed += u32::from(replica.try_acquire(1).await.is_ok());
    }
    assert_eq!(passed, 10);
}

#[tokio::test]
async fn what_redis_cannot_hold_is_an_error() {
    let store = tower_weir::RedisStore::new(&format!("redis://127.0.0.1:{}", free_port())).unwrap();
    for (name, quota, cause) in [
        ("", "1/s", "name"),
        ("a", "0/s burst 1", "never refills"),
        ("a", "9000000000000000/day", "exactly"),
    ] {
        assert!(
            RedisRateLimiter::new(&store, name, quota.parse().unwrap())
                .unwrap_err()
                .to_string()
                .contains(cause)
        );
    }
    for quota in [
        "1/month",
        "1000000000/s",
        "1000000000/day",
        "0/s",
        "unlimited",
    ] {
        assert!(RedisRateLimiter::new(&store, "a", quota.parse().unwrap()).is_ok());
    }
    assert!(RedisBulkhead::new(&store, "a", 1 << 32).is_err());
}

#[tokio::test]
async fn concurrent_checks_share_round_trips_and_a_refused_client_causes_none() {
    let server = Server::start().await;
    let rate = limiter(&server, "100/day");
    let results = join_all((0..200).map(|_| rate.try_acquire(1))).await;
    assert_eq!(results.iter().flatten().count(), 100);
    // The store's thread may start to send while the checks are still being made.
    let calls = server.script_calls();
    assert!(calls <= 50, "{calls} calls for 200 checks");
    for cost in (1..=2).cycle().take(1000) {
        let wait = rate
            .try_acquire(cost)
            .await
            .unwrap_err()
            .retry_after()
            .unwrap();
        assert!((secs(864 * cost - 60)..=secs(864 * cost)).contains(&wait));
    }
    assert!(
        server.script_calls() <= calls + 2,
        "a refusal is repeated for almost a second"
    );

    rate.settle(1, 0);
    rate.try_acquire(1).await.unwrap();
    let user = rate.for_key(Key::new("k"));
    assert!(user.try_acquire(100).await.is_ok() && user.try_acquire(1).await.is_err());
    user.reset().await.unwrap();
    user.try_acquire(100).await.unwrap();
}

#[tokio::test]
async fn a_layer_sends_headers_and_settles() {
    let server = Server::start().await;
    let layer = RateLayer::from(limiter(&server, "2/h and 1000/day"))
        .key(|req| req.uri.query().map(Key::new));
    let service = layer
        .rate_limit_headers()
        .settle(|res| res.status.is_success().then_some(0))
        .layer(echo_status());
    for (uri, status, left) in [
        ("/200?a", 200, 1),
        ("/401?a", 401, 1),
        ("/401?a", 401, 0),
        ("/401?a", 429, 0),
        ("/401?a", 429, 0),
        ("/401?b", 401, 1),
    ] {
        let response = send(&service, get(uri)).await;
        assert_eq!(
            (
                response.status().as_u16(),
                response.headers().get_all("ratelimit").iter().count()
            ),
            (status, 2)
        );
        assert!(
            header(&response, "ratelimit")
                .unwrap()
                .starts_with(&format!(r#""api";a={left};w="#)),
            "{response:?}"
        );
    }
}

#[tokio::test]
async fn waiters_of_two_replicas_are_paced_together_and_hopeless_ones_do_not_wait() {
    let server = Server::start().await;
    let (replicas, start) = (
        [(); 2].map(|()| limiter(&server, "100/s burst 1")),
        Instant::now(),
    );
    let results = join_all((0..41).map(|i| replicas[i % 2].acquire(1, secs(30)))).await;
    assert!(results.iter().all(Result::is_ok) && start.elapsed() >= ms(400));

    let slow = RedisRateLimiter::new(&server.store(), "slow", Quota::per_minute(1)).unwrap();
    slow.try_acquire(1).await.unwrap();
    let _first = tokio::spawn({
        let slow = slow.clone();
        async move { slow.acquire(1, secs(90)).await }
    });
    eventually("it waits", async || slow.snapshot().queued() == 1).await;
    let second = timeout(secs(20), slow.acquire(1, secs(90)))
        .await
        .expect("it waited in vain");
    assert_eq!(second.unwrap_err().reason(), Reason::RateLimited);
}

#[tokio::test]
async fn waiters_that_leave_give_their_tokens_back() {
    let server = Server::start().await;
    let rate = limiter(&server, "1/h");
    rate.try_acquire(1).await.unwrap();
    assert!(
        timeout(ms(300), join_all((0..5).map(|_| rate.acquire(1, FOREVER))))
            .await
            .is_err()
    );
    // Another replica has no refusal to repeat, so Redis itself answers.
    let wait = async || {
        limiter(&server, "1/h")
            .try_acquire(1)
            .await
            .unwrap_err()
            .retry_after()
    };
    eventually("the tokens are back", async || {
        wait().await <= Some(secs(3600))
    })
    .await;
    assert_eq!(rate.snapshot().queued(), 0);
}

#[tokio::test]
async fn the_queue_of_a_layer_is_bounded() {
    let server = Server::start().await;
    let layer = RateLayer::from(limiter(&server, "2/s burst 1"))
        .wait(FOREVER)
        .max_queue(2);
    assert_eq!(passing(&layer.layer(hello()), 10, |_| get("/")).await, 3);
}

#[tokio::test]
async fn shadow_mode_delays_nothing_and_counts_local_refusals_too() {
    let server = Server::start().await;
    let layer = RateLayer::from(limiter(&server, "10/hour")).shadow(true);
    for _ in 0..100 {
        assert_eq!(at_once(status(&layer.layer(hello()), get("/"))), 200);
        sleep(ms(1)).await;
    }
    eventually("all are counted", async || {
        (layer.snapshot().admitted(), layer.snapshot().would_refuse()) == (10, 90)
    })
    .await;
}

#[tokio::test]
async fn pairs_with_redis_match_the_table() {
    let server = Server::start().await;
    let store = server.store();
    let rate = |on: pairs::Pair, quota| {
        let horizon = ms(if on.has("prefetch") { 50 } else { 0 });
        RedisRateLimiter::new(&store, &on.name(), quota)?
            .prefetch(horizon)
            .map(RateLayer::from)
    };
    let bulkhead =
        |on: pairs::Pair| BulkheadLayer::from(RedisBulkhead::new(&store, &on.name(), 2).unwrap());
    until_up(&store).await;
    pairs::check(pairs::Pair::needs_redis, rate, bulkhead).await;
}

#[tokio::test]
async fn impatient_callers_do_not_waste_the_rate() {
    let server = Server::start().await;
    // A busy machine wastes tokens in some rounds. Bookings that are lost waste them in every one.
    let mut rounds = Vec::new();
    while rounds.last().is_none_or(|&served| served < 350) {
        assert!(rounds.len() < 6, "of about 450, it served {rounds:?}");
        server.run::<()>("FLUSHALL");
        let (rate, start) = (
            limiter(&server, "100/s burst 5"),
            tokio::time::Instant::now(),
        );
        let callers = (0..800).map(|n| {
            let rate = rate.clone();
            tokio::spawn(async move {
                tokio::time::sleep_until(start + ms(5 * n)).await;
                timeout(ms(500), rate.acquire(1, secs(5))).await == Ok(Ok(()))
            })
        });
        rounds.push(
            join_all(callers)
                .await
                .into_iter()
                .flatten()
                .filter(|&served| served)
                .count(),
        );
    }
}

#[tokio::test]
async fn a_new_quota_times_the_waiters_afresh() {
    let server = Server::start().await;
    let rate = limiter(&server, "1/h");
    rate.try_acquire(1).await.unwrap();
    let raise = async {
        eventually("one has booked", async || server.script_calls() >= 3).await;
        sleep(ms(100)).await;
        rate.set_quota(Quota::per_second(100).burst(1)).unwrap();
    };
    let waiters = timeout(secs(20), join_all((0..3).map(|_| rate.acquire(1, FOREVER))));
    assert!(
        tokio::join!(waiters, raise)
            .0
            .unwrap()
            .iter()
            .all(Result::is_ok)
    );
}
