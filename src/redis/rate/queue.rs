//! The requests of this process that wait for tokens, in a queue for each key.
//!
//! Only the front of a queue asks the store. The others hold nothing, so they can leave for free.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::backlog::Backlog;
use crate::key::Key;
use crate::limit::class::Priority;
use crate::limit::common::Common;
use crate::limit::queue::{Newcomer, QueuePlace, Rank};
use crate::redis::waiter::{OwnedTerms, Queued};

#[derive(Default)]
pub(super) struct Queues {
    by_key: Mutex<HashMap<Option<Key>, Arc<Queue>>>,
    waiters: AtomicUsize,
}

pub(super) struct Queue {
    /// Its permits go to the waiters in order.
    pub(super) front: Semaphore,
    pub(super) backlog: Mutex<Backlog>,
    /// It changes only while `by_key` is locked.
    len: AtomicUsize,
}

/// One waiter's membership of a queue. The last one to be dropped removes the queue.
pub(super) struct Member<'a> {
    queues: &'a Queues,
    key: Option<Key>,
    pub(super) queue: Arc<Queue>,
    place: QueuePlace,
    _queued: Queued<'a>,
}

impl Queues {
    pub(super) fn len(&self) -> usize {
        self.waiters.load(Relaxed)
    }

    pub(super) fn len_of(&self, key: Option<Key>) -> usize {
        self.get(key).map_or(0, |queue| queue.len.load(Relaxed))
    }

    #[inline]
    pub(super) fn has_waiters(&self, key: Option<Key>) -> bool {
        self.len() > 0 && self.get(key).is_some()
    }

    pub(super) fn get(&self, key: Option<Key>) -> Option<Arc<Queue>> {
        (self.len() > 0).then(|| self.by_key.lock().get(&key).cloned())?
    }

    /// Returns `None` if there is no place. A new queue lets `front` waiters ask the store at once.
    pub(super) fn join<'a>(
        &'a self,
        common: &'a Common,
        key: Option<Key>,
        terms: &OwnedTerms,
        front: usize,
    ) -> Option<Member<'a>> {
        let fingerprint = key.map(|key| common.fingerprints.of(key));
        let rank = Rank {
            priority: Priority::Normal,
            key: fingerprint,
            tenant: None,
        };
        let (place, displaced) = QueuePlace::take(terms.bound(), rank, Newcomer::Id(0))?;
        if let Some(displaced) = displaced {
            displaced.signal.wake();
        }
        let new = || Queue {
            front: Semaphore::new(front),
            backlog: Mutex::default(),
            len: 0.into(),
        };
        let mut by_key = self.by_key.lock();
        let queue = by_key.entry(key).or_insert_with(|| Arc::new(new())).clone();
        queue.len.fetch_add(1, Relaxed);
        self.waiters.fetch_add(1, Relaxed);
        drop(by_key);
        Some(Member {
            queues: self,
            key,
            queue,
            place,
            _queued: Queued::new(common),
        })
    }
}

impl Member<'_> {
    /// Runs `future`, and returns `None` if another request takes this one's place first.
    pub(super) async fn unless_displaced<F: Future>(&self, future: F) -> Option<F::Output> {
        let mut future = pin!(future);
        poll_fn(|cx| {
            self.place.signal.register(cx.waker());
            match future.as_mut().poll(cx) {
                Poll::Pending if self.place.signal.is_displaced() => Poll::Ready(None),
                poll => poll.map(Some),
            }
        })
        .await
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let mut by_key = self.queues.by_key.lock();
        if self.queue.len.fetch_sub(1, Relaxed) == 1 {
            by_key.remove(&self.key);
        }
        self.queues.waiters.fetch_sub(1, Relaxed);
    }
}
