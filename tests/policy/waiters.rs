//! A reload reaches the requests that wait, and a drain those that run.

use tokio::time::{Instant, sleep, timeout};
use tower::Layer;
use tower_weir::{Limits, Reason};

use crate::support::*;
use crate::{load, request};

fn reload(limits: &Limits, file: &str) {
    limits.reload(file.parse().unwrap()).unwrap();
}

fn of_acme() -> http::Request<axum::body::Body> {
    request("GET /", &[("user", "acme"), ("plan", "pro")])
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_work_that_began_under_a_limit_that_is_gone() {
    let limits = load("bulkhead.all = { match = 'all', limit = 8 }");
    let service = limits.layer().unwrap().layer(taking(secs(10)));
    tokio::spawn(status(&service, get("/")));
    sleep(secs(1)).await;
    for name in ["server", "whole"] {
        reload(
            &limits,
            &format!("bulkhead.{name} = {{ match = 'all', limit = 8 }}"),
        );
    }
    let start = Instant::now();
    limits.drain().await;
    assert_eq!(start.elapsed(), secs(9));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_decided_by_the_new_file() {
    let rate = |fields: &str| format!("rate.a = {{ match = 'all', key = 'app:user', {fields} }}");
    let slots =
        |fields: &str| format!("bulkhead.a = {{ match = 'all', key = 'app:user', {fields} }}");
    let old_rate = rate("quota = '1/h', wait = '2h'");
    let old_slots = slots("limit = 1, wait = '2h'");
    let planned = |quota| {
        rate(&format!(
            "quota = '9/s', wait = '2h', plan = 'app:plan', plans.pro = '{quota}'"
        ))
    };
    let overridden = |quota| {
        rate(&format!(
            "quota = '9/s', wait = '2h', overrides.acme = '{quota}'"
        ))
    };
    let capped = |limit| slots(&format!("limit = 9, wait = '2h', overrides.acme = {limit}"));
    let cases = [
        (&old_rate, String::new(), None),
        (&old_slots, String::new(), None),
        (&old_rate, overridden("1000/s"), None),
        (&old_rate, overridden("unlimited"), None),
        (&overridden("1/h"), overridden("1000/s"), None),
        (&overridden("1 in any 1h"), overridden("9 in any 1h"), None),
        (&overridden("1/h"), rate("quota = '9/s', wait = '2h'"), None),
        (&planned("1/h"), planned("1000/s"), None),
        (&capped(1), capped(2), None),
        (&old_slots, capped(2), None),
        (
            &old_rate,
            format!("{old_rate}\nrequests.exempt = 'all'"),
            None,
        ),
        (
            &old_rate,
            format!("{old_rate}\nrequests.block = 'all'"),
            Some(Reason::Blocked),
        ),
        (&old_rate, rate("quota = '1/h'"), Some(Reason::RateLimited)),
        (
            &old_rate,
            rate("quota = '1/h', wait = '2h', cost = 2"),
            Some(Reason::TooCostly),
        ),
        (
            &old_slots,
            slots("limit = 1, wait = '10s'"),
            Some(Reason::TimedOut),
        ),
        (
            &old_slots,
            format!("{old_slots}\n{}", rate("quota = '0/s'")),
            Some(Reason::TooCostly),
        ),
    ];
    for (old, new, expected) in cases {
        let limits = load(old);
        let service = limits.layer().unwrap().layer(hello());
        let _running = send(&service, of_acme()).await;
        let waiter = tokio::spawn(send(&service, of_acme()));
        sleep(ms(9500)).await;
        reload(&limits, &new);
        let answer = timeout(secs(1), waiter).await.expect(&new).unwrap();
        assert_eq!(refused_for(&answer), expected, "{new}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_by_name_decides_its_waiters_again_too() {
    let file = |quota| {
        format!(
            "rate.a = {{ key = 'app:user', quota = '9/s', wait = '2h', overrides.acme = '{quota}' }}"
        )
    };
    let limits = load(&file("1/h"));
    let service = limits.rate("a").unwrap().layer(hello());
    status(&service, of_acme()).await;
    let waiter = tokio::spawn(status(&service, of_acme()));
    sleep(ms(10)).await;
    reload(&limits, &file("1000/s"));
    assert_eq!(timeout(secs(1), waiter).await.unwrap().unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn waiters_keep_their_order_through_a_reload() {
    let file = |fields| format!("rate.a = {{ match = 'all', quota = '1/s', {fields} }}");
    let limits = load(&file("wait = '1min'"));
    let service = limits.layer().unwrap().layer(hello());
    let start = Instant::now();
    let call = |_| {
        let answer = status(&service, get("/"));
        tokio::spawn(async move { (answer.await, start.elapsed().as_millis()) })
    };
    let calls: Vec<_> = (0..5).map(call).collect();
    for fields in ["wait = '1min', headers = true", "wait = '3500ms'"] {
        sleep(ms(100)).await;
        reload(&limits, &file(fields));
    }
    let answers = futures::future::try_join_all(calls).await.unwrap();
    assert_eq!(
        answers,
        [(200, 0), (200, 1000), (200, 2000), (200, 3000), (429, 200)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_reload_makes_no_waiter_hold_a_slot() {
    let file = |fields| {
        let slots = "bulkhead.all = { match = 'all', limit = 1 }";
        format!("{slots}\nrate.slow = {{ match = {{ path = '/slow' }}, {fields} }}")
    };
    let limits = load(&file("quota = '1/min', wait = '1h'"));
    let service = limits.layer().unwrap().layer(hello());
    for _ in 0..4 {
        tokio::spawn(status(&service, get("/slow")));
    }
    sleep(ms(10)).await;
    reload(&limits, &file("quota = '2/min burst 1'"));
    sleep(ms(10)).await;
    assert_eq!(status(&service, get("/other")).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_new_plan_or_override_earns_tokens_from_the_reload_on() {
    let file = |fields: &str| {
        format!(
            "[rate.a]\nmatch = 'all'\nkey = 'app:user'\nplan = 'app:plan'\nquota = '1/h'\n{fields}"
        )
    };
    for (old, new) in [
        ("plans.pro = '2/h'", "plans.pro = '5/s'"),
        (
            "plans.pro = '2/h'",
            "plans.pro = '2/h'\noverrides.acme = '5/s'",
        ),
        (
            "plans.pro = '1/h'\noverrides.acme = '2/h'",
            "plans.pro = '1/h'\noverrides.acme = '5/s'",
        ),
    ] {
        let limits = load(&file(old));
        let service = limits.layer().unwrap().layer(hello());
        assert_eq!(passing(&service, 9, |_| of_acme()).await, 2);
        reload(&limits, &file(new));
        sleep(secs(1)).await;
        assert_eq!(passing(&service, 9, |_| of_acme()).await, 5, "{new}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_takes_the_lock_away_frees_those_who_are_locked_out() {
    let file = |lock| {
        format!("rate.a = {{ match = 'all', key = 'app:user', quota = '1 in any 1s'{lock} }}")
    };
    let limits = load(&file(", lock = '1h'"));
    let service = limits.layer().unwrap().layer(hello());
    status(&service, of_acme()).await;
    sleep(secs(2)).await;
    assert_eq!(status(&service, of_acme()).await, 429);
    reload(&limits, &file(""));
    assert_eq!(status(&service, of_acme()).await, 200);
}
