//! Where Redis is, and how to open a connection to it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::sentinel::SentinelClient;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    RedisConnectionInfo, RedisResult,
};
use tokio::time::timeout;

pub(super) enum Target {
    Server(ConnectionInfo),
    /// The primary that sentinels know under a name. The index says which sentinel to ask first.
    Sentinels(Vec<ConnectionInfo>, String, AtomicUsize),
    /// The user's own clients do their own routing, so each counts as one server.
    ClusterClient(ClusterClient),
    SentinelClient(tokio::sync::Mutex<SentinelClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Self::Single(mut connection) => command.query_async(&mut connection).await,
            Self::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }

    /// Runs `command` on a node that is importing its slot.
    pub(super) async fn query_asking<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let Self::Single(mut connection) = self.clone() else { return self.query(command).await };
        let mut both = redis::pipe();
        both.cmd("ASKING").ignore().add_command(command.clone()).ignore_errors();
        let (answer,): (RedisResult<T>,) = both.query_async(&mut connection).await?;
        answer
    }
}

/// Every caller has a deadline of its own.
fn without_timeouts() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None)
}

async fn open(info: ConnectionInfo) -> RedisResult<Connection> {
    let client = redis::Client::open(info)?;
    let connection = client.get_multiplexed_async_connection_with_config(&without_timeouts()).await;
    connection.map(Connection::Single)
}

/// The same settings and credentials, for another host.
pub(super) fn at_host(info: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = info.addr().clone();
    match &mut address {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            // A cluster node leaves the host out if it is the one that the client already used.
            if !matches!(new_host, "" | "?") {
                *host = new_host.trim_matches(['[', ']']).into();
            }
            *port = new_port;
        }
        _ => address = ConnectionAddr::Tcp(new_host.into(), new_port),
    }
    info.clone().set_addr(address)
}

impl Target {
    /// `patience` is how long one sentinel gets before the next is asked.
    pub(super) async fn connect(&self, patience: Duration) -> RedisResult<Connection> {
        match self {
            Self::Server(info) => open(info.clone()).await,
            Self::Sentinels(sentinels, name, first) => {
                let mut failure = (ErrorKind::Io, "no answer from a sentinel").into();
                for _ in sentinels {
                    let sentinel = &sentinels[first.load(Relaxed) % sentinels.len()];
                    match timeout(patience, find_primary(sentinel, name)).await {
                        Ok(Ok((host, port))) => {
                            return open(at_host(&sentinels[0], &host, port)).await;
                        }
                        Ok(Err(error)) => failure = error,
                        Err(_) => {}
                    }
                    first.fetch_add(1, Relaxed);
                }
                Err(failure)
            }
            Self::ClusterClient(client) => {
                client.get_async_connection().await.map(Connection::Cluster)
            }
            Self::SentinelClient(client) => {
                let (mut client, config) = (client.lock().await, without_timeouts());
                client.get_async_connection_with_config(&config).await.map(Connection::Single)
            }
        }
    }

    /// A connection has been made but was of no use. Another sentinel may know better.
    pub(super) fn try_another_way(&self) {
        if let Self::Sentinels(_, _, first) = self {
            first.fetch_add(1, Relaxed);
        }
    }
}

/// A sentinel has no databases, and often no password, although the URL has both for the primary.
async fn find_primary(sentinel: &ConnectionInfo, name: &str) -> RedisResult<(String, u16)> {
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
