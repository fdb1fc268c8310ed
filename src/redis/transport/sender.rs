//! Sends one limit's operations to its script, many in each round trip.
//!
//! Each key is in one call at a time, and its next operations gather meanwhile. So a key's operations
//! run in the order in which they were sent.
//!
//! A call that fails may still have run. Its callers are told at once, but the call is kept, and is
//! sent again when its server is back. It then carries only the operations that are owed. The script
//! recognises a call that it has already run by its serial number, and repeats its answer. So each
//! operation counts once, and tokens that were granted to nobody are given back.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use slab::Slab;
use tokio::sync::mpsc;

use super::call::{CallError, ScriptCall};
use super::channel::{Channel, MAX_BACKLOG, Queued};
use super::connector::MAX_KEYS;
use crate::key::Key;
use crate::limit::labels::Kind;
use crate::redis::link::{Delivery, Failure};
use crate::redis::scripts::script::{CallHeader, MAX_DOUBT, Run, Script};
use crate::rejection::Reason;

/// This many operations keep one call to about a millisecond of Redis's time.
const MAX_OPS: usize = 256;

/// The operations of one call, grouped by key.
struct Call<S: Script> {
    keys: Vec<Option<Key>>,
    ops: Vec<Queued<S>>,
    serial: u64,
    /// Its calls are sent one at a time, so one record remembers them all. On a sharded store each key
    /// has its own record, in its own slot.
    sequence: Option<usize>,
    /// When it failed, if it did.
    in_doubt_since: Option<Instant>,
}

enum Ending {
    Answered,
    InDoubt,
    NotRun,
}

/// The task that turns a limit's operations into calls.
pub(super) struct Sender<S: Script> {
    channel: Arc<Channel<S>>,
    /// A key has an entry while it has operations to send, or is in a call.
    queues: HashMap<Option<Key>, VecDeque<Queued<S>>>,
    /// The keys that have operations and are in no call.
    ready: VecDeque<Option<Key>>,
    /// The same, for keys whose server is down.
    stalled: Vec<Option<Key>>,
    in_doubt: Vec<Call<S>>,
    last_serial: u64,
    sequences: Slab<()>,
}

