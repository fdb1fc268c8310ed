//! Asks sentinels which server is the primary.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ConnectionInfo, ErrorKind, RedisConnectionInfo, RedisResult};
use tokio::time::{sleep, timeout};

use super::target::{Connection, at_host, open};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

type Address = (String, u16);

pub(super) struct Sentinels {
    all: Vec<ConnectionInfo>,
    name: String,
    /// Which of them to ask first.
    first: AtomicUsize,
    /// Where the last connection went.
    primary: Mutex<Address>,
}

impl Sentinels {
    pub(super) fn new(all: Vec<ConnectionInfo>, name: &str) -> Self {
        Self { all, name: name.into(), first: 0.into(), primary: Mutex::default() }
    }

    /// `patience` is how long one sentinel gets before the next is asked.
    pub(super) async fn connect(&self, patience: Duration) -> RedisResult<Connection> {
        let primary = self.find_primary(patience).await?;
        let info = at_host(&self.all[0], &primary.0, primary.1);
        *self.primary.lock() = primary;
        open(info).await
    }

    /// Ends when the sentinels name another primary. After a planned failover the old one takes
    /// writes for about ten seconds more, and all of those are lost.
    pub(super) async fn until_failover(&self, patience: Duration) {
        loop {
            sleep(POLL_INTERVAL).await;
            if self.find_primary(patience).await.is_ok_and(|named| named != *self.primary.lock()) {
                return;
            }
        }
    }

    pub(super) fn ask_another_first(&self) {
        self.first.fetch_add(1, Relaxed);
    }

    async fn find_primary(&self, patience: Duration) -> RedisResult<Address> {
        let mut failure = (ErrorKind::Io, "no answer from a sentinel").into();
        for _ in &self.all {
            let sentinel = &self.all[self.first.load(Relaxed) % self.all.len()];
            match timeout(patience, ask(sentinel, &self.name)).await {
                Ok(Ok(primary)) => return Ok(primary),
                Ok(Err(error)) => failure = error,
                Err(_) => {}
            }
            self.ask_another_first();
        }
        Err(failure)
    }
}

/// A sentinel has no databases, and often no password, although the URL has both for the primary.
async fn ask(sentinel: &ConnectionInfo, name: &str) -> RedisResult<Address> {
    let settings = sentinel.redis_settings().clone().set_db(0);
    let connection = match open(sentinel.clone().set_redis_settings(settings)).await {
        Err(error) if !error.is_io_error() => {
            open(sentinel.clone().set_redis_settings(RedisConnectionInfo::default())).await?
        }
        result => result?,
    };
    let command = redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).to_owned();
    let primary: Option<_> = connection.query(&command).await?;
    primary.ok_or_else(|| (ErrorKind::Client, "the sentinel knows no primary of that name").into())
}
