//! Bounds how many requests wait in one layer, and shares the places fairly when they run out.
//!
//! Any request may take a free place. When there is none, a newcomer displaces the waiter with the
//! least claim, if that claim is less than its own. That waiter is in the lowest class, belongs to
//! the key and then the tenant with the most waiters, and is the newest of those.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;

use atomic_waker::AtomicWaker;
use parking_lot::Mutex;

use super::class::Priority;
use super::list::{List, Nodes};
use crate::key::Fingerprint;
use crate::time::Time;

/// How a queue reaches one waiter.
///
/// The waiter registers its task here before it takes the queue's lock, and the queue wakes it
/// after releasing that lock. So a waker is never cloned, woken or dropped under a lock.
#[derive(Default)]
pub(crate) struct Signal {
    task: AtomicWaker,
    displaced: AtomicBool,
    /// When a rate limit's waiter last expected its tokens.
    due: AtomicU64,
}

impl Signal {
    pub(crate) fn register(&self, task: &Waker) {
        self.task.register(task);
    }

    pub(crate) fn wake(&self) {
        crate::sync::assert_unlocked();
        self.task.wake();
    }

    pub(crate) fn set_due(&self, due: Time) {
        self.due.store(due.0, Ordering::Relaxed);
    }

    /// Whether another request has taken this waiter's place. It must then be refused.
    pub(crate) fn is_displaced(&self) -> bool {
        self.displaced.load(Ordering::Acquire)
    }
}

/// The places of one queue. Its lock is always the last one taken.
#[derive(Default)]
pub(crate) struct QueueLimit(Mutex<Occupants>);

/// A queue's places and how many there are, or `None` if any number of requests may wait.
pub(crate) type Bound<'a> = Option<(&'a Arc<QueueLimit>, usize)>;

/// What decides a request's claim to a place.
#[derive(Clone, Copy)]
pub(crate) struct Rank {
    pub(crate) priority: Priority,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) tenant: Option<Fingerprint>,
}

/// What the queue's owner knows about a newcomer.
#[derive(Clone, Copy)]
pub(crate) enum Newcomer {
    /// The id that it will have, by which the owner is told that it has been displaced.
    Id(usize),
    /// When its tokens are due. From then on it needs no place, even if its task has yet to run.
    Due { now: Time, due: Time },
}

/// One waiter's place. Dropping it frees the place.
#[derive(Default)]
pub(crate) struct QueuePlace {
    pub(crate) signal: Arc<Signal>,
    counted_in: Option<(Arc<QueueLimit>, usize)>,
}

/// A waiter that has lost its place. The caller must wake it.
pub(crate) struct Displaced {
    pub(crate) signal: Arc<Signal>,
    pub(crate) waiter_id: usize,
}

impl QueuePlace {
    pub(crate) fn is_in(&self, bound: Bound<'_>) -> bool {
        let queues = self.counted_in.as_ref().zip(bound);
        queues.is_some_and(|((own, _), (other, _))| Arc::ptr_eq(own, other))
    }

    /// Returns `None` if the queue is full of waiters that have at least as good a claim.
    pub(crate) fn take(
        bound: Bound<'_>,
        rank: Rank,
        newcomer: Newcomer,
    ) -> Option<(Self, Option<Displaced>)> {
        let Some((limit, capacity)) = bound else {
            return Some((Self::default(), None));
        };
        let mut occupants = limit.0.lock();
        let (waiter_id, due) = match newcomer {
            Newcomer::Id(id) => (id, None),
            Newcomer::Due { now, due } => {
                while occupants.len() >= capacity && occupants.review_earliest(now) {}
                (0, Some(due))
            }
        };
        let displaced = match occupants.len() < capacity {
            true => None,
            false => Some(occupants.displace_for(rank)?),
        };
        let signal = Arc::<Signal>::default();
        signal.set_due(due.unwrap_or_default());
        let occupant = Occupant {
            rank,
            signal: signal.clone(),
            waiter_id,
            due,
            has_place: true,
        };
        let id = occupants.add(occupant);
        let counted_in = Some((limit.clone(), id));
        Some((Self { signal, counted_in }, displaced))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        if let Some((limit, id)) = &self.counted_in {
            let mut occupants = limit.0.lock();
            if occupants.nodes[*id].has_place {
                occupants.unlink(*id);
            }
            occupants.nodes.remove(*id);
        }
    }
}

#[derive(Default)]
struct Occupants {
    nodes: Nodes<Occupant>,
    /// For each class: by key, then by tenant, then in order of arrival.
    classes: [Groups<Groups<List>>; Priority::LOWEST_FIRST.len()],
    by_due: BTreeSet<(Time, usize)>,
}

