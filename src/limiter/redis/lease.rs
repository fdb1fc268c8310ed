//! Slots in Redis: getting them, renewing them and giving them back.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::batch::Numbers;
use super::remote::{Question, Remote, store_down};
use crate::limiter::observe::Gauge;
use crate::limiter::{Bulkhead, Decision, Demand, Intent, Permit, clock};
use crate::value::{Key, Reason, Rejection};

pub(super) const SOURCE: &str = include_str!("lease.lua");

/// Nothing tells this replica when another frees a slot, so its first waiter asks at these
/// intervals.
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(20);
/// How long a refusal is repeated without asking, unless this replica frees a slot.
const REFUSAL_HOLDS: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Try,
    Wait,
    Renew,
    Release,
    Peek,
}

pub(super) struct Shared {
    /// A refusal is remembered by its weight, and waiters are told when this replica frees a slot.
    pub(super) remote: Remote<u64, Notify>,
    pub(super) limit: AtomicU64,
    /// Decides during an outage. It counts every lease, so that it knows what is already running.
    pub(super) local: Bulkhead,
    /// With a serial number, it names a lease.
    owner: u64,
    serials: AtomicU64,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    running: HashMap<u64, Entry>,
    renewer: Option<JoinHandle<()>>,
}

#[derive(Clone, Copy)]
struct Entry {
    key: Option<Key>,
    weight: u64,
    /// Whether Redis may know of it, and so must be told when it ends.
    sent: bool,
}

/// Slots in a [`RedisBulkhead`](crate::RedisBulkhead). They are renewed for as long as this lives,
/// and freed when it is dropped.
///
/// ```
/// use tower_weir::{Lease, RedisBulkhead, Rejection};
///
/// async fn query(db: &RedisBulkhead) -> Result<(), Rejection> {
///     let _lease: Lease = db.try_acquire(1).await?;
///     // ...use the database...
///     Ok(())
/// }
/// ```
#[must_use = "the slots are freed when it is dropped, so keep it with `let _lease =`"]
pub struct Lease {
    shared: Arc<Shared>,
    serial: u64,
    entry: Entry,
    /// `None` until it is granted.
    local: Option<Permit>,
}

impl Shared {
    pub(super) fn new(remote: Remote<u64, Notify>, limit: u64) -> Self {
        Self {
            local: Bulkhead::new(limit.div_ceil(remote.store.replicas.into())),
            remote,
            limit: limit.into(),
            // As many random bits as a double holds.
            owner: RandomState::new().hash_one(std::process::id()) >> 11,
            serials: AtomicU64::new(0),
            book: Mutex::default(),
        }
    }

    pub(super) fn op(&self, verb: Verb, serial: u64, weight: u64) -> Numbers {
        let lease = self.remote.store.lease.as_millis() as u64;
        [verb as u64, self.owner, serial, weight, self.limit.load(Relaxed), lease]
            .into_iter()
            .map(|n| n as f64)
            .collect()
    }

    /// A lease that is not granted yet. It has its name before Redis is asked, so that it can be
    /// released even if the answer never arrives.
    pub(super) fn blank(self: &Arc<Self>, demand: &Demand<'_>) -> Lease {
        let entry = Entry { key: demand.key, weight: demand.cost, sent: false };
        Lease {
            shared: self.clone(),
            serial: self.serials.fetch_add(1, Relaxed),
            entry,
            local: None,
        }
    }

    pub(super) async fn decide(self: &Arc<Self>, question: Question) -> Result<Lease, Rejection> {
        let demand = question.demand();
        let mut lease = self.blank(&demand);
        let permit = match self.ask_redis(&question, &mut lease).await {
            Some(Ok(())) => self.local.force(&demand),
            Some(Err(reason)) => return Err(self.local.refusal(&demand, reason)),
            None if self.remote.fall_back()? => match self.local.ask(&demand, &question.terms()) {
                Decision::Admit(permit) => permit,
                Decision::Wait(waiter) => waiter.wait().await?,
                // It fits the whole limit, so it may pass once Redis is back.
                Decision::Refuse(rejection) if rejection.reason == Reason::TooCostly => {
                    return Err(store_down());
                }
                Decision::Refuse(rejection) => return Err(rejection),
            },
            None => self.local.force(&demand),
        };
        lease.local = Some(permit);
        self.remote.admitted.fetch_add(1, Relaxed);
        self.remote.observer.nudge(Gauge::InFlight, demand.cost as f64);
        self.book.lock().running.insert(lease.serial, lease.entry);
        self.keep_renewing();
        Ok(lease)
    }

