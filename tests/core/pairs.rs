//! Every pair of features works or is ruled out, as the tables in `docs/combinations.md` say.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tower::{Layer, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, ClientAddress, Quota, RateLayer};

use crate::support::pairs::{self, Pair};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn local_pairs_match_the_table() {
    let bulkhead = |on: Pair| match on.has("adaptive") {
        true => BulkheadLayer::adaptive(2..=2),
        false => BulkheadLayer::new(2),
    };
    pairs::check(
        |on| !on.needs_redis(),
        |_, quota| Ok(RateLayer::new(quota)),
        bulkhead,
    )
    .await;
}

#[test]
fn contradictions_name_both_settings() {
    let (rate, slots) = (
        || RateLayer::new(Quota::per_hour(1)),
        || BulkheadLayer::new(1),
    );
    let forwarded = || ClientAddress::new().forwarded_header(http::header::FORWARDED);
    let rows: [(&dyn Fn(), [&str; 2]); 12] = [
        (
            &|| drop(rate().cost(|_| 1).backpressure(FOREVER)),
            [".cost", ".backpressure"],
        ),
        (
            &|| drop(rate().backpressure(FOREVER).key(|_| None)),
            [".key", ".backpressure"],
        ),
        (
            &|| drop(rate().wait(FOREVER).backpressure(FOREVER)),
            [".wait", ".backpressure"],
        ),
        (
            &|| drop(rate().with_errors().rate_limit_headers()),
            [".with_errors", ".rate_limit_headers"],
        ),
        (
            &|| drop(slots().on_refusal(|_, _| Default::default()).with_errors()),
            [".with_errors", ".on_refusal"],
        ),
        (
            &|| drop(slots().key(|_| None).key_by_address(ClientAddress::new())),
            [".key", ".key_by_address"],
        ),
        (
            &|| drop(rate().key(|_| None).key(|_| None)),
            [".key", "limits file"],
        ),
        (
            &|| drop(rate().only(["/a"]).only(["/b"])),
            [".only", "limits file"],
        ),
        (
            &|| drop(slots().key_by_address(forwarded())),
            [".forwarded_header", ".trusted_proxies"],
        ),
        (&|| drop(Bulkhead::new(5).reserved(6)), ["reserved(6)", "5"]),
        (
            &|| drop(Bulkhead::adaptive(4..=9).reserved(4)),
            ["reserved(4)", "adaptive(4..=9)"],
        ),
        (
            &|| drop(Bulkhead::adaptive(0..=9)),
            ["adaptive(0..=9)", "min"],
        ),
    ];
    for (build, names) in rows {
        let panic = catch_unwind(AssertUnwindSafe(build)).unwrap_err();
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let message = message.or(panic.downcast_ref().copied()).unwrap();
        assert!(names.iter().all(|name| message.contains(name)), "{message}");
    }
}

#[test]
fn a_hook_that_panics_leaves_the_limit_usable() {
    let layer = BulkheadLayer::new(1);
    let service = layer.clone().cost(|_| panic!("in a hook")).layer(hello());
    assert!(catch_unwind(AssertUnwindSafe(|| at_once(service.oneshot(get("/"))))).is_err());
    assert_eq!(at_once(status(&layer.layer(hello()), get("/"))), 200);
}
