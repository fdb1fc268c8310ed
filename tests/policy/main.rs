//! The policy layer, its reloads, and the admin routes.

mod admin;
mod by_name;
mod clients;
mod counting;
#[cfg(all(unix, feature = "redis", feature = "state"))]
mod example;
mod isolation;
mod limits;
#[cfg(all(feature = "redis", feature = "state"))]
mod manual;
mod matching;
mod mistakes;
mod paths;
mod reload;
mod shapes;
mod sizes;
#[cfg(all(target_os = "linux", feature = "redis", feature = "state"))]
mod soak;
#[cfg(feature = "state")]
mod state;
mod storm;
#[path = "../support/mod.rs"]
mod support;
mod waiters;
mod warnings;

use std::net::SocketAddr;

use axum::body::Body;
use http::Request;
use tower_weir::Limits;

/// The values `user`, `plan`, `tokens` and `day` come from headers of those names.
fn load(file: &str) -> Limits {
    ["user", "plan", "tokens", "day"].into_iter().fold(
        Limits::new(file.parse().unwrap()),
        |limits, name| {
            limits.app_text(name, move |req| {
                Some(req.headers.get(name)?.to_str().ok()?.into())
            })
        },
    )
}

/// `line` is a method and a path. The peer is 198.51.100.1, unless there is a header `peer`.
fn request(line: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let (method, path) = line.split_once(' ').unwrap();
    let mut req = support::with_headers("/", headers);
    *req.method_mut() = method.parse().unwrap();
    *req.uri_mut() = http::Uri::builder().path_and_query(path).build().unwrap();
    let peer = req
        .headers()
        .get("peer")
        .map_or("198.51.100.1", |peer| peer.to_str().unwrap());
    let peer = SocketAddr::new(peer.parse().unwrap(), 4711);
    req.extensions_mut().insert(peer);
    req
}
