//! Local limits that survive a restart.

#[cfg(unix)]
mod failures;
mod files;
mod restarts;

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tower::Layer;
use tower_weir::{Key, LimitService, Limits, LimitsConfig, RateLimiter, StateFile};

use crate::request;
use crate::support::*;

/// A directory that outlives the servers which run in it.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("weir.state")
    }

    fn config(&self, limits: &str) -> LimitsConfig {
        let path = self.0.path().join("limits.toml");
        std::fs::write(&path, format!("state.path = 'weir.state'\n{limits}")).unwrap();
        LimitsConfig::load(path).unwrap()
    }

    fn start(&self, limits: &str) -> Server {
        let limits = Limits::new(self.config(limits));
        let service = limits.layer().unwrap().layer(echo_status());
        Server { limits, service }
    }

    fn limiter(&self, quota: &str) -> RateLimiter {
        open(&self.path(), quota).1
    }

    /// Another host, with what a crash at this moment would leave on the disk.
    fn crashed(&self) -> Self {
        let copy = Self::new();
        std::fs::copy(self.path(), copy.path()).unwrap();
        copy
    }
}

struct Server {
    limits: Limits,
    service: LimitService<Handler>,
}

impl Server {
    /// How many of `n` requests pass.
    async fn serve(&self, n: usize, headers: &[(&str, &str)]) -> usize {
        passing(&self.service, n, |_| request("GET /200", headers)).await
    }
}

fn open(path: &Path, quota: &str) -> (StateFile, RateLimiter) {
    let file = StateFile::open(path).unwrap();
    let limiter = file.limiter("api", quota.parse().unwrap()).unwrap();
    (file, limiter)
}

fn left(limiter: &RateLimiter, key: u64) -> u64 {
    limiter.for_key(Key::from(key)).available()
}

fn take(limiter: &RateLimiter, key: u64, cost: u64) {
    limiter.for_key(Key::from(key)).try_acquire(cost).unwrap();
}
