//! Seeded histories in paused time. The store's balances must agree with a ledger of what was served.
//!
//! Three replicas load a file with two joined rate limits and a bulkhead. They have outages, reloads and
//! restarts, and more clients than `max_keys`. Each starts its clock at another time than the store's.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use http::request::Parts;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower::Layer;
use tower_weir::{
    Charge, Key, Limits, LimitsConfig, MemoryRedis, RedisBulkhead, RedisRateLimiter, RedisStore,
};

use super::seeds;
use crate::support::*;

const USERS: usize = 150;
const PLANS: [(&str, u64); 2] = [("free", 30), ("pro", 60)];
/// It earns no whole token while a history runs.
const TOTAL: &str = "1/30d burst 1000000";

fn file(rng: &mut Rng) -> LimitsConfig {
    let [(free, low), (pro, high)] = PLANS;
    let common = "match.path = '/', shared = true, cost = 'app:cost'";
    let on_failure = rng.choice(["local", "local", "allow", "refuse"]).unwrap();
    let (wait, slots) = (rng.choice(["0s", "2s"]).unwrap(), rng.u64(2..9));
    format!(
        "redis.url = 'redis://unused'
        rate.total = {{ {common}, quota = '{TOTAL}', count = '2xx' }}
        rate.user = {{ {common}, quota = '1 in any 30d', count = '2xx', key = 'app:user', max_keys = 16, \
            on_failure = '{on_failure}', plan = 'app:plan', \
            plans = {{ {free} = '{low} in any 30d', {pro} = '{high} in any 30d' }} }}
        bulkhead.slots = {{ match.path = '/', shared = true, limit = {slots}, wait = '{wait}' }}"
    )
    .parse()
    .unwrap()
}

fn field<'a>(req: &'a Parts, name: &str) -> Option<&'a str> {
    req.headers.get(name)?.to_str().ok()
}

fn start(store: &RedisStore, rng: &mut Rng) -> Limits {
    Limits::new(file(rng))
        .with_store(store.clone())
        .app_text("user", |req| field(req, "user").map(Into::into))
        .app_text("plan", |req| field(req, "plan").map(Into::into))
        .app_number("cost", |req| field(req, "cost")?.parse().ok())
}

/// What each user has been served, after settling.
#[derive(Clone)]
struct Ledger(Arc<Mutex<[u64; USERS]>>);

impl Ledger {
    /// The request takes a while, and then fails, or settles, or keeps its estimate.
    fn request(
        &self,
        limits: &Limits,
        user: usize,
        rng: &mut Rng,
    ) -> impl Future<Output = u16> + use<> {
        let (ledger, estimate, time) = (self.clone(), rng.u64(1..6), ms(rng.u64(..3000)));
        let (fails, settled) = (rng.u8(..5) == 0, rng.bool().then(|| rng.u64(..9)));
        let service = handler(move |req| {
            let (ledger, charge) = (ledger.clone(), req.extensions().get::<Charge>().cloned());
            async move {
                sleep(time).await;
                if fails {
                    return send(&echo_status(), get("/500")).await;
                }
                // It has no charge if a reload had removed the limits.
                if let Some(charge) = charge {
                    settled.inspect(|&actual| charge.settle(actual));
                    ledger.0.lock().unwrap()[user] += settled.unwrap_or(estimate);
                }
                Default::default()
            }
        });
        let (user, cost, plan) = (
            user.to_string(),
            estimate.to_string(),
            PLANS[rng.usize(..2)].0,
        );
        let req = with_headers("/", &[("user", &user), ("cost", &cost), ("plan", plan)]);
        status(&limits.layer().unwrap().layer(service), req)
    }

    async fn audit(&self, store: &RedisStore, seed: u64) {
        let served = *self.0.lock().unwrap();
        let limiter =
            |name, quota: &str| RedisRateLimiter::new(store, name, quota.parse().unwrap()).unwrap();
        let users = limiter("user", "1000000 in any 30d");
        for (user, served) in served.iter().enumerate() {
            let usage = users.for_key(Key::new(user.to_string())).usage().await;
            assert_eq!(
                1_000_000 - usage.unwrap()[0].remaining(),
                *served,
                "seed {seed}, user {user}"
            );
        }
        let left = limiter("total", TOTAL).available().await.unwrap();
        assert_eq!(1_000_000 - left, served.iter().sum::<u64>(), "seed {seed}");
        let slots = RedisBulkhead::new(store, "slots", 1).unwrap();
        assert_eq!(slots.in_flight().await, Ok(0), "seed {seed}");
    }
}

/// Returns how many requests were served and refused during outages.
async fn run(seed: u64) -> [usize; 2] {
    let (mut rng, redis) = (Rng::with_seed(seed), MemoryRedis::new());
    let (ledger, mut requests) = (Ledger(Arc::new(Mutex::new([0; USERS]))), JoinSet::new());
    let stores = [(); 3].map(|()| redis.store());
    let mut fleet = Vec::new();
    for store in &stores {
        sleep(ms(rng.u64(..100_000))).await;
        fleet.push(start(store, &mut rng));
    }

    let mut is_down = false;
    for _ in 0..2000 {
        let replica = rng.usize(..3);
        match rng.u8(..200) {
            0..2 => {
                is_down = !is_down;
                redis.set_down(is_down);
            }
            2..6 => fleet[replica].reload(file(&mut rng)).unwrap(),
            6..8 => {
                let without_limits = "redis.url = 'redis://unused'".parse().unwrap();
                fleet[replica].reload(without_limits).unwrap();
                sleep(ms(rng.u64(..4000))).await;
                fleet[replica].reload(file(&mut rng)).unwrap();
            }
            8..10 => fleet[replica] = start(&stores[replica], &mut rng),
            10..100 => sleep(ms(rng.u64(..1000))).await,
            _ => {
                let busy_or_any = if rng.bool() { 5 } else { USERS };
                let request = ledger.request(&fleet[replica], rng.usize(..busy_or_any), &mut rng);
                requests.spawn(async move { (is_down, request.await) });
            }
        }
    }
    let outcomes = requests.join_all().await;
    drop(fleet);

    // A flush may succeed in an outage only if its replica owes nothing.
    let mut is_complete = true;
    for store in &stores {
        is_complete &= store.flush().await.is_ok();
    }
    assert!(is_complete || is_down, "seed {seed}");
    redis.set_down(false);
    for store in stores.iter().filter(|_| !is_complete) {
        store.flush().await.unwrap();
    }
    ledger.audit(&redis.store(), seed).await;
    [200, 429].map(|status| {
        outcomes
            .iter()
            .filter(|&&end| end == (true, status))
            .count()
    })
}

#[tokio::test(start_paused = true)]
async fn after_a_flush_the_store_has_exactly_what_was_served() {
    let [mut served, mut refused] = [0; 2];
    for seed in seeds(0..quick_or_long(2, 10)) {
        let outcomes = run(seed).await;
        served += outcomes[0];
        refused += outcomes[1];
    }
    assert!(served > 20 && refused > 20, "{served}, {refused}");
}
