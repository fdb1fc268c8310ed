//! Where Redis is, and how to open a connection to it.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::sentinel::SentinelClient;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisResult,
};

use super::sentinel::Sentinels;

pub(crate) enum Target {
    Server(ConnectionInfo),
    Sentinels(Sentinels),
    /// The user's own client finds the primary by itself.
    SentinelClient(tokio::sync::Mutex<SentinelClient>),
}

pub(super) struct Connection(MultiplexedConnection);

impl Connection {
    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.0.clone()).await
    }

    /// Runs `command` on a node that is importing its slot.
    pub(super) async fn query_asking<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let mut both = redis::pipe();
        both.cmd("ASKING")
            .ignore()
            .add_command(command.clone())
            .ignore_errors();
        let (answer,): (RedisResult<T>,) = both.query_async(&mut self.0.clone()).await?;
        answer
    }
}

/// Every caller has a deadline of its own.
fn without_timeouts() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_connection_timeout(None)
}

pub(super) async fn open(info: ConnectionInfo) -> RedisResult<Connection> {
    let client = redis::Client::open(info)?;
    let connection = client
        .get_multiplexed_async_connection_with_config(&without_timeouts())
        .await;
    connection.map(Connection)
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
    pub(super) async fn connect(
        &self,
        patience: Duration,
        was_down: bool,
    ) -> RedisResult<Connection> {
        match self {
            Self::Server(info) => open(info.clone()).await,
            Self::Sentinels(sentinels) => sentinels.connect(patience, was_down).await,
            Self::SentinelClient(client) => {
                let mut client = client.lock().await;
                let config = without_timeouts();
                client
                    .get_async_connection_with_config(&config)
                    .await
                    .map(Connection)
            }
        }
    }

    /// A connection has been made but was of no use. Another sentinel may know better.
    pub(super) fn try_another_way(&self) {
        if let Self::Sentinels(sentinels) = self {
            sentinels.ask_another_first();
        }
    }

    /// Ends when the last connection no longer leads to the right server, although it may work.
    pub(super) async fn until_moved(&self, patience: Duration) {
        match self {
            Self::Sentinels(sentinels) => sentinels.until_failover(patience).await,
            _ => std::future::pending().await,
        }
    }
}
