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