    async fn ask_redis(
        &self,
        question: &Question,
        lease: &mut Lease,
    ) -> Option<Result<(), Reason>> {
        let Entry { key, weight, .. } = lease.entry;
        let waits = question.waits && question.intent != Intent::Shadow;
        if weight > self.limit.load(Relaxed) {
            return Some(Err(Reason::TooCostly));
        }
        let known_full = self.remote.recall(key).is_some_and(|(_, refused)| weight >= refused);
        if !known_full && self.remote.line(key).is_none() {
            if lease.send(Verb::Try).await? {
                return Some(Ok(()));
            }
            lease.entry.sent = false;
            self.remote.remember(key, Instant::now() + REFUSAL_HOLDS, weight);
        }
        if !waits {
            return Some(Err(Reason::Full));
        }
        let Some(place) = self.remote.join(question, 1) else {
            return Some(Err(Reason::QueueFull));
        };
        let turn = async {
            let _front = place.line.front.acquire().await;
            let mut pause = FIRST_POLL;
            while weight <= self.limit.load(Relaxed) {
                if lease.send(Verb::Wait).await? {
                    return Some(Ok(()));
                }
                _ = timeout(pause, place.line.shared.notified()).await;
                pause = (pause * 3 / 2).min(SLOWEST_POLL);
            }
            Some(Err(Reason::TooCostly))
        };
        clock::until(question.deadline, turn).await.unwrap_or(Some(Err(Reason::TimedOut)))
    }

    fn keep_renewing(self: &Arc<Self>) {
        let mut book = self.book.lock();
        if book.renewer.as_ref().is_none_or(JoinHandle::is_finished)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            book.renewer =
                Some(runtime.spawn(renew(Arc::downgrade(self), self.remote.store.clone())));
        }
    }
}

/// Renews on a timer, and as soon as Redis is back, since it may have lost everything.
async fn renew(shared: Weak<Shared>, store: super::RedisStore) {
    let mut status = store.status();
    loop {
        _ = timeout(store.lease / 3, status.changed()).await;
        let Some(shared) = shared.upgrade() else { return };
        // Queued under the lock, so that no renewal can come after its lease's release.
        let mut book = shared.book.lock();
        let owes = shared.remote.batcher.retry_owed();
        if book.running.is_empty() && !owes {
            book.renewer = None;
            return;
        }
        if !store.link.is_down() {
            for (&serial, entry) in &mut book.running {
                entry.sent = true;
                shared
                    .remote
                    .batcher
                    .insist(entry.key, shared.op(Verb::Renew, serial, entry.weight));
            }
        }
    }
}

impl Lease {
    /// Whether Redis granted it, or `None` if Redis did not say.
    async fn send(&mut self, verb: Verb) -> Option<bool> {
        let batcher = &self.shared.remote.batcher;
        if !batcher.is_open() {
            return None;
        }
        self.entry.sent = true;
        let answer = batcher
            .call(self.entry.key, self.shared.op(verb, self.serial, self.entry.weight))
            .await?;
        Some(*answer.first()? == 1.0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Shared { remote, book, .. } = &*self.shared;
        let Entry { key, weight, sent } =
            book.lock().running.remove(&self.serial).unwrap_or(self.entry);
        if sent {
            remote.batcher.owe(key, self.shared.op(Verb::Release, self.serial, weight));
            self.shared.keep_renewing();
        }
        if self.local.take().is_some() {
            remote.observer.nudge(Gauge::InFlight, -(weight as f64));
            remote.forget(key);
            remote.line(key).into_iter().for_each(|line| line.shared.notify_one());
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("weight", &self.entry.weight).finish_non_exhaustive()
    }
}
