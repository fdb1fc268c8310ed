//! Which requests a limit, a block or an exemption covers.

use axum::Router;
use fastrand::Rng;
use tower::Layer;

use crate::support::*;
use crate::{load, request};

/// A closed bulkhead answers 503 to whatever it covers.
fn closed(matches: &str, more: &str) -> tower_weir::LimitService<Handler> {
    load(&format!(
        "{more}\nbulkhead.closed = {{ limit = 0, match = {matches} }}"
    ))
    .layer()
    .unwrap()
    .layer(hello())
}

#[tokio::test]
async fn every_field_of_a_match_must_hold_and_one_value_of_each() {
    type Row<'a> = (&'a str, &'a str, &'a [(&'a str, &'a str)], bool);
    let login = "{ method = 'post', path = '/login' }";
    let rows: &[Row] = &[
        (login, "POST /login", &[], true),
        (login, "POST //login/", &[], true),
        (login, "POST /%6Cogin?x=1", &[], true),
        (login, "GET /login", &[], false),
        (login, "POST /login/x", &[], false),
        ("{ method = 'GET' }", "HEAD /", &[], true),
        ("{ path = '/v1/{*rest}' }", "GET /v1/a/b", &[], true),
        ("{ path = '/v1/{*rest}' }", "GET /v1", &[], false),
        (
            "{ path = ['/a', '/users/{id}/export'] }",
            "GET /users/a%2Fb/%65xport",
            &[],
            true,
        ),
        ("{ path = '/café' }", "GET /caf%C3%A9", &[], true),
        (
            "{ host = 'example.com' }",
            "GET /",
            &[("host", "Example.com.:8443")],
            true,
        ),
        (
            "{ host = 'example.com' }",
            "GET /",
            &[("host", "example.org")],
            false,
        ),
        (
            "{ address = ['10.0.0.0/8', '10.1.0.0/16'] }",
            "GET /",
            &[("peer", "10.2.0.1")],
            true,
        ),
        (
            "{ address = '10.0.0.0/8', path = '/' }",
            "GET /",
            &[("peer", "::ffff:10.2.0.1")],
            true,
        ),
        (
            "{ address = '10.0.0.0/8', path = '/' }",
            "GET /",
            &[],
            false,
        ),
        (
            "{ header = { X-Tier = ['a', 'b'] } }",
            "GET /",
            &[("x-tier", "c"), ("x-tier", "b")],
            true,
        ),
        (
            "[{ path = '/a' }, { app = { user = 7 } }]",
            "GET /",
            &[("user", "7")],
            true,
        ),
        (
            "{ app = { user = 'a', plan = 'b' } }",
            "GET /",
            &[("user", "a")],
            false,
        ),
        ("'all'", "OPTIONS /", &[], true),
    ];
    for &(matches, line, headers, covered) in rows {
        let answer = status(&closed(matches, ""), request(line, headers)).await;
        assert_eq!(answer == 503, covered, "{matches} on {line} {headers:?}");
    }
}

#[tokio::test]
async fn only_a_request_that_is_plainly_exempt_is_let_off() {
    let service = closed(
        "'all'",
        "requests.exempt = { method = 'GET', path = ['/healthz', '/static/{*file}'] }",
    );
    for line in ["GET /healthz", "GET /static/a%20b/c/"] {
        assert_eq!(status(&service, request(line, &[])).await, 200, "{line}");
    }
    let sly = [
        "/healthz/../v1/chat",
        "/v1/../healthz",
        "/%68ealthz",
        "/healthz/",
        "/static/..%2Fadmin",
    ];
    for line in sly
        .map(|path| format!("GET {path}"))
        .iter()
        .map(String::as_str)
        .chain(["HEAD /healthz"])
    {
        assert_eq!(status(&service, request(line, &[])).await, 503, "{line}");
    }
}

#[tokio::test]
async fn no_respelling_gets_past_a_limit_or_a_block() {
    let (limited, blocked) = (
        closed("{ path = '/api/users/{id}/export' }", ""),
        closed(
            "{ path = '/none' }",
            "requests.block = { path = '/api/{*rest}' }",
        ),
    );
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let mut path = String::new();
        for segment in ["api", "users", "42", "export"] {
            path += ["/", "/", "//", "/./", "/x/../", "/%2e/", "/x/%2E%2e/"][rng.usize(..7)];
            let spell = |byte| {
                if rng.u8(..4) == 0 {
                    format!("%{byte:02x}")
                } else {
                    char::from(byte).into()
                }
            };
            path.extend(segment.bytes().map(spell));
        }
        let line = format!("GET {path}{}", ["", "/", "//", "/."][rng.usize(..4)]);
        assert_eq!(status(&limited, request(&line, &[])).await, 503, "{line}");
        assert_eq!(status(&blocked, request(&line, &[])).await, 403, "{line}");
    }
}

#[tokio::test]
async fn a_block_comes_first_and_gives_no_detail() {
    let service = closed(
        "'all'",
        "requests = { block = { app = { user = 'x' } }, exempt = 'all' }",
    );
    let response = send(&service, request("GET /", &[("user", "x")])).await;
    assert_eq!(
        text(response).await,
        r#"{"title":"Forbidden","status":403}"#
    );
    let call = request(
        "POST /a.B/C",
        &[("user", "x"), ("content-type", "application/grpc")],
    );
    assert_eq!(
        header(&send(&service, call).await, "grpc-status"),
        Some("7")
    );
}

#[tokio::test]
async fn a_rule_on_addresses_needs_an_address() {
    let service = closed("{ path = '/admin', address = '10.0.0.0/8' }", "");
    assert_eq!(status(&service, get("/admin")).await, 500);
    assert_eq!(status(&service, get("/other")).await, 200);
}

#[tokio::test]
async fn under_a_nested_router_a_path_is_the_one_that_the_client_sent() {
    let layer = load("bulkhead.closed = { limit = 0, match = { path = '/api/users' } }")
        .layer()
        .unwrap();
    let users = Router::new()
        .route("/users", axum::routing::get("ok"))
        .layer(layer);
    assert_eq!(
        status(&Router::new().nest("/api", users), get("/api/users")).await,
        503
    );
}
