//! The connections of one store, and whether they are up.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use redis::RedisResult;
use redis::cluster_routing::Slot;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};

use super::connection::Connection;
use super::node::{Health, Node};
use super::target::Target;
use crate::redis::backend::{StoreStatus, Unfinished};
use crate::redis::clock::StoreClock;
use crate::time::{Nanos, StoreTime};

pub(crate) struct Connector {
    pub(crate) hosts: String,
    /// It starts on first use, and ends when the sender is dropped.
    pub(super) thread: OnceLock<(Handle, oneshot::Sender<()>)>,
    pub(super) routes: RwLock<Routes>,
    /// Wakes the task that asks a cluster for its layout.
    pub(super) layout_changed: Arc<Notify>,
    /// Whether the keys of one call must share a cluster slot.
    pub(super) is_sharded: AtomicBool,
    /// Whether the servers are nodes of a cluster, and not one endpoint in front of it.
    pub(super) follows_layout: AtomicBool,
    is_any_down: AtomicBool,
    pub(crate) status: watch::Sender<StoreStatus>,
    pub(super) connections: watch::Sender<u64>,
    /// The longest timeout of any store that uses this, in nanoseconds.
    patience: AtomicU64,
    /// For each key prefix in use, the commands that its scripts need.
    probes: Mutex<HashMap<String, BTreeSet<&'static str>>>,
    pub(super) clock: Arc<StoreClock>,
    pub(crate) unfinished: Unfinished,
}

impl Connector {
    pub(crate) fn new(seeds: Vec<(Target, String)>, is_sharded: bool) -> Arc<Self> {
        let hosts = seeds
            .iter()
            .map(|seed| &*seed.1)
            .collect::<Vec<_>>()
            .join(", ");
        let nodes: Vec<_> = seeds
            .into_iter()
            .map(|(target, host)| Node::new(target, host))
            .collect();
        Arc::new(Self {
            hosts,
            thread: OnceLock::new(),
            routes: RwLock::new(Routes::new(nodes)),
            layout_changed: Arc::default(),
            is_sharded: is_sharded.into(),
            follows_layout: is_sharded.into(),
            is_any_down: false.into(),
            status: watch::Sender::new(StoreStatus::Connecting),
            connections: watch::Sender::new(0),
            patience: 0.into(),
            probes: Mutex::default(),
            clock: Arc::new(StoreClock::new()),
            unfinished: Unfinished::default(),
        })
    }

