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
    /// A script without one is sent whole.
    pub(super) hash: Option<&'a str>,
    /// The first chooses the node.
    pub(super) keys: &'a [String],
    pub(super) arguments: &'a [u8],
    /// `None` follows the round trip.
    pub(super) timeout: Option<Duration>,
    /// It has been sent before, so it must go out as it is for the script to recognise it.
    pub(super) may_have_run: bool,
}

pub(super) enum CallError {
    /// The server is down. The call may or may not have run.
    Outage,
    /// The keys are in different slots, so the call did not run.
    CrossSlot,
    /// The keys' slot is moving to another node, so the call did not run.
    Migrating,
}

impl ScriptCall<'_> {
    fn command(&self, hash: Option<&str>) -> Cmd {
        let mut command = redis::cmd(hash.map_or("EVAL", |_| "EVALSHA"));
        command.arg(hash.unwrap_or(self.source));
        command.arg(self.keys.len()).arg(self.keys);
        command.arg(self.arguments);
        command
    }

    pub(super) async fn run(&self, connector: &Arc<Connector>) -> Result<Vec<u8>, CallError> {
        let mut node = connector.node_for(&self.keys[0]);
        let mut hash = self.hash;
        let mut asking = false;
        let mut may_have_run = self.may_have_run;
        for tries in 1.. {
            let fail = |node: &Node, used, cause| {
                node.fail(used, &self.keys[0], cause);
                connector.on_change();
                CallError::Outage
            };
            // Looking up a name, TCP, TLS and a login each take a round trip or two.
            let patience = self.timeout.unwrap_or_else(|| 2 * node.usual_timeout());
            let connection = match node.unless_silent(patience, node.connection()).await {
                Some(Some(connection)) => connection,
                Some(None) => {
                    // Another seed of a cluster may be up.
                    let other = connector.node_for(&self.keys[0]);
                    if Arc::ptr_eq(&other, &node) || tries >= MAX_TRIES {
                        break;
                    }
                    node = other;
                    continue;
                }
                None => {
                    let cause = format!("no connection within {patience:.0?}");
                    return Err(fail(&node, None, cause));
                }
            };
            if !may_have_run && connector.is_sharded.load(Relaxed) && self.spans_keys() {
                return Err(CallError::CrossSlot);
            }
            let timeout = self.timeout.unwrap_or_else(|| node.usual_timeout());
            let command = self.command(hash);
            let query = async {
                match asking {
                    true => connection.query_asking(&command).await,
                    false => connection.query(&command).await,
                }
            };
            #[cfg(feature = "metrics")]
            let start = std::time::Instant::now();
            let answer = node.unless_silent(timeout, query).await;
            #[cfg(feature = "metrics")]
            crate::limit::metrics::store_called(&node.host, start.elapsed());
            let error: RedisError = match answer {
                Some(Ok(answer)) => {
                    node.heard();
                    return Ok(answer);
                }
                Some(Err(error)) => error,
                None => {
                    let cause = format!("no answer within {timeout:.0?}");
                    return Err(fail(&node, Some(&connection), cause));
                }
            };
            let redirection = error.redirect_node().and_then(|(address, _)| {
                let (host, port) = address.rsplit_once(':')?;
                connector.node_at(&node, host, port.parse().ok()?)
            });
            match (error.code(), redirection) {
                (Some("TRYAGAIN" | "ASK"), _) if tries >= MAX_TRIES => {
                    return Err(CallError::Migrating);
                }
                _ if tries >= MAX_TRIES => {
                    return Err(fail(&node, Some(&connection), error.to_string()));
                }
                // Unlike `SCRIPT LOAD`, `EVAL` needs only the key's own node of a cluster.
                (Some("NOSCRIPT" | "NOPERM"), _) if hash.is_some() => hash = None,
                (Some("CROSSSLOT"), _) if self.spans_keys() => {
                    connector.is_sharded.store(true, Relaxed);
                    return Err(CallError::CrossSlot);
                }
                (Some("TRYAGAIN"), _) => tokio::time::sleep(timeout / MAX_TRIES as u32).await,
                (code, Some(owner)) => {
                    asking = code == Some("ASK");
                    if !asking {
                        connector.on_moved(&self.keys[0], owner.clone());
                    }
                    node = owner;
                }
                (None, _) if error.is_io_error() || error.is_unrecoverable_error() => {
                    may_have_run = true;
                    node.replace(Some(&connection), Health::Connecting);
                }
                _ => return Err(fail(&node, Some(&connection), error.to_string())),
            }
        }
        Err(CallError::Outage)
    }

    /// Whether the call was put together before the store was known to be sharded.
    fn spans_keys(&self) -> bool {
        self.keys.iter().any(|key| !key.contains(&self.keys[0]))
    }
}
