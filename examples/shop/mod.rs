//! What the `server` and `production` examples have in common: flags, a handler and serving.

use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::extract::Query;
use axum::routing::get;
use lexopt::ValueExt;
use tokio::net::TcpListener;

pub type Error = Box<dyn std::error::Error>;

#[derive(serde::Deserialize)]
pub struct Work {
    #[serde(default)]
    ms: u64,
}

pub async fn work(Query(Work { ms }): Query<Work>) -> String {
    if ms > 0 {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
    format!("done in {ms} ms\n")
}

/// Reads `--NAME VALUE` flags, and returns their values in the order of `flags`.
pub fn flags<const N: usize>(flags: [(&str, &str); N]) -> Result<[String; N], Error> {
    let usage = flags
        .map(|(name, default)| format!("[--{name} {default:?}]"))
        .join(" ");
    let (mut values, mut parser) = (
        flags.map(|flag| flag.1.to_owned()),
        lexopt::Parser::from_env(),
    );
    while let Some(arg) = parser.next()? {
        match flags
            .iter()
            .position(|flag| arg == lexopt::Arg::Long(flag.0))
        {
            Some(index) => values[index] = parser.value()?.string()?,
            None if matches!(arg, lexopt::Arg::Long("help") | lexopt::Arg::Short('h')) => {
                println!("flags, with their defaults: {usage}");
                std::process::exit(0);
            }
            None => return Err(format!("{}; the flags are {usage}", arg.unexpected()).into()),
        }
    }
    Ok(values)
}

/// Serves until Ctrl-C. In `hints`, `URL` stands for the server's address.
pub async fn serve(app: Router, listen: &str, hints: &str) -> Result<(), Error> {
    let listener = TcpListener::bind(listen.trim())
        .await
        .map_err(|error| format!("--listen {listen:?}: {error}"))?;
    // Added last, so that no layer covers it.
    let app = app.route("/healthz", get("ok\n"));

    #[cfg(unix)]
    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    #[cfg(windows)]
    let mut interrupts = tokio::signal::windows::ctrl_c()?;

    let url = format!("http://{}", listener.local_addr()?);
    std::io::stdout()
        .write_all(format!("listening on {url}\n{}", hints.replace("URL", &url)).as_bytes())?;

    let (stop, stopped) = tokio::sync::oneshot::channel();
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    let server = tokio::spawn(
        axum::serve(listener, app)
            .with_graceful_shutdown(async { _ = stopped.await })
            .into_future(),
    );
    interrupts.recv().await;
    _ = stop.send(());
    // Running requests get a moment to finish.
    _ = tokio::time::timeout(Duration::from_secs(3), server).await;
    Ok(())
}

pub fn exit(result: Result<(), Error>) -> ExitCode {
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
