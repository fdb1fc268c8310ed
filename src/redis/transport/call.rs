//! Gets one call of a script to the right server, and its answer back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::{Cmd, RedisError};

use super::connector::Connector;
use super::node::{Health, Node};

/// A call is sent again after a broken connection or a redirection, but only so often.
const MAX_TRIES: usize = 8;

pub(super) struct ScriptCall<'a> {
    pub(super) source: &'static str,
    pub(super) hash: &'a str,
    pub(super) keys: &'a [String],
    /// The one of `keys` that chooses the node.
    pub(super) routing_key: &'a str,
    pub(super) arguments: &'a [u8],
    pub(super) timeout: Duration,
}

pub(super) enum CallError {
    /// The server is down. The call may or may not have run.
    Outage,
    /// The keys are in different slots, so the call did not run.
    CrossSlot,
}

impl ScriptCall<'_> {
    fn command(&self, with_source: bool) -> Cmd {
        let mut command = redis::cmd(if with_source { "EVAL" } else { "EVALSHA" });
        command.arg(if with_source { self.source } else { self.hash });
        command
            .arg(self.keys.len())
            .arg(self.keys)
            .arg(self.arguments);
        command
    }

    pub(super) async fn run(&self, connector: &Arc<Connector>) -> Result<Vec<u8>, CallError> {
        let mut node = connector.node_for(self.routing_key);
        let mut with_source = false;
        let mut asking = false;
        for tries in 1.. {
            let fail = |node: &Node, used, cause| {
                node.fail(used, self.routing_key, cause);
                connector.on_change();
                CallError::Outage
            };
            let connection = match node.unless_silent(self.timeout, node.connection()).await {
                Some(Some(connection)) => connection,
                Some(None) => {
                    // Another seed of a cluster may be up.
                    let other = connector.node_for(self.routing_key);
                    if Arc::ptr_eq(&other, &node) || tries >= MAX_TRIES {
                        break;
                    }
                    node = other;
                    continue;
                }
                None => {
                    return Err(fail(
                        &node,
                        None,
                        format!("no connection within {:?}", self.timeout),
                    ));
                }
            };
            let command = self.command(with_source);
            let query = async {
                match asking {
                    true => connection.query_asking(&command).await,
                    false => connection.query(&command).await,
                }
            };
            let error: RedisError = match node.unless_silent(self.timeout, query).await {
                Some(Ok(answer)) => {
                    node.heard();
                    return Ok(answer);
                }
                Some(Err(error)) => error,
                None => {
                    let cause = format!("no answer within {:?}", self.timeout);
                    return Err(fail(&node, Some(&connection), cause));
                }
            };
            let redirection = error.redirect_node().and_then(|(address, _)| {
                let (host, port) = address.rsplit_once(':')?;
                connector.node_at(&node, host, port.parse().ok()?)
            });
            match (error.code(), redirection) {
                _ if tries >= MAX_TRIES => {
                    return Err(fail(&node, Some(&connection), error.to_string()));
                }
                // Unlike `SCRIPT LOAD`, `EVAL` needs only the key's own node of a cluster.
                (Some("NOSCRIPT" | "NOPERM"), _) if !with_source => with_source = true,
                (Some("CROSSSLOT"), _) if self.spans_keys() => {
                    connector.is_sharded.store(true, Relaxed);
                    return Err(CallError::CrossSlot);
                }
                (Some("TRYAGAIN"), _) => tokio::time::sleep(self.timeout / MAX_TRIES as u32).await,
                (code, Some(owner)) => {
                    asking = code == Some("ASK");
                    if !asking {
                        connector.on_moved(self.routing_key, owner.clone());
                    }
                    node = owner;
                }
                (None, _) if error.is_io_error() || error.is_unrecoverable_error() => {
                    node.replace(Some(&connection), Health::Connecting);
                }
                _ => return Err(fail(&node, Some(&connection), error.to_string())),
            }
        }
        Err(CallError::Outage)
    }

    /// Whether the call was put together before the store was known to be sharded.
    fn spans_keys(&self) -> bool {
        self.keys.iter().any(|key| !key.contains(self.routing_key))
    }
}
