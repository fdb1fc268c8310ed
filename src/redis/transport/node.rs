//! One Redis server: its connection, whether it is up, and the task that gets it back.
//!
//! A connection that breaks is simply made again, and calls wait for that. The server is down only
//! if it refuses the new connection, fails a call, or says nothing for a whole timeout. Calls then
//! skip it until it passes a probe.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use redis::RedisResult;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connector::Connector;
use super::target::{Connection, Target};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// Keeps firewalls from dropping an idle connection silently, which would cost a request a timeout.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub(super) struct Node {
    pub(super) target: Target,
    pub(super) host: String,
    pub(super) health: watch::Sender<Health>,
    /// Counts the server's answers, so that a call can tell a busy server from a silent one.
    answers: AtomicU64,
    /// The key of the last call that failed. A probe uses its cluster slot.
    failed_key: Mutex<Option<String>>,
}

#[derive(Clone)]
pub(super) enum Health {
    Connecting,
    Up(Arc<Connection>),
    Down(String),
}

impl Node {
    pub(super) fn new(target: Target, host: String) -> Arc<Self> {
        let health = watch::Sender::new(Health::Connecting);
        Arc::new(Self {
            target,
            host,
            health,
            answers: 0.into(),
            failed_key: Mutex::default(),
        })
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.health.borrow(), Health::Down(_))
    }

    /// Waits while a connection is being made. `None` means that the server is down.
    pub(super) async fn connection(&self) -> Option<Arc<Connection>> {
        let mut health = self.health.subscribe();
        match &*health
            .wait_for(|health| !matches!(health, Health::Connecting))
            .await
            .ok()?
        {
            Health::Up(connection) => Some(connection.clone()),
            _ => None,
        }
    }

    pub(super) fn heard(&self) {
        self.answers.fetch_add(1, Relaxed);
    }

    /// Runs `future` until the server has been silent for `patience`.
    ///
    /// A server answers in order, so as long as it answers other calls it will get to this one. The
    /// time is counted in ticks, so that a pause of this thread is not blamed on the server.
    pub(super) async fn unless_silent<F: Future>(
        &self,
        patience: Duration,
        future: F,
    ) -> Option<F::Output> {
        const TICKS: u32 = 4;
        // A cluster client's other answers can come from other servers.
        let answers_in_order = !matches!(self.target, Target::ClusterClient(_));
        let (mut future, mut silent_ticks) = (pin!(future), 0);
        while silent_ticks < TICKS {
            let before = self.answers.load(Relaxed);
            if let Ok(output) = timeout(patience / TICKS, &mut future).await {
                return Some(output);
            }
            let has_answered = answers_in_order && self.answers.load(Relaxed) != before;
            silent_ticks = if has_answered { 0 } else { silent_ticks + 1 };
        }
        None
    }

    /// Moves to `next`, unless the connection that was `used` has already been replaced.
    pub(super) fn replace(&self, used: Option<&Arc<Connection>>, next: Health) {
        self.health.send_if_modified(|health| {
            let is_current = match (&*health, used) {
                (Health::Up(current), Some(used)) => Arc::ptr_eq(current, used),
                (Health::Connecting, None) => true,
                _ => false,
            };
            if is_current {
                *health = next;
            }
            is_current
        });
    }

    pub(super) fn fail(&self, used: Option<&Arc<Connection>>, key: &str, cause: String) {
        *self.failed_key.lock() = Some(key.into());
        self.replace(used, Health::Down(cause));
    }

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
    let (mut health, mut pause) = (node.health.subscribe(), FIRST_RETRY);
    loop {
        let Some(connector) = connector
            .upgrade()
            .filter(|connector| connector.uses(&node))
        else {
            return;
        };
        let current = health.borrow_and_update().clone();
        if let Health::Up(connection) = current {
            let (weak, patience) = (Arc::downgrade(&connector), connector.lookup_timeout());
            drop(connector);
            let (changed, moved) = (
                pin!(health.changed()),
                pin!(node.target.until_moved(patience)),
            );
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