impl<S: Script> Sender<S> {
    pub(super) fn new(channel: Arc<Channel<S>>) -> Self {
        Self {
            channel,
            queues: HashMap::new(),
            ready: VecDeque::new(),
            stalled: Vec::new(),
            in_doubt: Vec::new(),
            last_serial: 0,
            sequences: Slab::new(),
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Queued<S>>) {
        let channel = self.channel.clone();
        let mut calls = FuturesUnordered::new();
        let mut connections = channel.connector.connections.subscribe();
        let mut is_closed = false;
        let mut arrivals = Vec::new();
        let mut next_retry = tokio::time::Instant::now();
        while !(is_closed && self.queues.is_empty()) {
            let has_work_on_hold = !(self.stalled.is_empty() && self.in_doubt.is_empty());
            let connections = &mut connections;
            let retry_at = next_retry;
            let mut retry = pin!(async move {
                match has_work_on_hold {
                    true => _ = tokio::time::timeout_at(retry_at, connections.changed()).await,
                    false => std::future::pending().await,
                }
            });
            let should_retry = poll_fn(|cx| {
                let mut has_news = false;
                while let Poll::Ready(Some((call, ending))) = calls.poll_next_unpin(cx) {
                    self.finish(call, ending);
                    has_news = true;
                }
                if !is_closed
                    && let Poll::Ready(count) = inbox.poll_recv_many(cx, &mut arrivals, MAX_BACKLOG)
                {
                    is_closed = count == 0;
                    has_news = true;
                }
                let should_retry = retry.as_mut().poll(cx).is_ready();
                if has_news || should_retry {
                    Poll::Ready(should_retry)
                } else {
                    Poll::Pending
                }
            })
            .await;
            arrivals.drain(..).for_each(|op| self.enqueue(op));
            if should_retry {
                next_retry = tokio::time::Instant::now() + Duration::from_millis(500);
                self.ready.extend(self.stalled.drain(..));
                let is_back = |call: &mut Call<S>| channel.is_up(call.keys[0]);
                calls.extend(
                    self.in_doubt
                        .extract_if(.., is_back)
                        .map(|call| channel.send(call)),
                );
            }
            while let Some(call) = self.next_call(calls.len()) {
                calls.push(channel.send(call));
            }
        }
    }

    fn enqueue(&mut self, op: Queued<S>) {
        // Its key may be held up by a call that is in doubt, and a request must not wait for that.
        let Some(op) = self
            .channel
            .unless_hopeless(op, !self.in_doubt.is_empty() || !self.stalled.is_empty())
        else {
            return;
        };
        match self.queues.entry(op.key) {
            Entry::Occupied(queue) => queue.into_mut().push_back(op),
            Entry::Vacant(queue) => {
                self.ready.push_back(op.key);
                queue.insert(VecDeque::from([op]));
            }
        }
    }

    fn next_call(&mut self, in_flight: usize) -> Option<Call<S>> {
        let is_sharded = self.channel.connector.is_sharded.load(Relaxed);
        // One call for Redis to work on and one on its way keep it busy. More are sent only if they
        // are full, as they are when Redis is far away.
        let (max_keys, max_calls) = match self.ready.len() {
            _ if is_sharded => (1, 256),
            MAX_KEYS.. => (MAX_KEYS, 64),
            _ => (MAX_KEYS, 2),
        };
        let mut keys = Vec::new();
        let mut ops = Vec::new();
        while in_flight < max_calls && keys.len() < max_keys && ops.len() < MAX_OPS {
            let Some(key) = self.ready.pop_front() else {
                break;
            };
            if !self.channel.is_up(key) {
                self.fail_requests_for(key);
                self.release(key, |sender| sender.stalled.push(key));
                continue;
            }
            let queue = self.queues.entry(key).or_default();
            let before = ops.len();
            while ops.len() < MAX_OPS
                && let Some(op) = queue.pop_front()
            {
                ops.extend(self.channel.unless_hopeless(op, false));
            }
            if ops.len() > before {
                keys.push(key)
            } else {
                _ = self.queues.remove(&key)
            }
        }
        if keys.is_empty() {
            return None;
        }
        self.last_serial += 1;
        let sequence = (!is_sharded).then(|| self.sequences.insert(()));
        Some(Call {
            keys,
            ops,
            serial: self.last_serial,
            sequence,
            in_doubt_since: None,
        })
    }

    fn fail_requests_for(&mut self, key: Option<Key>) {
        let queue = self.queues.entry(key).or_default();
        *queue = queue
            .drain(..)
            .filter_map(|op| self.channel.unless_hopeless(op, true))
            .collect();
    }

    /// Forgets a key that is in no call, or else lets `queue_again` put it where it belongs.
    fn release(&mut self, key: Option<Key>, queue_again: impl FnOnce(&mut Self)) {
        match self.queues.get(&key).is_none_or(VecDeque::is_empty) {
            true => _ = self.queues.remove(&key),
            false => queue_again(self),
        }
    }

    fn finish(&mut self, call: Call<S>, ending: Ending) {
        if let Ending::InDoubt = ending {
            call.keys
                .iter()
                .for_each(|&key| self.fail_requests_for(key));
            return self.in_doubt.push(call);
        }
        if let Some(sequence) = call.sequence {
            self.sequences.remove(sequence);
        }
        match ending {
            Ending::NotRun => {
                for op in call.ops.into_iter().rev() {
                    self.queues.entry(op.key).or_default().push_front(op);
                }
            }
            _ => _ = self.channel.backlog.fetch_sub(call.ops.len(), Relaxed),
        }
        for key in call.keys {
            self.release(key, |sender| sender.ready.push_back(key));
        }
    }
}

impl<S: Script> Channel<S> {
    /// Drops an operation that is not worth sending, and tells its caller why.
    fn unless_hopeless(&self, mut queued: Queued<S>, check_server: bool) -> Option<Queued<S>> {
        let is_down = || check_server && !self.is_up(queued.key);
        let longest_wait = (4 * self.timeout.unwrap_or_default()).max(Duration::from_secs(2));
        match &mut queued.delivery {
            Delivery::Callback(reply) if !reply.is_wanted() => {}
            Delivery::Callback(reply) if is_down() => reply.fail(Failure::Outage),
            Delivery::Callback(reply) if queued.sent.elapsed() > longest_wait => {
                reply.fail(Failure::Backlog)
            }
            Delivery::IfUp if is_down() => {}
            _ => return Some(queued),
        }
        self.backlog.fetch_sub(1, Relaxed);
        None
    }

