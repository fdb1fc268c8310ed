//! The incident that a rate limit does not prevent: slow queries fill the connection pool, and take
//! a fast route down with them. The same traffic runs twice, the second time with bulkheads.
//!
//! ```sh
//! docker run --rm -p 5432:5432 -e POSTGRES_HOST_AUTH_METHOD=trust postgres
//! DATABASE_URL=postgres://postgres@localhost cargo run --example postgres
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Manager, Pool};
use futures::future::{join_all, try_join_all};
use http::StatusCode;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::time::{Instant, sleep_until, timeout};
use tower::BoxError;
use tower_weir::{BulkheadLayer, Quota, RateLayer};

const POOL: usize = 20;
const POOL_TIMEOUT: Duration = Duration::from_millis(250);
/// Each route gets 40 requests a second, so together they stay under the rate limit.
const GAP: Duration = Duration::from_millis(25);
const REQUESTS: u32 = 160;

#[derive(Clone)]
struct Database {
    pool: Pool,
    peak: Arc<AtomicUsize>,
}

impl Database {
    async fn query(self, sql: &'static str) -> StatusCode {
        let Ok(Ok(connection)) = timeout(POOL_TIMEOUT, self.pool.get()).await else {
            return StatusCode::INTERNAL_SERVER_ERROR;
        };
        let status = self.pool.status();
        self.peak.fetch_max(status.size - status.available, Relaxed);
        connection
            .batch_execute(sql)
            .await
            .map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::OK)
    }
}

/// Sends on a schedule, whatever the server does. Returns successes, 503s, failures and p99 in ms.
async fn traffic(url: String) -> [usize; 4] {
    let (client, start) = (
        Client::builder(TokioExecutor::new()).build_http::<String>(),
        Instant::now(),
    );
    let mut results = join_all((0..REQUESTS).map(async |n| {
        sleep_until(start + GAP * n).await;
        let status = client
            .get(url.parse().unwrap())
            .await
            .map_or(0, |response| response.status().as_u16());
        ((start + GAP * n).elapsed(), status)
    }))
    .await;
    results.sort_unstable();
    let [ok, shed] =
        [200, 503].map(|status| results.iter().filter(|result| result.1 == status).count());
    [
        ok,
        shed,
        results.len() - ok - shed,
        results[results.len() * 99 / 100].0.as_millis() as usize,
    ]
}

async fn run(database_url: &str, with_bulkheads: bool) -> Result<Vec<usize>, BoxError> {
    let pool = Pool::builder(Manager::new(database_url.parse()?, NoTls))
        .max_size(POOL)
        .build()?;
    // Connect first, so that both runs measure queries alone.
    try_join_all((0..POOL).map(|_| pool.get())).await?;
    let database = Database {
        pool,
        peak: Arc::default(),
    };
    let route = |sql| {
        get({
            let database = database.clone();
            move || database.query(sql)
        })
    };

    let (mut slow, mut fast) = (route("SELECT pg_sleep(3)"), route("SELECT 1"));
    if with_bulkheads {
        // The limits add up to the pool, so neither route can take the other's connections.
        slow = slow.layer(BulkheadLayer::new(12));
        fast = fast.layer(BulkheadLayer::new(8).wait(Duration::from_secs(1)));
    }
    let app = Router::new()
        .route("/report", slow)
        .route("/lookup", fast)
        .layer(RateLayer::new(Quota::per_second(100)));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app).into_future());
    let routes =
        join_all(["lookup", "report"].map(|path| traffic(format!("http://{address}/{path}"))))
            .await;
    Ok([vec![database.peak.load(Relaxed)], routes.concat()].concat())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("DATABASE_URL")
        .map_err(|_| "set DATABASE_URL, as in postgres://postgres@localhost")?;
    let (alone, guarded) = (run(&url, false).await?, run(&url, true).await?);

    let figures = ["fast", "slow"].map(|route| {
        ["200", "503", "failed", "p99 ms"].map(|figure| format!("{route} route: {figure}"))
    });
    let rows = ["peak connections".to_owned()]
        .into_iter()
        .chain(figures.into_iter().flatten());
    println!(
        "{:<20}{:>18}{:>18}",
        "", "rate limit alone", "with bulkheads"
    );
    for (row, (alone, guarded)) in rows.zip(alone.into_iter().zip(guarded)) {
        println!("{row:<20}{alone:>18}{guarded:>18}");
    }
    Ok(())
}
