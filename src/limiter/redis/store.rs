//! Where shared limits live, and what to do when that place does not answer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::IntoConnectionInfo;
use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelNodeConnectionInfo, SentinelServerType};
use tokio::sync::watch;

use super::link::{Link, StoreStatus, Target};
use crate::value::ConfigError;

/// A Redis or Valkey deployment that limits can be kept in. Clones share one connection.
///
/// Making one never waits for Redis, so a server can start while it is down. See the
/// [guide](crate::guide::redis) for what is promised during an outage.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{OnFailure, RedisStore};
///
/// let store = RedisStore::new("redis://127.0.0.1:6379")?
///     .timeout(Duration::from_millis(20))
///     .on_failure(OnFailure::Local)
///     .replicas(12)
///     .prefix("shop")
///     .lease(Duration::from_secs(5));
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
    pub(super) link: Arc<Link>,
    pub(super) timeout: Duration,
    pub(super) on_failure: OnFailure,
    pub(super) replicas: u32,
    pub(super) prefix: String,
    pub(super) lease: Duration,
}

/// What a shared limit does while Redis does not answer.
///
/// ```
/// use tower_weir::{OnFailure, RedisStore};
///
/// let strict = RedisStore::new("redis://127.0.0.1")?.on_failure(OnFailure::Refuse);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnFailure {
    /// Each replica enforces its [share](RedisStore::replicas) of the limit by itself.
    #[default]
    Local,
    /// Everything is admitted.
    Allow,
    /// Everything is refused with a 503.
    Refuse,
}

/// Checks are small, and would otherwise wait for Nagle's algorithm.
fn no_delay() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// The `redis` crate's messages never hold the URL, and so never its password.
fn unusable(error: redis::RedisError) -> ConfigError {
    ConfigError(format!(r#"{error}; a Redis URL looks like "redis://:password@host:6379""#))
}

/// The addresses, and their hosts for messages.
fn parse(
    urls: impl IntoIterator<Item: AsRef<str>>,
) -> Result<(Vec<redis::ConnectionInfo>, String), ConfigError> {
    let parse =
        |url: &str| url.trim().into_connection_info().map(|info| info.set_tcp_settings(no_delay()));
    let infos = urls
        .into_iter()
        .map(|url| parse(url.as_ref()))
        .collect::<Result<Vec<_>, _>>()
        .map_err(unusable)?;
    let hosts = infos.iter().map(|info| info.addr().to_string()).collect::<Vec<_>>().join(", ");
    Ok((infos, hosts))
}

impl RedisStore {
    /// Uses one server. For `rediss://`, enable a TLS feature of the `redis` crate.
    ///
    /// # Errors
    ///
    /// If the URL cannot be read.
    pub fn new(url: &str) -> Result<Self, ConfigError> {
        let (mut infos, _) = parse([url])?;
        redis::Client::open(infos.remove(0)).map(Self::from).map_err(unusable)
    }

    /// Uses a Redis Cluster, given some of its nodes.
    ///
    /// # Errors
    ///
    /// If there is no URL, one cannot be read, or their passwords differ.
    pub fn cluster(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        let (infos, hosts) = parse(urls)?;
        // Enough to follow a moved slot. Anything slower is an outage, which is handled here.
        let client = ClusterClient::builder(infos).tcp_settings(no_delay()).retries(3).build();
        Ok(Self::over(Target::Cluster(client.map_err(unusable)?), hosts))
    }

    /// Uses the primary that these sentinels know as `name`. The first URL's password, if any, is
    /// used for the primary too; for other set-ups convert a `SentinelClient`.
    ///
    /// # Errors
    ///
    /// If there is no URL, or one cannot be read.
    pub fn sentinel(
        urls: impl IntoIterator<Item: AsRef<str>>,
        name: &str,
    ) -> Result<Self, ConfigError> {
        let (infos, hosts) = parse(urls)?;
        let mut primary = SentinelNodeConnectionInfo::default().set_tcp_settings(no_delay());
        if let Some(first) = infos.first() {
            primary = primary.set_redis_connection_info(first.redis_settings().clone());
            if let redis::ConnectionAddr::TcpTls { insecure, .. } = first.addr() {
                primary = primary.set_tls_mode(if *insecure {
                    redis::TlsMode::Insecure
                } else {
                    redis::TlsMode::Secure
                });
            }
        }
        let client = SentinelClient::build(
            infos,
            String::from(name),
            Some(primary),
            SentinelServerType::Master,
        );
        Ok(Self::over(Target::Sentinel(client.map_err(unusable)?.into()), hosts))
    }

    fn over(target: Target, hosts: String) -> Self {
        Self {
            link: Link::new(target, hosts),
            timeout: Duration::from_millis(50),
            on_failure: OnFailure::Local,
            replicas: 1,
            prefix: "weir".into(),
            lease: Duration::from_secs(10),
        }
    }

    /// Sets how long a request waits for Redis to answer. The default is 50 ms.
    ///
    /// # Panics
    ///
    /// If it is zero, or over a minute.
    #[track_caller]
    pub fn timeout(self, timeout: Duration) -> Self {
        assert!(
            Self::TIMEOUTS.contains(&timeout),
            "a Redis `timeout` is above zero and at most a minute"
        );
        Self { timeout, ..self }
    }

    /// Chooses what happens while Redis does not answer. The default is [`OnFailure::Local`].
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure, ..self }
    }

    /// Says how many replicas there are, so that under [`OnFailure::Local`] each enforces that part
    /// of a limit, rounded up. The default is 1, which gives each the whole limit.
    pub fn replicas(self, replicas: u32) -> Self {
        Self { replicas: replicas.max(1), ..self }
    }

    /// Sets the start of every Redis key. The default is `weir`.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Sets how long a dead process keeps its bulkhead slots. The default is 10 s, and a live one
    /// renews them three times as often.
    ///
    /// # Panics
    ///
    /// If it is under 100 ms, or over a day.
    #[track_caller]
    pub fn lease(self, lease: Duration) -> Self {
        assert!(Self::LEASES.contains(&lease), "a `lease` lasts from 100 ms to a day");
        Self { lease, ..self }
    }

    /// Follows the state of the connection.
    pub fn status(&self) -> watch::Receiver<StoreStatus> {
        self.link.status()
    }

    pub(crate) const TIMEOUTS: std::ops::RangeInclusive<Duration> =
        Duration::from_nanos(1)..=Duration::from_secs(60);
    pub(crate) const LEASES: std::ops::RangeInclusive<Duration> =
        Duration::from_millis(100)..=Duration::from_secs(86_400);
}

impl From<redis::Client> for RedisStore {
    fn from(client: redis::Client) -> Self {
        let info = client.get_connection_info().clone();
        let (host, tcp) = (info.addr().to_string(), info.tcp_settings().clone().set_nodelay(true));
        let client = redis::Client::open(info.set_tcp_settings(tcp)).unwrap_or(client);
        Self::over(Target::Single(client), host)
    }
}

/// Build the client with `TCP_NODELAY`, or checks can stall for tens of milliseconds.
impl From<ClusterClient> for RedisStore {
    fn from(client: ClusterClient) -> Self {
        Self::over(Target::Cluster(client), "a cluster".into())
    }
}

/// Build the client with `TCP_NODELAY`, as for a cluster.
impl From<SentinelClient> for RedisStore {
    fn from(client: SentinelClient) -> Self {
        Self::over(Target::Sentinel(client.into()), "the sentinels' primary".into())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("hosts", &self.link.hosts)
            .field("timeout", &self.timeout)
            .field("on_failure", &self.on_failure)
            .finish_non_exhaustive()
    }
}
