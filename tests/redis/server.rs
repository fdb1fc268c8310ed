//! Starts, signals and inspects Redis servers. `REDIS_SERVER` names another program, such as
//! Valkey.

use std::net::TcpListener;
use std::pin::Pin;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use redis::FromRedisValue;
use tower_weir::{RedisStore, StoreStatus};

use crate::support::*;

pub struct Server {
    pub port: u16,
    child: Child,
    directory: tempfile::TempDir,
}

/// A port from a block of this process's own, below those that the kernel gives out. So nothing
/// takes the port of a server that is being restarted.
pub fn free_port() -> u16 {
    const BLOCK: u16 = 500;
    static NEXT: AtomicU16 = AtomicU16::new(0);
    static CLAIM: OnceLock<TcpListener> = OnceLock::new();
    let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let claim = CLAIM.get_or_init(|| (20..60).rev().find_map(|n| bind(n * BLOCK)).unwrap());
    let first = claim.local_addr().unwrap().port();
    let mut ports = (0..BLOCK).map(|_| first + NEXT.fetch_add(1, Relaxed) % BLOCK);
    ports.find(|&port| bind(port).is_some()).unwrap()
}

fn spawn(directory: &tempfile::TempDir, flags: &[&str]) -> Child {
    let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut command = Command::new(&program);
    command
        .current_dir(directory)
        .arg("./redis.conf")
        .args(flags)
        .stdout(Stdio::null());
    command
        .spawn()
        .unwrap_or_else(|error| panic!("these tests need `{program}` on the PATH: {error}"))
}

impl Server {
    pub async fn start() -> Self {
        Self::with(free_port(), "", &[]).await
    }

    pub async fn with(port: u16, settings: &str, flags: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let storage = if flags.is_empty() {
            "save \"\"\nrepl-diskless-sync-delay 0"
        } else {
            ""
        };
        std::fs::write(
            directory.path().join("redis.conf"),
            format!("bind 127.0.0.1\nport {port}\n{storage}\n{settings}\n"),
        )
        .unwrap();
        let server = Self {
            port,
            child: spawn(&directory, flags),
            directory,
        };
        server.listening().await;
        server
    }

    async fn listening(&self) {
        eventually("Redis listens", async || {
            std::net::TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        })
        .await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// With a timeout so long that a busy test machine is never taken for an outage.
    pub fn store(&self) -> RedisStore {
        RedisStore::new(&self.url()).unwrap().timeout(secs(20))
    }

    pub fn run<T: FromRedisValue>(&self, words: &str) -> T {
        self.query(&words.split(' ').map(str::as_bytes).collect::<Vec<_>>())
    }

    pub fn query<T: FromRedisValue>(&self, words: &[&[u8]]) -> T {
        // Labelling the connection would count as an error on a server that does not know the command.
        let info: redis::ConnectionInfo = self.url().parse().unwrap();
        let unlabelled = info.redis_settings().clone().set_skip_set_lib_name();
        let client = redis::Client::open(info.set_redis_settings(unlabelled)).unwrap();
        let mut connection = client.get_connection().unwrap();
        redis::Cmd::new().arg(words).query(&mut connection).unwrap()
    }

    /// Whether a section of `INFO` contains `text`. A server that changes its role cuts its clients off.
    pub fn reports(&self, section: &str, text: &str) -> bool {
        let mut client = redis::Client::open(self.url()).unwrap();
        let info = redis::cmd("INFO").arg(section).query::<String>(&mut client);
        info.is_ok_and(|info| info.contains(text))
    }

    /// The keys that hold clients' state.
    pub fn keys(&self) -> Vec<String> {
        let all: Vec<String> = self.run("KEYS *");
        all.into_iter()
            .filter(|key| {
                ![":call:", ":probe:", ":replicas:"]
                    .iter()
                    .any(|kind| key.contains(kind))
            })
            .collect()
    }

    /// The calls that carry limits' operations.
    pub fn script_calls(&self) -> u64 {
        self.calls_of("evalsha")
    }

    pub fn calls_of(&self, command: &str) -> u64 {
        let info: String = self.run("INFO commandstats");
        let calls = info
            .lines()
            .filter(|line| line.starts_with(&format!("cmdstat_{command}:")));
        calls
            .map(|line| {
                line.split(['=', ','])
                    .nth(1)
                    .unwrap()
                    .parse::<u64>()
                    .unwrap()
            })
            .sum()
    }

    pub fn signal(&self, name: &str) {
        signal(name, self.child.id());
    }

    /// Sends an operation and leaves its answer unread. A running server could answer within the first poll.
    pub fn unanswered<F: Future>(&self, operation: F) -> Pin<Box<F>> {
        self.signal("STOP");
        let operation = queued(operation);
        self.signal("CONT");
        operation
    }

    pub fn kill(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }

    pub async fn restart(&mut self) {
        self.kill();
        self.child = spawn(&self.directory, &[]);
        self.listening().await;
    }

    pub async fn replica(&self) -> Self {
        let replica = Self::with(
            free_port(),
            &format!("replicaof 127.0.0.1 {}", self.port),
            &[],
        )
        .await;
        replica.in_sync().await;
        replica
    }

    pub async fn in_sync(&self) {
        eventually("the replica syncs", async || {
            self.reports("replication", "master_link_status:up")
        })
        .await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

pub async fn until_up(store: &RedisStore) {
    let status = store.status();
    eventually("the store is up", async || {
        *status.borrow() == StoreStatus::Up
    })
    .await;
}

pub async fn until_down(store: &RedisStore) -> String {
    let mut status = store.status();
    let down = tokio::time::timeout(
        secs(30),
        status.wait_for(|status| matches!(status, StoreStatus::Down { .. })),
    )
    .await;
    format!("{:?}", *down.expect("the store never went down").unwrap())
}
