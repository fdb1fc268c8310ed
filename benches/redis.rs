//! Decisions a second through Redis: `cargo bench --features redis --bench redis`
//!
//! The peer is the least that a shared limit can be: one short script call for each request, on one
//! multiplexed connection.

mod common;
#[allow(dead_code)]
#[path = "../tests/redis/server.rs"]
mod server;
#[path = "../tests/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use common::{ratios, spread};
use futures::future::try_join_all;
use redis::IntoConnectionInfo;
use redis::io::tcp::TcpSettings;
use tower_weir::{Key, Quota, RedisRateLimiter};

/// A token bucket as one number: the time at which it is full.
const PLAIN: &str = "
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local full_at = math.max(now, redis.call('GET', KEYS[1]) or 0) + ARGV[1]
if full_at - now > ARGV[1] * ARGV[2] then return 0 end
redis.call('SET', KEYS[1], full_at, 'PX', math.ceil((full_at - now) / 1000))
return 1";

/// A token a second and a burst that never runs out, so that Redis admits and stores everything.
const BURST: u64 = 100_000_000;

/// Short turns let both see the same machine, whose speed can drift from one second to the next.
const TURN: Duration = Duration::from_millis(200);

async fn per_second<F: Future<Output = bool> + Send>(
    (callers, keys): (u64, u64),
    check: impl Fn(u64) -> F + Clone + Send + 'static,
) -> f64 {
    let start = Instant::now();
    let callers = (0..callers).map(|seed| {
        let (check, mut rng) = (check.clone(), fastrand::Rng::with_seed(seed));
        tokio::spawn(async move {
            let mut decisions = 0;
            while start.elapsed() < TURN {
                assert!(check(rng.u64(..keys)).await);
                decisions += 1;
            }
            decisions
        })
    });
    f64::from(
        try_join_all(callers)
            .await
            .unwrap()
            .into_iter()
            .sum::<u32>(),
    ) / start.elapsed().as_secs_f64()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let server = server::Server::start().await;
    let ours: &_ = Box::leak(Box::new(
        RedisRateLimiter::new(&server.store(), "bench", Quota::per_second(1).burst(BURST)).unwrap(),
    ));
    let address = server
        .url()
        .into_connection_info()
        .unwrap()
        .set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let connection = redis::Client::open(address)
        .unwrap()
        .get_multiplexed_async_connection()
        .await
        .unwrap();
    let (connection, script): &(_, _) =
        Box::leak(Box::new((connection, redis::Script::new(PLAIN))));
    let plain = move |key| async move {
        script
            .key(format!("plain:{key}"))
            .arg(1_000_000)
            .arg(BURST)
            .invoke_async(&mut connection.clone())
            .await
            .unwrap()
    };

    println!(
        "| Callers | Keys | Ours | One call each | Ratio (range) | Target |\n|---|---|---|---|---|---|"
    );
    for (callers, keys, target) in [
        (64, 1, 2.5),
        (256, 1, 3.0),
        (64, 100_000, 1.0),
        (256, 100_000, 1.0),
    ] {
        let (mut mine, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..41 {
            mine.push(
                per_second((callers, keys), move |key| async move {
                    ours.for_key(Key::new(key.to_le_bytes()))
                        .try_acquire(1)
                        .await
                        .is_ok()
                })
                .await,
            );
            theirs.push(per_second((callers, keys), plain).await);
        }
        println!(
            "| {callers} | {keys} | {:.0} | {:.0} | {} | {target} |",
            spread(mine.clone())[1],
            spread(theirs.clone())[1],
            ratios(&mine, &theirs)
        );
    }
    assert_eq!(ours.snapshot().store_failures(), 0);
}
