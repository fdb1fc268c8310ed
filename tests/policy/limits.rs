//! What the fields of a limit do.

use axum::body::Body;
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tower::Layer;

use crate::support::*;
use crate::{load, request};

#[tokio::test(start_paused = true)]
async fn an_override_wins_over_the_plan_and_the_plan_over_the_default() {
    for limit in [
        "rate.a = { quota = '2/h', plans = { pro = '4/h', vip = 'unlimited' }, overrides = { acme = '6/h' },",
        "bulkhead.a = { limit = 2, plans = { pro = 4, vip = 'unlimited' }, overrides = { acme = 6 },",
    ] {
        let rest = "match = 'all', except = { app = { plan = 'staff' } }, key = 'app:user', plan = 'app:plan' }";
        let service = load(&format!("{limit} {rest}"))
            .layer()
            .unwrap()
            .layer(taking(ms(10)));
        for (user, plan, passes) in [
            ("a", "?", 2),
            ("b", "pro", 4),
            ("acme", "pro", 6),
            ("c", "vip", 9),
            ("d", "staff", 9),
        ] {
            let call = |_| request("GET /", &[("user", user), ("plan", plan)]);
            assert_eq!(passing(&service, 9, call).await, passes, "{limit} {user}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_source_makes_one_key_of_one_value() {
    let rows = [
        ("'param:id'", ["/u/ab", "//u/%61b/", "/u/c"]),
        (
            "'query:k'",
            ["/u/1?k=a+b", "/u/2?x=1&%6B=a%20b", "/u/1?k=c"],
        ),
        (
            "['ip', 'param:id', 'query:k']",
            ["/u/1", "/u/1?x=2", "/u/1?k="],
        ),
    ];
    for (key, paths) in rows {
        let file =
            format!("rate.a = {{ match = {{ path = '/u/{{id}}' }}, quota = '1/h', key = {key} }}");
        let service = load(&file).layer().unwrap().layer(hello());
        for (path, expected) in paths.into_iter().zip([200, 429, 200]) {
            assert_eq!(
                status(&service, request(&format!("GET {path}"), &[])).await,
                expected,
                "{key} {path}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_is_one_key_on_http1_and_http2() {
    let service = load("rate.a = { quota = '1/h', key = 'header:host' }")
        .rate("a")
        .unwrap()
        .layer(hello());
    assert_eq!(status(&service, get("http://a.example/")).await, 200);
    assert_eq!(status(&service, get("http://b.example/")).await, 200);
    assert_eq!(
        status(&service, with_headers("/", &[("host", "A.example:80")])).await,
        429
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_is_charged_to_every_limit_that_matches_or_to_none() {
    let limits = load(
        "rate.requests = { match = 'all', quota = '9/h' }
         rate.tokens = { match = 'all', quota = '100/h', cost = 'app:tokens' }",
    );
    let service = limits.layer().unwrap().layer(hello());
    assert_eq!(
        passing(&service, 5, |_| request("GET /", &[("tokens", "40")])).await,
        2
    );
    assert_eq!(status(&service, request("GET /", &[])).await, 200);
    let left = |name| {
        limits
            .limiter::<tower_weir::RateLimiter>(name)
            .unwrap()
            .available()
    };
    assert_eq!([left("requests"), left("tokens")], [6, 19]);
}

#[tokio::test(start_paused = true)]
async fn only_counted_statuses_lead_to_a_lock_and_never_for_an_exempt_address() {
    let limits = load(
        "requests.exempt = { address = '192.0.2.0/24' }
         rate.login = { match = 'all', key = 'ip', quota = '2 in any 1min', count = [401, 403], lock = '15min' }",
    );
    let service = limits.layer().unwrap().layer(echo_status());
    for (path, expected) in [(200, 200), (401, 401), (500, 500), (403, 403), (200, 429)] {
        assert_eq!(
            status(&service, request(&format!("GET /{path}"), &[])).await,
            expected
        );
        assert_eq!(
            status(&service, request("GET /401", &[("peer", "192.0.2.9")])).await,
            401
        );
    }
    tokio::time::advance(secs(600)).await;
    assert_eq!(status(&service, request("GET /200", &[])).await, 429);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_code_counts_in_the_head_and_in_the_trailers() {
    let grpc = handler(async |req| {
        let status = HeaderMap::from_iter([(
            "grpc-status".parse().unwrap(),
            req.uri().path()[1..].parse().unwrap(),
        )]);
        let mut response = Response::builder().header("content-type", "application/grpc");
        if req.uri().query().is_none() {
            response.headers_mut().unwrap().extend(status.clone());
        }
        let trailers = futures::stream::iter([Ok::<_, std::io::Error>(Frame::trailers(status))]);
        response.body(Body::new(StreamBody::new(trailers))).unwrap()
    });
    for count in ["'unauthenticated'", "401"] {
        let limits = load(&format!(
            "rate.a = {{ match = 'all', quota = '9/h', count = {count} }}"
        ));
        let service = limits.layer().unwrap().layer(grpc.clone());
        let rate = limits.limiter::<tower_weir::RateLimiter>("a").unwrap();
        for (path, left) in [("/16", 8), ("/5", 8), ("/16?late", 7), ("/0?late", 7)] {
            text(send(&service, get(path)).await).await;
            assert_eq!(rate.available(), left, "{count} {path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_settles_also_serves_a_request_that_no_limit_charged() {
    let limits = load(
        "requests.exempt = { app = { plan = 'staff' } }
        rate.tokens = { match = 'all', quota = '9/h', cost = 'app:tokens' }",
    );
    let settle = async |charge: tower_weir::Charge| charge.for_limit("tokens").settle(5);
    let app = axum::Router::new()
        .fallback(settle)
        .layer(limits.layer().unwrap());
    for plan in ["staff", "free"] {
        assert_eq!(
            status(&app, request("GET /", &[("plan", plan), ("tokens", "1")])).await,
            200
        );
    }
    assert_eq!(
        limits
            .limiter::<tower_weir::RateLimiter>("tokens")
            .unwrap()
            .available(),
        4
    );
}

#[tokio::test(start_paused = true)]
async fn essential_requests_get_the_reserve_and_the_application_words_refusals() {
    let limits = load(
        "bulkhead.a = { match = 'all', limit = 3, reserved = 2, essential = { path = '/pay' } }",
    );
    let limits = limits.on_refusal(|_, _| Response::builder().status(418).body("".into()).unwrap());
    let service = limits.layer().unwrap().layer(hello());
    let _unread = send(&service, get("/")).await;
    assert_eq!(status(&service, get("/")).await, 418);
    assert_eq!(status(&service, get("/pay")).await, 200);
}
