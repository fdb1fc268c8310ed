//! A whole policy from one file, with the admin routes on a second port:
//! `cargo run --all-features --example policy -- --config examples/policy.toml`
//!
//! It picks up changes to the file by itself. With `--check` it only reports on the file, and exits.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::extract::{Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use lexopt::prelude::*;
use tokio::net::TcpListener;
use tower_weir::{Charge, Limits, LimitsConfig, StateFile};

type Error = Box<dyn std::error::Error>;

const USAGE: &str = "the flags are [--listen ADDR] [--admin ADDR] [--config FILE] [--check]";

struct Flags {
    listen: String,
    admin: String,
    config: String,
    check: bool,
}

fn flags() -> Result<Flags, Error> {
    let mut flags = Flags {
        listen: "127.0.0.1:3000".into(),
        admin: "127.0.0.1:3001".into(),
        config: "examples/policy.toml".into(),
        check: false,
    };
    let mut parser = lexopt::Parser::from_env();
    while let Some(arg) = parser.next()? {
        match arg {
            Long("listen") => flags.listen = parser.value()?.string()?,
            Long("admin") => flags.admin = parser.value()?.string()?,
            Long("config") => flags.config = parser.value()?.string()?,
            Long("check") => flags.check = true,
            Long("help") | Short('h') => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            _ => return Err(format!("{}; {USAGE}", arg.unexpected()).into()),
        }
    }
    Ok(flags)
}

/// A real service reads these from what its authentication layer has found. Never trust a header.
fn with_values(limits: Limits) -> Limits {
    fn header<'a>(req: &'a Parts, name: &str) -> Option<&'a str> {
        Some(
            str::from_utf8(req.headers.get(name)?.as_bytes())
                .ok()?
                .trim(),
        )
    }
    limits
        .app_text("user", |req| Some(header(req, "x-user")?.into()))
        .app_text("plan", |req| Some(header(req, "x-plan")?.into()))
        .app_number("tokens", |req| header(req, "x-tokens")?.parse().ok())
        .app_number("billing_day", |req| {
            header(req, "x-billing-day")?.parse().ok()
        })
}

#[derive(serde::Deserialize)]
struct Work {
    ms: Option<u64>,
    status: Option<u16>,
    used: Option<u64>,
}

async fn work(Query(work): Query<Work>, req: Request) -> (StatusCode, &'static str) {
    let status @ 200..=599 = work.status.unwrap_or(200) else {
        return (
            StatusCode::BAD_REQUEST,
            "`status` must be from 200 to 599\n",
        );
    };
    let charge = req.extensions().get::<Charge>().cloned();
    _ = axum::body::to_bytes(req.into_body(), 4 << 20).await;
    if let Some(ms) = work.ms {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
    if let (Some(charge), Some(used)) = (charge, work.used) {
        charge.for_limit("tokens").settle(used);
    }
    (StatusCode::from_u16(status).unwrap_or_default(), "done\n")
}

async fn bind(flag: &str, address: &str) -> Result<TcpListener, Error> {
    Ok(TcpListener::bind(address.trim())
        .await
        .map_err(|error| format!("--{flag} {address:?}: {error}"))?)
}

fn warn_about(limits: &Limits) {
    limits
        .warnings()
        .iter()
        .for_each(|warning| eprintln!("warning: {warning}"));
}

/// The `tracing` and `metrics` features report these too.
async fn report_failures(state: StateFile) {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        if let Err(error) = state.flush().await {
            eprintln!("error: a restart would lose counts: {error}");
        }
    }
}

async fn run() -> Result<(), Error> {
    let Flags {
        listen,
        admin,
        config,
        check,
    } = flags()?;
    let mut limits = with_values(Limits::new(LimitsConfig::load(&config)?));
    if check {
        // A live server may be using it.
        limits = limits.without_state_file();
    }
    let app = Router::new().fallback(work).layer(limits.layer()?);
    warn_about(&limits);
    if check {
        println!("{config} is valid");
        return Ok(());
    }

    let state = limits.state_file()?;
    if let Some(state) = state.clone() {
        tokio::spawn(report_failures(state));
    }
    let (listener, admin) = (bind("listen", &listen).await?, bind("admin", &admin).await?);
    #[cfg(unix)]
    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    #[cfg(windows)]
    let mut interrupts = tokio::signal::windows::ctrl_c()?;
    println!("admin on http://{}", admin.local_addr()?);
    println!("listening on http://{}", listener.local_addr()?);

    let reloaded = limits.clone();
    tokio::spawn(limits.watch(config, move |result| match result {
        Ok(()) => {
            eprintln!("reloaded the limits");
            warn_about(&reloaded);
        }
        Err(error) => eprintln!("error: the old limits stay in force: {error}"),
    }));
    tokio::spawn(axum::serve(admin, Router::new().fallback_service(limits.admin())).into_future());

    let (stop, stopped) = tokio::sync::oneshot::channel();
    let server = axum::serve(
        listener,
        app.into_make_service_with_connect_info::<SocketAddr>(),
    );
    let server = tokio::spawn(
        server
            .with_graceful_shutdown(async { _ = stopped.await })
            .into_future(),
    );
    interrupts.recv().await;

    // Waiters get a 503 at once. Running requests finish, and then their last charges are saved.
    let drained = limits.drain();
    _ = stop.send(());
    _ = tokio::time::timeout(Duration::from_secs(30), async {
        tokio::join!(drained, server)
    })
    .await;
    if let Some(store) = limits.store()
        && let Err(error) = store.flush().await
    {
        eprintln!("warning: some charges may not have reached Redis: {error}");
    }
    if let Some(state) = state {
        state.flush().await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = run().await.inspect_err(|error| eprintln!("error: {error}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
