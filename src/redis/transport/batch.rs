//! One limit's way to Redis: it names the limit's keys, and hands its operations to a `Sender`.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use super::connector::Connector;
use super::sender::Sender;
use crate::key::Key;
use crate::redis::link::{Delivery, Failure, Store};
use crate::redis::scripts::script::Script;
use crate::redis::store::RedisStore;
use crate::time::Time;

/// Beyond this many unanswered operations, requests are refused.
pub(super) const MAX_BACKLOG: usize = 65_536;

pub(super) struct Queued<S: Script> {
    pub(super) key: Option<Key>,
    pub(super) op: S::Op,
    pub(super) delivery: Delivery<S::Answer>,
    pub(super) sent: Instant,
    /// A flush waits until the operations from before it have dropped these.
    _unfinished: Arc<()>,
}

pub(crate) struct Batcher<S: Script> {
    shared: Arc<Shared<S>>,
    inbox: mpsc::UnboundedSender<Queued<S>>,
}

pub(super) struct Shared<S> {
    pub(super) script: S,
    pub(super) hash: String,
    pub(super) connector: Arc<Connector>,
    pub(super) timeout: Duration,
    key_prefix: String,
    pub(super) record_prefix: String,
    pub(super) backlog: AtomicUsize,
}

/// Braces would choose a cluster slot, and colons would blur the parts of a key.
pub(crate) fn escape(text: &str, also: &[char]) -> String {
    let escaped = ['%', '{', '}'].iter().chain(also);
    escaped.fold(text.to_owned(), |text, &c| {
        text.replace(c, &format!("%{:02X}", c as u8))
    })
}

/// As many random bits as a double holds.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id()) >> 11
}

impl<S: Script> Batcher<S> {
    pub(crate) fn new(store: &RedisStore, name: &str, script: S) -> Self {
        let (connector, prefix) = (store.connector.clone(), &store.prefix);
        connector.prepare(prefix, store.timeout, S::COMMANDS);
        let shared = Arc::new(Shared {
            script,
            hash: redis::Script::new(S::SOURCE).get_hash().into(),
            connector,
            timeout: store.timeout,
            key_prefix: format!("{prefix}:v1:{}:{}:", S::KIND.label(), escape(name, &[':'])),
            record_prefix: format!("{prefix}:v1:call:{:x}:", random_id()),
            backlog: AtomicUsize::new(0),
        });
        let (inbox, ops) = mpsc::unbounded_channel();
        shared
            .connector
            .runtime()
            .spawn(Sender::new(shared.clone()).run(ops));
        Self { shared, inbox }
    }
}

impl<S> Shared<S> {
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

impl<S: Script> Store<S::Op, S::Answer> for Batcher<S> {
    fn is_up(&self, key: Option<Key>) -> bool {
        self.shared.is_up(key)
    }

    fn send(&self, key: Option<Key>, op: S::Op, mut delivery: Delivery<S::Answer>) {
        if let Delivery::Reply(reply) = &mut delivery
            && self.shared.backlog.load(Relaxed) >= MAX_BACKLOG
        {
            return reply.fail(Failure::Backlog);
        }
        self.shared.backlog.fetch_add(1, Relaxed);
        let _unfinished = self.shared.connector.unfinished.current();
        _ = self.inbox.send(Queued {
            key,
            op,
            delivery,
            sent: Instant::now(),
            _unfinished,
        });
    }

    fn connections(&self) -> watch::Receiver<u64> {
        self.shared.connector.connections.subscribe()
    }

    fn runtime(&self) -> &Handle {
        self.shared.connector.runtime()
    }

    fn store_time(&self, local: Time) -> Time {
        self.shared.connector.store_time(local)
    }
}

/// Tells which operations were sent before a flush began.
#[derive(Default)]
pub(crate) struct Unfinished(Mutex<(Arc<()>, Vec<Weak<()>>)>);

impl Unfinished {
    fn current(&self) -> Arc<()> {
        self.0.lock().0.clone()
    }

    /// Ends when every operation that has been sent so far has been answered or dropped.
    pub(crate) async fn wait(&self) {
        let earlier = {
            let (current, earlier) = &mut *self.0.lock();
            earlier.retain(|token| token.strong_count() > 0);
            earlier.push(Arc::downgrade(&std::mem::replace(current, Arc::new(()))));
            earlier.clone()
        };
        while earlier.iter().any(|token| token.strong_count() > 0) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
