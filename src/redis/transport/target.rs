//! Where Redis is, and how to open a connection to it.

use std::time::Duration;

use redis::sentinel::SentinelClient;
use redis::{AsyncConnectionConfig, ConnectionInfo, RedisResult};

use super::connection::{Connection, open, open_in_the_name_of};
use super::sentinel::Sentinels;

pub(crate) enum Target {
    Server(ConnectionInfo),
    /// A node that a cluster has named, and the server at which the store entered the cluster.
    Node {
        info: Box<ConnectionInfo>,
        seed: ConnectionInfo,
    },
    Sentinels(Sentinels),
    /// The user's own client finds the primary by itself.
    SentinelClient(tokio::sync::Mutex<SentinelClient>),
}

impl Target {
    pub(super) async fn connect(
        &self,
        config: AsyncConnectionConfig,
        patience: Duration,
        was_down: bool,
    ) -> RedisResult<Connection> {
        match self {
            Self::Server(info) => open(info, &config).await,
            Self::Node { info, seed } => open_in_the_name_of(seed, info, config).await,
            Self::Sentinels(sentinels) => sentinels.connect(&config, patience, was_down).await,
            Self::SentinelClient(client) => {
                let mut client = client.lock().await;
                let connection = client.get_async_connection_with_config(&config).await;
                connection.map(Connection)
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
