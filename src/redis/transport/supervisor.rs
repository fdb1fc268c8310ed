//! The task that keeps one server connected.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::{Either, FutureExt, join, select};
use redis::RedisResult;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::connector::Connector;
use super::node::{Health, Node};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_secs(3);

impl Connector {
    pub(super) async fn supervise(self: Arc<Self>, node: Arc<Node>) {
        let mut health = node.health.subscribe();
        let mut pause = FIRST_RETRY;
        while node.is_among(&self.routes.read().nodes) {
            let current = health.borrow_and_update().clone();
            if let Health::Up(connection) = current {
                let moved = pin!(node.target.until_moved(self.lookup_timeout()));
                let failed = pin!(self.until_a_probe_fails(&node, &connection));
                if let Either::Right(_) =
                    select(pin!(health.changed()), select(moved, failed)).await
                {
                    node.replace(Some(&connection), Health::Connecting);
                }
                pause = FIRST_RETRY;
                continue;
            }
            if let Health::Down(_) = current {
                self.on_change();
                sleep(pause).await;
                pause = (pause * 2).min(SLOWEST_RETRY);
            }
            // A provider of credentials is foreign code, and rustls panics if it has no cryptography.
            let connecting = AssertUnwindSafe(self.connect(&node)).catch_unwind();
            let next = match timeout(self.connect_timeout(), connecting).await {
                Ok(Ok(Ok(connection))) => Health::Up(Arc::new(connection)),
                Ok(Ok(Err(error))) => Health::Down(error.to_string()),
                Ok(Err(_)) => Health::Down(PANICKED.into()),
                Err(_) => Health::Down("no answer when connecting".into()),
            };
            let is_up = matches!(next, Health::Up(_));
            node.health.send_replace(next);
            if is_up {
                self.on_connection()
            } else {
                self.on_change()
            }
        }
    }

    async fn connect(&self, node: &Node) -> RedisResult<Connection> {
        let config = self.connection_config();
        let connecting = node
            .target
            .connect(config, self.lookup_timeout(), node.is_down());
        let connection = connecting.await?;
        node.on_new_connection();
        let is_one_server =
            async { !self.follows_layout.load(Relaxed) && self.is_one_server(&connection).await };
        let (probed, is_one_server) =
            join(self.probe(node, &connection, false), is_one_server).await;
        probed.inspect_err(|_| node.target.try_another_way())?;
        self.is_sharded.store(!is_one_server, Relaxed);
        node.heard();
        Ok(connection)
    }

    /// The probes also keep firewalls from dropping an idle connection silently.
    async fn until_a_probe_fails(&self, node: &Node, connection: &Connection) {
        let (mut is_first, mut evicted) = (true, None);
        loop {
            // A server that will not tell is asked only once, because it may log each refusal.
            let probe = self.probe(node, connection, is_first || evicted.is_some());
            let Ok(Ok(count)) = timeout(self.connect_timeout(), probe).await else {
                return;
            };
            if let Some((before, after)) = evicted.zip(count) {
                on_evictions(node, u64::saturating_sub(after, before));
                self.on_change();
            }
            // The recorder may have been installed since the status last changed.
            self.show_status();
            (is_first, evicted) = (false, count);
            sleep(PROBE_INTERVAL).await;
        }
    }
}

const PANICKED: &str = "connecting panicked; for TLS, enable tower-weir's `redis-tls` feature";

fn on_evictions(node: &Node, count: u64) {
    if count > 0 {
        *node.last_eviction.lock() = Some(Instant::now());
    }
    #[cfg(feature = "metrics")]
    crate::limit::metrics::evicted(&node.host, count);
}
