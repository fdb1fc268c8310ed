//! Where Redis is, and how to open a connection to it.

use std::time::Duration;

use redis::sentinel::SentinelClient;
use redis::{ConnectionInfo, RedisResult};

use super::connection::{Connection, open, without_timeouts};
use super::sentinel::Sentinels;

pub(crate) enum Target {
    Server(ConnectionInfo),
    Sentinels(Sentinels),
    /// The user's own client finds the primary by itself.
    SentinelClient(tokio::sync::Mutex<SentinelClient>),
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
