//! What a limit has after a restart.

use tokio::time::advance;
use tower_weir::{Quota, RateLayer, Reason};

use super::*;

const ADA: &[(&str, &str)] = &[("user", "ada")];

fn by_user(fields: &str) -> String {
    format!("rate.api = {{ match = 'all', key = 'header:user', {fields} }}")
}

#[tokio::test]
async fn every_kind_of_quota_survives_with_and_without_a_key() {
    for quota in [
        "9/day",
        "9 in any 1day",
        "9 per calendar year",
        "20/day and 9 in any 1day",
    ] {
        let (host, file) = (Host::new(), by_user(&format!("quota = '{quota}'")));
        let server = host.start(&file);
        assert_eq!(
            (server.serve(4, ADA).await, server.serve(2, &[]).await),
            (4, 2)
        );
        drop(server);
        // A run that sees nothing of the client passes its count on.
        drop(host.start(&file));
        let server = host.start(&file);
        assert_eq!(
            (server.serve(20, ADA).await, server.serve(20, &[]).await),
            (5, 7),
            "{quota}"
        );
        assert_eq!(server.serve(20, &[("user", "bob")]).await, 9);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lock_out_and_the_failures_before_it_survive_until_the_file_drops_lock() {
    let host = Host::new();
    let file = by_user("quota = '3 in any 1min', count = 401, lock = '1h'");
    let fail = async |server: &Server, times| {
        for _ in 0..times {
            assert_eq!(status(&server.service, request("GET /401", ADA)).await, 401);
        }
    };
    fail(&host.start(&file), 2).await;
    let server = host.start(&file);
    fail(&server, 1).await;
    advance(secs(1200)).await;
    drop(server);

    let response = send(&host.start(&file).service, request("GET /200", ADA)).await;
    assert_eq!(refused_for(&response), Some(Reason::LockedOut));
    let wait: u64 = header(&response, "retry-after").unwrap().parse().unwrap();
    assert!((2370..=2401).contains(&wait), "{wait}");
    drop(response);
    assert_eq!(
        host.start(&by_user("quota = '3 in any 1min'"))
            .serve(9, ADA)
            .await,
        3
    );
}

#[test]
fn time_that_passes_while_the_process_is_down_counts() {
    let host = Host::new();
    take(
        &host.limiter("2/300ms and 2 in any 300ms and 9 in any 1day"),
        1,
        2,
    );
    std::thread::sleep(ms(350));
    let usage = host
        .limiter("2/300ms and 2 in any 300ms and 9 in any 1day")
        .for_key(Key::from(1))
        .usage();
    let remaining: Vec<_> = usage.iter().map(|usage| usage.remaining()).collect();
    assert_eq!(remaining, [2, 2, 7]);
}

#[tokio::test]
async fn a_limit_keeps_its_state_under_a_new_quota_but_not_under_a_new_name_or_key() {
    let old = by_user("quota = '9 in any 1day'");
    let rows = [
        (by_user("quota = '20 per calendar year'"), 16),
        (by_user("quota = '5 in any 2day', max_keys = 10"), 1),
        (
            by_user("quota = '1/day', overrides.ada = '7 in any 1day'"),
            3,
        ),
        (old.replace("header:user", "Header: USER"), 5),
        (old.replace("header:user", "header:org"), 9),
        (old.replace("rate.api", "rate.other"), 9),
    ];
    for (new, expected) in rows {
        let host = Host::new();
        host.start(&old).serve(4, ADA).await;
        let headers = [("user", "ada"), ("org", "ada")];
        assert_eq!(
            host.start(&new).serve(30, &headers).await,
            expected,
            "{new}"
        );
    }

    let host = Host::new();
    take(&host.limiter("9/day"), 1, 4);
    assert_eq!(left(&host.limiter("100/day"), 1), 5);
}

#[tokio::test]
async fn a_deploy_that_is_rolled_back_finds_its_counts() {
    let (host, file) = (Host::new(), by_user("quota = '9 per calendar year'"));
    host.start(&file).serve(4, ADA).await;
    host.start(&file.replace("rate.api", "rate.typo"))
        .serve(1, ADA)
        .await;
    assert_eq!(host.start(&file).serve(9, ADA).await, 5);
}

#[tokio::test]
async fn a_file_that_is_refused_changes_no_count() {
    let (host, good) = (Host::new(), by_user("quota = '9/day'"));
    host.start(&good).serve(8, ADA).await;
    let smaller = by_user("quota = '1/day', max_keys = 1");
    for bad in [
        smaller.replace("max_keys", "cost = 'app:none', max_keys"),
        smaller + "\nrate.z = { match.has = 'app:none', quota = '1/s' }",
    ] {
        Limits::new(host.config(&bad)).layer().unwrap_err();
        let running = host.start("");
        running.limits.reload(host.config(&bad)).unwrap_err();
    }
    let named = Limits::new(
        host.config("rate.api = { key = 'header:user', cost = 'app:none', quota = '1/day' }"),
    );
    named.rate("api").unwrap_err();
    drop(named);
    assert_eq!(host.start(&good).serve(9, ADA).await, 1);
}

#[tokio::test]
async fn a_new_override_applies_before_a_new_default_as_in_a_reload() {
    let host = Host::new();
    host.start(&by_user("quota = '20/day'")).serve(8, ADA).await;
    let new = by_user("quota = '2/day', overrides.ada = '20/day'");
    assert_eq!(host.start(&new).serve(30, ADA).await, 12);
}

#[test]
fn a_limit_by_name_keeps_its_counts_under_any_key_as_in_a_reload() {
    let host = Host::new();
    let file = |key| {
        host.config(&format!(
            "rate.api = {{ key = 'header:{key}', quota = '9/day' }}"
        ))
    };
    for (round, [at_start, after_reload]) in [["a", "a"], ["b", "a"], ["a", "b"], ["a", "a"]]
        .into_iter()
        .enumerate()
    {
        let limits = Limits::new(file(at_start));
        let rate = limits.limiter("api").unwrap();
        limits.reload(file(after_reload)).unwrap();
        assert_eq!(left(&rate, 1), 9 - round as u64);
        take(&rate, 1, 1);
    }
}

#[tokio::test]
async fn reloads_and_the_state_file_agree() {
    let (host, first) = (Host::new(), by_user("quota = '9/day'"));
    let named = "\nrate.named = { key = 'header:user', quota = '9/day' }";
    let server = host.start(&format!("{first}{named}"));
    take(&server.limits.limiter("named").unwrap(), 1, 2);
    server.serve(4, ADA).await;

    let failing = first.replace("header:user", "host")
        + named
        + "\nrate.z = { match = 'all', key = 'app:none', quota = '1/s' }";
    server.limits.reload(host.config(&failing)).unwrap_err();
    let error = server
        .limits
        .reload(format!("{first}{named}").parse().unwrap())
        .unwrap_err();
    assert!(
        error.to_string().contains("state: this cannot be changed"),
        "{error}"
    );
    let added = "\nrate.added = { match.has = 'header:new', quota = '3/day' }";
    let second = first + &named.replace("user", "org") + added;
    server.limits.reload(host.config(&second)).unwrap();
    server.serve(2, &[("new", "1")]).await;
    drop(server);

    let server = host.start(&second);
    assert_eq!(server.serve(9, ADA).await, 5);
    assert_eq!(server.serve(9, &[("new", "1")]).await, 1);
    assert_eq!(left(&server.limits.limiter("named").unwrap(), 1), 7);
}

#[tokio::test]
async fn a_drain_saves_and_so_does_waiting() {
    let host = Host::new();
    let rate = host.limiter("9/day");
    take(&rate, 1, 2);
    RateLayer::from(rate.clone()).drain().await;
    assert_eq!(left(&host.crashed().limiter("9/day"), 1), 7);
    drop(rate);

    let file = by_user("quota = '9/day'");
    let server = host.start(&file);
    server.serve(1, ADA).await;
    eventually("the charge is saved", async || {
        let crashed = host.crashed();
        // The copy may have been taken in the middle of a save.
        StateFile::open(crashed.path()).is_ok() && crashed.start(&file).serve(9, ADA).await == 8
    })
    .await;
    server.serve(3, ADA).await;
    server.limits.drain().await;
    assert_eq!(host.crashed().start(&file).serve(9, ADA).await, 5);
}

#[tokio::test]
async fn code_can_keep_limiters_in_the_file_of_a_limits_file() {
    let (host, file) = (Host::new(), by_user("quota = '9/day'"));
    for expected in [5, 3] {
        let server = host.start(&file);
        let state = server.limits.state_file().unwrap().unwrap();
        let emails = state.limiter("api", Quota::per_day(7)).unwrap();
        take(&emails, 1, 2);
        assert_eq!(
            left(&state.limiter("api", Quota::per_day(7)).unwrap(), 1),
            expected
        );
        assert_eq!(server.serve(1, &[]).await, 1);
    }
}

#[tokio::test]
async fn more_keys_than_the_default_survive_and_a_smaller_table_is_kept_to() {
    let host = Host::new();
    let rate = host.limiter("9/day");
    rate.set_max_keys(200_000);
    (0..110_000).for_each(|key| take(&rate, key, 1));
    drop(rate);
    let copy = host.crashed();

    let rate = host.limiter("9/day");
    rate.set_max_keys(200_000);
    assert!((0..110_000).all(|key| left(&rate, key) == 8));

    let rate = copy.limiter("9/day");
    (110_000..112_000).for_each(|key| take(&rate, key, 1));
    let keys = rate.snapshot().keys();
    assert!((90_000..=100_000).contains(&keys), "{keys}");
}

/// One limiter is restarted, and its twin is not.
#[tokio::test(start_paused = true)]
async fn a_restart_at_any_point_of_a_history_changes_nothing() {
    let quotas = [
        "50/1000day",
        "40 in any 3day",
        "60 in any 9day and 45/2000day",
        "30 in any 1day",
    ];
    let quotas: [Quota; 4] = quotas.map(|text| text.parse().unwrap());
    for seed in sample(2, 0..8) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let host = Host::new();
        let twin = RateLimiter::new(quotas[seed as usize % 4]);
        let start = || open(&host.path(), &twin.quota().to_string());
        let (mut file, mut saved) = start();
        for step in 0..400 {
            let key = Key::from(rng.u8(..6) as u64);
            let plan = rng.choice(quotas).filter(|_| rng.u8(..4) == 0);
            let (cost, other, action) = (rng.u64(1..9), rng.usize(..4), rng.u8(..40));
            let results = [&twin, &saved].map(|rate| {
                let scope = plan
                    .into_iter()
                    .fold(rate.for_key(key), |scope, plan| scope.with_plan(plan));
                match action {
                    0 => scope.reset(),
                    1..=3 if scope.try_acquire(cost).is_ok() => {
                        let charged = scope.with_plan(plan.unwrap_or(rate.quota()));
                        charged.settle(cost, cost * other as u64);
                    }
                    4 => rate.set_quota(quotas[other]),
                    5 => rate.set_max_keys(2000 << other),
                    6 => scope.pause(secs(3000)),
                    7 => rate.pause(secs(3000)),
                    8..=11 => _ = rate.try_acquire(cost),
                    _ => _ = scope.try_acquire(cost),
                }
                let keys = [0, 1, 2, 3, 4, 5].map(|key| left(rate, key));
                (scope.available(), rate.available(), keys)
            });
            assert_eq!(results[0], results[1], "seed {seed}, step {step}");
            match rng.u8(..30) {
                0..=1 => file.flush().await.unwrap(),
                // No sum of these comes near a period, where the real time of a restart would tell.
                2..=5 => advance(secs(rng.u64(1..6) * 7919)).await,
                6 => {
                    drop((file, saved));
                    (file, saved) = start();
                }
                _ => {}
            }
        }
    }
}