    /// Notes what a store needs, and starts to connect.
    pub(crate) fn prepare(
        self: &Arc<Self>,
        prefix: &str,
        patience: Duration,
        commands: &[&'static str],
    ) {
        self.patience.fetch_max(Nanos::from(patience).0, Relaxed);
        self.probes
            .lock()
            .entry(prefix.into())
            .or_default()
            .extend(commands);
        self.started();
    }

    fn patience(&self) -> Duration {
        Duration::from_nanos(self.patience.load(Relaxed))
    }

    /// How long one sentinel or cluster node gets to say where the keys are.
    pub(super) fn lookup_timeout(&self) -> Duration {
        self.patience().max(Duration::from_secs(1))
    }

    /// Connecting takes a few round trips.
    pub(super) fn connect_timeout(&self) -> Duration {
        (4 * self.patience()).max(Duration::from_secs(5))
    }

    pub(super) fn node_for(&self, key: &str) -> Arc<Node> {
        let routes = self.routes.read();
        let owner = (!routes.slots.is_empty()).then(|| routes.slots.get(&Slot::for_key(key)));
        owner
            .flatten()
            .unwrap_or_else(|| &routes.deciding()[0])
            .clone()
    }

    /// `key` is worked out only if some node is down.
    pub(super) fn is_up(&self, key: impl FnOnce() -> String) -> bool {
        !self.is_any_down.load(Acquire) || !self.node_for(&key()).is_down()
    }

    pub(super) fn uses(&self, node: &Arc<Node>) -> bool {
        self.routes
            .read()
            .nodes
            .iter()
            .any(|known| Arc::ptr_eq(known, node))
    }

    pub(super) fn on_connection(&self) {
        self.on_change();
        self.connections.send_modify(|count| *count += 1);
    }

    /// Works out the status from the health of the nodes.
    pub(super) fn on_change(&self) {
        let routes = self.routes.read();
        let nodes = routes.deciding();
        let mut causes = Vec::new();
        let mut is_connecting = false;
        for node in nodes {
            match &*node.health.borrow() {
                Health::Down(cause) => causes.push(format!("Redis at {}: {cause}", node.host)),
                health => is_connecting |= matches!(health, Health::Connecting),
            }
        }
        let partial = causes.len() < nodes.len();
        let knows_layout = !routes.owners.is_empty();
        self.is_any_down
            .store(routes.nodes.iter().any(|node| node.is_down()), Release);
        drop(routes);
        if !knows_layout || !causes.is_empty() {
            self.layout_changed.notify_one();
        }
        match causes.is_empty() {
            true if is_connecting => {}
            true => self.announce(StoreStatus::Up),
            false => self.announce(StoreStatus::Down {
                cause: causes.join("; "),
                partial,
            }),
        }
    }

    /// Watchers are told when the kind of status changes, and not each time the cause does.
    fn announce(&self, new: StoreStatus) {
        let kind = |status: &StoreStatus| match status {
            StoreStatus::Down { partial, .. } => Err(*partial),
            other => Ok(*other == StoreStatus::Up),
        };
        let changed = self
            .status
            .send_if_modified(|old| kind(&std::mem::replace(old, new.clone())) != kind(&new));
        #[cfg(feature = "tracing")]
        match &new {
            _ if !changed => {}
            StoreStatus::Down { cause, partial } => {
                tracing::error!(target: "tower_weir", cause, partial, "store is down")
            }
            _ => tracing::info!(target: "tower_weir", hosts = self.hosts, "store is up"),
        }
        _ = changed;
    }

    /// Checks that the scripts would run. A server that is demoted, full or forbidden to run some
    /// command still answers `PING`, and the status would flap.
    pub(super) async fn probe(
        &self,
        connection: &Connection,
        near: Option<&str>,
    ) -> RedisResult<()> {
        // In this order, each command finds the scratch key as it needs it.
        const ORDER: &str =
            "TIME SET MGET DEL ZADD ZSCORE ZRANGE ZRANGEBYSCORE ZREVRANGEBYSCORE PEXPIREAT ZREM";
        let probes = self.probes.lock().clone();
        for (prefix, needed) in probes {
            let is_needed =
                |name: &&str| needed.contains(name) || ["TIME", "SET", "DEL"].contains(name);
            let mut command = redis::cmd("EVAL");
            command.arg(include_str!("../scripts/probe.lua")).arg(1);
            command.arg(format!("{prefix}:v1:probe:{{{}}}", near.unwrap_or("-")));
            command.arg(ORDER.split(' ').filter(is_needed).collect::<Vec<_>>());
            match connection.query::<(u64, u64)>(&command).await {
                Ok((seconds, micros)) => self
                    .clock
                    .set(StoreTime((seconds * 1_000_000 + micros) * 1000)),
                // The node is alive, and the slot is another one's.
                Err(error) if error.redirect_node().is_some() => self.layout_changed.notify_one(),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

pub(super) struct Routes {
    /// The first `seeds` are those that the user named.
    pub(super) nodes: Vec<Arc<Node>>,
    pub(super) seeds: usize,
    /// It is empty unless a server has turned out to be a node of a cluster.
    pub(super) slots: HashMap<Slot, Arc<Node>>,
    pub(super) owners: Vec<Arc<Node>>,
}

impl Routes {
    pub(super) fn new(seeds: Vec<Arc<Node>>) -> Self {
        Self {
            seeds: seeds.len(),
            nodes: seeds,
            slots: HashMap::new(),
            owners: Vec::new(),
        }
    }

    /// The nodes that decide requests. Until a cluster's layout is known, any seed will do.
    pub(super) fn deciding(&self) -> &[Arc<Node>] {
        if !self.owners.is_empty() {
            return &self.owners;
        }
        let seeds = &self.nodes[..self.seeds];
        std::slice::from_ref(
            seeds
                .iter()
                .find(|node| !node.is_down())
                .unwrap_or(&seeds[0]),
        )
    }
}
