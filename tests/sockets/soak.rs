//! Mixed traffic over sockets, from ever new clients, some of whom hang up.
//!
//! For the long run: `SOAK_SECONDS=600 cargo test --release --test sockets soak -- --nocapture`

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use axum::Router;
use tower_weir::{Bulkhead, BulkheadLayer, Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

/// Only Linux has this file, so the figure is printed and not asserted.
fn resident() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .find(|line| line.starts_with("VmRSS"))
        .unwrap_or("memory unknown")
        .into()
}

#[tokio::test(flavor = "multi_thread")]
async fn soak() {
    let span = secs(std::env::var("SOAK_SECONDS").map_or(1, |seconds| seconds.parse().unwrap()));
    let (rate, db, meter) = (
        RateLimiter::new(Quota::per_minute(20).burst(2)),
        Bulkhead::adaptive(2..=16),
        Meter::default(),
    );
    let layers = (
        RateLayer::from(rate.clone())
            .wait(secs(4))
            .max_queue(4)
            .key(|req| req.uri.query().map(Key::new))
            .max_keys(500)
            .rate_limit_headers(),
        BulkheadLayer::from(db.clone())
            .wait(ms(10))
            .tenant(|req| req.uri.query().map(Key::new))
            .with_handle(),
    );
    let url = serve(
        Router::new()
            .fallback_service(meter.service(ms(10)))
            .layer(layers),
    )
    .await;
    let (sent, start) = (Arc::new(AtomicU64::new(0)), Instant::now());
    let clients = (0..32).map(|seed| {
        let (url, sent, client, mut rng) = (
            url.clone(),
            sent.clone(),
            client(),
            fastrand::Rng::with_seed(seed),
        );
        tokio::spawn(async move {
            while start.elapsed() < span {
                let n = sent.fetch_add(1, Relaxed);
                let req = get(&format!(
                    "{url}/?{}",
                    if rng.u8(..4) == 0 { n % 3 } else { n }
                ));
                let patience = ms(if rng.u8(..20) == 0 { 3 } else { 100 });
                if let Ok(response) = tokio::time::timeout(patience, send(&client, req)).await {
                    assert!([200, 429, 503].contains(&response.status().as_u16()));
                    text(response).await;
                }
            }
        })
    });
    let clients: Vec<_> = clients.collect();
    for _ in 0..10 {
        tokio::time::sleep(span / 10).await;
        println!(
            "{:>4.0?} {sent:?} requests, {} keys, {}",
            start.elapsed(),
            rate.snapshot().keys(),
            resident()
        );
        assert!(rate.snapshot().keys() <= 500);
    }
    futures::future::try_join_all(clients).await.unwrap();
    eventually("all is quiet", async || {
        (db.in_flight(), db.queued(), rate.snapshot().queued()) == (0, 0, 0)
    })
    .await;
    assert!(meter.total() > 0 && meter.peak() <= 16);
}
