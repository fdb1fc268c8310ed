//! The rules that real services have: by what a request has, lacks or contains, and keys of all sources.

use tower::Layer;
use tower_weir::{LimitService, Limits, LimitsConfig};

use crate::support::*;
use crate::{load, request};

type Headers<'a> = &'a [(&'a str, &'a str)];

fn serve(limits: &Limits) -> LimitService<Handler> {
    limits.layer().unwrap().layer(hello())
}

/// How many of ten such requests pass.
async fn served(service: &LimitService<Handler>, line: &str, headers: Headers<'_>) -> usize {
    passing(service, 10, |_| request(line, headers)).await
}

/// Whether `matches` holds where it limits a request, and where it lets one off.
async fn holds(matches: &str, line: &str, headers: Headers<'_>) -> (bool, bool) {
    let refuses = async |fields: String| {
        let limits = load(&format!("bulkhead.closed = {{ limit = 0, {fields} }}"));
        status(&serve(&limits), request(line, headers)).await == 503
    };
    (
        refuses(format!("match = {matches}")).await,
        !refuses(format!("match = 'all', except = {matches}")).await,
    )
}

const YES: (bool, bool) = (true, true);
const NO: (bool, bool) = (false, false);
const ONLY_TO_LIMIT: (bool, bool) = (true, false);

#[tokio::test(start_paused = true)]
async fn tokens_guests_and_an_office_each_have_their_own_limit() {
    let service = serve(&load(
        r#"[rate.tokens]
        match = { has = "header:authorization" }
        key = "header:authorization"
        quota = "5 per calendar year"

        [rate.guests]
        match = { lacks = "header:authorization" }
        key = "ip"
        quota = "0.2/s burst 2"
        overrides = { "10.0.0.0/8" = "7/h", "10.9.0.0/16" = "3/h" }"#,
    ));
    let rows: &[(Headers, usize)] = &[
        (&[("authorization", "Bearer a")], 5),
        (&[("authorization", "bearer  a")], 0),
        (&[("authorization", "Bearer b")], 5),
        (&[], 2),
        (&[("authorization", "")], 0),
        (&[("authorization", " "), ("authorization", "Bearer c")], 0),
        (&[("peer", "198.51.100.2")], 2),
        (&[("peer", "10.0.0.1")], 7),
        (&[("peer", "10.0.0.2")], 7),
        (&[("peer", "10.9.0.1")], 3),
    ];
    for &(headers, expected) in rows {
        assert_eq!(
            served(&service, "GET /", headers).await,
            expected,
            "{headers:?}"
        );
    }
}

#[tokio::test]
async fn presence_is_asked_of_any_source_and_an_empty_value_counts_against_the_client() {
    let rows: &[(&str, Headers, _)] = &[
        ("GET /", &[], (NO, YES)),
        (
            "GET /?pages=2&x=page",
            &[("cookie", "ids=1; x=id; id")],
            (NO, YES),
        ),
        ("GET /?page=2", &[], (YES, NO)),
        ("GET /?a=1&p%61ge=2", &[], (YES, NO)),
        ("GET /", &[("X-Key", "1")], (YES, NO)),
        (
            "GET /",
            &[("cookie", "a=1"), ("cookie", "b=2;id=3")],
            (YES, NO),
        ),
        ("GET /", &[("user", "ada")], (YES, NO)),
        ("GET /?page", &[], (ONLY_TO_LIMIT, ONLY_TO_LIMIT)),
        ("GET /?page=2&page=", &[], (ONLY_TO_LIMIT, ONLY_TO_LIMIT)),
        (
            "GET /",
            &[("cookie", "id=\"\"")],
            (ONLY_TO_LIMIT, ONLY_TO_LIMIT),
        ),
        ("GET /?page=", &[("x-key", "1")], (YES, NO)),
    ];
    let sources = "['header:x-key', 'query:page', 'cookie:id', 'app:user']";
    for &(line, headers, expected) in rows {
        let has = holds(&format!("{{ has = {sources} }}"), line, headers).await;
        let lacks = holds(&format!("{{ lacks = {sources} }}"), line, headers).await;
        assert_eq!((has, lacks), expected, "{line} {headers:?}");
    }
}

