//! One connection to one server.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use futures_util::Stream;
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, BasicAuth, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue,
    RedisFuture, RedisResult, StreamingCredentialsProvider,
};

pub(super) struct Connection(pub(super) MultiplexedConnection);

impl Connection {
    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.0.clone()).await
    }

    /// Runs `command` on a node that is importing its slot.
    pub(super) async fn query_asking<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let mut both = redis::pipe();
        both.cmd("ASKING")
            .ignore()
            .add_command(command.clone())
            .ignore_errors();
        let (answer,): (RedisResult<T>,) = both.query_async(&mut self.0.clone()).await?;
        answer
    }
}

/// Every caller has a deadline of its own.
pub(super) fn without_timeouts() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_connection_timeout(None)
}

/// Lets every connection use one provider.
#[derive(Clone)]
pub(super) struct Credentials(pub(super) Arc<dyn StreamingCredentialsProvider>);

impl StreamingCredentialsProvider for Credentials {
    fn subscribe(&self) -> Pin<Box<dyn Stream<Item = RedisResult<BasicAuth>> + Send>> {
        self.0.subscribe()
    }
}

pub(super) async fn open(
    info: &ConnectionInfo,
    config: &AsyncConnectionConfig,
) -> RedisResult<Connection> {
    // The `redis` crate can use only the process's provider. This keeps one that is installed already.
    #[cfg(feature = "redis-tls")]
    if let ConnectionAddr::TcpTls { .. } = info.addr() {
        _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    // `CLIENT SETINFO` only labels the connection. A strict ACL logs it as a denial, and some proxies hang up on it.
    let settings = info.redis_settings().clone().set_skip_set_lib_name();
    let client = redis::Client::open(info.clone().set_redis_settings(settings))?;
    let connection = client.get_multiplexed_async_connection_with_config(config);
    connection.await.map(Connection)
}

/// Some clusters name their nodes by address, but have a certificate only for the name in the user's URL.
pub(super) async fn open_in_the_name_of(
    seed: &ConnectionInfo,
    node: &ConnectionInfo,
    config: AsyncConnectionConfig,
) -> RedisResult<Connection> {
    use ConnectionAddr::TcpTls;
    match (open(node, &config).await, node.addr()) {
        (Err(error), TcpTls { host, port, .. }) => {
            let config = config.set_dns_resolver(AlwaysAt(host.clone()));
            open(&at_host(seed, "", *port), &config)
                .await
                .or(Err(error))
        }
        (result, _) => result,
    }
}

/// Resolves every name as it would this host.
struct AlwaysAt(String);

impl AsyncDNSResolver for AlwaysAt {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((&*self.0, port)).await?) as _) })
    }
}

/// The same settings and credentials, for another host.
pub(super) fn at_host(info: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = info.addr().clone();
    match &mut address {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            // A cluster node leaves the host out if it is the one that the client already used.
            if !matches!(new_host, "" | "?") {
                *host = new_host.trim_matches(['[', ']']).into();
            }
            *port = new_port;
        }
        _ => address = ConnectionAddr::Tcp(new_host.into(), new_port),
    }
    info.clone().set_addr(address)
}
