//! Limits from a file, with metrics, logs, and a reload on SIGHUP:
//! `cargo run --all-features --example production -- --config examples/limits.toml`

mod shop;

use std::io::IsTerminal;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower_weir::{Limits, LimitsConfig};

async fn run() -> Result<(), shop::Error> {
    let [listen, path] = shop::flags([
        ("listen", "127.0.0.1:3000"),
        ("config", "examples/limits.toml"),
    ])?;
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();

    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.01, 0.05, 0.25, 1.0, 5.0])?
        .install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let limits = Limits::new(LimitsConfig::load(&path)?);
    let search = limits.bulkhead("search")?;
    let api = limits.rate("api")?;
    let app = Router::new()
        .route("/search", get(shop::work).layer(search))
        .route("/checkout", get(shop::work))
        .route_layer(api)
        .route("/metrics", get(async move || metrics.render()));

    let hints = format!(
        "\n  curl -i 'URL/search?ms=50'\n  curl URL/metrics\n  kill -HUP {}   # after editing {path}\n",
        std::process::id()
    );
    #[cfg(unix)]
    {
        let limits = limits.clone();
        let mut hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                match LimitsConfig::load(&path).and_then(|config| limits.reload(config)) {
                    Ok(()) => eprintln!("reloaded {path}"),
                    Err(error) => eprintln!("error: the old limits stay in force: {error}"),
                }
            }
        });
    }
    shop::serve(app, &listen, &hints).await?;
    #[cfg(feature = "redis")]
    if let Some(store) = limits.store() {
        store
            .flush()
            .await
            .unwrap_or_else(|error| eprintln!("warning: {error}"));
    }
    Ok(())
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    shop::exit(run().await)
}
