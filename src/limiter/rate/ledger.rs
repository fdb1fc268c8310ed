//! A rate limiter's shared state: a lane and a lock for requests without a key, and many locks
//! for the keys.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};

use super::lane::{Lane, Loan};
use crate::engine::account::Account;
use crate::engine::bucket::{Bucket, Buckets};
use crate::engine::table::Table;
use crate::engine::{END_OF_TIME, Miss, Time, Wakeups};
use crate::limiter::DEFAULT_MAX_KEYS;
use crate::limiter::clock::Clock;
use crate::limiter::observe::{Gauge, Kind, Observer, Snapshot};
use crate::sync;
use crate::value::{Fingerprint, Fingerprinter, Key, Quota};

/// Many small tables, so that cores rarely meet and no table takes long to grow or to search. A
/// table's size is a power of two, and with this many they are three quarters full at a million
/// keys.
const SHARDS: usize = 320;

/// Eviction compares only the keys of one shard, so each must have enough to choose from.
const KEYS_PER_SHARD: usize = 1000;

pub(super) struct Ledger {
    pub(super) clock: Clock,
    pub(super) observer: Observer,
    pub(super) fingerprints: Fingerprinter,
    pub(super) queued: AtomicUsize,
    /// Held for the whole of a change that must reach every shard. Taken before any desk.
    quota: Mutex<Quota>,
    lane: Lane,
    own: sync::Mutex<Desk<(Account, Loan)>>,
    shards: OnceLock<Box<[Shard]>>,
    /// Changed only while every shard is locked.
    shards_in_use: AtomicUsize,
    max_keys: AtomicUsize,
    /// Whether the cap has been reached.
    crowded: AtomicBool,
    keys: Keys,
}

/// On cache lines of its own, away from what is only read.
#[repr(align(64))]
struct Shard(Mutex<Desk<Table>>);

#[repr(align(64))]
struct Keys(AtomicUsize);

struct Desk<T> {
    /// Threads race from the clock to the lock, and cores' clocks differ, so time is kept here.
    now: Time,
    admitted: u64,
    state: T,
}

/// Which account to open.
#[derive(Clone, Copy)]
pub(super) struct Address<'a> {
    pub(super) key: Option<Fingerprint>,
    /// The quota of a key that is new.
    pub(super) plan: Option<&'a Quota>,
    /// Whether a key that is not full moves to `plan` too, or to the default without one.
    pub(super) switch: bool,
}

impl Address<'_> {
    pub(super) fn of(key: Option<Fingerprint>) -> Self {
        Self { key, plan: None, switch: false }
    }
}

/// One stay inside a lock.
pub(super) struct Visit {
    pub(super) now: Time,
    pub(super) wakeups: Wakeups,
    pub(super) admitted: bool,
}

impl<T> Desk<T> {
    fn new(state: T) -> Self {
        Self { now: 0, admitted: 0, state }
    }

    #[inline]
    fn advance(&mut self, now: Time) -> Time {
        self.now = self.now.max(now).min(END_OF_TIME);
        self.now
    }
}

fn shards_for(max_keys: usize) -> usize {
    (max_keys / KEYS_PER_SHARD).clamp(1, SHARDS)
}

/// Uses the middle bits, because hashbrown uses the highest and the lowest.
#[inline]
fn shard_of(key: Fingerprint, shards: usize) -> usize {
    ((u64::from((key.get() >> 24) as u32) * shards as u64) >> 32) as usize
}

// No hook runs under the locks, so a panic cannot leave the state half changed.
impl std::panic::RefUnwindSafe for Ledger {}

impl Ledger {
    pub(super) fn new(quota: Quota, clock: Clock) -> Self {
        Self {
            clock,
            observer: Observer::new(Kind::Rate, quota.smallest_burst()),
            fingerprints: Fingerprinter::new(),
            queued: AtomicUsize::new(0),
            quota: Mutex::new(quota),
            lane: Lane::closed(),
            own: sync::Mutex::new(Desk::new((
                Account::new(Buckets::full(&quota), false),
                Loan::default(),
            ))),
            shards: OnceLock::new(),
            shards_in_use: AtomicUsize::new(shards_for(DEFAULT_MAX_KEYS)),
            max_keys: AtomicUsize::new(DEFAULT_MAX_KEYS),
            crowded: AtomicBool::new(false),
            keys: Keys(AtomicUsize::new(0)),
        }
    }

