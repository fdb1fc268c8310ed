//! Every pair of features works or is ruled out, as the table in `docs/combinations.md` says.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tower::{BoxError, Layer, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, ClientAddress, Key, Quota, RateLayer};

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
    let rows: [(&dyn Fn(), [&str; 2]); 10] = [
        (
            &|| drop(rate().cost(|_| 1).backpressure(FOREVER)),
            [".cost", ".backpressure"],
        ),
        (
            &|| drop(rate().key(|_| None).backpressure(FOREVER)),
            [".key", ".backpressure"],
        ),
        (
            &|| drop(rate().rate_limit_headers().with_errors()),
            [".with_errors", ".rate_limit_headers"],
        ),
        (
            &|| drop(rate().cost(|_| 2).with_errors()),
            [".cost", "use `.typed`"],
        ),
        (
            &|| drop(rate().only(["/a"]).typed::<u8, u8, BoxError>()),
            [".only", ".typed"],
        ),
        (
            &|| drop(slots().on_refusal(|_, _| Default::default()).with_errors()),
            [".with_errors", ".on_refusal"],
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

#[tokio::test(start_paused = true)]
async fn a_key_and_an_address_make_one_key_in_either_order() {
    let user = |req: &http::request::Parts| req.headers.get("user").map(Key::new);
    let limiter = tower_weir::RateLimiter::new(Quota::per_hour(1));
    let rate = || RateLayer::from(limiter.clone());
    let address_first = rate()
        .key_by_address(ClientAddress::new())
        .key(user)
        .layer(hello());
    let key_first = rate()
        .key(user)
        .key_by_address(ClientAddress::new())
        .layer(hello());
    let from = |last_byte: u8, user| {
        let mut req = with_headers("/", &[("user", user)]);
        req.extensions_mut()
            .insert(std::net::SocketAddr::from(([192, 0, 2, last_byte], 1)));
        req
    };
    for (last_byte, user) in [(1, "ada"), (1, "bob"), (2, "ada")] {
        assert_eq!(status(&address_first, from(last_byte, user)).await, 200);
        assert_eq!(status(&key_first, from(last_byte, user)).await, 429);
    }
    assert_eq!(
        status(&key_first, with_headers("/", &[("user", "ada")])).await,
        500
    );
}

#[tokio::test(start_paused = true)]
async fn a_repeated_key_replaces_and_a_repeated_only_adds() {
    let by_path = |req: &http::request::Parts| Some(Key::new(req.uri.path()));
    let layer = RateLayer::new(Quota::per_hour(1))
        .key(by_path)
        .key(|_| None)
        .only(["/a"])
        .only(["/b"]);
    let service = layer.layer(hello());
    for (path, expected) in [("/a", 200), ("/b", 429), ("/a", 429), ("/c", 200)] {
        assert_eq!(status(&service, get(path)).await, expected, "{path}");
    }
}

#[test]
fn a_layer_is_one_type_whatever_its_http_settings() {
    let plain = RateLayer::new(Quota::per_hour(1));
    let _: [RateLayer; 4] = [
        plain
            .clone()
            .key_by_address(ClientAddress::new())
            .only(["/a"]),
        plain.clone().cost(|_| 2).with_handle().rate_limit_headers(),
        plain.clone().plan(|_| None).drop_refused_bodies(),
        plain,
    ];
    let slots = BulkheadLayer::new(1).tenant(|_| None).cpu_shedding(false);
    let from_either: [BulkheadLayer; 2] = [BulkheadLayer::new(0), slots];
    let statuses = from_either.map(|layer| at_once(status(&layer.layer(hello()), get("/"))));
    assert_eq!(statuses, [503, 200]);
}
