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
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use slab::Slab;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout_at};

use super::channel::{Channel, MAX_BACKLOG, Queued};
use super::connector::MAX_KEYS;
use super::delivery::{Call, Ending};
use crate::key::Key;
use crate::redis::scripts::script::Script;

/// This many operations keep one call to about a millisecond of Redis's time.
const MAX_OPS: usize = 256;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// An operation for another key or node waits no longer than this for an answer that does not concern it.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

pub(super) struct Sender<S: Script> {
    channel: Arc<Channel<S>>,
    /// A key has an entry while it has operations to send, or is in a call.
    queues: HashMap<Option<Key>, VecDeque<Queued<S>>>,
    /// The keys that have operations and are in no call.
    ready: VecDeque<Option<Key>>,
    /// The same, for keys whose server is down.
    stalled: Vec<Option<Key>>,
    in_doubt: Vec<Call<S>>,
    /// Calls whose answers have yet to be passed on.
    answered: Vec<(Call<S>, Vec<u8>)>,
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
            answered: Vec::new(),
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
        let mut gathering = pin!(sleep(Duration::ZERO));
        let mut is_gathering = false;
        while !(is_closed && self.queues.is_empty() && self.answered.is_empty()) {
            let answered = take(&mut self.answered);
            let has_work_on_hold = self.has_work_on_hold();
            let connections = &mut connections;
            let mut retry = pin!(async move {
                match has_work_on_hold {
                    true => _ = timeout_at(next_retry, connections.changed()).await,
                    false => std::future::pending().await,
                }
            });
            let should_retry = poll_fn(|cx| {
                let mut has_news = !answered.is_empty();
                while let Poll::Ready(Some((call, ending))) = calls.poll_next_unpin(cx) {
                    self.finish(call, ending);
                    has_news = true;
                }
                let listens = has_news || !is_gathering || gathering.as_mut().poll(cx).is_ready();
                if listens
                    && !is_closed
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
            let has_arrivals = !arrivals.is_empty();
            if !answered.is_empty() {
                // The next calls go out first, so that Redis works on them while the callers are woken.
                tokio::task::yield_now().await;
            }
            for (call, answer) in answered {
                arrivals.extend(channel.deliver(call, &answer));
            }
            let now = Instant::now();
            arrivals.drain(..).for_each(|op| self.enqueue(op, now));
            if should_retry {
                next_retry = tokio::time::Instant::now() + RETRY_INTERVAL;
                self.ready.extend(self.stalled.drain(..));
                let is_back = |call: &mut Call<S>| channel.is_up(call.keys[0]);
                let resent = self.in_doubt.extract_if(.., is_back);
                calls.extend(resent.map(|call| channel.send(call)));
            }
            let in_flight = calls.len();
            while let Some(call) = self.next_call(calls.len(), now) {
                calls.push(channel.send(call));
            }
            // What has just arrived must wait for an answer. So will the next, which need not wake this thread.
            is_gathering = has_arrivals && in_flight > 0 && calls.len() == in_flight;
            if is_gathering && gathering.is_elapsed() {
                gathering.as_mut().reset((now + LONGEST_GATHERING).into());
            }
        }
    }

    fn has_work_on_hold(&self) -> bool {
        !(self.stalled.is_empty() && self.in_doubt.is_empty())
    }

    fn enqueue(&mut self, mut op: Queued<S>, now: Instant) {
        op.since = Some(now);
        // Its key may be held up by a call that is in doubt, and a request must not wait for that.
        let is_down = self.has_work_on_hold() && !self.channel.is_up(op.key);
        if !self.channel.is_worth_sending(&mut op, is_down, now) {
            return;
        }
        match self.queues.entry(op.key) {
            Entry::Occupied(queue) => queue.into_mut().push_back(op),
            Entry::Vacant(queue) => {
                self.ready.push_back(op.key);
                queue.insert(VecDeque::from([op]));
            }
        }
    }

    fn next_call(&mut self, in_flight: usize, now: Instant) -> Option<Call<S>> {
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
            ops.reserve(queue.len().clamp(self.ready.len().min(max_keys), MAX_OPS));
            while ops.len() < MAX_OPS
                && let Some(mut op) = queue.pop_front()
            {
                if self.channel.is_worth_sending(&mut op, false, now) {
                    ops.push(op);
                }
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
            _unfinished: self.channel.connector.unfinished.token(),
        })
    }

    fn fail_requests_for(&mut self, key: Option<Key>) {
        let (is_down, now) = (!self.channel.is_up(key), Instant::now());
        let queue = self.queues.entry(key).or_default();
        queue.retain_mut(|op| self.channel.is_worth_sending(op, is_down, now));
    }

    /// Forgets a key that is in no call, or else lets `queue_again` put it where it belongs.
    fn release(&mut self, key: Option<Key>, queue_again: impl FnOnce(&mut Self)) {
        match self.queues.get(&key).is_none_or(VecDeque::is_empty) {
            true => _ = self.queues.remove(&key),
            false => queue_again(self),
        }
    }

    fn finish(&mut self, mut call: Call<S>, ending: Ending) {
        if let Ending::InDoubt = ending {
            for &key in &call.keys {
                self.fail_requests_for(key);
            }
            return self.in_doubt.push(call);
        }
        if let Some(sequence) = call.sequence {
            self.sequences.remove(sequence);
        }
        let keys = take(&mut call.keys);
        if let Ending::Answered(answer) = ending {
            self.channel.backlog.fetch_sub(call.ops.len(), Relaxed);
            self.answered.push((call, answer));
        } else {
            for op in call.ops.into_iter().rev() {
                self.queues.entry(op.key).or_default().push_front(op);
            }
        }
        for key in keys {
            self.release(key, |sender| sender.ready.push_back(key));
        }
    }
}
