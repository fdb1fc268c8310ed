//! Several replicas under seeded faults. Their history is checked against `docs/redis-reference.md`.
//!
//! `WEIR_SEEDS=7..8` runs one seed. A seed fixes the faults and the requests, but not their timing.
//! Odd seeds prefetch, and one seed in three has Redis lose all its data.

mod checker;
mod deployment;
mod history;
#[cfg(all(feature = "config", feature = "test-util"))]
mod ledger;
mod trouble;
mod workload;

use std::ops::Range;

use fastrand::Rng;
use futures::future::join_all;

use self::deployment::{Deployment, Kind};
use self::history::Recorder;
use self::workload::{REPLICAS, Replica};
use crate::proxy::Proxy;
use crate::support::*;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("WEIR_SEEDS") else {
        return usual;
    };
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    first.parse().unwrap()..end.parse().unwrap()
}

/// Returns the bounds that were broken.
async fn run(kind: Kind, seed: u64) -> Vec<String> {
    let (mut rng, prefetches, may_wipe) = (Rng::with_seed(seed), seed % 2 == 1, seed % 3 == 1);
    let mut deployment = Deployment::start(kind).await;
    let (ports, mut replicas) = (deployment.ports(), Vec::new());
    for id in 0..REPLICAS {
        let proxy = Proxy::to_all(&ports).await;
        let store = deployment.store(|port| proxy.url_of(port));
        replicas.push(Replica::start(id, store, proxy, prefetches).await);
    }

    let recorder = Recorder::new();
    let work: Vec<_> = replicas
        .iter()
        .map(|replica| replica.work(rng.fork(), &recorder))
        .collect();
    tokio::join!(join_all(work), recorder.watch_for_stalls(), async {
        trouble::make(&mut deployment, &replicas, may_wipe, rng, &recorder).await;
        // A busy machine needs longer to make enough requests.
        let latest = recorder.now() + secs(30);
        while checker::enough_happened(&recorder.history()).is_err() && recorder.now() < latest {
            tokio::time::sleep(ms(100)).await;
        }
        recorder.end();
    });

    let auditor = deployment.store(|port| format!("redis://127.0.0.1:{port}"));
    let books = workload::audit(auditor, &recorder).await;
    let history = recorder.into_history();
    println!("{kind:?}, seed {seed}: {history}");
    checker::check(&history, &books, prefetches)
}

async fn keeps_the_documented_bounds(kind: Kind, usual_seed: u64) {
    let mut failed = Vec::new();
    for seed in seeds(quick_or_long(usual_seed..usual_seed + 1, 0..12)) {
        let broken = run(kind, seed).await;
        broken
            .iter()
            .for_each(|bound| println!("{kind:?}, seed {seed}: BROKEN: {bound}"));
        failed.extend((!broken.is_empty()).then_some(seed));
    }
    assert!(failed.is_empty(), "these seeds broke a bound: {failed:?}");
}

#[tokio::test]
async fn one_server_keeps_the_documented_bounds() {
    keeps_the_documented_bounds(Kind::Server, 0).await;
}

#[tokio::test]
async fn a_cluster_keeps_the_documented_bounds() {
    keeps_the_documented_bounds(Kind::Cluster, 1).await;
}

#[tokio::test]
async fn sentinels_keep_the_documented_bounds() {
    keeps_the_documented_bounds(Kind::Sentinels, 3).await;
}
