//! Tenant weights, stall timeouts and body costs from the file.

use tokio::time::sleep;
use tower::Layer;
use tower_weir::{Limits, LimitsConfig};

use crate::load;
use crate::support::bodies::*;
use crate::support::tenants::{Crowd, ORDINARY, job, offer};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_tenants_weight_is_that_of_its_plan() {
    let file = "[bulkhead.a]\nmatch = 'all'\nlimit = 20\ntenant = 'app:plan'\nplan = 'app:plan'\ntenant_weights = { pro = 3 }";
    let config: LimitsConfig = file.parse().unwrap();
    assert_eq!(config.warnings(), [""; 0]);
    let limits =
        Limits::new(config).app_text("plan", |req| Some(["pro", "free"][job(req).crowd].into()));
    let crowds = [Crowd::needing(30.0, 1, ORDINARY); 2];
    let tallies = offer(limits.layer().unwrap(), &crowds, secs(1)..secs(10), 1).await;
    let ratio = tallies[0].slots / tallies[1].slots;
    assert!((2.7..3.3).contains(&ratio), "{ratio}");
}

#[tokio::test(start_paused = true)]
async fn the_stall_timeout_changes_with_a_reload_unless_code_has_set_it() {
    let file = |timeout| format!("bulkhead.a = {{ limit = 1, stall_timeout = '{timeout}' }}");
    for (in_code, after_reload) in [(None, 503), (Some(secs(1)), 200)] {
        let limits = load(&file("1s"));
        let layer = limits.bulkhead("a").unwrap();
        let layer = in_code
            .into_iter()
            .fold(layer, |layer, timeout| layer.stall_timeout(timeout));
        let service = layer.wrap_bodies().layer(endpoint(&Meter::default()));
        for expected in [200, after_reload] {
            let _unread = send(&service, get("/endless")).await;
            sleep(secs(3)).await;
            assert_eq!(status(&service, get("/")).await, expected);
            limits.reload(file("forever").parse().unwrap()).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_of_body_counts_bytes() {
    let limits = load("bulkhead.a = { match = 'all', limit = 1000, cost = ' Body' }");
    let service = limits
        .layer()
        .unwrap()
        .wrap_bodies()
        .layer(endpoint(&Meter::default()));
    for (size, expected) in [(1000, 200), (1001, 413)] {
        let (sender, req) = upload("/", &[]);
        sender.send(size);
        drop(sender);
        assert_eq!(status(&service, req).await, expected);
    }
}

#[test]
fn a_mistake_names_its_field_and_its_cause() {
    let rows = [
        (
            "bulkhead.a = { limit = 1, stall_timeout = '0s' }",
            "stall_timeout",
            "forever",
        ),
        (
            "bulkhead.a = { limit = 1, stall_timeout = 10 }",
            "stall_timeout",
            "10s",
        ),
        (
            "rate.a = { quota = '1/s', stall_timeout = '1s' }",
            "stall_timeout",
            "bulkhead",
        ),
        (
            "rate.a = { quota = '1/s', cost = 'body' }",
            "cost",
            "bulkhead",
        ),
        (
            "bulkhead.a = { limit = 1, cost = 'body', shared = true }",
            "cost",
            "shared",
        ),
        (
            "rate.a = { quota = '1/s', tenant_weights = { a = 2 } }",
            "tenant_weights",
            "bulkhead",
        ),
        (
            "bulkhead.a = { limit = 1, tenant = 'host', tenant_weights = { a = 2 } }",
            "tenant_weights",
            "`plan`",
        ),
        (
            "bulkhead.a = { match = 'all', limit = 1, plan = 'host', tenant_weights = { a = 2 } }",
            "tenant_weights",
            "`tenant`",
        ),
        (
            "bulkhead.a = { limit = 1, plan = 'host', tenant_weights = { a = 0 } }",
            "tenant_weights",
            "at least 1",
        ),
        (
            "bulkhead.a = { limit = 1, plan = 'host', tenant_weights = { a = -1 } }",
            "tenant_weights",
            "-1",
        ),
    ];
    for (file, field, cause) in rows {
        let error = file.parse::<LimitsConfig>().unwrap_err().to_string();
        assert!(
            error.contains(&format!(".a.{field}")) && error.contains(cause),
            "{error}"
        );
    }
}
