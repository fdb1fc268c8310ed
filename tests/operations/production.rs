//! The `production` example, over sockets and with real signals.

#![cfg(unix)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::scrape::total;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_reloads_under_load_lose_nothing_and_the_metrics_match_the_clients() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write = |round: usize| {
        let (quota, limit) = [("200/s burst 20", 2), ("12000/min burst 19", 3)][round % 2];
        std::fs::write(
            &file,
            format!(
                "rate.api.quota = '{quota}'\nbulkhead.search = {{ limit = {limit}, wait = '5ms' }}"
            ),
        )
        .unwrap();
    };
    write(0);
    let mut server =
        Example::serve("production", &["--config", file.path().to_str().unwrap()]).await;
    let (stop, start, pid) = (
        Arc::new(AtomicBool::new(false)),
        Instant::now(),
        server.child.id().unwrap(),
    );
    let clients = [(); 8].map(|()| {
        let (stop, url, client) = (
            stop.clone(),
            format!("{}/search?ms=20", server.url),
            client(),
        );
        tokio::spawn(async move {
            let mut statuses = Vec::new();
            while !stop.load(Relaxed) {
                let response = send(&client, get(&url)).await;
                statuses.push(response.status().as_u16());
                text(response).await;
            }
            statuses
        })
    });
    for round in 1..=100 {
        write(round);
        signal("HUP", pid);
        server.logged("reloaded").await;
        tokio::time::sleep(ms(10)).await;
    }
    stop.store(true, Relaxed);
    let statuses = futures::future::try_join_all(clients)
        .await
        .unwrap()
        .concat();
    let [ok, limited, full] = [200, 429, 503]
        .map(|wanted| statuses.iter().filter(|&&status| status == wanted).count() as f64);
    assert!(ok + limited + full == statuses.len() as f64 && ok.min(limited).min(full) > 0.0);
    assert!(ok + full <= 20.0 + 200.0 * start.elapsed().as_secs_f64());

    let page = text(send(&client(), server.get("/metrics")).await).await;
    let scraped = |name, limit| total(&page, name, &[&format!(r#"limit="{limit}""#)]);
    assert_eq!(
        (
            scraped("weir_admitted_total", "api"),
            scraped("weir_refused_total", "api")
        ),
        (ok + full, limited)
    );
    assert_eq!(
        (
            scraped("weir_admitted_total", "search"),
            scraped("weir_refused_total", "search")
        ),
        (ok, full)
    );
}

#[tokio::test]
async fn a_bad_file_stops_a_start_but_leaves_a_running_server_as_it_was() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let args = ["--config", file.path().to_str().unwrap()];
    std::fs::write(&file, "rate.api.quota = '3/h'\nbulkhead.search.limit = 8").unwrap();
    let mut server = Example::serve("production", &args).await;

    std::fs::write(&file, "rate.api.quota = '900/s'\nbulkhead.search.limt = 8").unwrap();
    signal("HUP", server.child.id().unwrap());
    assert!(server.logged("old limits stay").await.contains("line 2"));
    assert_eq!(passing(&client(), 9, |_| server.get("/checkout")).await, 3);
    assert_eq!(status(&client(), server.get("/healthz")).await, 200);

    let output = Example::command("production", &args)
        .output()
        .await
        .unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("limt"));
}

#[tokio::test]
async fn it_runs_with_the_sample_file_and_no_redis() {
    let server = Example::serve("production", &[]).await;
    assert_eq!(
        header(
            &send(&client(), server.get("/search")).await,
            "ratelimit-policy"
        ),
        Some(r#""api";q=100;w=1"#)
    );
}
