//! The connection to Redis, and getting it back.
//!
//! Any failure drops the connection. Requests then skip Redis entirely, while one task connects
//! afresh. That one remedy covers restarts, hangs, failovers and changed cluster layouts.

use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::sentinel::SentinelClient;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, RedisResult};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// Longer than the `redis` crate gives one node, so that it can go on to the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The state of a [`RedisStore`](crate::RedisStore)'s connection.
///
/// ```
/// use tower_weir::{RedisStore, StoreStatus};
///
/// async fn alert_on_outages(store: RedisStore) {
///     let mut status = store.status();
///     while status.changed().await.is_ok() {
///         if let StoreStatus::Down { cause, .. } = &*status.borrow() {
///             eprintln!("{cause}");
///         }
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreStatus {
    /// The first connection is not made yet. Requests wait for it, up to the timeout.
    Connecting,
    /// Redis decides.
    Up,
    /// Redis is being skipped.
    #[non_exhaustive]
    Down {
        /// Why. It names the host, and never a password.
        cause: String,
    },
}

pub(super) enum Target {
    Single(redis::Client),
    Cluster(ClusterClient),
    Sentinel(tokio::sync::Mutex<SentinelClient>),
}

pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => command.query_async(&mut connection.clone()).await,
            Self::Cluster(connection) => command.query_async(&mut connection.clone()).await,
        }
    }
}

pub(super) struct Link {
    target: Target,
    pub(super) hosts: String,
    status: watch::Sender<StoreStatus>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    connecting: Option<JoinHandle<()>>,
    /// The key whose command failed, and so the cluster node that must be back.
    failed_key: Option<String>,
}

impl Link {
    pub(super) fn new(target: Target, hosts: String) -> Arc<Self> {
        let status = watch::Sender::new(StoreStatus::Connecting);
        Arc::new(Self { target, hosts, status, state: Mutex::default() })
    }

    pub(super) fn status(self: &Arc<Self>) -> watch::Receiver<StoreStatus> {
        self.current();
        self.status.subscribe()
    }

    /// The connection. Without one, this sees to it that a task is making one, if a runtime allows.
    pub(super) fn current(self: &Arc<Self>) -> Option<Arc<Connection>> {
        let mut state = self.state.lock();
        if state.connection.is_none()
            && state.connecting.as_ref().is_none_or(JoinHandle::is_finished)
            && let Ok(runtime) = Handle::try_current()
        {
            state.connecting = Some(runtime.spawn(reconnect(Arc::downgrade(self))));
        }
        state.connection.clone()
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.target, Target::Cluster(_))
    }

    pub(super) fn is_down(self: &Arc<Self>) -> bool {
        matches!(*self.status.borrow(), StoreStatus::Down { .. }) && self.current().is_none()
    }

    /// Waits for the first connection, but not for a later one.
    pub(super) async fn connection(self: &Arc<Self>) -> Option<Arc<Connection>> {
        if self.current().is_none() {
            _ = self.status.subscribe().wait_for(|status| *status != StoreStatus::Connecting).await;
        }
        self.current()
    }

    /// Starts an outage, unless `used` has already been replaced.
    pub(super) fn fail(
        self: &Arc<Self>,
        used: Option<&Arc<Connection>>,
        key: Option<&str>,
        cause: impl Display,
    ) {
        let mut state = self.state.lock();
        if state.connection.as_ref().map(Arc::as_ptr) == used.map(Arc::as_ptr) {
            state.connection = None;
            state.failed_key = key.map(str::to_owned).or(state.failed_key.take());
            self.announce(StoreStatus::Down { cause: format!("Redis at {}: {cause}", self.hosts) });
        }
        drop(state);
        self.current();
    }

    fn announce(&self, new: StoreStatus) {
        self.status.send_if_modified(|status| {
            let changed = std::mem::discriminant(status) != std::mem::discriminant(&new);
            #[cfg(feature = "tracing")]
            match &new {
                StoreStatus::Down { cause } if changed => {
                    tracing::error!(target: "tower_weir", cause, "store is down")
                }
                StoreStatus::Up => {
                    tracing::info!(target: "tower_weir", hosts = self.hosts, "store is up")
                }
                _ => {}
            }
            *status = new;
            changed
        });
    }

    async fn connect(&self) -> RedisResult<Connection> {
        // Every call has the store's own deadline around it.
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let connection = match &self.target {
            Target::Single(client) => Connection::Single(
                client.get_multiplexed_async_connection_with_config(&config).await?,
            ),
            Target::Cluster(client) => Connection::Cluster(client.get_async_connection().await?),
            Target::Sentinel(client) => Connection::Single(
                client.lock().await.get_async_connection_with_config(&config).await?,
            ),
        };
        // A write, because a demoted or full server still answers `PING`. The braces keep the slot.
        let probe = self.state.lock().failed_key.as_ref().map(|key| match connection {
            Connection::Single(_) => format!("{key}:probe"),
            Connection::Cluster(_) => format!("{key}:probe:{{{key}}}"),
        });
        let command = match probe {
            Some(key) => redis::cmd("SET").arg(key).arg(1).arg("PX").arg(100).to_owned(),
            None => redis::cmd("ECHO").arg("up").to_owned(),
        };
        connection.query::<()>(&command).await?;
        Ok(connection)
    }
}

/// Holds the link weakly between attempts, so that it ends with the last store.
async fn reconnect(link: Weak<Link>) {
    let first = link.upgrade().is_some_and(|link| *link.status.borrow() == StoreStatus::Connecting);
    let mut pause = if first { Duration::ZERO } else { FIRST_RETRY };
    loop {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let Some(link) = link.upgrade() else { return };
        match timeout(CONNECT_TIMEOUT, link.connect()).await {
            Ok(Ok(connection)) => {
                let mut state = link.state.lock();
                (state.connection, state.connecting) = (Some(Arc::new(connection)), None);
                return link.announce(StoreStatus::Up);
            }
            Ok(Err(error)) => link.fail(None, None, error),
            Err(_) => link.fail(None, None, "no answer when connecting"),
        }
        pause = (pause * 2).clamp(FIRST_RETRY, SLOWEST_RETRY);
    }
}
