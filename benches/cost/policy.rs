//! Joined limits and the limits file, each against the next simpler way to do the same.

use std::convert::Infallible;
use std::fmt::Write;
use std::hint::black_box;

use axum::body::Body;
use http::request::Parts;
use http::{Request, Response};
use tower::{Layer, service_fn};
use tower_weir::{BulkheadLayer, Key, Limits, RateLayer};

use crate::Case;
use crate::common::PLENTY;
use crate::layers::{calls, from_peer};

fn request() -> Request<Body> {
    let mut req = from_peer();
    *req.uri_mut() = http::Uri::from_static("/v1/chat/42");
    req
}

/// None of the rules or ranges covers the request, so all that a request costs is finding that out.
fn misses(rules: u32, ranges: u32) -> Limits {
    let mut file = String::from("requests.block = { address = [");
    (0..ranges).for_each(|n| {
        _ = write!(
            file,
            "'{}.{}.{}.0/24',",
            150 + n % 70,
            n / 70 % 200,
            3 + n % 7
        )
    });
    file.push_str("] }\n");
    for n in 0..rules {
        let path = if n == 0 {
            "/v1/chat/{id}/export".into()
        } else {
            format!("/v1/route{n}/{{id}}")
        };
        _ = writeln!(
            file,
            "rate.r{n} = {{ match = {{ path = '{path}' }}, quota = '1/s' }}"
        );
    }
    Limits::new(file.parse().unwrap())
}

pub fn run() {
    let runtime = &tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let inner = service_fn(|req| {
        drop(black_box(req));
        std::future::ready(Ok::<_, Infallible>(Response::new(Body::from("hello"))))
    });
    macro_rules! case {
        ($name:expr, $target:expr, $ours:expr, $peer:expr) => {
            let ours = calls(runtime, $ours.layer(inner), request, true);
            let peer = calls(runtime, $peer.layer(inner), request, true);
            let bare = Some(calls(runtime, inner, request, true));
            Case {
                name: $name,
                target: $target,
                ours,
                peer,
                floor: None,
                bare,
            }
            .run()
        };
    }

    let user = |_: &Parts| Some(Key::new(black_box("ada")));
    let three = || {
        let rate = || RateLayer::new(PLENTY).key(user);
        (rate(), rate().cost(|_| 2), BulkheadLayer::new(64).key(user))
    };
    let joined = || {
        let (requests, tokens, streams) = three();
        requests.and(tokens).and(streams)
    };
    case!(
        "three joined limits, against the three stacked",
        "",
        joined(),
        three()
    );

    let file = "
        rate.requests = { match = { path = '/v1/{*rest}' }, key = 'app:user', quota = '1000000000/s' }
        rate.tokens = { match = { path = '/v1/{*rest}' }, key = 'app:user', cost = 2, quota = '1000000000/s' }
        bulkhead.streams = { match = { path = '/v1/{*rest}' }, key = 'app:user', limit = 64 }";
    let limits =
        Limits::new(file.parse().unwrap()).app_text("user", |_| Some(black_box("ada").into()));
    case!(
        "three limits of a file, against three joined",
        "",
        limits.layer().unwrap(),
        joined()
    );

    let [large, small, empty] = [(1000, 10_000), (10, 10), (0, 1)]
        .map(|(rules, ranges)| misses(rules, ranges).layer().unwrap());
    case!(
        "a file of 1,000 paths and 10,000 ranges, against 10 of each",
        "",
        large,
        small
    );
    case!(
        "the same file, against one with nothing to search",
        "",
        large,
        empty
    );
}
