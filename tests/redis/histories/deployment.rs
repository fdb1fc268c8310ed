//! The servers that a history runs on.

use tower_weir::RedisStore;

use crate::cluster;
use crate::server::*;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// One server, which keeps its data when it is killed.
    Server,
    /// Three primaries, each with a standby.
    Cluster,
    /// A primary, its standby and three sentinels.
    Sentinels,
}

pub struct Deployment {
    pub kind: Kind,
    pub primaries: Vec<Server>,
    /// Redis calls them replicas, but here that word is for the processes that share a limit.
    standbys: Vec<Server>,
    sentinels: Vec<Server>,
}

impl Deployment {
    pub async fn start(kind: Kind) -> Self {
        let (mut primaries, mut standbys, mut sentinels) = (Vec::new(), Vec::new(), Vec::new());
        match kind {
            Kind::Server => primaries
                .push(Server::with(free_port(), "appendonly yes\nappendfsync no", &[]).await),
            Kind::Cluster => {
                primaries = cluster::start().await;
                standbys = cluster::add_replicas(&primaries, 3).await;
            }
            Kind::Sentinels => {
                primaries.push(Server::start().await);
                standbys.push(primaries[0].replica().await);
                sentinels = start_sentinels(&primaries[0]).await;
            }
        }
        Self {
            kind,
            primaries,
            standbys,
            sentinels,
        }
    }

    pub fn ports(&self) -> Vec<u16> {
        let all = self
            .primaries
            .iter()
            .chain(&self.standbys)
            .chain(&self.sentinels);
        all.map(|server| server.port).collect()
    }

    pub fn store(&self, url_of: impl Fn(u16) -> String) -> RedisStore {
        let url = |server: &Server| url_of(server.port);
        let store = match self.kind {
            Kind::Server => RedisStore::new(&url(&self.primaries[0])),
            Kind::Cluster => RedisStore::cluster(self.primaries.iter().map(url)),
            Kind::Sentinels => RedisStore::sentinel(self.sentinels.iter().map(url), "main"),
        };
        store.unwrap()
    }

    /// Waits until the cluster or the sentinels have replaced a primary that was killed, and then
    /// starts it again. It comes back believing that it is still the primary.
    pub async fn await_failover(&mut self, shard: usize) {
        self.await_promotion(shard).await;
        self.standbys[shard].restart().await;
        self.await_agreement(shard).await;
    }

    /// Has the standby of a cluster's shard take over from a primary that is alive.
    pub async fn hand_over(&mut self, shard: usize) {
        self.standbys[shard].in_sync().await;
        self.standbys[shard].run::<()>("CLUSTER FAILOVER");
        self.await_promotion(shard).await;
        self.await_agreement(shard).await;
    }

    async fn await_promotion(&mut self, shard: usize) {
        let standby = &self.standbys[shard];
        let names_it = |sentinel: &Server| {
            sentinel
                .run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main")
                .1
                == standby.port
        };
        eventually("the standby takes over", async || {
            tokio::time::sleep(ms(50)).await;
            standby.reports("replication", "role:master") && self.sentinels.iter().all(names_it)
        })
        .await;
        std::mem::swap(&mut self.primaries[shard], &mut self.standbys[shard]);
    }

    async fn await_agreement(&self, shard: usize) {
        if self.kind == Kind::Cluster {
            self.standbys[shard].in_sync().await;
            cluster::until_healthy(&self.primaries).await;
            cluster::until_replicas_are_known(&self.primaries, &self.standbys).await;
        }
    }
}

async fn start_sentinels(primary: &Server) -> Vec<Server> {
    let settings = format!(
        "sentinel monitor main 127.0.0.1 {} 2\n\
         sentinel down-after-milliseconds main 1500\n\
         sentinel failover-timeout main 3000",
        primary.port
    );
    let mut sentinels = Vec::new();
    for _ in 0..3 {
        sentinels.push(Server::with(free_port(), &settings, &["--sentinel"]).await);
    }
    let is_ready = |server: &Server| {
        server
            .run::<String>("INFO sentinel")
            .contains("slaves=1,sentinels=3")
    };
    eventually("the sentinels meet", async || {
        sentinels.iter().all(is_ready)
    })
    .await;
    sentinels
}
