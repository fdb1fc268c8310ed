use metrics_exporter_prometheus::PrometheusBuilder;
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Key, Limits, Quota, RateLayer, RateLimiter};

use crate::support::*;

/// The sum of the series whose lines hold all of `parts`.
pub fn total(page: &str, name: &str, parts: &[&str]) -> f64 {
    let lines = page.lines().filter(|line| {
        line.starts_with(&format!("{name}{{")) && parts.iter().all(|part| line.contains(part))
    });
    let values: Vec<f64> = lines
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect();
    assert!(!values.is_empty(), "no {name} with {parts:?} in\n{page}");
    values.into_iter().sum()
}

#[tokio::test(start_paused = true)]
async fn layers_built_before_the_recorder_report_every_metric() {
    let (rate, db) = (
        RateLimiter::new(Quota::per_second(9)).named(r#"a"pi"#),
        Bulkhead::new(9).named("db"),
    );
    rate.set_quota(Quota::per_second(1));
    db.set_limit(2);
    let keyed = RateLayer::from(rate.clone())
        .wait(secs(1))
        .key(|req| req.uri.query().map(Key::new));
    let (service, unnamed) = (
        (keyed, BulkheadLayer::from(db.clone()).wait(secs(9))).layer(hello()),
        BulkheadLayer::new(0).layer(hello()),
    );

    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let running = [
        send(&service, get("/?secret-a")).await,
        send(&service, get("/?secret-b")).await,
    ];
    let waiting = [
        queued(status(&service, get("/?secret-a"))),
        queued(status(&service, get("/?secret-c"))),
    ];
    assert_eq!(
        (
            status(&service, get("/?secret-a")).await,
            status(&unnamed, get("/")).await
        ),
        (429, 503)
    );
    assert_eq!(
        status(
            &BulkheadLayer::from(db.clone()).shadow(true).layer(hello()),
            get("/")
        )
        .await,
        200
    );

    let page = recorder.handle().render();
    let (api, slots) = (
        r#"limit="a\"pi",kind="rate""#,
        r#"limit="db",kind="bulkhead""#,
    );
    let rows: [(&str, &[&str], f64); 11] = [
        ("weir_admitted_total", &[api], 3.0),
        ("weir_admitted_total", &[slots], 2.0),
        (
            "weir_refused_total",
            &[api, r#"reason="rate_limited""#],
            1.0,
        ),
        ("weir_refused_total", &[], 1.0),
        ("weir_would_refuse_total", &[slots, r#"reason="full""#], 1.0),
        ("weir_limit", &[api], 1.0),
        ("weir_limit", &[slots], 2.0),
        ("weir_in_flight", &[slots], 2.0),
        ("weir_queued", &[], 2.0),
        ("weir_keys", &[api], 3.0),
        ("weir_store_failures_total", &[], 0.0),
    ];
    for (name, labels, value) in rows {
        assert_eq!(total(&page, name, labels), value, "{name} {labels:?}");
    }
    assert!(!page.contains("secret") && page.contains("# HELP weir_admitted_total"));
    assert!(!page.contains(r#"kind="bulkhead",reason="rate_limited""#));
    assert!(page.contains(r#"kind="bulkhead",reason="timed_out"} 0"#));

    drop(running);
    db.set_limit(5);
    assert_eq!(futures::future::join_all(waiting).await, [200, 200]);
    let page = recorder.handle().render();
    let after = [
        ("weir_in_flight", ""),
        ("weir_queued", ""),
        ("weir_limit", slots),
        ("weir_wait_seconds_count", ""),
        ("weir_wait_seconds_sum", api),
    ];
    assert_eq!(
        after.map(|(name, label)| total(&page, name, &[label])),
        [0.0, 0.0, 5.0, 2.0, 1.0]
    );

    rate.set_max_keys(1);
    assert_eq!(total(&recorder.handle().render(), "weir_keys", &[api]), 1.0);
}

#[tokio::test]
async fn requests_that_the_policy_refuses_before_any_limit_are_counted() {
    let file = "requests.block = [{ path = '/secret' }, { path = '/lan', address = '10.0.0.0/8' }]";
    let service = Limits::new(file.parse().unwrap())
        .layer()
        .unwrap()
        .layer(hello());
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let counts = || {
        let (page, series) = (
            recorder.handle().render(),
            r#"limit="requests",kind="policy""#,
        );
        ["blocked", "no_address"]
            .map(|reason| total(&page, "weir_refused_total", &[series, reason]))
    };
    assert_eq!(status(&service, get("/")).await, 200);
    assert_eq!(counts(), [0.0, 0.0]);
    for (path, expected) in [("/secret", 403), ("/secret", 403), ("/lan", 500)] {
        assert_eq!(status(&service, get(path)).await, expected);
    }
    assert_eq!(counts(), [2.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_lost_its_slots_is_counted_apart_from_refusals() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let layer = BulkheadLayer::from(Bulkhead::new(1).named("files")).wrap_bodies();
    let service = layer.layer(bodies::endpoint(&Meter::default()));
    let _unread = send(&service, get("/endless")).await;
    tokio::time::sleep(secs(30)).await;
    assert_eq!(status(&service, get("/")).await, 200);

    let page = recorder.handle().render();
    let totals = [
        "weir_reclaimed_total",
        "weir_refused_total",
        "weir_in_flight",
    ]
    .map(|name| total(&page, name, &[]));
    assert_eq!(totals, [1.0, 0.0, 0.0]);
}

#[tokio::test(start_paused = true)]
async fn cost_is_counted_through_settlements_and_slots_are_timed() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let rate = RateLimiter::new(Quota::per_hour(9000)).named("tokens");
    let db = Bulkhead::new(9).named("db");
    let tokens = RateLayer::from(rate.clone())
        .cost(|_| 500)
        .settle(|res| Some(res.status.as_u16().into()));
    let service = tokens
        .and(BulkheadLayer::from(db.clone()).cost(|_| 5))
        .layer(echo_status());

    let streaming = send(&service, get("/200")).await;
    assert_eq!(status(&service, get("/200")).await, 503);
    tokio::time::sleep(secs(3)).await;
    drop(streaming);
    assert_eq!(status(&service, get("/599")).await, 599);
    rate.try_acquire(40).unwrap();
    rate.settle(40, 30);
    let mut permit = db.try_acquire(1).unwrap();
    permit.try_resize(9).unwrap();
    assert_eq!(db.in_flight(), 9);
    tokio::time::sleep(secs(2)).await;
    drop(permit);

    let page = recorder.handle().render();
    let rows = [
        ("weir_admitted_cost_total", "tokens", 1139.0),
        ("weir_refunded_cost_total", "tokens", 310.0),
        ("weir_admitted_cost_total", "db", 11.0),
        ("weir_held_seconds_count", "", 3.0),
        ("weir_held_seconds_sum", "db", 5.0),
        ("weir_in_flight", "db", 0.0),
    ];
    for (name, limit, value) in rows {
        assert_eq!(total(&page, name, &[limit]), value, "{name} {limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_with_plans_reports_no_limit() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let file = |plans| {
        format!("bulkhead.reloaded = {{ match = 'all', limit = 3, key = 'host', {plans} }}
        rate.file = {{ match = 'all', quota = '1/s', key = 'host', plan = 'header:plan', plans.pro = '9/s' }}")
    };
    let limits = Limits::new(file("overrides.acme = 9").parse().unwrap());
    let in_code = RateLayer::from(RateLimiter::new(Quota::per_second(1)).named("code"));
    let service = (
        in_code.plan(|_| Some(Quota::per_second(9))),
        limits.layer().unwrap(),
    )
        .layer(hello());
    assert_eq!(status(&service, get("/")).await, 200);
    let direct = Bulkhead::new(1).named("direct");
    drop(
        direct
            .for_key(Key::new("acme"))
            .with_plan(9)
            .try_acquire(5)
            .unwrap(),
    );

    let shown = || {
        let page = recorder.handle().render();
        let lines = page.lines().filter(|line| line.starts_with("weir_limit{"));
        lines.map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(
        shown(),
        [r#"weir_limit{limit="reloaded",kind="bulkhead"} 3"#]
    );
    limits
        .reload(file("plan = 'header:plan', plans.pro = 9").parse().unwrap())
        .unwrap();
    assert_eq!(
        shown(),
        [r#"weir_limit{limit="reloaded",kind="bulkhead"} 0"#]
    );
    let without_plans = "bulkhead.reloaded = { match = 'all', limit = 3, key = 'host' }
        rate.file = { match = 'all', quota = '2/s', key = 'host' }";
    limits.reload(without_plans.parse().unwrap()).unwrap();
    assert_eq!(total(&recorder.handle().render(), "weir_limit", &[]), 5.0);
}
