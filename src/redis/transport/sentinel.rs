//! Asks sentinels which server is the primary.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{AsyncConnectionConfig, ConnectionInfo, ErrorKind, RedisConnectionInfo, RedisResult};
use tokio::time::{sleep, timeout};

use super::connection::{Connection, at_host, open, without_timeouts};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

type Address = (String, u16);

pub(crate) struct Sentinels {
    all: Vec<ConnectionInfo>,
    name: String,
    first_to_ask: AtomicUsize,
    /// The primary that they last named.
    primary: Mutex<Option<Address>>,
}

impl Sentinels {
    pub(crate) fn new(all: Vec<ConnectionInfo>, name: &str) -> Self {
        Self {
            all,
            name: name.into(),
            first_to_ask: 0.into(),
            primary: Mutex::default(),
        }
    }

    /// `patience` is how long one server gets before the next is tried.
    ///
    /// If nothing has failed but a connection, it goes straight back to the primary, so that slow or
    /// absent sentinels do not turn that into an outage.
    pub(super) async fn connect(
        &self,
        config: &AsyncConnectionConfig,
        patience: Duration,
        was_down: bool,
    ) -> RedisResult<Connection> {
        let open_at = |(host, port): Address| async move {
            open(&at_host(&self.all[0], &host, port), config).await
        };
        let last = self.primary.lock().clone().filter(|_| !was_down);
        if let Some(last) = last
            && let Ok(Ok(connection)) = timeout(patience, open_at(last)).await
        {
            return Ok(connection);
        }
        let primary = self.find_primary(patience).await?;
        *self.primary.lock() = Some(primary.clone());
        open_at(primary).await
    }

    /// Ends when the sentinels name another primary. After a planned failover the old one takes
    /// writes for about ten seconds more, and all of those are lost.
    pub(super) async fn until_failover(&self, patience: Duration) {
        loop {
            sleep(POLL_INTERVAL).await;
            if let Ok(named) = self.find_primary(patience).await
                && self.primary.lock().replace(named.clone()) != Some(named)
            {
                return;
            }
        }
    }

    pub(super) fn ask_another_first(&self) {
        self.first_to_ask.fetch_add(1, Relaxed);
    }

    async fn find_primary(&self, patience: Duration) -> RedisResult<Address> {
        let mut failure = (ErrorKind::Io, "no answer from a sentinel").into();
        for _ in &self.all {
            let sentinel = &self.all[self.first_to_ask.load(Relaxed) % self.all.len()];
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

/// The URL has the primary's user, password and database. A sentinel has no databases, and it may know
/// only the password, or neither.
async fn open_sentinel(sentinel: &ConnectionInfo) -> RedisResult<Connection> {
    let config = without_timeouts();
    let open_as = async |login| open(&sentinel.clone().set_redis_settings(login), &config).await;
    let (whole, nobody) = (sentinel.redis_settings(), RedisConnectionInfo::default);
    let password_alone = whole
        .password()
        .map(|password| nobody().set_password(password));
    let mut opened = open_as(whole.clone().set_db(0)).await;
    for login in password_alone.into_iter().chain([nobody()]) {
        if opened.as_ref().is_err_and(|error| !error.is_io_error()) {
            opened = open_as(login).await;
        }
    }
    opened
}

async fn ask(sentinel: &ConnectionInfo, name: &str) -> RedisResult<Address> {
    let connection = open_sentinel(sentinel).await?;
    let command = redis::cmd("SENTINEL")
        .arg("GET-MASTER-ADDR-BY-NAME")
        .arg(name)
        .to_owned();
    let primary: Option<_> = connection.query(&command).await?;
    let unknown = "the sentinel knows no primary of that name";
    primary.ok_or_else(|| (ErrorKind::Client, unknown).into())
}