#[tokio::test]
async fn a_crawler_is_known_by_any_of_fifty_words_in_any_case() {
    let words: String = (0..47).map(|n| format!("'crawler{n}x', ")).collect();
    let matches =
        format!("{{ contains.'header:user-agent' = [{words} 'Bot', 'robots', 'Яндекс', 'οδος'] }}");
    let rows: &[(&[&str], _)] = &[
        (&["Mozilla/5.0 (compatible; GoogleBOT/2.1)"], YES),
        (&["a CRAWLER46X"], YES),
        (&["яНДЕКС/3"], YES),
        (&["é bot"], YES),
        (&["ΟΔΟΣ"], YES),
        (&["crawler46 b-o-t"], NO),
        (&[], NO),
        (&["curl", "bot"], ONLY_TO_LIMIT),
        (&["bot", "curl", "bot"], ONLY_TO_LIMIT),
        (&["robots", "bot"], YES),
    ];
    for &(agents, expected) in rows {
        let headers: Vec<_> = agents.iter().map(|&agent| ("user-agent", agent)).collect();
        assert_eq!(
            holds(&matches, "GET /", &headers).await,
            expected,
            "{agents:?}"
        );
    }
}

#[tokio::test]
async fn words_are_found_in_every_spelling_and_every_source_must_have_one() {
    let matches = "{ contains = { path = '.php', 'query:q' = 'a b' }, method = 'GET' }";
    let rows = [
        ("GET /x.PHP/?q=xA+b", YES),
        ("GET /x%2Ephp?%71=a%20b", YES),
        ("GET /x.php/../y?q=a+b", ONLY_TO_LIMIT),
        ("GET /x.php?q=1&r=2&q=a+b", ONLY_TO_LIMIT),
        ("GET /x.php?r=a+b", NO),
        ("GET /x?q=a+b.php", NO),
    ];
    for (line, expected) in rows {
        assert_eq!(holds(matches, line, &[]).await, expected, "{line}");
    }
}

#[tokio::test]
async fn overlapping_words_apply_all_their_limits() {
    let limit = |word| {
        format!(
            "rate.{word} = {{ match.contains.'header:user-agent' = '{word}', quota = '1/s' }}\n"
        )
    };
    let limits = load(&["bot", "googlebot", "google", "bing"].map(limit).concat());
    let (req, _) = request("GET /", &[("user-agent", "Googlebot")]).into_parts();
    let met = ["rate.bot", "rate.google", "rate.googlebot"].map(String::from);
    assert_eq!(
        limits.admin().explain(&req).unwrap(),
        tower_weir::Explanation::Limited(met.into())
    );
}

#[tokio::test]
async fn a_wildcard_covers_the_names_at_any_depth_below_it() {
    let matches = "{ host = ['*.Example.com', 'example.org'] }";
    let deep = format!("{}example.com", "a.".repeat(20_000));
    let rows = [
        ("api.example.com", YES),
        ("A.b.EXAMPLE.com.:8443", YES),
        (&deep, YES),
        ("example.org", YES),
        ("example.com", NO),
        ("badexample.com", NO),
        ("a.example.com.evil.test", NO),
        ("a.example.org", NO),
    ];
    for (host, expected) in rows {
        assert_eq!(
            holds(matches, "GET /", &[("host", host)]).await,
            expected,
            "{host:.40}"
        );
    }

    let limits = load(
        "requests.exempt.host = '*.example.com'\nbulkhead.closed = { limit = 0, match = 'all' }",
    );
    let two_hosts = with_headers("http://a.example.com/", &[("host", "other.test")]);
    assert_eq!(status(&serve(&limits), two_hosts).await, 503);
}

