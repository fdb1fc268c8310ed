//! Sends one limit's operations to its script, many in each round trip.
//!
//! Each key is in one call at a time, and its next operations gather meanwhile. So a key's
//! operations run in the order they were made, which a lease's release relies on.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use redis::{RedisResult, Script};
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::RedisStore;
use super::link::Connection;
use crate::value::Key;

/// Keeps one script call to about a millisecond of Redis's time.
const MAX_BATCH: usize = 256;
/// Past this many unsent operations, Redis counts as not answering.
const MAX_BACKLOG: usize = 8192;

/// Scripts compute in doubles, so that is what they are sent and what they return.
pub(super) type Numbers = SmallVec<[f64; 8]>;

struct Op {
    key: Option<Key>,
    args: Numbers,
    reply: Reply,
}

enum Reply {
    To(oneshot::Sender<Numbers>),
    Ignored,
    /// If it cannot be sent, it is kept until it can.
    Owed,
}

/// One call of the script. Each operation comes with the number of its key, from 1.
#[derive(Default)]
struct Group {
    keys: Vec<String>,
    ops: Vec<(usize, Op)>,
}

pub(super) struct Batcher {
    store: RedisStore,
    source: &'static str,
    script: Script,
    key_prefix: String,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    ops: VecDeque<Op>,
    owed: Vec<Op>,
    flushing: bool,
    /// For a lease that is dropped on a thread without a runtime.
    runtime: Option<Handle>,
}

/// Braces would choose a cluster slot, and colons would blur the parts of a key.
fn escape(text: &str, also: &[char]) -> String {
    let escaped = ['%', '{', '}'].iter().chain(also);
    escaped.fold(text.to_owned(), |text, &c| text.replace(c, &format!("%{:02X}", c as u8)))
}

impl Batcher {
    pub(super) fn new(
        store: &RedisStore,
        kind: &str,
        name: &str,
        source: &'static str,
    ) -> Arc<Self> {
        let key_prefix =
            format!("{}:v1:{kind}:{}:", escape(&store.prefix, &[]), escape(name, &[':']));
        let script = Script::new(source);
        Arc::new(Self { store: store.clone(), source, script, key_prefix, inbox: Mutex::default() })
    }

    fn redis_key(&self, key: Option<Key>) -> String {
        match key {
            Some(key) => format!("{}{:032x}", self.key_prefix, key.digest()),
            None => format!("{}-", self.key_prefix),
        }
    }

    /// Whether it is worth sending anything.
    pub(super) fn is_open(&self) -> bool {
        !self.store.link.is_down() && self.inbox.lock().ops.len() < MAX_BACKLOG
    }

    /// The script's answer, or `None` if it did not come within the timeout.
    pub(super) async fn call(self: &Arc<Self>, key: Option<Key>, args: Numbers) -> Option<Numbers> {
        if !self.is_open() {
            return None;
        }
        let (reply, answer) = oneshot::channel();
        self.push(Some(Op { key, args, reply: Reply::To(reply) }));
        timeout(self.store.timeout, answer).await.ok()?.ok()
    }

    /// Sends an operation if Redis is up.
    pub(super) fn tell(self: &Arc<Self>, key: Option<Key>, args: Numbers) {
        if self.is_open() {
            self.insist(key, args);
        }
    }

    /// Sends an operation, however long the backlog.
    pub(super) fn insist(self: &Arc<Self>, key: Option<Key>, args: Numbers) {
        self.push(Some(Op { key, args, reply: Reply::Ignored }));
    }

    /// Sends an operation now or after the outage. Callers bound how many they owe.
    pub(super) fn owe(self: &Arc<Self>, key: Option<Key>, args: Numbers) {
        self.push(Some(Op { key, args, reply: Reply::Owed }));
    }

    /// Tries again to send what is owed, and says whether anything might still be.
    pub(super) fn retry_owed(self: &Arc<Self>) -> bool {
        let inbox = self.inbox.lock();
        let (owes, flushing) = (!inbox.owed.is_empty(), inbox.flushing);
        drop(inbox);
        if owes {
            self.push(None);
        }
        owes || flushing
    }

    fn push(self: &Arc<Self>, op: Option<Op>) {
        let mut inbox = self.inbox.lock();
        inbox.ops.extend(op);
        if inbox.flushing {
            return;
        }
        inbox.runtime = Handle::try_current().ok().or(inbox.runtime.take());
        let Some(runtime) = inbox.runtime.clone() else { return };
        inbox.flushing = true;
        for op in std::mem::take(&mut inbox.owed).into_iter().rev() {
            inbox.ops.push_front(op);
        }
        drop(inbox);
        runtime.spawn(Flush(Some(self.clone())).run());
    }

    /// Takes the first operations whose keys are not `busy`.
    fn take_batch(&self, busy: &HashSet<Option<Key>>) -> Vec<Op> {
        let ops = &mut self.inbox.lock().ops;
        let (later, batch): (Vec<_>, Vec<_>) = ops
            .drain(..ops.len().min(MAX_BATCH))
            .filter(|op| !matches!(&op.reply, Reply::To(caller) if caller.is_closed()))
            .partition(|op| busy.contains(&op.key));
        later.into_iter().rev().for_each(|op| ops.push_front(op));
        batch
    }

