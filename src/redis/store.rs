//! Where shared limits live, and what to do when that place does not answer.

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use redis::sentinel::SentinelClient;
use redis::{ConnectionInfo, IntoConnectionInfo, StreamingCredentialsProvider};
use tokio::sync::watch;

use super::backend::{Backend, OnFailure, StoreSettings, StoreStatus};
use super::fleet::Fleet;
use super::link::store_down;
use super::rate::journal::Journal;
use super::transport::channel::escape;
use super::transport::connector::Connector;
use super::transport::sentinel::Sentinels;
use super::transport::target::Target;
use super::unfinished::FLUSH_PATIENCE;
use crate::error::ConfigError;
use crate::limit::labels::Kind;
use crate::rejection::Rejection;

/// A Redis or Valkey deployment that limits can be kept in. Clones share its connections,
/// which run on one background thread.
///
/// Making one never waits for Redis, so a server can start while it is down. See the
/// [guide](crate::guide::redis) for what is promised during an outage.
///
/// Dropping the last clone and the last limit ends the thread. If something is still owed and Redis is up,
/// that drop blocks for up to half a second to send it.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{OnFailure, RedisStore};
///
/// let store = RedisStore::new("redis://127.0.0.1:6379")?;
/// let strict = store.on_failure(OnFailure::Refuse).timeout(Duration::from_millis(20));
///
/// let cluster = RedisStore::cluster(["redis://127.0.0.1:7000", "redis://127.0.0.1:7001"])?;
/// let watched = RedisStore::sentinel(["redis://127.0.0.1:26379"], "mymaster")?;
///
/// // For certificates and all else that the `redis` crate offers, bring your own client.
/// let custom = RedisStore::from(redis::Client::open("redis://127.0.0.1")?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    shared: Arc<Shared>,
    pub(super) settings: StoreSettings,
}

/// No task of the backend keeps this for long, so it is dropped with the user's last handle.
struct Shared {
    backend: Arc<dyn Backend>,
    limits: Mutex<Vec<Weak<dyn Flush>>>,
    journals: Mutex<HashMap<JournalName, Weak<Journal>>>,
    last_fleet_size: Arc<AtomicU32>,
}

/// A prefix, a limit's name and its timeout.
type JournalName = (String, String, Option<Duration>);

impl Drop for Shared {
    fn drop(&mut self) {
        self.backend.close();
    }
}

/// A limit that may hold tokens or slots which its store should have back before the process exits.
pub(super) trait Flush: Send + Sync {
    fn give_everything_back(&self);
}

/// The `redis` crate's messages never hold the URL, and so never its password.
fn unusable(error: redis::RedisError) -> ConfigError {
    let hint = match error.to_string().contains("feature is not enabled") {
        true => "enable tower-weir's `redis-tls` feature",
        false => r#"a Redis URL looks like "redis://:password@host:6379""#,
    };
    ConfigError(format!("{error}; {hint}"))
}

