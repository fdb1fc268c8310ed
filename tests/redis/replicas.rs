//! Replicas count themselves, so that an outage does not multiply a limit.

use tokio::time::{Instant, sleep};
use tower_weir::{Key, RedisBulkhead, RedisRateLimiter, RedisStore};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

struct Replica {
    store: RedisStore,
    rate: RedisRateLimiter,
    slots: RedisBulkhead,
}

fn start(proxy: &Proxy) -> Replica {
    let store = RedisStore::new(&proxy.url).unwrap().timeout(secs(20));
    Replica {
        rate: RedisRateLimiter::new(&store, "api", "1000 in any 1h".parse().unwrap()).unwrap(),
        slots: RedisBulkhead::new(&store, "db", 24).unwrap(),
        store,
    }
}

/// The tokens that the fleet grants in an outage to a key that had 600 left, and the slots.
async fn granted_in_an_outage(proxy: &Proxy, fleet: &[Replica]) -> (u64, usize) {
    let key = Key::from(fastrand::u64(..));
    let first = fleet[0].rate.for_key(key);
    first.try_acquire(400 - fleet.len() as u64).await.unwrap();
    for replica in fleet {
        replica.rate.for_key(key).try_acquire(1).await.unwrap();
    }
    proxy.set(Fault::Cut);
    let (mut tokens, mut permits) = (0, Vec::new());
    for replica in fleet {
        while replica.rate.for_key(key).try_acquire(1).await.is_ok() {
            tokens += 1;
        }
        while let Ok(permit) = replica.slots.try_acquire(1).await {
            permits.push(permit);
        }
    }
    proxy.set(Fault::None);
    for replica in fleet {
        until_up(&replica.store).await;
    }
    (tokens, permits.len())
}

#[tokio::test]
async fn the_count_follows_the_fleet_within_ten_seconds() {
    let server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let mut fleet = Vec::new();
    for (size, time) in sample(2, [(6, 4), (2, 10), (12, 4)]) {
        fleet.resize_with(size, || start(&proxy));
        sleep(secs(time)).await;
        let (tokens, slots) = granted_in_an_outage(&proxy, &fleet).await;
        assert!((570..=630).contains(&tokens), "{size} granted {tokens}");
        assert_eq!(slots, 24, "{size} replicas");
    }
}

#[tokio::test]
async fn the_count_outlasts_a_server_that_loses_its_data() {
    let mut server = Server::start().await;
    let proxy = Proxy::to(server.port).await;
    let fleet = [(); 3].map(|()| start(&proxy));
    sleep(secs(4)).await;
    server.restart().await;
    for replica in &fleet {
        eventually("it is back", async || replica.rate.usage().await.is_ok()).await;
    }
    assert_eq!(granted_in_an_outage(&proxy, &fleet).await, (600, 24));
}

#[tokio::test]
async fn counting_costs_the_same_with_many_keys_and_limits() {
    let server = Server::start().await;
    let store = server.store();
    let limit = |n| RedisRateLimiter::new(&store, &format!("n{n}"), "9/h".parse().unwrap());
    let limits: Vec<_> = (0..20).map(|n| limit(n).unwrap()).collect();
    for key in 0..500 {
        let scope = limits[key as usize % 20].for_key(key.into());
        scope.try_acquire(1).await.unwrap();
    }
    let start = Instant::now();
    server.run::<()>("CONFIG RESETSTAT");
    sleep(secs(3)).await;
    let calls = server.calls_of("eval") + server.script_calls();
    let seconds = start.elapsed().as_secs();
    assert!((2..=2 * seconds).contains(&calls), "{calls} calls");
}