    /// Decides the common case: one rate, a known key, nobody waiting. Anything else needs
    /// [`with`](Self::with).
    #[inline(always)]
    pub(super) fn try_take(
        &self,
        cost: u64,
        key: Option<Key>,
        seen: impl FnMut(&Bucket, Time),
    ) -> Result<(), Miss> {
        match key {
            None => self.take_without_key(cost, seen),
            Some(key) => self.take_for(self.fingerprints.of(key), cost, seen),
        }
    }

    #[inline]
    fn take_without_key(&self, cost: u64, mut seen: impl FnMut(&Bucket, Time)) -> Result<(), Miss> {
        let now = self.clock.now();
        match self.lane.try_take(now, cost, &mut seen) {
            Err(Miss::Undecided) => self.take_and_lend(now, cost, seen),
            result => result,
        }
    }

    #[inline]
    fn take_for(
        &self,
        key: Fingerprint,
        cost: u64,
        seen: impl FnMut(&Bucket, Time),
    ) -> Result<(), Miss> {
        let now = self.clock.now();
        let desk = &mut *self.lock_shard(key);
        let now = desk.advance(now);
        let result = desk.state.try_take(now, key, cost, seen);
        result.inspect(|()| desk.admitted += 1)
    }

    /// Decides what the lane could not, and opens it for those who come next.
    #[cold]
    fn take_and_lend(
        &self,
        now: Time,
        cost: u64,
        mut seen: impl FnMut(&Bucket, Time),
    ) -> Result<(), Miss> {
        let desk = &mut *self.own.lock();
        let now = self.close_lane(desk, now);
        let (account, loan) = &mut desk.state;
        let Some(bucket) = account.lone_bucket(now) else { return Err(Miss::Undecided) };
        let result = bucket.try_take(now, cost);
        seen(bucket, now);
        self.lane.open(loan, bucket, now);
        result.inspect(|()| desk.admitted += 1)
    }

    /// Charges what was taken in the lane, and returns the time.
    #[inline]
    fn close_lane(&self, desk: &mut Desk<(Account, Loan)>, now: Time) -> Time {
        let (account, loan) = &mut desk.state;
        let Some(taken) = self.lane.close(loan).filter(|taken| taken.tokens > 0) else {
            return desk.advance(now);
        };
        account.take(taken.at, taken.tokens);
        desk.admitted += taken.admissions;
        // Those requests may have read the clock after this one did.
        desk.advance(self.clock.now().max(taken.at))
    }

