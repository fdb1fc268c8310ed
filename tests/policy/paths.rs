//! Paths are covered as axum routes them, and give one key however they are spelt.

use axum::Router;
use axum::extract::RawPathParams;
use fastrand::Rng;
use tower::Layer;

use crate::support::*;
use crate::{load, request};

fn random_route(rng: &mut Rng) -> String {
    let mut route = String::new();
    for n in 0..rng.usize(1..=4) {
        let segment = ["a", "b", "a%20b", "", "{p}", "{p}", "v{p}"][rng.usize(..7)];
        route += &format!("/{}", segment.replace('p', &format!("p{n}")));
    }
    route + ["", "", "/", "/{*rest}"][rng.usize(..4)]
}

/// Most of these are near the route, so that axum routes a good part of them.
fn random_path(rng: &mut Rng, route: &str) -> String {
    const ODD: [&str; 12] = [
        "", "", "a", "b", "v", ".", "..", "%2e%2E", "%61", "a%2Fb", "%2F", "x/y",
    ];
    let mut path = String::new();
    for segment in route.split('/').skip(1) {
        let odd = ODD[rng.usize(..ODD.len())];
        path.push('/');
        match segment.split_once('{') {
            _ if rng.u8(..10) == 0 => path += odd,
            Some((prefix, _)) => path.extend([prefix, odd]),
            None => path += segment,
        }
    }
    path + ["", "", "", "/", "/a"][rng.usize(..5)]
}

/// It answers with the route's first parameter.
fn router(route: &str) -> Router {
    let first = async |params: RawPathParams| {
        let value = params.iter().next().map(|(_, value)| value);
        value.unwrap_or_default().to_owned()
    };
    Router::new().route(route, axum::routing::get(first))
}

#[tokio::test]
async fn limits_and_blocks_cover_all_that_axum_routes_and_exemptions_nothing_else() {
    let mut rng = Rng::with_seed(1);
    let mut routed = 0;
    let mut let_off = 0;
    for _ in 0..300 {
        let route = random_route(&mut rng);
        let under = |file: String| load(&file).layer().unwrap().layer(hello());
        let closed = "bulkhead.closed = { limit = 0, match";
        let limited = under(format!("{closed}.path = '{route}' }}"));
        let blocked = under(format!("requests.block.path = '{route}'"));
        let exempt = under(format!(
            "requests.exempt.path = '{route}'\n{closed} = 'all' }}"
        ));
        let axum = router(&route);
        for _ in 0..40 {
            let line = format!("GET {}", random_path(&mut rng, &route));
            let req = || request(&line, &[]);
            if status(&axum, req()).await == 200 {
                routed += 1;
                assert_eq!(status(&limited, req()).await, 503, "{route}: {line}");
                assert_eq!(status(&blocked, req()).await, 403, "{route}: {line}");
            } else if !route.contains("//") {
                // In the file, a doubled slash is taken for a slip.
                assert_eq!(status(&exempt, req()).await, 503, "{route}: {line}");
            }
            let_off += u32::from(status(&exempt, req()).await == 200);
        }
    }
    assert!(routed > 3000 && let_off > 500, "{routed} and {let_off}");
}

#[tokio::test(start_paused = true)]
async fn requests_in_which_axum_finds_the_same_parameter_share_a_key() {
    let mut rng = Rng::with_seed(2);
    let mut repeats = 0;
    for _ in 0..300 {
        let route = random_route(&mut rng);
        let Some((_, name)) = route.split_once("{p") else {
            continue;
        };
        let name = &name[..1];
        let file =
            format!("rate.a = {{ match.path = '{route}', key = 'param:p{name}', quota = '1/h' }}");
        let limited = load(&file).layer().unwrap().layer(hello());
        let axum = router(&route);
        let mut seen = std::collections::HashSet::new();
        for _ in 0..40 {
            let line = format!("GET {}", random_path(&mut rng, &route));
            let response = send(&axum, request(&line, &[])).await;
            if response.status() != 200 {
                continue;
            }
            let answer = status(&limited, request(&line, &[])).await;
            let is_new = seen.insert(text(response).await);
            repeats += u32::from(!is_new);
            assert_eq!(answer == 200, is_new, "{route}: {line}");
        }
    }
    assert!(repeats > 1000, "{repeats}");
}

async fn passed(paths: &str, key: &str, sent: &[&str]) -> usize {
    let file = format!("rate.a = {{ match.path = {paths}, key = '{key}', quota = '1/h' }}");
    let service = load(&file).layer().unwrap().layer(hello());
    passing(&service, sent.len(), |n| get(sent[n])).await
}

#[tokio::test(start_paused = true)]
async fn the_rest_of_a_path_is_one_key_however_it_is_spelt() {
    let spellings = [
        "/files/a/b",
        "/files/a//b",
        "/files/a/./b",
        "/files/x/../a/b",
        "/files/../files/a/b",
        "/files/a%2Fb/",
    ];
    assert_eq!(
        passed("'/files/{*name}'", "param:name", &spellings).await,
        1
    );
    let files = ["/files/a/b", "/files/a/c", "/files/ab"];
    assert_eq!(passed("'/files/{*name}'", "param:name", &files).await, 3);
}

#[tokio::test(start_paused = true)]
async fn dot_segments_do_not_lead_to_the_parameter_of_another_path() {
    let paths = "['/a/{id}', '/b/{id}/{*rest}']";
    let sent = ["/b/ada/x", "/b/ada/../../a/1", "/b/ada/../2/x"];
    assert_eq!(passed(paths, "param:id", &sent).await, 1);
    let sent = ["/en/a", "/en%2F1/a", "/en%2F2/a"];
    assert_eq!(passed("'/{lang}/{*page}'", "param:page", &sent).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_last_parameter_is_never_empty() {
    let sent = ["/users/", "/users/", "/users", "/users"];
    assert_eq!(passed("'/users/{id}'", "host", &sent).await, 4);
}
