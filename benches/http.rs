//! A whole axum server under `wrk`: `cargo bench --bench http`

mod common;

use std::process::Command;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use common::{PLENTY, ratios, spread, usual_stack};
use tower_weir::{BulkheadLayer, Quota, RateLayer};

fn requests_per_second(url: &str) -> f64 {
    let output = Command::new("wrk")
        .args(["-t1", "-c64", "-d2s", url])
        .output()
        .expect("this needs `wrk` on the PATH");
    let output = String::from_utf8(output.stdout).unwrap();
    output
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

fn main() {
    // One thread serves, and `wrk` takes another.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let app = || Router::new().route("/", get("hello"));
    let ours = |quota| app().layer((RateLayer::new(quota), BulkheadLayer::new(1000)));
    let servers = [
        ("no limits", app()),
        ("ours, admitting", ours(PLENTY)),
        (
            "the usual stack, admitting",
            app().layer(usual_stack(Duration::from_nanos(1), 1_000_000_000, 1000)),
        ),
        ("ours, refusing", ours(Quota::per_hour(1))),
        (
            "the usual stack, refusing",
            app().layer(usual_stack(Duration::from_secs(3600), 1, 1000)),
        ),
    ];
    let servers = servers.map(|(name, app)| {
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        runtime.spawn(axum::serve(listener, app).into_future());
        (name, url)
    });

    let rounds = [(); 5].map(|()| servers.each_ref().map(|(_, url)| requests_per_second(url)));
    println!("| Server | Requests a second | Against no limits (range) |\n|---|---|---|");
    for (index, (name, _)) in servers.iter().enumerate() {
        let rates = rounds.map(|round| round[index]);
        println!(
            "| {name} | {:.0} | {} |",
            spread(rates)[1],
            ratios(&rates, &rounds.map(|round| round[0]))
        );
    }
}
