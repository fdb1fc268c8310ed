use tower::Layer;
use tower_weir::{Limits, LimitsConfig};

use crate::support::*;

fn file(rate: &str, bulkhead: &str) -> LimitsConfig {
    format!("[rate.api]\n{rate}\n[bulkhead.db]\n{bulkhead}")
        .parse()
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_balances_keys_permits_and_waiters() {
    let same = || {
        file(
            "quota = '2/h'\nkey = 'header:k'",
            "limit = 1\nwait = 'forever'",
        )
    };
    let limits = Limits::new(same());
    let service = (limits.rate("api").unwrap(), limits.bulkhead("db").unwrap()).layer(hello());
    let as_key = |key| with_headers("/", &[("k", key)]);
    let _running = send(&service, as_key("a")).await;
    let mut waiting = queued(status(&service, as_key("a")));

    limits.reload(same()).unwrap();
    assert_eq!(status(&service, as_key("a")).await, 429);
    assert!(poll_once(&mut waiting).is_pending());

    limits
        .reload(file(
            "quota = '50/h'\nkey = 'header:k'",
            "limit = 2\nwait = 'forever'",
        ))
        .unwrap();
    assert_eq!(
        (at_once(waiting), status(&service, as_key("a")).await),
        (200, 429)
    );
    assert_eq!(limits.bulkhead("db").unwrap().snapshot().in_flight(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_live_fields_reach_running_services() {
    let limits = Limits::new(file("quota = '1/s'", "limit = 1"));
    let service = limits
        .bulkhead("db")
        .unwrap()
        .cost(|_| 1)
        .layer(taking(ms(10)));
    let rows = [
        ("limit = 1\nwait = '25ms'", 3),
        ("limit = 1\nwait = '1s'\nmax_queue = 4", 5),
        ("limit = 1\nshadow = true", 9),
        ("limit = { min = 2, max = 6 }", 6),
        ("limit = { min = 2, max = 4 }", 4),
        ("limit = 7\nreserved = 3", 4),
        ("limit = 200", 9),
        ("limit = { min = 2, max = 256 }", 9),
        ("limit = 1", 1),
    ];
    for (fields, passes) in rows {
        limits.reload(file("quota = '1/s'", fields)).unwrap();
        assert_eq!(passing(&service, 9, |_| get("/")).await, passes, "{fields}");
    }
}

#[test]
fn a_change_that_cannot_be_applied_live_applies_nothing() {
    let limits = Limits::new(file("quota = '1/s'", "limit = 1"));
    let layers = (limits.rate("api").unwrap(), limits.bulkhead("db").unwrap());
    let rows = [
        (
            file("quota = '9/s'\nmatch = 'all'", "limit = 9"),
            "line 3: rate.api.match: code attaches this limit by name",
        ),
        (
            file("quota = '9/s'", "limit = 9\ntenant = 'app:org'"),
            "line 5: bulkhead.db.tenant: the application has registered no value",
        ),
        (
            "bulkhead.db.limit = 9".parse().unwrap(),
            "rate.api: a limit in use cannot be removed",
        ),
    ];
    for (config, expected) in rows {
        let error = limits.reload(config).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
        assert_eq!(
            (layers.0.snapshot().limit(), layers.1.snapshot().limit()),
            (1, 1)
        );
    }
}

#[test]
fn limits_that_no_code_uses_come_and_go_freely() {
    let limits = Limits::new(file("quota = '1/s'", "limit = 1"));
    limits
        .reload("rate.new.quota = '3/s'".parse().unwrap())
        .unwrap();
    assert!(limits.rate("api").is_err() && limits.rate("new").is_ok());
}
