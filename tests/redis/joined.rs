//! A request that one shared limit refuses takes nothing from the others.

use futures::future::join_all;
use http::request::Parts;
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Key, RateLayer, RedisBulkhead, RedisRateLimiter};

use crate::server::*;
use crate::support::*;

fn user(req: &Parts) -> Option<Key> {
    req.headers.get("user").map(Key::new)
}

#[tokio::test]
async fn a_key_that_floods_costs_its_sibling_nothing() {
    // In the second case only what the replica has heard tells which limit is the tighter.
    for (per_org, per_key, spent) in [("20/h", "2/h", 0), ("20/h", "100/h", 99)] {
        let server = Server::start().await;
        let store = server.store();
        let limiter =
            |name, quota: &str| RedisRateLimiter::new(&store, name, quota.parse().unwrap());
        let org = RateLayer::from(limiter("org", per_org).unwrap());
        let key = limiter("key", per_key).unwrap();
        let flooder = key.for_key(Key::new("flood"));
        flooder.try_acquire(spent).await.unwrap();
        let org = org.key(|_| Some(Key::new("acme")));
        let service = RateLayer::from(key).key(user).and(org).layer(hello());

        let users = std::iter::repeat_n("flood", 100).chain(["sibling"]);
        let calls = users.map(|user| status(&service, with_headers("/", &[("user", user)])));
        assert_eq!(join_all(calls).await.pop(), Some(200), "{per_key}");
    }
}

#[tokio::test]
async fn a_request_holds_no_slot_while_redis_is_asked_for_its_tokens() {
    let server = Server::start().await;
    let limiter = || RedisRateLimiter::new(&server.store(), "api", "1/h".parse().unwrap()).unwrap();
    let elsewhere = limiter();
    let spent = elsewhere.for_key(Key::new("spent"));
    spent.try_acquire(1).await.unwrap();
    let local = BulkheadLayer::from(Bulkhead::new(8));
    let shared = BulkheadLayer::from(RedisBulkhead::new(&server.store(), "db", 8).unwrap());
    for (slots, newcomer) in [(local, "ada"), (shared, "bob")] {
        let layer = RateLayer::from(limiter()).key(user).and(slots);
        let service = layer.layer(hello());
        let users = std::iter::repeat_n("spent", 8).chain([newcomer]);
        let calls = users.map(|user| status(&service, with_headers("/", &[("user", user)])));
        assert_eq!(join_all(calls).await.pop(), Some(200), "{newcomer}");
    }
}
