//! What the two Redis limiters keep in this process: recent refusals, and lines of waiters.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::batch::Batcher;
use super::{OnFailure, RedisStore};
use crate::engine::room::Seat;
use crate::limiter::observe::{Gauge, Kind, Observer, check_name};
use crate::limiter::{Demand, Intent, Queue, Snapshot, Terms, clock};
use crate::value::{ConfigError, Key, Quota, Reason, Rejection};

/// Forgetting a refusal costs only one more question to Redis.
const MAX_REFUSALS: usize = 16_384;

/// `R` is what is remembered of a refusal, and `L` what the waiters for one key share.
pub(super) struct Remote<R, L> {
    pub(super) store: RedisStore,
    pub(super) observer: Observer,
    pub(super) batcher: Arc<Batcher>,
    pub(super) admitted: AtomicU64,
    queued: AtomicUsize,
    refusals: Mutex<HashMap<Option<Key>, (Instant, R)>>,
    lines: Mutex<HashMap<Option<Key>, Arc<Line<L>>>>,
}

/// Only the first waiters of a line ask Redis. The others hold nothing, so they leave for free.
pub(super) struct Line<L> {
    pub(super) front: Semaphore,
    pub(super) shared: L,
    /// Changed only while the map of lines is locked.
    places: AtomicUsize,
}

/// A [`Demand`] and its [`Terms`], owned by the future that decides them.
pub(super) struct Question {
    demand: Demand<'static>,
    pub(super) plan: Option<Quota>,
    pub(super) deadline: Option<Instant>,
    pub(super) waits: bool,
    queue: Option<(Arc<Queue>, usize)>,
    pub(super) intent: Intent,
}

impl Question {
    pub(super) fn new(demand: &Demand<'_>, terms: &Terms<'_>) -> Self {
        Self {
            demand: Demand { cost: demand.cost, key: demand.account(), ..Demand::ONE },
            plan: demand.plan.copied(),
            deadline: clock::deadline(terms.max_wait),
            waits: !terms.max_wait.is_zero(),
            queue: terms.queue.map(|(queue, capacity)| (queue.clone(), capacity)),
            intent: terms.intent,
        }
    }

    pub(super) fn demand(&self) -> Demand<'static> {
        self.demand
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now())
    }

    pub(super) fn terms(&self) -> Terms<'_> {
        let queue = self.queue.as_ref().map(|(queue, capacity)| (queue, *capacity));
        Terms { max_wait: self.time_left(), queue, intent: self.intent }
    }
}

impl<R: Clone, L: Default> Remote<R, L> {
    pub(super) fn new(
        store: &RedisStore,
        kind: Kind,
        name: &str,
        limit: u64,
        script: &'static str,
    ) -> Result<Self, ConfigError> {
        check_name(name)?;
        let observer = Observer::new(kind, limit);
        observer.set_name(name);
        // Connect now, if there is a runtime, so that the first request need not wait for it.
        store.link.current();
        Ok(Self {
            store: store.clone(),
            observer,
            batcher: Batcher::new(store, kind.label(), name, script),
            admitted: AtomicU64::new(0),
            queued: AtomicUsize::new(0),
            refusals: Mutex::default(),
            lines: Mutex::default(),
        })
    }

    /// Counts a decision that Redis did not make. `Ok` says whether the local limit makes it.
    pub(super) fn fall_back(&self) -> Result<bool, Rejection> {
        self.observer.store_failed();
        match self.store.on_failure {
            OnFailure::Local => Ok(true),
            OnFailure::Allow => Ok(false),
            OnFailure::Refuse => Err(store_down()),
        }
    }

    pub(super) fn remember(&self, key: Option<Key>, until: Instant, refusal: R) {
        let mut refusals = self.refusals.lock();
        if refusals.len() >= MAX_REFUSALS {
            let now = Instant::now();
            let mut room = MAX_REFUSALS / 2;
            refusals.retain(|_, (until, _)| {
                *until > now && room.checked_sub(1).map(|left| room = left).is_some()
            });
        }
        refusals.insert(key, (until, refusal));
    }

    /// A refusal of this key that still holds, and for how long it will.
    pub(super) fn recall(&self, key: Option<Key>) -> Option<(Duration, R)> {
        let refusals = self.refusals.lock();
        let (until, refusal) = refusals.get(&key)?;
        Some((until.checked_duration_since(Instant::now())?, refusal.clone()))
    }

    pub(super) fn forget(&self, key: Option<Key>) {
        self.refusals.lock().remove(&key);
    }

    pub(super) fn forget_all(&self) {
        self.refusals.lock().clear();
    }

    pub(super) fn line(&self, key: Option<Key>) -> Option<Arc<Line<L>>> {
        self.lines.lock().get(&key).cloned()
    }

    /// Joins the key's line, unless the layer's queue is full. A new line lets `front` ask at once.
    pub(super) fn join(&self, question: &Question, front: u32) -> Option<Place<'_, R, L>> {
        let seat = match &question.queue {
            Some((queue, capacity)) => Some(queue.room.seat(*capacity)?),
            None => None,
        };
        let key = question.demand.key;
        let new = || {
            Arc::new(Line {
                front: Semaphore::new(front as usize),
                shared: L::default(),
                places: 0.into(),
            })
        };
        let mut lines = self.lines.lock();
        let line = lines.entry(key).or_insert_with(new).clone();
        line.places.fetch_add(1, Relaxed);
        drop(lines);
        self.queued.fetch_add(1, Relaxed);
        self.observer.nudge(Gauge::Queued, 1.0);
        Some(Place { remote: self, key, line, joined: Instant::now(), _seat: seat })
    }

    /// `local` is the snapshot of the limiter that decides during outages.
    pub(super) fn snapshot(&self, local: Snapshot, limit: u64) -> Snapshot {
        Snapshot {
            admitted: self.admitted.load(Relaxed),
            limit,
            queued: local.queued + self.queued.load(Relaxed),
            in_flight: local.in_flight,
            keys: local.keys,
            ..self.observer.snapshot()
        }
    }
}

pub(super) fn store_down() -> Rejection {
    Rejection::by_capacity(Reason::StoreDown, false)
}

/// A place in a [`Line`]. The last one to be dropped removes the line.
pub(super) struct Place<'a, R, L> {
    remote: &'a Remote<R, L>,
    key: Option<Key>,
    pub(super) line: Arc<Line<L>>,
    joined: Instant,
    _seat: Option<Seat>,
}

impl<R, L> Drop for Place<'_, R, L> {
    fn drop(&mut self) {
        let mut lines = self.remote.lines.lock();
        if self.line.places.fetch_sub(1, Relaxed) == 1 {
            lines.remove(&self.key);
        }
        drop(lines);
        self.remote.queued.fetch_sub(1, Relaxed);
        self.remote.observer.nudge(Gauge::Queued, -1.0);
        self.remote.observer.waited(self.joined.elapsed());
    }
}

/// Runs its closure when dropped, unless that has been taken out.
pub(super) struct OnDrop<F: FnOnce()>(pub(super) Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|f| f());
    }
}