#[tokio::test(start_paused = true)]
async fn no_respelling_of_a_cookie_method_or_path_makes_a_fresh_key() {
    let limits = load(
        "[rate.a]\nmatch = 'all'\nkey = ['cookie:id', 'method', 'path']\nquota = '1/h'
        overrides = { 'v%69p, post, //x/./y/' = '4/h' }",
    );
    let service = serve(&limits);
    let rows = [
        ("GET /x/y", "id=a", 1),
        ("HEAD /x/y?z", "id=a", 0),
        ("get //%78/./z/../y/", "id=a", 0),
        ("GET /x/y", "b=1;  id = \"%61\" ; id=a", 0),
        ("GET /x/y", "id=b", 1),
        ("PUT /x/y", "id=a", 1),
        ("GET /x/z", "id=a", 1),
        ("POST /x/y", "id=vip", 4),
        ("GET /x/y", "id=1; id=a", 0),
        ("GET /x/y", "id=a; %69d=", 0),
        ("GET /x/y", "", 1),
    ];
    for (line, cookies, expected) in rows {
        assert_eq!(
            served(&service, line, &[("cookie", cookies)]).await,
            expected,
            "{line} {cookies}"
        );
    }
    let ambiguous = send(&service, request("GET /", &[("cookie", "id=1; id=2")])).await;
    assert_eq!(
        (
            ambiguous.status().as_u16(),
            header(&ambiguous, "retry-after")
        ),
        (400, None)
    );
    let key = limits.admin().for_key("a", ["a", "get", "/x//y"]).unwrap();
    key.reset().await.unwrap();
    assert_eq!(served(&service, "GET /x/y", &[("cookie", "id=a")]).await, 1);
}

#[tokio::test]
async fn each_field_changes_live_and_is_explained() {
    let rows = [
        ("has = 'cookie:id'", "cookie:id=1"),
        ("has = 'query:q'", "query:q=a"),
        ("lacks = 'header:x-key'", "header:x-other=1"),
        ("contains.'query:q' = 'a&b'", "query:q=a%26b"),
        ("host = '*.example.com'", "host=a.example.com"),
    ];
    let file = |field| format!("bulkhead.closed = {{ limit = 0, match = {{ {field} }} }}");
    let limits = load(&file("path = '/none'"));
    let service = serve(&limits);
    let sent = [("cookie", "id=1"), ("host", "a.example.com")];
    for (field, query) in rows {
        for (field, expected) in [("path = '/none'", 200), (field, 503)] {
            limits.reload(file(field).parse().unwrap()).unwrap();
            assert_eq!(
                status(&service, request("GET /?q=a%26b", &sent)).await,
                expected,
                "{field}"
            );
            let explained = send(
                &limits.admin(),
                get(&format!("/explain?path=/?z=1&{query}")),
            )
            .await;
            assert_eq!(
                text(explained).await.contains("closed"),
                expected == 503,
                "{field}"
            );
        }
    }
}

#[test]
fn a_mistake_names_its_cause() {
    let rows = [
        ("match.has = 'ip'", "`has` takes"),
        ("match.lacks = ['host', 'path']", "`lacks` takes"),
        ("match.has = []", "empty list"),
        ("match.has = 'authorization'", "header:NAME"),
        ("match.contains = {}", "empty tables"),
        ("match.contains.user-agent = 'bot'", "header:NAME"),
        ("match.contains.ip = '10.'", "use `address`"),
        ("match.contains.host = ['a', ' ']", "1 to 256 bytes"),
        ("match.host = 'api.*.com'", "*.example.com"),
        ("match.host = '*example.com'", "*.example.com"),
        ("match.host = '*.'", "*.example.com"),
        ("key = 'method', overrides.head = '9/s'", "counts as GET"),
        ("plan = 'method', plans.HEAD = '9/s'", "counts as GET"),
    ];
    for (fields, cause) in rows {
        let file = format!("rate.a = {{ quota = '1/s', {fields} }}");
        let error = file.parse::<LimitsConfig>().unwrap_err().to_string();
        assert!(
            error.starts_with("line 1: rate.a.") && error.contains(cause),
            "{error}"
        );
    }
}