    /// Runs `f` on an account that is up to date, and then wakes whoever that concerned.
    #[inline]
    pub(super) fn with<T>(
        &self,
        at: Address<'_>,
        f: impl FnOnce(&mut Account, &mut Visit) -> T,
    ) -> T {
        let mut visit = Visit { now: self.clock.now(), wakeups: Vec::new(), admitted: false };
        let result = match at.key {
            None => {
                let desk = &mut *self.own.lock();
                visit.now = self.close_lane(desk, visit.now);
                let (account, _) = &mut desk.state;
                account.serve(visit.now, &mut visit.wakeups);
                let result = f(account, &mut visit);
                desk.admitted += u64::from(visit.admitted);
                result
            }
            Some(key) => {
                let desk = &mut *self.lock_shard(key);
                let now = desk.advance(visit.now);
                visit.now = now;
                let before = desk.state.len();
                let excess = || self.excess(before);
                let result = desk.state.with(now, key, at.plan, excess, |account, default| {
                    account.serve(now, &mut visit.wakeups);
                    if at.switch || account.is_idle(now) {
                        account.follow(now, at.plan, default, &mut visit.wakeups);
                    }
                    f(account, &mut visit)
                });
                desk.admitted += u64::from(visit.admitted);
                self.recount(before, desk.state.len());
                result
            }
        };
        if visit.wakeups.capacity() > 0 {
            visit.wakeups.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// How many keys must leave a shard of this size, for a new one to come.
    fn excess(&self, shard_len: usize) -> usize {
        let max = self.max_keys.load(Relaxed);
        let over_cap = (self.keys.0.load(Relaxed) + 1).saturating_sub(max);
        if over_cap > 0 {
            self.crowded.store(true, Relaxed);
        }
        // Left to chance, shards would drift apart in a flood, and the larger ones double in size.
        let share = max.div_ceil(self.shards_in_use.load(Relaxed));
        over_cap.max(usize::from(self.crowded.load(Relaxed) && shard_len >= share))
    }

    #[inline]
    fn lock_shard(&self, key: Fingerprint) -> MutexGuard<'_, Desk<Table>> {
        let shards = self.shards.get().map_or_else(|| self.make_shards(), Box::as_ref);
        loop {
            let in_use = self.shards_in_use.load(Relaxed);
            let desk = shards[shard_of(key, in_use)].0.lock();
            if self.shards_in_use.load(Relaxed) == in_use {
                return desk;
            }
        }
    }

    #[cold]
    fn make_shards(&self) -> &[Shard] {
        let quota = self.quota.lock();
        let empty = |_| Shard(Mutex::new(Desk::new(Table::new(*quota))));
        self.shards.get_or_init(|| (0..SHARDS).map(empty).collect())
    }

    fn made_shards(&self) -> impl Iterator<Item = MutexGuard<'_, Desk<Table>>> {
        self.shards.get().into_iter().flatten().map(|shard| shard.0.lock())
    }

    #[inline]
    fn recount(&self, before: usize, after: usize) {
        if before != after {
            self.keys.0.fetch_add(after.wrapping_sub(before), Relaxed);
            self.observer.nudge(Gauge::Keys, after as f64 - before as f64);
        }
    }

    pub(super) fn quota(&self) -> Quota {
        *self.quota.lock()
    }

    pub(super) fn set_quota(&self, quota: Quota) {
        let mut current = self.quota.lock();
        if std::mem::replace(&mut *current, quota) == quota {
            return;
        }
        let mut wakeups = self.with(Address::of(None), |account, visit| {
            account.set_quota(visit.now, &quota, &mut visit.wakeups);
            std::mem::take(&mut visit.wakeups)
        });
        for mut desk in self.made_shards() {
            let (now, before) = (desk.advance(self.clock.now()), desk.state.len());
            desk.state.set_quota(now, quota, &mut wakeups);
            self.recount(before, desk.state.len());
        }
        self.observer.configured(quota.smallest_burst(), quota);
        drop(current);
        wakeups.into_iter().for_each(Waker::wake);
    }

    pub(super) fn set_max_keys(&self, max: usize) {
        let _changing = self.quota.lock();
        if self.max_keys.swap(max, Relaxed) == max {
            return;
        }
        let mut desks: Vec<_> = self.made_shards().collect();
        let in_use = shards_for(max);
        self.crowded.store(false, Relaxed);
        self.shards_in_use.store(in_use, Relaxed);
        let now = desks.iter().map(|desk| desk.now).fold(self.clock.now(), Time::max);
        let entries: Vec<_> = desks.iter_mut().map(|desk| desk.state.take_all()).collect();
        for entry in entries.into_iter().flatten() {
            desks[shard_of(entry.id, in_use)].state.insert(now, entry);
        }
        let held =
            |desks: &[MutexGuard<'_, Desk<Table>>]| desks.iter().map(|desk| desk.state.len()).sum();
        let over = held(&desks) > max;
        for desk in &mut desks {
            desk.advance(now);
            let excess = desk.state.len().saturating_sub(max / in_use);
            desk.state.evict(now, if over { excess } else { 0 });
        }
        self.recount(self.keys.0.load(Relaxed), held(&desks));
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let mut own = self.own.lock();
        self.close_lane(&mut own, 0);
        let admitted = own.admitted;
        drop(own);
        Snapshot {
            admitted: admitted + self.made_shards().map(|desk| desk.admitted).sum::<u64>(),
            limit: self.quota().smallest_burst(),
            queued: self.queued.load(Relaxed),
            keys: self.keys.0.load(Relaxed),
            ..self.observer.snapshot()
        }
    }
}
