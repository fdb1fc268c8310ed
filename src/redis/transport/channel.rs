//! What one limit's callers share with the task that sends its operations.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::connector::Connector;
use crate::key::Key;
use crate::redis::link::{Delivery, Failure};
use crate::redis::scripts::script::Script;

/// Beyond this many unanswered operations, requests are refused.
pub(super) const MAX_BACKLOG: usize = 65_536;

/// An operation passes through several queues, and is too large to copy each time.
pub(super) type Queued<S> = Box<QueuedOp<S>>;

pub(super) struct QueuedOp<S: Script> {
    pub(super) key: Option<Key>,
    pub(super) op: S::Op,
    pub(super) delivery: Delivery<S::Op>,
    /// When the sender took it up.
    pub(super) since: Option<Instant>,
    /// A flush waits for it if it is owed.
    _unfinished: Option<TaskTrackerToken>,
}

impl<S: Script> QueuedOp<S> {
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

impl<S: Script> Channel<S> {
    /// The operation counts towards the backlog until it is answered or found not worth sending.
    pub(super) fn queued(
        &self,
        key: Option<Key>,
        op: S::Op,
        delivery: Delivery<S::Op>,
    ) -> Queued<S> {
        self.backlog.fetch_add(1, Relaxed);
        let is_owed = matches!(delivery, Delivery::Owed);
        let _unfinished = is_owed.then(|| self.connector.unfinished.token());
        Box::new(QueuedOp {
            key,
            op,
            delivery,
            since: None,
            _unfinished,
        })
    }

    /// If it is not, its caller is told why, and the operation must be dropped.
    pub(super) fn is_worth_sending(
        &self,
        queued: &mut Queued<S>,
        is_down: bool,
        now: Instant,
    ) -> bool {
        let longest_wait = (4 * self.timeout.unwrap_or_default()).max(Duration::from_secs(2));
        if is_down {
            queued.delivery.fail(Failure::Outage);
        } else if queued.since.is_some_and(|since| now - since > longest_wait) {
            queued.delivery.fail(Failure::Backlog);
        }
        let is_worth_it = queued.is_owed() || (!is_down && queued.delivery.is_wanted());
        if !is_worth_it {
            self.backlog.fetch_sub(1, Relaxed);
        }
        is_worth_it
    }

    pub(super) fn redis_key(&self, key: Option<Key>) -> String {
        match key {
            Some(key) => {
                let mut name = String::with_capacity(self.key_prefix.len() + 32);
                _ = write!(name, "{}{:032x}", self.key_prefix, key.digest());
                name
            }
            None => format!("{}-", self.key_prefix),
        }
    }

    pub(super) fn is_up(&self, key: Option<Key>) -> bool {
        self.connector.is_up(|| self.redis_key(key))
    }
}

/// A limit's name as it stands in its keys.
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
