//! The connections of one store, and whether they are up.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use redis::AsyncConnectionConfig;
use redis::cluster_routing::Slot;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::connection::{Credentials, without_timeouts};
use super::node::{Health, Node};
use super::target::Target;
use super::thread::Thread;
use crate::redis::backend::{StoreSettings, StoreStatus};
use crate::redis::clock::StoreClock;
use crate::redis::fleet::Fleet;
use crate::redis::unfinished::{FLUSH_PATIENCE, Unfinished};
use crate::time::Nanos;

/// This many keys keep one call to about a millisecond of Redis's time.
pub(super) const MAX_KEYS: usize = 32;

pub(crate) struct Connector {
    pub(crate) hosts: String,
    thread: OnceLock<Thread>,
    pub(super) credentials: Mutex<Option<Credentials>>,
    pub(super) routes: RwLock<Routes>,
    /// Wakes the task that asks a cluster for its layout.
    pub(super) layout_changed: Notify,
    /// Whether the keys of one call must share a cluster slot. They must until a probe says otherwise.
    pub(super) is_sharded: AtomicBool,
    /// Whether the servers are nodes of a cluster, and not one endpoint in front of it.
    pub(super) follows_layout: AtomicBool,
    is_any_down: AtomicBool,
    pub(crate) status: watch::Sender<StoreStatus>,
    pub(super) connections: watch::Sender<u64>,
    /// The longest timeout that has been set for any store that uses this, in nanoseconds, or 0.
    longest_timeout: AtomicU64,
    /// For each key prefix in use, the commands that its scripts need.
    pub(super) probes: Mutex<HashMap<String, Vec<&'static str>>>,
    pub(super) clock: Arc<StoreClock>,
    pub(crate) unfinished: Unfinished,
    /// The limits that the roll call has yet to take up.
    pub(super) new_members: Mutex<Vec<Member>>,
    pub(super) roll_is_due: Notify,
}

/// A limit on the roll.
pub(super) struct Member {
    pub(super) key: String,
    pub(super) fleet: Weak<Fleet>,
    pub(super) counted_in_round: f64,
}

impl Connector {
    pub(crate) fn new(seeds: Vec<(Target, String)>, is_cluster: bool) -> Arc<Self> {
        let hosts: Vec<_> = seeds.iter().map(|(_, host)| host.as_str()).collect();
        let hosts = hosts.join(", ");
        let nodes: Vec<_> = seeds
            .into_iter()
            .map(|(target, host)| Node::new(target, host))
            .collect();
        Arc::new(Self {
            hosts,
            thread: OnceLock::new(),
            routes: RwLock::new(Routes {
                seeds: nodes.len(),
                nodes,
                ..Routes::default()
            }),
            credentials: Mutex::default(),
            layout_changed: Notify::new(),
            is_sharded: true.into(),
            follows_layout: is_cluster.into(),
            is_any_down: false.into(),
            status: watch::Sender::new(StoreStatus::Connecting),
            connections: watch::Sender::new(0),
            longest_timeout: 0.into(),
            probes: Mutex::default(),
            clock: Arc::new(StoreClock::new()),
            unfinished: Unfinished::default(),
            new_members: Mutex::default(),
            roll_is_due: Notify::new(),
        })
    }

