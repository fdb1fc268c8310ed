//! Finds the request that has been stalled longest, when another one needs its slots.
//!
//! Each watched request is filed under the earliest time at which it could be stalled. Its progress
//! never touches the file, and no timer runs for it. Only when that time has passed and somebody needs
//! room is the request asked, and then it is either filed again or loses its slots.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use smallvec::SmallVec;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use super::observe::Observer;
use super::switch::Switch;
use crate::clock::Deadline;
use crate::key::Fingerprint;

pub(crate) const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A request that is cut lets go as soon as its task runs. This covers a task that never does.
const LONGEST_HANDOVER: Duration = Duration::from_secs(1);

/// Running work that may hold slots for nothing.
pub(crate) trait Holder: Send + Sync {
    /// When it stalled or, at the earliest, will stall. `None` if it never will.
    fn stalls_at(&self, timeout: Duration) -> Option<Instant>;

    /// Takes back what it does not use. `None` if that has already been done.
    fn reclaim(&self) -> Option<Reclaimed>;
}

pub(crate) enum Reclaimed {
    /// The request goes on with fewer slots.
    Part,
    /// The request has been cut.
    All(Handover),
}

/// Its sender is dropped once a request that was cut has let go of everything.
pub(crate) struct Handover(pub(crate) oneshot::Receiver<()>);

impl Handover {
    pub(crate) async fn done(self) {
        Deadline::after(LONGEST_HANDOVER).limit(self.0).await;
    }
}

/// The watched requests of one bulkhead.
pub(crate) struct Stalls {
    file: Mutex<File>,
    /// The length of `File::by_time`. A stale value only delays one look, or wastes one.
    filed: AtomicUsize,
    /// It is on once any request has been watched.
    pub(crate) is_used: Switch,
    shortest_timeout_ms: AtomicU64,
}

#[derive(Default)]
struct File {
    entries: Slab<Entry>,
    /// By pool, and then by time.
    by_time: BTreeSet<(Option<Fingerprint>, Option<Instant>, usize)>,
}

struct Entry {
    holder: Weak<dyn Holder>,
    pool: Option<Fingerprint>,
    timeout: Duration,
    /// As `by_time` has it, if it does.
    time: Option<Instant>,
}

/// A holder's entry in one bulkhead. The holder must own it, so that whoever has the holder in hand
/// knows that the entry is still there.
pub(crate) struct Listing {
    stalls: Arc<Stalls>,
    id: usize,
}

/// Lists one holder with all the bulkheads that have lent it slots.
pub(crate) struct Lister {
    holder: Weak<dyn Holder>,
    pub(crate) listings: Listings,
}

pub(crate) type Listings = SmallVec<[Listing; 1]>;

impl Lister {
    pub(crate) fn new(holder: &Arc<impl Holder + 'static>) -> Self {
        Self {
            holder: Arc::downgrade(holder) as _,
            listings: Listings::new(),
        }
    }

    pub(crate) fn list(
        &mut self,
        stalls: &Arc<Stalls>,
        pool: Option<Fingerprint>,
        timeout: Duration,
    ) {
        let entry = Entry {
            holder: self.holder.clone(),
            pool,
            timeout,
            time: None,
        };
        let time = Instant::now() + timeout;
        let id = stalls.with(|file| {
            let id = file.entries.insert(entry);
            file.set_time(id, Some(time));
            id
        });
        let stalls = stalls.clone();
        let timeout_ms = timeout.as_millis() as u64;
        if timeout_ms < stalls.shortest_timeout_ms.load(Relaxed) {
            stalls.shortest_timeout_ms.fetch_min(timeout_ms, Relaxed);
        }
        if !stalls.is_used.is_on() {
            stalls.is_used.set(true);
        }
        self.listings.push(Listing { stalls, id });
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.stalls.with(|file| {
            file.set_time(self.id, None);
            file.entries.remove(self.id);
        });
    }
}

impl File {
    fn set_time(&mut self, id: usize, time: Option<Instant>) {
        let entry = &mut self.entries[id];
        if entry.time.is_some() {
            self.by_time.remove(&(entry.pool, entry.time, id));
        }
        entry.time = time;
        if time.is_some() {
            self.by_time.insert((entry.pool, time, id));
        }
    }

    /// Unfiles the first entry of `pool` if its time has come, so that one thread alone deals with it.
    fn take_due(&mut self, pool: Option<Fingerprint>, now: Instant) -> Option<(usize, Instant)> {
        let due = (pool, None, 0)..=(pool, Some(now), usize::MAX);
        let &(_, time, id) = self.by_time.range(due).next()?;
        self.set_time(id, None);
        Some((id, time?))
    }
}

impl Default for Stalls {
    fn default() -> Self {
        Self {
            file: Mutex::default(),
            filed: AtomicUsize::new(0),
            is_used: Switch::default(),
            shortest_timeout_ms: AtomicU64::new(DEFAULT_STALL_TIMEOUT.as_millis() as u64),
        }
    }
}

impl Stalls {
    fn with<T>(&self, f: impl FnOnce(&mut File) -> T) -> T {
        let mut file = self.file.lock();
        let result = f(&mut file);
        self.filed.store(file.by_time.len(), Relaxed);
        result
    }

    #[inline]
    pub(crate) fn is_watching(&self) -> bool {
        self.filed.load(Relaxed) > 0
    }

    /// How often a waiter should look for stalled requests.
    pub(crate) fn interval(&self) -> Duration {
        Duration::from_millis(self.shortest_timeout_ms.load(Relaxed).div_ceil(10))
    }

    /// Takes slots back from the stalled requests in `pool`, the longest first, while `lacks_room`.
    /// It stops early at one that has yet to let go, and returns its handover.
    ///
    /// This drops bodies, which is foreign code, so the caller must hold no lock.
    #[inline]
    pub(crate) fn make_room(
        &self,
        pool: Option<Fingerprint>,
        observer: &Observer,
        mut lacks_room: impl FnMut() -> bool,
    ) -> Option<Handover> {
        while self.is_watching() && lacks_room() {
            if let Reclaimed::All(mut handover) = self.reclaim_longest(pool, observer)?
                && handover.0.try_recv() == Err(TryRecvError::Empty)
            {
                return Some(handover);
            }
        }
        None
    }

    /// Takes slots back from the longest stalled request in `pool`, and returns whether there was one.
    #[cfg(feature = "redis")]
    pub(crate) async fn reclaim_one(&self, pool: Option<Fingerprint>, observer: &Observer) -> bool {
        if !self.is_watching() {
            return false;
        }
        match self.reclaim_longest(pool, observer) {
            Some(Reclaimed::All(handover)) => handover.done().await,
            Some(Reclaimed::Part) => {}
            None => return false,
        }
        true
    }

    fn reclaim_longest(&self, pool: Option<Fingerprint>, observer: &Observer) -> Option<Reclaimed> {
        crate::sync::assert_unlocked();
        let now = Instant::now();
        loop {
            let (id, filed, timeout, holder) = self.with(|file| {
                let (id, filed) = file.take_due(pool, now)?;
                let entry = &file.entries[id];
                Some((id, filed, entry.timeout, entry.holder.upgrade()))
            })?;
            let Some(holder) = holder else { continue };
            match holder.stalls_at(timeout) {
                Some(time) if time > filed => self.with(|file| file.set_time(id, Some(time))),
                Some(_) => {
                    let Some(reclaimed) = holder.reclaim() else {
                        continue;
                    };
                    if let Reclaimed::All(_) = reclaimed {
                        observer.reclaimed();
                    }
                    return Some(reclaimed);
                }
                None => {}
            }
        }
    }
}
