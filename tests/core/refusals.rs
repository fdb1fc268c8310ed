//! What a refused client sees.

use http::{Method, Request, Response};
use http_body::Body;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, Key, Quota, RateLayer, RateLimiter, Reason, Rejection};

use crate::support::*;

fn spent(quota: Quota, name: &str) -> RateLayer {
    let rate = RateLimiter::new(quota).named(name);
    rate.try_acquire(rate.available()).unwrap();
    RateLayer::from(rate)
}

#[tokio::test(start_paused = true)]
async fn an_http_refusal_is_a_problem_with_a_wait_that_is_rounded_up() {
    for (period, retry_after) in [(1, "1"), (1000, "1"), (1200, "2")] {
        let response = send(
            &spent(Quota::new(1, ms(period)), r#"a "b" \"#).layer(hello()),
            get("/"),
        )
        .await;
        assert_eq!(
            (response.status().as_u16(), header(&response, "retry-after")),
            (429, Some(retry_after))
        );
        assert_eq!(
            header(&response, "content-type"),
            Some("application/problem+json")
        );
        assert_eq!(
            response.extensions().get::<Rejection>().unwrap().reason(),
            Reason::RateLimited
        );
        let size = response.body().size_hint().exact();
        let body = text(response).await;
        assert_eq!(size, Some(body.len() as u64));
        let expected = json!({
            "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "title": "Too Many Requests",
            "status": 429,
            "detail": "rate limit exceeded",
            "violated-policies": [r#"a "b" \"#],
        });
        assert_eq!(serde_json::from_str::<Value>(&body).unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_status_table_holds_for_http_and_grpc() {
    let db = Bulkhead::new(1);
    let _held = (
        db.try_acquire(1).unwrap(),
        db.for_key(Key::new("k")).try_acquire(1).unwrap(),
    );
    let full = || BulkheadLayer::from(db.clone());
    let rows = [
        (
            spent(Quota::per_second(3), "r").cost(|_| 1).layer(hello()),
            429,
            Some("1"),
            "8",
            Some("334"),
        ),
        (
            spent(Quota::per_second(3), "r")
                .wait(FOREVER)
                .cost(|_| 4)
                .layer(hello()),
            429,
            None,
            "8",
            Some("-1"),
        ),
        (
            spent(Quota::new(1, secs(3_000_000)), "r")
                .cost(|_| 1)
                .layer(hello()),
            429,
            Some("3000000"),
            "8",
            Some("2147483647"),
        ),
        (
            full().cost(|_| 1).layer(hello()),
            503,
            Some("1"),
            "14",
            None,
        ),
        (
            full().cost(|_| 2).layer(hello()),
            503,
            None,
            "14",
            Some("-1"),
        ),
        (
            full().key(|_| Some(Key::new("k"))).layer(hello()),
            429,
            Some("1"),
            "8",
            None,
        ),
        (
            full().key(|_| None).layer(hello()),
            429,
            Some("1"),
            "8",
            None,
        ),
    ];
    for (service, status, retry_after, code, pushback) in rows {
        let http = send(&service, get("/")).await;
        assert_eq!(
            (http.status().as_u16(), header(&http, "retry-after")),
            (status, retry_after)
        );
        let grpc = send(
            &service,
            with_headers("/", &[("content-type", "application/grpc")]),
        )
        .await;
        assert!(grpc.status() == 200 && grpc.body().is_end_stream());
        assert_eq!(
            (
                header(&grpc, "grpc-status"),
                header(&grpc, "grpc-retry-pushback-ms")
            ),
            (Some(code), pushback)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_is_known_by_its_content_type() {
    let service = spent(Quota::per_hour(1), "100%").layer(hello());
    let rows = [
        ("application/grpc+proto", "application/grpc"),
        ("Application/GRPC; x=1", "application/grpc"),
        ("application/grpc-web+proto", "application/grpc-web+proto"),
        ("application/grpc-web-text", "application/grpc-web-text"),
        ("application/grpcish", "application/problem+json"),
    ];
    for (sent, answered) in rows {
        let response = send(&service, with_headers("/", &[("content-type", sent)])).await;
        assert_eq!(header(&response, "content-type"), Some(answered));
        let message = answered
            .contains("grpc")
            .then_some("rate limit exceeded (100%25)");
        assert_eq!(header(&response, "grpc-message"), message);
    }
}

async fn problem(response: Response<impl Body<Error: std::fmt::Debug>>) -> Value {
    serde_json::from_str(&text(response).await).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_problem_lists_the_spent_policies_by_their_names_in_the_headers() {
    let quota = Quota::per_second(10)
        .and(Quota::per_hour(10))
        .and(Quota::per_minute(10));
    let service = spent(quota, "api").rate_limit_headers().layer(hello());
    for violated in [
        &["api", "api-2", "api-3"][..],
        &["api-2", "api-3"],
        &["api-2"],
    ] {
        assert_eq!(
            problem(send(&service, get("/")).await).await["violated-policies"],
            json!(violated)
        );
        tokio::time::advance(secs(4)).await;
    }

    let named = BulkheadLayer::from(Bulkhead::new(0).named("db")).layer(hello());
    let named = problem(send(&named, get("/")).await).await;
    assert!(
        named["type"]
            .as_str()
            .unwrap()
            .ends_with("#temporary-reduced-capacity")
    );
    assert_eq!(named["violated-policies"], json!(["db"]));
    let unnamed = problem(send(&BulkheadLayer::new(0).layer(hello()), get("/")).await).await;
    assert_eq!(
        (unnamed.get("type"), &unnamed["status"]),
        (None, &json!(503))
    );
}

#[test]
fn a_refusal_of_head_has_the_length_of_a_get_and_no_body() {
    let closed = BulkheadLayer::new(0);
    for layer in [
        closed
            .clone()
            .on_refusal(|_, _| Response::new("busy".into())),
        closed,
    ] {
        let (service, mut req) = (layer.layer(hello()), get("/"));
        *req.method_mut() = Method::HEAD;
        let (head, get) = (
            at_once(send(&service, req)),
            at_once(send(&service, get("/"))),
        );
        assert!(head.status() == get.status() && head.body().is_end_stream());
        let length = at_once(text(get)).len().to_string();
        assert_eq!(header(&head, "content-length"), Some(&*length));
    }
}

#[tokio::test(start_paused = true)]
async fn the_hooks_response_is_sent_even_after_a_wait() {
    let db = Bulkhead::new(1);
    let _held = db.try_acquire(1).unwrap();
    let layer = BulkheadLayer::from(db)
        .wait(ms(10))
        .on_refusal(|rejection, req| {
            Response::builder()
                .status(418)
                .body(format!("{:?} {}", rejection.reason(), req.uri).into())
                .unwrap()
        });
    let response = send(&layer.layer(hello()), get("/tea")).await;
    assert_eq!(response.status(), 418);
    assert_eq!(text(response).await, "TimedOut /tea");
}

/// The second request of an hour, refused with this status and these headers.
async fn worded(
    status: u16,
    headers: &'static [(&str, &str)],
    req: Request<axum::body::Body>,
) -> Response<impl Body<Error: std::fmt::Debug>> {
    let layer = RateLayer::new(Quota::per_hour(1)).on_refusal(move |_, _| {
        let mut response = Response::builder().status(status);
        for &(name, value) in headers {
            response = response.header(name, value);
        }
        response.body("busy".into()).unwrap()
    });
    let service = layer.layer(hello());
    send(&service, get("/")).await;
    send(&service, req).await
}

#[tokio::test(start_paused = true)]
async fn the_layer_adds_the_status_and_the_wait_that_a_hook_left_out() {
    let rows: [(u16, &[_], u16, Option<&str>); 4] = [
        (420, &[], 420, Some("3600")),
        (200, &[], 429, Some("3600")),
        (429, &[("retry-after", "7")], 429, Some("7")),
        (303, &[("location", "/queue")], 303, None),
    ];
    for (status, headers, sent, wait) in rows {
        let response = worded(status, headers, get("/")).await;
        assert_eq!(response.status(), sent);
        assert_eq!(header(&response, "retry-after"), wait);
        assert_eq!(text(response).await, "busy");
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_client_gets_grpc_whatever_the_hook_wrote() {
    let rows: [(&[_], _, _); 3] = [
        (
            &[("content-type", "application/json"), ("x-id", "7")],
            "8",
            "3600000",
        ),
        (&[("grpc-status", "14"), ("x-id", "7")], "14", "3600000"),
        (&[("grpc-status", "16"), ("x-id", "7")], "16", "none"),
    ];
    for (headers, code, pushback) in rows {
        let call = with_headers("/", &[("content-type", "application/grpc")]);
        let response = worded(429, headers, call).await;
        assert!(response.status() == 200 && response.body().is_end_stream());
        let names = [
            "content-type",
            "grpc-status",
            "grpc-retry-pushback-ms",
            "x-id",
        ];
        assert_eq!(
            names.map(|name| header(&response, name).unwrap_or("none")),
            ["application/grpc", code, pushback, "7"]
        );
    }
}

#[test]
fn a_hook_that_starts_from_the_usual_response_has_the_last_word() {
    let layer = RateLayer::new(Quota::per_hour(1)).on_refusal(|rejection, req| {
        let mut response = rejection.to_response(req);
        *response.status_mut() = http::StatusCode::OK;
        *response.body_mut() = "busy".into();
        response.headers_mut().remove("retry-after");
        response.headers_mut().remove("grpc-retry-pushback-ms");
        response
    });
    let service = layer.layer(hello());
    at_once(send(&service, get("/")));
    let call = with_headers("/", &[("content-type", "application/grpc")]);
    let refusal = at_once(send(&service, call));
    assert_eq!(header(&refusal, "grpc-retry-pushback-ms"), None);
    let head = Request::head("/").body(Default::default()).unwrap();
    let response = at_once(send(&service, head));
    assert!(response.status() == 200 && header(&response, "retry-after").is_none());
    assert_eq!(header(&response, "content-length"), Some("4"));
}

#[test]
fn a_typed_layer_gives_a_boxed_error_and_has_hooks() {
    let layer = BulkheadLayer::new(1).typed().cost(|_| 2);
    let service = layer.layer(hello().map_err(tower::BoxError::from));
    let error = at_once(service.oneshot(get("/"))).unwrap_err();
    assert_eq!(
        error.downcast_ref::<Rejection>().unwrap().reason(),
        Reason::TooCostly
    );
}

#[test]
fn a_name_that_could_break_a_header_is_refused() {
    for name in ["", "a\r\nb", "é", &"x".repeat(65)] {
        assert!(
            std::panic::catch_unwind(|| Bulkhead::new(1).named(name)).is_err(),
            "{name:?}"
        );
    }
    assert!(std::panic::catch_unwind(|| Bulkhead::new(1).named("a").named("b")).is_err());
}

#[tokio::test]
async fn a_drain_accuses_the_client_of_no_policy() {
    let layer = RateLayer::from(RateLimiter::new(Quota::per_hour(9)).named("monthly"));
    layer.drain().await;
    let refusal = problem(send(&layer.layer(hello()), get("/")).await).await;
    assert_eq!(refusal["status"], 503);
    assert_eq!(refusal.get("violated-policies"), None);
}
