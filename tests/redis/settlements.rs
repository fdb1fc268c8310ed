//! Refunds and settlements in a shared limit.

use tower_weir::{Key, Quota, RateLayer, RedisRateLimiter, RedisRateScope, RedisStore, Usage};

use crate::server::*;
use crate::support::settlements::*;
use crate::support::*;

struct Shared(RedisRateLimiter);

impl Shared {
    fn new(store: &RedisStore) -> Self {
        let name = fastrand::u64(..).to_string();
        Self(RedisRateLimiter::new(store, &name, Quota::per_minute(1)).unwrap())
    }

    fn key(&self) -> RedisRateScope<'_> {
        self.0.for_key(Key::new("acme"))
    }
}

impl Account for Shared {
    fn layer(&self) -> RateLayer {
        RateLayer::from(self.0.clone()).key(|_| Some(Key::new("acme")))
    }

    async fn available(&self, plan: Quota) -> u64 {
        self.key().with_plan(plan).available().await.unwrap()
    }

    async fn reset(&self) {
        self.key().reset().await.unwrap();
    }

    async fn set_used(&self, plan: Option<Quota>, used: u64) {
        let key = self.key();
        plan.map_or(key, |plan| key.with_plan(plan))
            .set_used(used)
            .await
            .unwrap();
    }

    async fn usage(&self, plan: Quota) -> Vec<Usage> {
        self.key().with_plan(plan).usage().await.unwrap()
    }

    fn settle(&self, charged: u64, actual: u64) {
        self.key().settle(charged, actual);
    }
}

pub async fn check(store: &RedisStore) {
    check_all(|| Shared::new(store)).await;
}

#[tokio::test]
async fn a_settlement_corrects_exactly_its_own_charge() {
    let server = Server::start().await;
    check(&server.store()).await;
}

#[tokio::test]
async fn a_settlement_outlasts_the_period_of_its_charge() {
    let server = Server::start().await;
    a_second_settlement_takes_back_the_first(&Shared::new(&server.store()), secs(4)).await;
}

#[cfg(feature = "test-util")]
#[tokio::test(start_paused = true)]
async fn the_store_in_memory_settles_in_the_same_way() {
    let store = tower_weir::MemoryRedis::new().store();
    check_all(|| Shared::new(&store)).await;
    a_second_settlement_takes_back_the_first(&Shared::new(&store), secs(60)).await;
}

/// Version 0.1 stores five fields for a key, and four for each of its windows.
#[tokio::test]
async fn a_window_that_version_0_1_has_written_keeps_its_count_and_takes_refunds() {
    let server = Server::start().await;
    let account = Shared::new(&server.store());
    let plan = "100 in any 3s";
    // It passes on the bounds that it finds in a window, without keeping them up to date.
    let rewrite = |bounds: &str| {
        let script = format!(
            "local e = cmsgpack.unpack(redis.call('GET', KEYS[1])) \
             local w = e[3][1] w[5] = {bounds} \
             redis.call('SET', KEYS[1], cmsgpack.pack({{ e[1], e[2], {{ w }}, e[4], e[5] }}))"
        );
        server.query::<()>(&[
            b"EVAL",
            script.as_bytes(),
            b"1",
            server.keys()[0].as_bytes(),
        ]);
    };
    let expired = charge(&account, plan, 60).await.unwrap();
    tokio::time::sleep(ms(3100)).await;
    let own = charge(&account, plan, 60).await.unwrap();

    rewrite("{ 1, 0 }");
    expired.settle(0);
    assert_eq!(left(&account, plan).await, 40);
    rewrite("nil");
    own.settle(10);
    assert_eq!(left(&account, plan).await, 90);
}
