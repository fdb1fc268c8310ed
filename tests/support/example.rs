//! Runs the crate's examples as processes.

use std::process::Stdio;

use axum::body::Body;
use http::Request;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, BufReader, Lines};
use tokio::process::ChildStderr;

use super::{get, secs};

/// One of the crate's examples, running. It is killed on drop.
pub struct Example {
    pub child: tokio::process::Child,
    pub url: String,
    errors: Lines<BufReader<ChildStderr>>,
}

impl Example {
    /// Builds the example first, with the features of this test, so that it is never stale.
    pub fn command(name: &str, args: &[&str]) -> tokio::process::Command {
        let features = [
            (cfg!(feature = "admin"), "admin"),
            (cfg!(feature = "axum"), "axum"),
            (cfg!(feature = "calendar"), "calendar"),
            (cfg!(feature = "load"), "load"),
            (cfg!(feature = "serde"), "serde"),
            (cfg!(feature = "config"), "config"),
            (cfg!(feature = "metrics"), "metrics"),
            (cfg!(feature = "quanta"), "quanta"),
            (cfg!(feature = "redis"), "redis"),
            (cfg!(feature = "redis-tls"), "redis-tls"),
            (cfg!(feature = "state"), "state"),
            (cfg!(feature = "test-util"), "test-util"),
            (cfg!(feature = "tonic-client"), "tonic-client"),
            (cfg!(feature = "tonic"), "tonic"),
            (cfg!(feature = "tracing"), "tracing"),
        ];
        let features = features
            .iter()
            .filter(|feature| feature.0)
            .map(|feature| feature.1)
            .collect::<Vec<_>>()
            .join(",");
        let built = cargo()
            .args([
                "build",
                "--message-format=json",
                "--features",
                &features,
                "--example",
                name,
            ])
            .output()
            .unwrap();
        assert!(
            built.status.success(),
            "{}",
            String::from_utf8_lossy(&built.stderr)
        );
        let messages =
            serde_json::Deserializer::from_slice(&built.stdout).into_iter::<serde_json::Value>();
        let program = messages
            .filter_map(|message| Some(message.ok()?["executable"].as_str()?.to_owned()))
            .last();
        let mut command = tokio::process::Command::new(program.unwrap());
        command.args(args).kill_on_drop(true);
        command
    }

    /// Runs to the end, which must be a success, and returns what it printed.
    pub async fn run(name: &str, args: &[&str]) -> String {
        let output = Self::command(name, args).output().await.unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    pub async fn serve(name: &str, args: &[&str]) -> Self {
        let mut command = Self::command(name, &[&["--listen", "127.0.0.1:0"], args].concat());
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        let url = line_with(&mut output, "listening on ")
            .await
            .replace("listening on ", "");
        Self {
            errors: BufReader::new(child.stderr.take().unwrap()).lines(),
            child,
            url,
        }
    }

    pub async fn logged(&mut self, text: &str) -> String {
        line_with(&mut self.errors, text).await
    }

    pub fn get(&self, path: &str) -> Request<Body> {
        get(&format!("{}{path}", self.url))
    }
}

async fn line_with(lines: &mut Lines<impl AsyncBufRead + Unpin>, text: &str) -> String {
    loop {
        let line = tokio::time::timeout(secs(30), lines.next_line()).await;
        let line = line
            .ok()
            .and_then(Result::unwrap)
            .unwrap_or_else(|| panic!("it never printed {text:?}"));
        if line.contains(text) {
            return line;
        }
    }
}

pub fn signal(name: &str, pid: u32) {
    let kill = std::process::Command::new("sh")
        .args(["-c", &format!("kill -{name} {pid}")])
        .status();
    assert!(kill.unwrap().success());
}

pub fn cargo() -> std::process::Command {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    // Build scripts watch these, so passing them on would rebuild dependencies.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    cargo
}
