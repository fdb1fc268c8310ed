//! The admin routes.

use serde_json::{Value, json};
use tower::Layer;
use tower_weir::{ClientAddress, Key, LimitService, Limits};

use crate::support::*;
use crate::{load, request};

const FILE: &str = "
    requests = { block = { address = '203.0.113.0/24' }, exempt = { path = '/healthz' } }
    [rate.login]
    match = { method = 'POST', path = '/401' }
    key = ['ip', 'app:user']
    quota = '1 in any 1min'
    lock = '15min'
    show_keys = true
    [rate.tokens]
    match = { path = '/200' }
    except = { app = { plan = 'staff' } }
    key = 'app:user'
    plan = 'app:plan'
    quota = '1/h'
    plans = { pro = '600/min' }
    show_keys = true
    [bulkhead.db]
    limit = 1";

async fn ask(limits: &Limits, line: &str) -> (u16, Value) {
    let response = send(&limits.admin(), request(line, &[])).await;
    (
        response.status().as_u16(),
        serde_json::from_str(&text(response).await).unwrap_or_default(),
    )
}

#[tokio::test(start_paused = true)]
async fn usage_charges_nothing_and_the_list_has_the_counts() {
    let limits = load(FILE);
    let service = limits.layer().unwrap().layer(echo_status());
    passing(&service, 2, |_| {
        request("GET /200", &[("user", "acme"), ("plan", "pro")])
    })
    .await;
    let usage = json!([{ "quota": "600/min", "limit": 600, "used": 2, "remaining": 598, "resets_in": 0.2 }]);
    for _ in 0..2 {
        assert_eq!(
            ask(&limits, "GET /rate/tokens/usage?key=acme&plan=pro").await,
            (200, usage.clone())
        );
    }
    let list = ask(&limits, "GET /limits").await.1;
    assert_eq!(
        [&list[1]["name"], &list[1]["admitted"], &list[2]["name"]],
        [&json!("rate.tokens"), &json!(2), &json!("bulkhead.db")]
    );
    // The limit with plans has no one limit.
    assert_eq!(
        [&list[1]["limit"], &list[2]["limit"]],
        [&Value::Null, &json!(1)]
    );
}

