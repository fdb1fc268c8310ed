//! A pool of workers that requests wait for, as in front of a database.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::error_handling::HandleErrorLayer;
use axum::routing::get;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tower::load_shed::LoadShedLayer;
use tower::{BoxError, Layer};
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Aimd, ConcurrencyAlgorithm, Vegas};
use tower_weir::{Bulkhead, BulkheadLayer, Quota, RateLayer};

use crate::plot;

const WORKERS: usize = 20;
const SERVICE_TIME: Duration = Duration::from_millis(20);
const CAPACITY: f64 = WORKERS as f64 / SERVICE_TIME.as_secs_f64();
/// An answer after this is of no use to the client.
const PATIENCE: Duration = Duration::from_secs(1);
const LOADS: [f64; 6] = [0.5, 0.8, 1.0, 2.0, 5.0, 10.0];
const LIMITS: [&str; 6] = [
    "no limit",
    "rate limit at capacity",
    "best fixed bulkhead",
    "adaptive",
    "tower-resilience Vegas",
    "tower-resilience AIMD",
];

struct Server {
    app: Router,
    workers: Arc<Semaphore>,
    limit: Box<dyn Fn() -> Option<f64>>,
}

/// A pool of workers that, like a database, finishes its work even if the client has left.
fn server(kind: &str, fixed: u64) -> Server {
    let workers = Arc::new(Semaphore::new(WORKERS));
    let pool = workers.clone();
    let work = async move || {
        let job = async move {
            let _worker = pool.acquire().await;
            // From half to one and a half times the mean, less what a timer tick adds.
            sleep(SERVICE_TIME.mul_f64(0.5 + fastrand::f64()) - Duration::from_micros(750)).await;
        };
        _ = tokio::spawn(job).await;
    };
    let app = Router::new().route("/", get(work));
    let behind = |bulkhead: Bulkhead| Server {
        app: app.clone().layer(BulkheadLayer::from(bulkhead.clone())),
        workers: workers.clone(),
        limit: Box::new(move || Some(bulkhead.limit() as f64)),
    };
    match LIMITS.iter().position(|&name| name == kind) {
        Some(0) => Server {
            app,
            workers,
            limit: Box::new(|| None),
        },
        Some(1) => {
            let app = app.layer(RateLayer::new(
                Quota::per_second(CAPACITY as u64).burst(2 * WORKERS as u64),
            ));
            Server {
                app,
                workers,
                limit: Box::new(|| None),
            }
        }
        Some(2) => behind(Bulkhead::new(fixed)),
        Some(3) => behind(Bulkhead::adaptive(1..=1000)),
        Some(4) => peer(
            Vegas::builder().max_limit(1000).build().unwrap(),
            app,
            workers,
        ),
        _ => {
            // It needs to be told what is slow: here twice the mean, which only a queue can cause.
            let aimd = Aimd::builder()
                .max_limit(1000)
                .latency_threshold(2 * SERVICE_TIME);
            peer(aimd.build().unwrap(), app, workers)
        }
    }
}

/// Wrapped once, so that all connections share it. It waits in `poll_ready`, so `LoadShed` sheds.
fn peer(
    algorithm: impl ConcurrencyAlgorithm + 'static,
    app: Router,
    workers: Arc<Semaphore>,
) -> Server {
    let limited = AdaptiveLimiterLayer::new(algorithm).layer(app);
    let watched = limited.clone();
    let refuse = HandleErrorLayer::new(async |_: BoxError| StatusCode::SERVICE_UNAVAILABLE);
    let app = Router::new().fallback_service((refuse, LoadShedLayer::new()).layer(limited));
    Server {
        app,
        workers,
        limit: Box::new(move || Some(watched.limit() as f64)),
    }
}

/// Poisson arrivals. Returns when each successful request was due, and how long after that it
/// ended.
async fn offer(app: Router, load: f64, span: Duration) -> Vec<(f64, f64)> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url: http::Uri = format!("http://{}/", listener.local_addr().unwrap())
        .parse()
        .unwrap();
    // HTTP/2 carries ten thousand open requests without as many sockets.
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            server
                .max_concurrent_streams(None)
                .max_pending_accept_reset_streams(usize::MAX);
            tokio::spawn(server.serve_connection(
                hyper_util::rt::TokioIo::new(stream),
                hyper_util::service::TowerToHyperService::new(app.clone()),
            ));
        }
    });
    let mut connector = hyper_util::client::legacy::connect::HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new())
        .http2_only(true)
        .build::<_, String>(connector);

    let (start, mut rng, mut calls) = (Instant::now(), fastrand::Rng::with_seed(1), Vec::new());
    let mut due = start;
    while due < start + span {
        due += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / (load * CAPACITY));
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let call = client.get(url.clone());
        calls.push(tokio::spawn(timeout_at(due + PATIENCE, async move {
            let (head, body) = call.await.ok()?.into_parts();
            body.collect().await.ok()?;
            head.status
                .is_success()
                .then(|| ((due - start).as_secs_f64(), due.elapsed().as_secs_f64()))
        })));
    }
    futures::future::join_all(calls)
        .await
        .into_iter()
        .flatten()
        .flatten()
        .flatten()
        .collect()
}