/// The result is never empty.
fn parse(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<ConnectionInfo>, ConfigError> {
    let infos = urls
        .into_iter()
        .map(|url| url.as_ref().trim().into_connection_info());
    let infos = infos.map(|info| info.map(without_delay).map_err(unusable));
    let infos = infos.collect::<Result<Vec<_>, _>>()?;
    if infos.is_empty() {
        Err(ConfigError("the list of Redis URLs is empty".into()))
    } else {
        Ok(infos)
    }
}

/// Calls are small, and would otherwise wait for Nagle's algorithm.
fn without_delay(info: ConnectionInfo) -> ConnectionInfo {
    let tcp = info.tcp_settings().clone().set_nodelay(true);
    info.set_tcp_settings(tcp)
}

impl RedisStore {
    /// Uses one server, or the one endpoint of a sharded service. `rediss://` needs the `redis-tls`
    /// feature.
    ///
    /// # Errors
    ///
    /// If the URL cannot be read.
    pub fn new(url: &str) -> Result<Self, ConfigError> {
        Ok(Self::over_servers(parse([url])?, false))
    }

    /// Uses a Redis Cluster, given some of its nodes. If a node is down, only its keys are affected.
    ///
    /// # Errors
    ///
    /// If there is no URL, one cannot be read, or their passwords differ.
    pub fn cluster(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        let infos = parse(urls)?;
        // The `redis` crate's own checks, although its client is not used.
        redis::cluster::ClusterClient::new(infos.clone()).map_err(unusable)?;
        Ok(Self::over_servers(infos, true))
    }

    /// Uses the primary that these sentinels know as `name`.
    ///
    /// The primary gets the user, password and database number of the first URL. The sentinels may
    /// have that user and password too, or only the password, or neither. For other set-ups, convert a `SentinelClient`.
    ///
    /// # Errors
    ///
    /// If there is no URL, or one cannot be read.
    pub fn sentinel(
        urls: impl IntoIterator<Item: AsRef<str>>,
        name: &str,
    ) -> Result<Self, ConfigError> {
        let infos = parse(urls)?;
        let hosts: Vec<_> = infos.iter().map(|info| info.addr().to_string()).collect();
        let target = Target::Sentinels(Sentinels::new(infos, name));
        let seeds = vec![(target, hosts.join(", "))];
        Ok(Self::over(Connector::new(seeds, false)))
    }

    fn over_servers(infos: Vec<ConnectionInfo>, is_cluster: bool) -> Self {
        let seed = |info: ConnectionInfo| {
            let host = info.addr().to_string();
            (Target::Server(info), host)
        };
        let seeds = infos.into_iter().map(seed).collect();
        Self::over(Connector::new(seeds, is_cluster))
    }

    pub(super) fn over(backend: Arc<impl Backend + 'static>) -> Self {
        let settings = StoreSettings {
            timeout: None,
            on_failure: OnFailure::default(),
            replicas: 1,
            prefix: "weir".into(),
            lease: Duration::from_secs(10),
        };
        let shared = Arc::new(Shared {
            backend,
            limits: Mutex::default(),
            journals: Mutex::default(),
            last_fleet_size: Arc::default(),
        });
        Self { shared, settings }
    }

    pub(super) fn backend(&self) -> Arc<dyn Backend> {
        self.shared.backend.clone()
    }

    pub(super) fn enlist(&self, kind: Kind, name: &str) -> Arc<Fleet> {
        let fleet = Fleet::new(self.shared.last_fleet_size.clone());
        self.backend()
            .enlist(&self.settings, kind, name, Arc::downgrade(&fleet));
        fleet
    }

    /// A limit that is made again takes over what the last one still owes.
    pub(super) fn journal(&self, name: &str) -> Arc<Journal> {
        let StoreSettings {
            prefix, timeout, ..
        } = self.settings.clone();
        let mut journals = self.shared.journals.lock();
        journals.retain(|_, journal| journal.strong_count() > 0);
        let last = journals.entry((prefix, name.into(), timeout)).or_default();
        let owing = last.upgrade().filter(|journal| journal.has_entries());
        let journal =
            owing.unwrap_or_else(|| Journal::new(self.backend().rates(&self.settings, name)));
        *last = Arc::downgrade(&journal);
        journal
    }

    /// Logs in with tokens that expire, such as those of Entra or of ElastiCache's IAM, in place of the
    /// URL's password. Every connection of this store and its clones uses the provider's newest token.
    ///
    /// ```
    /// use redis::StreamingCredentialsProvider;
    /// use tower_weir::{ConfigError, RedisStore};
    ///
    /// fn open(tokens: impl StreamingCredentialsProvider + 'static) -> Result<RedisStore, ConfigError> {
    ///     Ok(RedisStore::new("redis://cache.internal")?.credentials(tokens))
    /// }
    /// ```
    pub fn credentials(self, provider: impl StreamingCredentialsProvider + 'static) -> Self {
        self.backend().set_credentials(Arc::new(provider));
        self
    }

    /// Sets how long Redis may be silent before it counts as down. By default that is four of the round
    /// trips that the store measures, but at least 50 ms and at most 2 s.
    ///
    /// # Panics
    ///
    /// If it is zero, or over a minute.
    #[track_caller]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        assert!(
            Self::TIMEOUTS.contains(&timeout),
            "a Redis `timeout` is above zero and at most a minute"
        );
        self.settings.timeout = Some(timeout);
        self
    }

    /// Chooses what happens while Redis does not answer. The default is [`OnFailure::Local`].
    pub fn on_failure(mut self, on_failure: OnFailure) -> Self {
        self.settings.on_failure = on_failure;
        self
    }

    /// Sets the least number of replicas to assume under [`OnFailure::Local`]. Replicas count themselves,
    /// so this matters only to one that has never reached Redis, and beside replicas of version 0.1.
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.settings.replicas = replicas.max(1);
        self
    }

    /// Sets the start of every Redis key. The default is `weir`.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.settings.prefix = escape(prefix, &[]);
        self
    }

    /// Sets how long a dead process keeps its bulkhead slots. The default is 10 s, and a live one
    /// renews them three times as often.
    ///
    /// # Panics
    ///
    /// If it is under 100 ms, or over a day.
    #[track_caller]
    pub fn lease(mut self, lease: Duration) -> Self {
        assert!(
            Self::LEASES.contains(&lease),
            "a `lease` lasts from 100 ms to a day"
        );
        self.settings.lease = lease;
        self
    }

    /// Follows whether Redis is deciding.
    pub fn status(&self) -> watch::Receiver<StoreStatus> {
        self.backend().start(&self.settings);
        self.backend().status()
    }

    /// Sends everything that this process still owes Redis. Await it just before the process exits.
    ///
    /// It sends pending settlements and the charges from an outage, gives back prefetched tokens, and
    /// frees every slot that is still held. It covers all the limits of this store and its clones.
    ///
    /// ```no_run
    /// # async fn serve() {}
    /// # async fn run(store: tower_weir::RedisStore) {
    /// serve().await;
    /// if let Err(error) = store.flush().await {
    ///     eprintln!("some charges were lost: {error}");
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// It returns `Ok` only if Redis has everything. The reason is `StoreDown` if Redis has taken nothing for
    /// two seconds, or for twice the timeout if that is longer. It is `TooManyKeys` if a limit has ever owed
    /// more than its [journal](crate::guide::redis#when-redis-is-back) holds.
    pub async fn flush(&self) -> Result<(), Rejection> {
        let limits: Vec<_> = self.shared.limits.lock().clone();
        for limit in limits.iter().filter_map(Weak::upgrade) {
            limit.give_everything_back();
        }
        self.send_what_is_owed().await
    }

    /// It starts at once, and needs no timers from the caller's runtime.
    pub(super) fn send_what_is_owed(&self) -> impl Future<Output = Result<(), Rejection>> + use<> {
        let patience = FLUSH_PATIENCE.max(2 * self.settings.timeout.unwrap_or_default());
        let backend = self.backend();
        let runtime = self.backend().start(&self.settings);
        let task = runtime.spawn(async move { backend.unfinished().wait(patience).await });
        let store = self.clone();
        async move {
            let _running = store;
            task.await.unwrap_or_else(|_| Err(store_down()))
        }
    }

    pub(super) fn include_in_flush(&self, limit: Weak<impl Flush + 'static>) {
        let mut limits = self.shared.limits.lock();
        limits.retain(|limit| limit.strong_count() > 0);
        limits.push(limit);
    }

    pub(crate) const TIMEOUTS: RangeInclusive<Duration> =
        Duration::from_nanos(1)..=Duration::from_secs(60);
    pub(crate) const LEASES: RangeInclusive<Duration> =
        Duration::from_millis(100)..=Duration::from_secs(86_400);
}

/// The client may point to one node of a cluster. The store then finds the others, and reaches them
/// with the same settings.
impl From<redis::Client> for RedisStore {
    fn from(client: redis::Client) -> Self {
        let info = without_delay(client.get_connection_info().clone());
        Self::over_servers(vec![info], false)
    }
}

/// Build the client with `TCP_NODELAY`, or calls can stall for tens of milliseconds.
impl From<SentinelClient> for RedisStore {
    fn from(client: SentinelClient) -> Self {
        let target = Target::SentinelClient(client.into());
        let seeds = vec![(target, "the sentinels' primary".into())];
        Self::over(Connector::new(seeds, false))
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("hosts", &self.shared.backend.hosts())
            .field("timeout", &self.settings.timeout)
            .field("on_failure", &self.settings.on_failure)
            .finish_non_exhaustive()
    }
}