    fn group(&self, ops: Vec<Op>) -> Vec<Group> {
        // On a cluster a script's keys must share a slot. One server gets a few keys in each call,
        // so that it works on the next while the answers to the last are handed out.
        let keys_in_a_call = if self.store.link.is_cluster() { 1 } else { 32 };
        let (mut groups, mut numbers) = (Vec::<Group>::new(), HashMap::new());
        for op in ops {
            let next = numbers.len();
            let number = *numbers.entry(op.key).or_insert(next);
            if number == groups.len() * keys_in_a_call {
                groups.push(Group::default());
            }
            let group = &mut groups[number / keys_in_a_call];
            group.keys.extend((number == next).then(|| self.redis_key(op.key)));
            group.ops.push((number % keys_in_a_call + 1, op));
        }
        groups
    }

    /// Returns the keys that are free again.
    async fn send(&self, group: Group) -> Vec<Option<Key>> {
        let (link, keys) = (&self.store.link, group.ops.iter().map(|(_, op)| op.key).collect());
        let connection =
            timeout(self.store.timeout, link.connection()).await.unwrap_or_else(|_| {
                link.fail(None, None, "not connected within the timeout");
                None
            });
        match connection {
            Some(connection) => self.send_on(&connection, group).await,
            None => self.abandon(group.ops.into_iter().map(|(_, op)| op)),
        }
        keys
    }

    async fn send_on(&self, connection: &Arc<Connection>, Group { keys, ops }: Group) {
        let mut packed = Vec::new();
        for run in ops.chunk_by(|a, b| a.0 == b.0 && a.1.args == b.1.args) {
            let head = [run[0].0 as f64, run.len() as f64];
            head.iter().chain(&run[0].1.args).for_each(|arg| packed.extend(arg.to_le_bytes()));
        }
        let ops = ops.into_iter().map(|(_, op)| op);
        let result = timeout(self.store.timeout, self.eval(connection, &keys, &packed)).await;
        let cause = match result {
            Ok(Ok(answers)) => return deliver(ops, &answers),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {:?}", self.store.timeout),
        };
        self.store.link.fail(Some(connection), keys.first().map(String::as_str), cause);
        self.abandon(ops);
    }

    async fn eval(
        &self,
        connection: &Connection,
        keys: &[String],
        packed: &[u8],
    ) -> RedisResult<Vec<u8>> {
        let command = |verb, script: &str| {
            let mut command = redis::cmd(verb);
            command.arg(script).arg(keys.len()).arg(keys).arg(packed);
            command
        };
        match connection.query(&command("EVALSHA", self.script.get_hash())).await {
            // Unlike `SCRIPT LOAD`, this needs only the key's own node of a cluster.
            Err(error) if error.code() == Some("NOSCRIPT") => {
                connection.query(&command("EVAL", self.source)).await
            }
            result => result,
        }
    }

    /// Callers learn of it when their channels close.
    fn abandon(&self, ops: impl IntoIterator<Item = Op>) {
        self.inbox.lock().owed.extend(ops.into_iter().filter(|op| matches!(op.reply, Reply::Owed)));
    }
}

/// Each answer is how many operations it is for, its length, and then that many numbers.
fn deliver(mut ops: impl Iterator<Item = Op>, answers: &[u8]) {
    let mut numbers = answers.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
    while let (Some(times), Some(len)) = (numbers.next(), numbers.next()) {
        let answer: Numbers = numbers.by_ref().take(len as usize).collect();
        for op in ops.by_ref().take(times as usize) {
            if let Reply::To(caller) = op.reply {
                _ = caller.send(answer.clone());
            }
        }
    }
}

/// The task that empties an inbox. If its runtime ends first, the next operation starts another.
struct Flush(Option<Arc<Batcher>>);

impl Flush {
    async fn run(mut self) {
        let Some(batcher) = self.0.clone() else { return };
        let (mut busy, mut calls) = (HashSet::new(), FuturesUnordered::new());
        loop {
            // Lets the callers that the last answers woke join this batch.
            tokio::task::yield_now().await;
            // One call for Redis to work on and one waiting keep it busy. More would only be
            // smaller.
            if calls.len() < 2 || batcher.store.link.is_cluster() && busy.len() < MAX_BATCH {
                let ops = batcher.take_batch(&busy);
                busy.extend(ops.iter().map(|op| op.key));
                calls.extend(batcher.group(ops).into_iter().map(|group| batcher.send(group)));
            }
            if let Some(keys) = calls.next().await {
                keys.iter().for_each(|key| _ = busy.remove(key));
                continue;
            }
            let mut inbox = batcher.inbox.lock();
            if inbox.ops.is_empty() {
                (inbox.flushing, self.0) = (false, None);
                return;
            }
        }
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        if let Some(batcher) = &self.0 {
            batcher.inbox.lock().flushing = false;
        }
    }
}