    pub(crate) fn prepare(
        self: &Arc<Self>,
        settings: &StoreSettings,
        commands: &[&'static str],
    ) -> &Handle {
        let timeout = Nanos::from(settings.timeout.unwrap_or_default());
        self.longest_timeout.fetch_max(timeout.0, Relaxed);
        let mut probes = self.probes.lock();
        let needed = probes.entry(settings.prefix.clone()).or_default();
        for command in commands {
            if !needed.contains(command) {
                needed.push(command);
            }
        }
        drop(probes);
        self.started()
    }

    pub(crate) fn started(self: &Arc<Self>) -> &Handle {
        let start = || {
            let connector = self.clone();
            let thread =
                Thread::start(async move { _ = connector.unfinished.wait(FLUSH_PATIENCE).await });
            for node in &self.routes.read().nodes {
                thread.runtime.spawn(self.clone().supervise(node.clone()));
            }
            thread.runtime.spawn(self.clone().follow_layout());
            thread.runtime.spawn(self.clone().keep_calling_roll());
            thread
        };
        &self.thread.get_or_init(start).runtime
    }

    pub(super) fn stop_thread(&self) {
        let is_down = matches!(
            *self.status.borrow(),
            StoreStatus::Down { partial: false, .. }
        );
        if let Some(thread) = self.thread.get() {
            thread.stop(!is_down && !self.unfinished.is_empty());
        }
    }

    pub(super) fn connection_config(&self) -> AsyncConnectionConfig {
        match self.credentials.lock().clone() {
            Some(provider) => without_timeouts().set_credentials_provider(provider),
            None => without_timeouts(),
        }
    }

    pub(super) fn keys_in_a_call(&self) -> usize {
        if self.is_sharded.load(Relaxed) {
            1
        } else {
            MAX_KEYS
        }
    }

    pub(super) fn longest_timeout(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.longest_timeout.load(Relaxed)))
            .filter(|time| !time.is_zero())
    }

    /// How long one sentinel or cluster node gets to say where the keys are.
    pub(super) fn lookup_timeout(&self) -> Duration {
        self.longest_timeout()
            .unwrap_or_default()
            .max(Duration::from_secs(1))
    }

    /// Connecting takes a few round trips.
    pub(super) fn connect_timeout(&self) -> Duration {
        (4 * self.lookup_timeout()).max(Duration::from_secs(5))
    }

    pub(super) fn node_for(&self, key: &str) -> Arc<Node> {
        let routes = self.routes.read();
        if !routes.slots.is_empty()
            && let Some(owner) = routes.slots.get(&Slot::for_key(key))
        {
            return owner.clone();
        }
        routes.deciding()[0].clone()
    }

    /// `key` is worked out only if some node is down.
    pub(super) fn is_up(&self, key: impl FnOnce() -> String) -> bool {
        !self.is_any_down.load(Acquire) || !self.node_for(&key()).is_down()
    }

    pub(super) fn on_connection(&self) {
        self.on_change();
        self.connections.send_modify(|count| *count += 1);
        self.roll_is_due.notify_one();
    }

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
        let is_evicting = nodes.iter().any(|node| node.is_evicting());
        let knows_layout = !routes.owners.is_empty();
        self.is_any_down
            .store(routes.nodes.iter().any(|node| node.is_down()), Release);
        drop(routes);
        if !knows_layout || !causes.is_empty() {
            self.layout_changed.notify_one();
        }
        match causes.is_empty() {
            true if is_connecting => {}
            true if is_evicting => self.announce(StoreStatus::Evicting),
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
            other => Ok(other.clone()),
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
            StoreStatus::Evicting => {
                tracing::warn!(target: "tower_weir", hosts = self.hosts, "store is evicting keys")
            }
            _ => tracing::info!(target: "tower_weir", hosts = self.hosts, "store is up"),
        }
        _ = changed;
        self.show_status();
    }

    pub(super) fn show_status(&self) {
        #[cfg(feature = "metrics")]
        {
            let is_up = matches!(
                *self.status.borrow(),
                StoreStatus::Up | StoreStatus::Evicting
            );
            crate::limit::metrics::store_is_up(&self.hosts, is_up);
        }
    }
}

#[derive(Default)]
pub(super) struct Routes {
    /// The first `seeds` are those that the user named.
    pub(super) nodes: Vec<Arc<Node>>,
    pub(super) seeds: usize,
    /// It is empty unless a server has turned out to be a node of a cluster.
    pub(super) slots: HashMap<Slot, Arc<Node>>,
    pub(super) owners: Vec<Arc<Node>>,
}

impl Routes {
    /// The nodes that decide requests. Until a cluster's layout is known, any seed will do.
    pub(super) fn deciding(&self) -> &[Arc<Node>] {
        if !self.owners.is_empty() {
            return &self.owners;
        }
        let seeds = &self.nodes[..self.seeds];
        let up = seeds.iter().find(|node| !node.is_down());
        std::slice::from_ref(up.unwrap_or(&seeds[0]))
    }
}
