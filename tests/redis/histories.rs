//! Several replicas under seeded faults. Their history is checked against `docs/redis.md`.
//!
//! `WEIR_SEEDS=40 cargo test --all-features --test redis histories` runs it for longer.

use std::sync::Mutex;

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower_weir::{Quota, RedisBulkhead, RedisRateLimiter, RedisStore};

use crate::proxy::{Fault, Proxy};
use crate::server::*;
use crate::support::*;

const REPLICAS: u64 = 3;
const CREDITS: u64 = 1_000_000;
const RATE: u64 = 400;
const BURST: u64 = 90;
const BATCH: u64 = BURST / 4;
const SLOTS: u64 = 6;

#[derive(Default)]
struct History {
    /// What the callers used of the credits, after settling.
    billed: u64,
    /// For each grant of the fast limit: when it was asked for, and when it came.
    grants: Vec<(Instant, Instant)>,
    /// The spans in which Redis may have been away or forgetful.
    trouble: Vec<(Instant, Instant)>,
    /// Each time work started, with the weight that was then running.
    running: Vec<(Instant, u64)>,
}

async fn replica(
    store: RedisStore,
    prefetches: bool,
    mut rng: Rng,
    end: Instant,
    shared: (&Mutex<History>, &Meter),
) {
    let (history, meter) = shared;
    let credits =
        RedisRateLimiter::new(&store, "credits", Quota::sliding(CREDITS, secs(86_400))).unwrap();
    let fast = RedisRateLimiter::new(&store, "fast", Quota::per_second(RATE).burst(BURST)).unwrap();
    let fast = fast.prefetch(ms(if prefetches { 100 } else { 0 })).unwrap();
    let db = RedisBulkhead::new(&store, "db", SLOTS).unwrap();
    let (credits, fast, db) = (&credits, &fast, &db);
    let callers = (0..12).map(|caller| (caller, rng.fork())).map(async |(caller, mut rng)| {
        while Instant::now() < end {
            let (asked, patience) = (Instant::now(), ms(rng.u64(1..400)));
            match caller % 3 {
                0 => {
                    let (estimate, actual) = (rng.u64(1..9), rng.u64(..12));
                    if let Ok(Ok(())) = timeout(patience, credits.try_acquire(estimate)).await {
                        credits.settle(estimate, actual);
                        history.lock().unwrap().billed += actual;
                    }
                }
                1 => {
                    if let Ok(Ok(())) =
                        timeout(patience, fast.acquire(1, ms(rng.u64(..2) * 300))).await
                    {
                        history.lock().unwrap().grants.push((asked, Instant::now()));
                    }
                }
                _ => {
                    if let Ok(Ok(_lease)) = timeout(patience, db.acquire(1, ms(200))).await {
                        let _running = meter.enter(1);
                        history.lock().unwrap().running.push((Instant::now(), meter.now()));
                        sleep(ms(rng.u64(5..40))).await;
                    }
                }
            }
            sleep(ms(rng.u64(..8))).await;
        }
    });
    join_all(callers).await;
    until_up(&store).await;
    eventually("it has sent everything", async || store.flush().await.is_ok()).await;
}

/// Returns how often Redis lost its data.
async fn make_trouble(
    server: &mut Server,
    proxy: &Proxy,
    mut rng: Rng,
    may_forget: bool,
    history: &Mutex<History>,
) -> u64 {
    let mut losses = 0;
    for _ in 0..4 {
        sleep(ms(600)).await;
        let (start, choice) = (Instant::now(), rng.u8(..if may_forget { 7 } else { 5 }));
        match choice {
            0 => proxy.set(Fault::Delay(ms(20))),
            1 => proxy.set(Fault::LoseOneAnswer),
            2 => proxy.set(Fault::Hang),
            3 => proxy.set(Fault::Cut),
            4 => server.run::<()>("SCRIPT FLUSH"),
            5 => server.run::<()>("FLUSHALL"),
            _ => server.restart().await,
        }
        sleep(ms(rng.u64(100..700))).await;
        proxy.set(Fault::None);
        losses += u64::from(choice >= 5);
        // A replica tries again at least twice a second, and renews its leases every second.
        if matches!(choice, 2 | 3 | 5 | 6) {
            history.lock().unwrap().trouble.push((start, Instant::now() + ms(1200)));
        }
    }
    losses
}

#[tokio::test]
async fn every_history_keeps_the_documented_bounds() {
    for seed in 0..std::env::var("WEIR_SEEDS").map_or(3, |seeds| seeds.parse().unwrap()) {
        let (mut server, mut rng) = (Server::start().await, Rng::with_seed(seed));
        let (proxy, history, meter) =
            (Proxy::to(server.port).await, Mutex::default(), Meter::default());
        let (end, prefetches) = (Instant::now() + secs(6), seed % 2 == 1);
        let store = || {
            RedisStore::new(&proxy.url)
                .unwrap()
                .timeout(ms(250))
                .replicas(REPLICAS as u32)
                .lease(secs(3))
        };
        let replicas = (0..REPLICAS)
            .map(|_| replica(store(), prefetches, rng.fork(), end, (&history, &meter)));
        let replicas = join_all(replicas.collect::<Vec<_>>());
        let (_, losses) =
            tokio::join!(replicas, make_trouble(&mut server, &proxy, rng, seed % 3 == 2, &history));

        let History { billed, mut grants, trouble, running } = history.into_inner().unwrap();
        let outages_in =
            |from, to| trouble.iter().filter(|span| span.0 <= to && span.1 >= from).count() as u64;
        assert!(
            billed > 1000 && grants.len() > 300 && running.len() > 50,
            "seed {seed}: too little happened"
        );

        let credits = RedisRateLimiter::new(
            &server.store(),
            "credits",
            Quota::sliding(CREDITS, secs(86_400)),
        )
        .unwrap();
        let charged = CREDITS - credits.available().await.unwrap();
        assert!(
            charged == billed || (losses > 0 && charged < billed),
            "seed {seed}: {charged} for {billed}"
        );

        grants.sort();
        for (first, &(from, _)) in grants.iter().enumerate().step_by(7) {
            let mut to = from;
            for (count, grant) in (1..).zip(&grants[first..]) {
                to = to.max(grant.1);
                let in_stock = if prefetches { REPLICAS * BATCH } else { 0 };
                // A waiter may take over a booking that was due up to 50 ms earlier.
                let earned = RATE * ((to - from).as_millis() as u64 + 51) / 1000;
                let most = BURST * (1 + 2 * outages_in(from, to)) + in_stock + earned;
                assert!(count <= most, "seed {seed}: {count} grants in {:?}", to - from);
            }
        }
        for (at, weight) in running {
            assert!(
                weight <= SLOTS * (1 + outages_in(at, at).min(1)),
                "seed {seed}: {weight} ran at once"
            );
        }
        let db = RedisBulkhead::new(&server.store(), "db", SLOTS).unwrap();
        eventually("no slot has leaked", async || db.in_flight().await == Ok(0)).await;
    }
}