#[tokio::test(start_paused = true)]
async fn support_sets_what_a_customer_has_used() {
    let limits = load(FILE);
    let service = limits.layer().unwrap().layer(echo_status());
    let call = || {
        status(
            &service,
            request("GET /200", &[("user", "a+b"), ("plan", "pro")]),
        )
    };
    // Once the key has a count, a plain plus finds it.
    for (key, used, expected) in [("a%2Bb", 2730, 429), ("a+b", 599, 200)] {
        let path = format!("/rate/tokens/usage?key={key}&plan=pro");
        assert_eq!(
            ask(&limits, &format!("PUT {path}&used={used}")).await.0,
            204
        );
        assert_eq!(
            ask(&limits, &format!("GET {path}")).await.1[0]["used"],
            used
        );
        assert_eq!([call().await, call().await], [expected, 429]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_count_is_set_and_followed_whichever_key_the_code_makes_of_its_text() {
    let limits = load("rate.api.quota = '1000 in any 30d'\nrate.free.quota = 'unlimited'");
    let by_number = limits.rate_with("api", |layer| layer.key(|_| Some(Key::from(42u64))));
    let service = by_number.unwrap().layer(hello());
    assert_eq!(
        ask(&limits, "PUT /rate/api/usage?used=700&key=42").await.0,
        204
    );
    assert_eq!(status(&service, get("/")).await, 200);
    assert_eq!(
        ask(&limits, "GET /rate/api/usage?key=42").await.1[0]["used"],
        701
    );

    let (status, body) = ask(&limits, "PUT /rate/free/usage?used=5").await;
    assert!(status == 400 && body.to_string().contains("unlimited"));
}

#[tokio::test(start_paused = true)]
async fn own_headers_are_told_the_name_of_each_limit_through_reloads() {
    let file = |quota| {
        format!(
            "rate.all = {{ match = 'all', quota = '{quota}' }}\nrate.named.quota = '5/h'\nbulkhead.db = {{ match = 'all', limit = 9 }}"
        )
    };
    let limits = load(&file("9/h")).usage_headers(|name, usage, headers| {
        let line = format!("{name} {}/{}", usage[0].used(), usage[0].limit());
        headers.append("x-usage", line.try_into().unwrap());
    });
    let service = (limits.layer().unwrap(), limits.rate("named").unwrap()).layer(hello());
    for (quota, expected) in [
        ("9/h", ["named 1/5", "all 1/9"]),
        ("3/h", ["named 2/5", "all 1/3"]),
    ] {
        limits.reload(file(quota).parse().unwrap()).unwrap();
        let response = send(&service, get("/")).await;
        assert_eq!(
            response
                .headers()
                .get_all("x-usage")
                .iter()
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn support_finds_a_locked_key_and_clears_it() {
    let limits = load(FILE);
    let service = limits.layer().unwrap().layer(echo_status());
    let attempt = || {
        status(
            &service,
            request("POST /401", &[("user", "a\"da"), ("peer", "2001:db8::1")]),
        )
    };
    for expected in [401, 429, 429] {
        assert_eq!(attempt().await, expected);
    }
    let top = json!([{ "key": ["2001:db8::/56", "a\"da"], "refused": 2 }]);
    assert_eq!(ask(&limits, "GET /rate/login/top").await.1, top);
    let usage = "/rate/login/usage?key=2001:db8::9&key=a%22da";
    assert_eq!(
        ask(&limits, &format!("GET {usage}")).await.1[0]["resets_in"],
        900.0
    );
    assert_eq!(ask(&limits, &format!("DELETE {usage}")).await.0, 204);
    assert_eq!(attempt().await, 401);
}

#[tokio::test]
async fn explain_runs_the_matcher() {
    let rows = [
        (
            "method=post&path=//401/&address=192.0.2.7",
            false,
            false,
            json!(["rate.login"]),
        ),
        (
            "path=/200&host=a.example&header:x-a=1",
            false,
            false,
            json!(["rate.tokens"]),
        ),
        ("path=/200&app:plan=staff", false, false, json!([])),
        ("path=/healthz", true, false, json!([])),
        ("path=/healthz&address=203.0.113.9", false, true, json!([])),
    ];
    for (query, exempt, blocked, limits) in rows {
        let expected = json!({ "exempt": exempt, "blocked": blocked, "limits": limits });
        assert_eq!(
            ask(&load(FILE), &format!("GET /explain?{query}")).await,
            (200, expected),
            "{query}"
        );
    }
}

#[tokio::test]
async fn a_bad_request_names_its_cause() {
    let rows = [
        ("GET /rate/nope/usage?key=a", 404, "no [rate.nope]"),
        ("GET /bulkhead/db/top", 404, "show_keys"),
        ("GET /rate/tokens/usage", 400, "`key`"),
        (
            "GET /rate/login/usage?key=nonsense&key=a",
            400,
            "not an address",
        ),
        (
            "GET /rate/tokens/usage?key=a&billing_day=32",
            400,
            "billing_day",
        ),
        ("GET /rate/tokens/usage?key=a&plna=pro", 400, "plna"),
        ("GET /explain?method=GET", 400, "`path`"),
        ("GET /explain?path=/&app:usr=a", 400, "usr"),
        ("PUT /rate/tokens/usage?key=a", 400, "`used`"),
        ("PUT /rate/tokens/usage?key=a&used=1&used=2", 400, "once"),
        ("PUT /rate/tokens/usage?key=a&used=-1", 400, "whole number"),
        (
            "PUT /rate/tokens/usage?key=a&used=2.730",
            400,
            "whole number",
        ),
        (
            "PUT /rate/tokens/usage?key=a&used=99999999999999999999",
            400,
            "whole number",
        ),
        ("PUT /rate/tokens/usage?key=a+b&used=1", 400, "%2B"),
        ("GET /rate/tokens/usage?key=a&used=1", 400, "used"),
        ("POST /limits", 405, "method"),
    ];
    for (line, expected, cause) in rows {
        let (status, body) = ask(&load(FILE), line).await;
        assert!(
            status == expected && body["error"].as_str().unwrap().contains(cause),
            "{line}: {status} {body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_top_keys_are_found_among_a_million_and_fade() {
    let limits =
        load("bulkhead.b = { match = 'all', limit = 0, key = 'query:k', show_keys = true }");
    let (service, mut rng) = (
        limits.layer().unwrap().layer(hello()),
        fastrand::Rng::with_seed(1),
    );
    let mut counts = std::collections::HashMap::<u64, u64>::new();
    for _ in 0..100_000 {
        // Zipf's law: the share of a key is one over its rank.
        let key = 1e6_f64.powf(rng.f64()) as u64;
        *counts.entry(key).or_default() += 1;
        at_once(send(&service, get(&format!("/?k={key}"))));
    }
    let mut truth: Vec<_> = counts.into_iter().collect();
    truth.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let top = limits.admin().most_refused("bulkhead.b").unwrap();
    let is_found =
        |(key, _): &&(u64, u64)| top[..20].iter().any(|found| found.0 == [key.to_string()]);
    assert!(
        truth[..20].iter().filter(is_found).count() >= 19,
        "{:?}",
        &top[..20]
    );

    tokio::time::advance(secs(3 * 3600)).await;
    send(&service, get(&format!("/?k={}", "%C3%A9".repeat(500)))).await;
    assert_eq!(
        limits.admin().most_refused("bulkhead.b").unwrap(),
        [(vec!["é".repeat(48)], 1)]
    );
}

#[tokio::test]
async fn the_calls_take_a_rate_limits_name_with_or_without_its_kind() {
    let admin = load(FILE).admin();
    for name in ["tokens", "rate.tokens"] {
        assert_eq!(
            admin
                .for_key(name, ["acme"])
                .unwrap()
                .usage()
                .await
                .unwrap()[0]
                .limit(),
            1
        );
        assert_eq!(admin.most_refused(name).unwrap(), []);
    }
    let error = admin.for_key("bulkhead.db", ["acme"]).unwrap_err();
    assert_eq!(
        axum::response::IntoResponse::into_response(error).status(),
        404
    );
}

/// Spends a quota of one, and then resets it with this query. Returns the status of the reset, and whether
/// the client passes afterwards.
async fn reset(
    limits: &Limits,
    service: LimitService<Handler>,
    headers: &[(&str, &str)],
    query: &str,
) -> (u16, bool) {
    assert_eq!(passing(&service, 2, |_| request("GET /", headers)).await, 1);
    let usage = ask(limits, &format!("GET /rate/a/usage?{query}")).await;
    let answer = ask(limits, &format!("DELETE /rate/a/usage?{query}"))
        .await
        .0;
    assert!(answer != 204 || usage.1[0]["remaining"] == 0, "{usage:?}");
    (
        answer,
        status(&service, request("GET /", headers)).await == 200,
    )
}

#[tokio::test(start_paused = true)]
async fn a_reset_of_a_key_that_code_makes_works_or_fails() {
    let address = "192.0.2.7".parse::<std::net::IpAddr>().unwrap();
    let rows = [
        (Key::new("42"), "key=42", (204, true)),
        (Key::from(42), "key=42", (204, true)),
        (Key::from(-42), "key=-42", (204, true)),
        (Key::from(address), "key=192.0.2.7", (204, true)),
        (
            Key::join([Key::new("a"), Key::new("b")]),
            "key=a,b",
            (404, false),
        ),
        (Key::new([0xab; 16]), "key=abababab", (404, false)),
    ];
    for (key, query, expected) in rows {
        let limits = load("rate.a.quota = '1/h'");
        let layer = limits.rate_with("a", |layer| layer.key(move |_| Some(key)));
        let service = layer.unwrap().layer(hello());
        assert_eq!(
            reset(&limits, service, &[], query).await,
            expected,
            "{query}"
        );
    }

    let limits = load("rate.a.quota = '1/h'");
    let client = ClientAddress::new().ipv6_prefix(64);
    let layer = limits.rate_with("a", |layer| layer.key_by_address(client));
    let service = layer.unwrap().layer(hello());
    let peer = [("peer", "2001:db8:0:1::1")];
    assert_eq!(
        reset(&limits, service, &peer, "key=2001:db8:0:1::9").await,
        (204, true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_reset_finds_a_key_as_it_is_typed_or_as_top_shows_it() {
    let long = "x".repeat(200);
    let rows = [
        (None, ""),
        (Some(""), ""),
        (Some("ada+x@a.com"), "ada+x@a.com"),
        (Some("ada+x@a.com"), "ada%2Bx%40a.com"),
        (Some("ada x"), "ada+x"),
        (Some(&*long), &long[..48]),
    ];
    for (user, typed) in rows {
        let limits = load(
            "rate.a = { match = 'all', key = ['ip', 'app:user'], quota = '1/h', show_keys = true }",
        );
        let service = limits.layer().unwrap().layer(hello());
        let headers = Vec::from_iter(user.map(|user| ("user", user)));
        let query = format!("key=198.51.100.1&key={typed}");
        assert_eq!(
            reset(&limits, service, &headers, &query).await,
            (204, true),
            "{query}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_of_a_text_that_top_shows_for_several_keys_is_an_error() {
    let limits =
        load("rate.a = { match = 'all', key = 'app:user', quota = '0/h', show_keys = true }");
    let service = limits.layer().unwrap().layer(hello());
    let start = "x".repeat(96);
    passing(&service, 2, |n| {
        request("GET /", &[("user", &format!("{start}{n}"))])
    })
    .await;
    let (status, error) = ask(&limits, &format!("DELETE /rate/a/usage?key={start}")).await;
    assert!(
        status == 400 && error.to_string().contains("whole key"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_reset_finds_a_prefix_that_code_has_chosen() {
    for query in ["key=2001:db8:0:1::9", "key=2001:db8:0:1::/64"] {
        let limits = load("rate.a.quota = '1/h'");
        let client = ClientAddress::new().ipv6_prefix(64);
        let layer = limits.rate_with("a", |layer| layer.key(move |req| client.key(req)));
        let service = layer.unwrap().layer(hello());
        let peer = [("peer", "2001:db8:0:1::1")];
        assert_eq!(reset(&limits, service, &peer, query).await, (204, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_program_can_ask_about_a_customer_who_has_used_nothing() {
    let limits = load("rate.a.quota = '1/h'");
    let joined = Key::join([Key::new("a"), Key::new("b")]);
    let layer = limits.rate_with("a", |layer| layer.key(move |_| Some(joined)));
    status(&layer.unwrap().layer(hello()), get("/")).await;

    let ada = limits.admin().for_key("a", ["ada"]).unwrap();
    assert_eq!(ada.usage().await.unwrap()[0].remaining(), 1);
    assert_eq!(ada.reset().await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_plus_in_a_query_resets_one_customer() {
    let limits = load("rate.a = { match = 'all', key = 'app:user', quota = '1/h' }");
    let service = limits.layer().unwrap().layer(hello());
    let both = async || {
        let of = |user| status(&service, request("GET /", &[("user", user)]));
        [of("a b").await, of("a+b").await]
    };
    both().await;
    ask(&limits, "DELETE /rate/a/usage?key=a+b").await;
    assert_eq!(both().await, [200, 429]);
}
