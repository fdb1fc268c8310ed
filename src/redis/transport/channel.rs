//! What one limit's callers share with the task that sends its operations.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::connector::Connector;
use crate::key::Key;
use crate::redis::link::Delivery;
use crate::redis::scripts::script::Script;

/// Beyond this many unanswered operations, requests are refused.
pub(super) const MAX_BACKLOG: usize = 65_536;

pub(super) struct Queued<S: Script> {
    pub(super) key: Option<Key>,
    pub(super) op: S::Op,
    pub(super) delivery: Delivery<S::Answer>,
    pub(super) sent: Instant,
    /// A flush waits until the operations from before it have dropped these.
    pub(super) _unfinished: TaskTrackerToken,
}

impl<S: Script> Queued<S> {
    pub(super) fn is_owed(&self) -> bool {
        matches!(self.delivery, Delivery::Owed)
    }
}

pub(super) struct Channel<S> {
    pub(super) script: S,
    pub(super) hash: String,
    pub(super) connector: Arc<Connector>,
    pub(super) timeout: Option<Duration>,
    pub(super) key_prefix: String,
    pub(super) record_prefix: String,
    pub(super) backlog: AtomicUsize,
}

impl<S> Channel<S> {
    pub(super) fn redis_key(&self, key: Option<Key>) -> String {
        match key {
            Some(key) => format!("{}{:032x}", self.key_prefix, key.digest()),
            None => format!("{}-", self.key_prefix),
        }
    }

    pub(super) fn is_up(&self, key: Option<Key>) -> bool {
        self.connector.is_up(|| self.redis_key(key))
    }
}

/// What the keys of one limit have in common after their kind.
pub(super) fn escape_name(name: &str) -> String {
    escape(name, &[':'])
}

/// Braces would choose a cluster slot, and colons would blur the parts of a key.
pub(crate) fn escape(text: &str, also: &[char]) -> String {
    let escaped = ['%', '{', '}'].iter().chain(also);
    escaped.fold(text.to_owned(), |text, &c| {
        text.replace(c, &format!("%{:02X}", c as u8))
    })
}