    async fn send(&self, mut call: Call<S>) -> (Call<S>, Ending) {
        // After this long the store has forgotten the call, and what is owed might count twice.
        if call
            .in_doubt_since
            .is_some_and(|since| since.elapsed() > MAX_DOUBT)
        {
            let ending = self.give_up(&call);
            return (call, ending);
        }
        let mut keys: Vec<_> = call.keys.iter().map(|&key| self.redis_key(key)).collect();
        let routing_key = keys[0].clone();
        let record = match call.sequence {
            Some(sequence) => format!("{}{sequence}", self.record_prefix),
            None => format!("{}{{{routing_key}}}", self.record_prefix),
        };
        let is_stripped = call.in_doubt_since.is_some();
        let header = CallHeader {
            record: &record,
            serial: call.serial,
            owes: call.ops.iter().any(Queued::is_owed),
            is_stripped,
        };
        let arguments = self.script.encode(
            &header,
            &call.runs(|op| !is_stripped || op.is_owed()),
            &mut keys,
        );
        let source = S::SOURCE;
        let hash = Some(&*self.hash);
        let timeout = self.timeout;
        let script = ScriptCall {
            source,
            hash,
            keys: &keys,
            routing_key: &routing_key,
            arguments: &arguments,
            timeout,
        };
        let ending = match script.run(&self.connector).await {
            Ok(answer) => {
                // Answers reach wakers and the recorder of metrics, whose panics must not end the store.
                _ = catch_unwind(AssertUnwindSafe(|| self.deliver(&mut call.ops, &answer)));
                Ending::Answered
            }
            Err(CallError::CrossSlot) if !is_stripped => Ending::NotRun,
            // It may have run before the server turned out to be sharded, and cannot be asked about.
            Err(CallError::CrossSlot) => self.give_up(&call),
            Err(error) => {
                for queued in &mut call.ops {
                    if let Delivery::Callback(reply) = &mut queued.delivery {
                        reply.fail(Failure::Outage);
                    }
                }
                if matches!(error, CallError::Migrating) && !is_stripped {
                    return (call, Ending::NotRun);
                }
                call.in_doubt_since.get_or_insert_with(Instant::now);
                Ending::InDoubt
            }
        };
        (call, ending)
    }

    /// Drops a call that may or may not have run. A lease that is not released runs out by itself.
    fn give_up(&self, call: &Call<S>) -> Ending {
        if S::KIND == Kind::Rate && call.ops.iter().any(Queued::is_owed) {
            self.connector.unfinished.on_loss(Reason::StoreDown);
        }
        Ending::Answered
    }

    /// A reply that gets no answer is dropped with its call, which tells its caller to fall back.
    fn deliver(&self, ops: &mut [Queued<S>], answer: &[u8]) {
        let take = |queued: &mut Queued<S>| std::mem::replace(&mut queued.delivery, Delivery::IfUp);
        let mut deliveries = ops.iter_mut().map(take).collect::<Vec<_>>().into_iter();
        self.script
            .decode(answer, ops.iter().map(|queued| &queued.op), |answer| {
                if let (Some(Delivery::Callback(reply)), Some(answer)) = (deliveries.next(), answer)
                {
                    reply.answer(answer);
                }
            });
    }
}

impl<S: Script> Call<S> {
    fn runs(&self, is_included: impl Fn(&Queued<S>) -> bool) -> Vec<Run<'_, S::Op>> {
        let mut runs = Vec::<Run<'_, S::Op>>::new();
        let mut key = 0;
        for queued in self.ops.iter().filter(|queued| is_included(queued)) {
            while self.keys[key] != queued.key {
                key += 1;
            }
            match runs.last_mut() {
                Some(run) if run.key == key && *run.op == queued.op => run.repeats += 1,
                _ => runs.push(Run {
                    key,
                    op: &queued.op,
                    repeats: 1,
                }),
            }
        }
        runs
    }
}
