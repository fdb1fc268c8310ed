//! Which node of a cluster has which keys.
//!
//! The `redis` crate's cluster client hides that, so one dead node would look like a dead cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::Value;
use redis::cluster_routing::Slot;
use tokio::time::{sleep, timeout};

use super::connection::at_host;
use super::connector::Connector;
use super::node::{Health, Node};
use super::target::Target;
use crate::redis::backend::StoreStatus;

impl Connector {
    /// The cluster node at an address that `from` has named.
    pub(super) fn node_at(
        self: &Arc<Self>,
        from: &Node,
        host: &str,
        port: u16,
    ) -> Option<Arc<Node>> {
        let (info, seed) = match &from.target {
            Target::Server(info) => (info, info),
            Target::Node { info, seed } => (&**info, seed),
            _ => return None,
        };
        let info = Box::new(at_host(info, host, port));
        let host = info.addr().to_string();
        let mut routes = self.routes.write();
        if let Some(known) = routes.nodes.iter().find(|node| node.host == host) {
            return Some(known.clone());
        }
        let seed = seed.clone();
        let node = Node::new(Target::Node { info, seed }, host);
        routes.nodes.push(node.clone());
        tokio::spawn(self.clone().supervise(node.clone()));
        Some(node)
    }

    pub(super) fn on_moved(&self, key: &str, owner: Arc<Node>) {
        self.is_sharded.store(true, Relaxed);
        self.follows_layout.store(true, Relaxed);
        self.routes.write().slots.insert(Slot::for_key(key), owner);
        self.layout_changed.notify_one();
    }

    async fn read_layout(self: &Arc<Self>) {
        let nodes = self.routes.read().nodes.clone();
        for node in &nodes {
            let Health::Up(connection) = node.health.borrow().clone() else {
                continue;
            };
            let command = redis::cmd("CLUSTER").arg("SLOTS").to_owned();
            let patience = self.lookup_timeout();
            if let Ok(Ok(ranges)) =
                timeout(patience, connection.query::<Vec<Vec<Value>>>(&command)).await
            {
                let ranges = ranges
                    .iter()
                    .filter_map(|range| self.read_range(node, range));
                return self.set_layout(ranges.collect());
            }
        }
    }

    fn read_range(self: &Arc<Self>, from: &Node, range: &[Value]) -> Option<(u16, u16, Arc<Node>)> {
        let [
            Value::Int(first),
            Value::Int(last),
            Value::Array(primary),
            ..,
        ] = range
        else {
            return None;
        };
        let [host, Value::Int(port), ..] = &primary[..] else {
            return None;
        };
        let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
        let owner = self.node_at(from, &host, *port as u16)?;
        Some((*first as u16, *last as u16, owner))
    }

    fn set_layout(&self, ranges: Vec<(u16, u16, Arc<Node>)>) {
        let mut slots = HashMap::new();
        let mut owners = Vec::<Arc<Node>>::new();
        for (first, last, node) in ranges {
            let range = (first..=last).filter_map(Slot::new);
            slots.extend(range.map(|slot| (slot, node.clone())));
            if !node.is_among(&owners) {
                owners.push(node);
            }
        }
        let mut routes = self.routes.write();
        let seeds = routes.seeds;
        let mut learnt = routes.nodes.split_off(seeds);
        learnt.retain(|node| !node.is_down() || node.is_among(&owners));
        routes.nodes.extend(learnt);
        let has_moved = !owners
            .iter()
            .map(Arc::as_ptr)
            .eq(routes.owners.iter().map(Arc::as_ptr));
        routes.slots = slots;
        routes.owners = owners;
        drop(routes);
        if has_moved {
            self.on_connection();
        }
    }

    /// Reads a cluster's layout when it is asked to, and again and again while a node is down.
    pub(super) async fn follow_layout(self: Arc<Self>) {
        loop {
            self.layout_changed.notified().await;
            if self.follows_layout.load(Relaxed) {
                self.read_layout().await;
            }
            if matches!(
                *self.status.borrow(),
                StoreStatus::Down { partial: true, .. }
            ) {
                self.layout_changed.notify_one();
            }
            sleep(Duration::from_millis(250)).await;
        }
    }
}