struct Occupant {
    rank: Rank,
    signal: Arc<Signal>,
    waiter_id: usize,
    /// As `by_due` has it.
    due: Option<Time>,
    has_place: bool,
}

impl Occupants {
    fn len(&self) -> usize {
        self.classes.iter().map(Len::len).sum()
    }

    fn add(&mut self, occupant: Occupant) -> usize {
        if let Some(due) = occupant.due {
            self.by_due.insert((due, self.nodes.next_id()));
        }
        self.update(occupant.rank, |nodes, list| nodes.push(list, occupant))
    }

    fn unlink(&mut self, id: usize) {
        self.update(self.nodes[id].rank, |nodes, list| nodes.unlink(list, id));
        self.nodes[id].has_place = false;
        if let Some(due) = self.nodes[id].due {
            self.by_due.remove(&(due, id));
        }
    }

    /// Frees the place of the waiter that was due first, or notes that it has been delayed. Returns
    /// false if no waiter was due by `now`.
    fn review_earliest(&mut self, now: Time) -> bool {
        let Some(&(_, id)) = self.by_due.first().filter(|first| first.0 <= now) else {
            return false;
        };
        let due = Time(self.nodes[id].signal.due.load(Ordering::Relaxed));
        if due <= now {
            self.unlink(id);
        } else {
            self.by_due.pop_first();
            self.by_due.insert((due, id));
            self.nodes[id].due = Some(due);
        }
        true
    }

    fn update<T>(&mut self, rank: Rank, f: impl FnOnce(&mut Nodes<Occupant>, &mut List) -> T) -> T {
        self.classes[rank.priority as usize].update(rank.key, |tenants| {
            tenants.update(rank.tenant, |list| f(&mut self.nodes, list))
        })
    }

    fn displace_for(&mut self, newcomer: Rank) -> Option<Displaced> {
        let lowest = self.classes.iter().position(|keys| keys.len() > 0)?;
        let keys = &self.classes[lowest];
        let list = if lowest > newcomer.priority as usize {
            return None;
        } else if lowest < newcomer.priority as usize || keys.owes_a_place_to(newcomer.key) {
            keys.largest().largest()
        } else {
            let tenants = keys.get(newcomer.key)?;
            tenants
                .owes_a_place_to(newcomer.tenant)
                .then(|| tenants.largest())?
        };
        let id = list.back()?;
        self.unlink(id);
        let occupant = &self.nodes[id];
        occupant.signal.displaced.store(true, Ordering::Release);
        Some(Displaced {
            signal: occupant.signal.clone(),
            waiter_id: occupant.waiter_id,
        })
    }
}

trait Len {
    fn len(&self) -> usize;
}

impl Len for List {
    fn len(&self) -> usize {
        self.len()
    }
}

/// Waiters grouped by key or by tenant, with the largest group at hand.
#[derive(Default)]
struct Groups<T> {
    /// The waiters that have no key or tenant, which most layers' waiters are. They need no hashing.
    unnamed: T,
    /// Each with a serial number, so that ties do not depend on the random fingerprints.
    named: HashMap<Fingerprint, (u64, T)>,
    by_len: BTreeSet<(usize, u64, Fingerprint)>,
    last_serial: u64,
    named_len: usize,
}

impl<T: Len> Len for Groups<T> {
    fn len(&self) -> usize {
        self.unnamed.len() + self.named_len
    }
}

impl<T: Len + Default> Groups<T> {
    fn get(&self, id: Option<Fingerprint>) -> Option<&T> {
        id.map_or(Some(&self.unnamed), |id| Some(&self.named.get(&id)?.1))
    }

    fn largest(&self) -> &T {
        match self.by_len.last() {
            Some((len, _, id)) if *len > self.unnamed.len() => &self.named[id].1,
            _ => &self.unnamed,
        }
    }

    /// Whether moving a place from the largest group to this one would make them more equal.
    fn owes_a_place_to(&self, id: Option<Fingerprint>) -> bool {
        self.get(id).map_or(0, Len::len) + 1 < self.largest().len()
    }

    fn update<R>(&mut self, id: Option<Fingerprint>, f: impl FnOnce(&mut T) -> R) -> R {
        let Some(id) = id else {
            return f(&mut self.unnamed);
        };
        self.last_serial += 1;
        let (serial, group) = self
            .named
            .entry(id)
            .or_insert_with(|| (self.last_serial, T::default()));
        let serial = *serial;
        let before = group.len();
        let result = f(group);
        let after = group.len();
        self.named_len = self.named_len + after - before;
        self.by_len.remove(&(before, serial, id));
        if after == 0 {
            self.named.remove(&id);
        } else {
            self.by_len.insert((after, serial, id));
        }
        result
    }
}

/// Waiters to wake once the lock is released.
pub(crate) type Wakeups = Vec<Arc<Signal>>;
