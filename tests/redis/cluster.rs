//! Builds Redis clusters.

use crate::server::*;
use crate::support::*;

async fn node(first: Option<&Server>, more_settings: &str) -> Server {
    let settings = format!(
        "cluster-enabled yes\ncluster-port {}\ncluster-node-timeout 1500\n{more_settings}",
        free_port()
    );
    let node = Server::with(free_port(), &settings, &[]).await;
    if let Some(first) = first {
        let (_, bus): (String, u16) = first.run("CONFIG GET cluster-port");
        node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", first.port));
    }
    node
}

/// Three primaries.
pub async fn start() -> Vec<Server> {
    start_with(String::new).await
}

pub async fn start_with(mut settings: impl FnMut() -> String) -> Vec<Server> {
    let mut nodes = Vec::new();
    for slots in ["0 5460", "5461 10922", "10923 16383"] {
        let node = node(nodes.first(), &settings()).await;
        node.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        nodes.push(node);
    }
    until_healthy(&nodes).await;
    nodes
}

/// Gives each of the first `count` primaries a replica.
pub async fn add_replicas(primaries: &[Server], count: usize) -> Vec<Server> {
    let mut replicas = Vec::new();
    for primary in &primaries[..count] {
        replicas.push(node(Some(primary), "").await);
    }
    for (replica, primary) in replicas.iter().zip(primaries) {
        let id: String = primary.run("CLUSTER MYID");
        eventually("it meets its primary", async || {
            known_nodes(replica).contains(&id)
        })
        .await;
        replica.run::<()>(&format!("CLUSTER REPLICATE {id}"));
    }
    until_replicas_are_known(primaries, &replicas).await;
    replicas
}

fn known_nodes(node: &Server) -> String {
    node.run("CLUSTER NODES")
}

pub async fn until_healthy(nodes: &[Server]) {
    let is_ok = |node: &Server| {
        node.run::<String>("CLUSTER INFO")
            .contains("cluster_state:ok")
    };
    eventually("the cluster is healthy", async || nodes.iter().all(is_ok)).await;
}

/// A replica can win an election only once the primaries know it as one.
pub async fn until_replicas_are_known(primaries: &[Server], replicas: &[Server]) {
    let knows_all = |node| known_nodes(node).matches("slave ").count() == replicas.len();
    eventually("all know the replicas", async || {
        tokio::time::sleep(ms(50)).await;
        primaries.iter().chain(replicas).all(knows_all)
    })
    .await;
    for replica in replicas {
        replica.in_sync().await;
    }
    until_healthy(replicas).await;
}