/// Goodput as a percentage of capacity, and p99 in ms. Without successes, p99 is the patience.
fn summary(successes: &[(f64, f64)], from: f64, to: f64, capacity: f64) -> [f64; 2] {
    let mut latencies: Vec<_> = successes
        .iter()
        .filter(|call| (from..to).contains(&call.0))
        .map(|call| call.1)
        .collect();
    latencies.sort_by(f64::total_cmp);
    let p99 = latencies
        .get(latencies.len() * 99 / 100)
        .copied()
        .unwrap_or(PATIENCE.as_secs_f64());
    [
        latencies.len() as f64 / (to - from) / capacity * 100.0,
        p99 * 1000.0,
    ]
}

/// A runtime for each run, so that the backlog of one does not reach the next.
fn isolated<T>(run: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(run)
}

fn steady(kind: &str, fixed: u64, load: f64) -> [f64; 2] {
    let result = summary(
        &isolated(offer(server(kind, fixed).app, load, Duration::from_secs(5))),
        2.0,
        5.0,
        CAPACITY,
    );
    eprintln!("{kind} at {load}x: {result:.0?}");
    result
}

/// Twice the capacity for 18 s. From 6 s to 12 s only a fifth of the workers are there.
fn incident(kind: &str, fixed: u64) -> (Vec<(f64, f64)>, [f64; 2]) {
    eprintln!("{kind} through an incident");
    isolated(async {
        let (
            Server {
                app,
                workers,
                limit,
            },
            start,
        ) = (server(kind, fixed), Instant::now());
        tokio::spawn(async move {
            sleep(Duration::from_secs(6)).await;
            let _lost = workers.acquire_many(WORKERS as u32 * 4 / 5).await;
            sleep_until(start + Duration::from_secs(12)).await;
        });
        let (traffic, mut limits) = (
            tokio::spawn(offer(app, 2.0, Duration::from_secs(18))),
            Vec::new(),
        );
        while start.elapsed().as_secs() < 18 {
            limits.extend(limit().map(|limit| (start.elapsed().as_secs_f64(), limit)));
            sleep(Duration::from_millis(50)).await;
        }
        (
            limits,
            summary(&traffic.await.unwrap(), 9.0, 12.0, CAPACITY / 5.0),
        )
    })
}

pub fn run() -> Result<(), BoxError> {
    let tried = [20, 22, 25, 30, 40].map(|limit| (limit, steady(LIMITS[2], limit, 2.0)[0]));
    let most = tried.iter().map(|run| run.1).fold(0.0, f64::max);
    let fixed = tried.iter().find(|run| run.1 >= most - 1.0).unwrap().0;

    let results = LIMITS.map(|kind| LOADS.map(|load| steady(kind, fixed, load)));
    let incidents = LIMITS.map(|kind| incident(kind, fixed));

    println!(
        "Goodput as a share of {CAPACITY} a second, and p99 in ms. The fixed limit is {fixed}.\n"
    );
    println!(
        "| Load | {} | 2x, a fifth of the workers |",
        LOADS.map(|load| format!("{load}x")).join(" | ")
    );
    println!("|{}", "---|".repeat(LOADS.len() + 2));
    for ((kind, row), incident) in LIMITS.iter().zip(&results).zip(&incidents) {
        let cell = |&[goodput, p99]: &[f64; 2]| {
            if goodput == 0.0 {
                "0%".into()
            } else {
                format!("{goodput:.0}%, {p99:.0}")
            }
        };
        println!(
            "| {kind} | {} |",
            row.iter()
                .chain([&incident.1])
                .map(cell)
                .collect::<Vec<_>>()
                .join(" | ")
        );
    }

    let against_load = |figure: usize| {
        results.map(|row| {
            LOADS
                .into_iter()
                .zip(row.map(|cell| cell[figure]))
                .collect()
        })
    };
    plot::against_load(
        "target/overload/load.svg",
        &LIMITS,
        &against_load(0),
        &against_load(1),
    )?;
    plot::over_time(
        "target/overload/limit.svg",
        &LIMITS,
        &incidents.map(|incident| incident.0),
        WORKERS as f64,
    )
}
