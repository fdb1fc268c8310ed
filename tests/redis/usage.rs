//! Showing and setting what a key of a shared limit has used.

use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RedisRateLimiter};

use crate::server::*;
use crate::support::*;

#[tokio::test]
async fn own_headers_take_no_further_call() {
    let server = Server::start().await;
    let rate =
        RedisRateLimiter::new(&server.store(), "api", Quota::sliding(3, secs(3600))).unwrap();
    rate.try_acquire(1).await.unwrap();
    let layer = RateLayer::from(rate).usage_headers(|usage, headers| {
        headers.insert("x-used", usage[0].used().into());
    });
    let (service, before) = (layer.layer(hello()), server.script_calls());
    for expected in [(200, "2"), (200, "3"), (429, "3")] {
        let response = send(&service, get("/")).await;
        assert_eq!(
            (
                response.status().as_u16(),
                header(&response, "x-used").unwrap()
            ),
            expected
        );
    }
    assert_eq!(server.script_calls() - before, 3);
}

#[tokio::test]
async fn every_replica_follows_a_count_that_is_set() {
    let mut server = Server::start().await;
    let quota = Quota::sliding(1000, secs(3600));
    let [one, other] =
        [(); 2].map(|()| RedisRateLimiter::new(&server.store(), "api", quota).unwrap());
    let [here, there] = [&one, &other].map(|rate| rate.for_key(Key::new("acme")));
    here.set_used(u64::MAX).await.unwrap();
    assert!(here.try_acquire(1).await.is_err() && there.try_acquire(1).await.is_err());

    here.set_used(900).await.unwrap();
    here.try_acquire(1).await.unwrap();
    eventually("the other replica admits again", async || {
        there.try_acquire(1).await.is_ok()
    })
    .await;
    assert_eq!(here.usage().await.unwrap()[0].used(), 902);

    here.pause(secs(600));
    here.set_used(0).await.unwrap();
    assert!(here.try_acquire(1).await.is_err() && there.try_acquire(1).await.is_err());

    server.kill();
    assert!(here.set_used(0).await.is_err());
}

#[test]
#[should_panic(expected = "join a local rate limit")]
fn a_shared_limit_cannot_follow_a_providers_count() {
    let store = tower_weir::RedisStore::new(&format!("redis://127.0.0.1:{}", free_port())).unwrap();
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_second(1)).unwrap();
    _ = RateLayer::from(rate).obey_remaining(secs(1));
}
