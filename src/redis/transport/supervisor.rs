//! The task that keeps one server connected.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{Either, select};
use redis::RedisResult;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::connector::Connector;
use super::node::{Health, Node};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// Keeps firewalls from dropping an idle connection silently, which would cost a request a timeout.
const HEARTBEAT: Duration = Duration::from_secs(15);

impl Node {
    async fn connect(&self, connector: &Connector) -> RedisResult<Connection> {
        let connection = self
            .target
            .connect(connector.lookup_timeout(), self.is_down())
            .await?;
        self.heard();
        let failed_key = self.failed_key.lock().clone();
        let probed = connector.probe(&connection, failed_key.as_deref()).await;
        probed.inspect_err(|_| self.target.try_another_way())?;
        self.heard();
        Ok(connection)
    }
}

/// Keeps `node` connected. It holds the connector weakly, so that it ends with the last store.
pub(super) async fn supervise(node: Arc<Node>, connector: Weak<Connector>) {
    let mut health = node.health.subscribe();
    let mut pause = FIRST_RETRY;
    loop {
        let Some(connector) = connector
            .upgrade()
            .filter(|connector| connector.uses(&node))
        else {
            return;
        };
        let current = health.borrow_and_update().clone();
        if let Health::Up(connection) = current {
            let weak = Arc::downgrade(&connector);
            let patience = connector.lookup_timeout();
            drop(connector);
            let changed = pin!(health.changed());
            let moved = pin!(node.target.until_moved(patience));
            let is_usable = match timeout(HEARTBEAT, select(changed, moved)).await {
                Ok(Either::Left(_)) => true,
                Ok(Either::Right(_)) => false,
                Err(_) => {
                    let Some(connector) = weak.upgrade() else {
                        return;
                    };
                    let probe = connector.probe(&connection, None);
                    matches!(
                        timeout(connector.connect_timeout(), probe).await,
                        Ok(Ok(()))
                    )
                }
            };
            if !is_usable {
                node.replace(Some(&connection), Health::Connecting);
            }
            pause = FIRST_RETRY;
            continue;
        }
        if let Health::Down(_) = current {
            connector.on_change();
            sleep(pause).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
        let next = match timeout(connector.connect_timeout(), node.connect(&connector)).await {
            Ok(Ok(connection)) => Health::Up(Arc::new(connection)),
            Ok(Err(error)) => Health::Down(error.to_string()),
            Err(_) => Health::Down("no answer when connecting".into()),
        };
        let is_up = matches!(next, Health::Up(_));
        node.health.send_replace(next);
        if is_up {
            connector.on_connection()
        } else {
            connector.on_change()
        }
    }
}
