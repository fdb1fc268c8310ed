//! The state that the clones of a rate limiter share.
//!
//! Requests without a key have an atomic word and one lock. Keys are spread over many shards, each
//! with a lock of its own. The lock on the default quota is taken before any other.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;

use super::atomic::{AtomicBucket, Opening};
use super::shard::{KeyShard, SHARDS, Shard, shard_of, shards_for};
use super::state::access::Access;
use super::state::key::KeyState;
use super::state::meters::Meters;
use super::state::table::Table;
use crate::clock::Clock;
use crate::key::Fingerprint;
use crate::limit::common::{Common, DEFAULT_MAX_KEYS};
use crate::limit::decision::Demand;
use crate::limit::labels::{Gauge, Kind};
use crate::limit::queue::Wakeups;
use crate::quota::value::Quota;
use crate::sync::{Mutex, MutexGuard};
use crate::time::Time;

pub(crate) struct RateCore {
    pub(crate) common: Common,
    pub(super) clock: Clock,
    pub(super) queued: AtomicUsize,
    /// It is held for the whole of a change that must reach every shard.
    pub(super) quota: Mutex<Quota>,
    pub(super) atomic: CachePadded<AtomicBucket>,
    keyless: Mutex<Shard<(KeyState, Opening)>>,
    pub(super) shards: OnceLock<Box<[KeyShard]>>,
    /// It changes only while every shard is locked, so a shard's lock makes it reliable.
    pub(super) shards_in_use: AtomicUsize,
    pub(super) reshards: AtomicUsize,
    pub(super) max_keys: AtomicUsize,
    pub(super) has_reached_max_keys: AtomicBool,
    pub(super) has_lock_outs: AtomicBool,
    pub(super) keys: CachePadded<AtomicUsize>,
}

/// Which key's state to open.
#[derive(Clone, Copy)]
pub(super) struct Lookup<'a> {
    pub(super) key: Option<Fingerprint>,
    /// The quota of the key, if it is new.
    plan: Option<&'a Quota>,
    on_other_plan: OnOtherPlan,
    /// A time that is known to have come, whatever the clock says.
    pub(super) not_before: Time,
}

/// What happens to a key that has used some of another plan.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnOtherPlan {
    Switch,
    Stay,
}

impl Lookup<'_> {
    pub(super) fn of(key: Option<Fingerprint>) -> Self {
        Self {
            key,
            plan: None,
            on_other_plan: OnOtherPlan::Stay,
            not_before: Time::EPOCH,
        }
    }
}

pub(super) fn wake(wakeups: Wakeups) {
    wakeups.iter().for_each(|waiter| waiter.wake());
}

// No foreign code runs under the locks, so a panic cannot leave the state half changed.
impl std::panic::RefUnwindSafe for RateCore {}

impl RateCore {
    pub(crate) fn new(quota: Quota, clock: Clock) -> Self {
        clock.prepare_for(&quota);
        let keyless = KeyState::new(Meters::full(&quota), false);
        Self {
            common: Common::new(Kind::Rate, quota.max_cost()),
            clock,
            queued: AtomicUsize::new(0),
            quota: Mutex::new(quota),
            atomic: CachePadded::new(AtomicBucket::closed()),
            keyless: Mutex::new(Shard::new((keyless, Opening::default()))),
            shards: OnceLock::new(),
            shards_in_use: AtomicUsize::new(shards_for(DEFAULT_MAX_KEYS)),
            reshards: AtomicUsize::new(0),
            max_keys: AtomicUsize::new(DEFAULT_MAX_KEYS),
            has_reached_max_keys: AtomicBool::new(false),
            has_lock_outs: AtomicBool::new(false),
            keys: CachePadded::new(AtomicUsize::new(0)),
        }
    }

    #[inline]
    pub(super) fn lookup<'a>(&self, demand: &'a Demand, on_other_plan: OnOtherPlan) -> Lookup<'a> {
        let plan = demand.quota().inspect(|plan| self.clock.prepare_for(plan));
        let key = demand
            .charged_key()
            .map(|key| self.common.fingerprints.of(key));
        Lookup {
            key,
            plan,
            on_other_plan,
            not_before: Time::EPOCH,
        }
    }

    /// Runs `f` on a key's state, which is up to date, and wakes waiters after unlocking.
    pub(super) fn with<T>(
        &self,
        lookup: Lookup<'_>,
        f: impl FnOnce(&mut KeyState, &mut Access<'_>) -> T,
    ) -> T {
        let now = self.clock.now().max(lookup.not_before);
        match lookup.key {
            Some(key) => self.with_key(self.lock_shard(key), key, lookup, now, f),
            None => {
                let mut wakeups = Wakeups::new();
                let result = self.with_keyless(now, &mut wakeups, f);
                wake(wakeups);
                result
            }
        }
    }

    /// [`with`](Self::with), for a key whose shard is already locked.
    pub(super) fn with_key<T>(
        &self,
        mut shard: MutexGuard<'_, Shard<Table>>,
        key: Fingerprint,
        lookup: Lookup<'_>,
        now: Time,
        f: impl FnOnce(&mut KeyState, &mut Access<'_>) -> T,
    ) -> T {
        let mut wakeups = Wakeups::new();
        let (table, mut access) = shard.access(now, Some(key), &mut wakeups);
        let before = table.len();
        let on_its_plan = |state: &mut KeyState, access: &mut Access<'_>, default: &Quota| {
            if lookup.on_other_plan == OnOtherPlan::Switch || state.is_unused(access.now) {
                state.follow(access, lookup.plan, default);
            }
            f(state, access)
        };
        let result = table.with(
            &mut access,
            key,
            lookup.plan,
            || self.excess(before),
            on_its_plan,
        );
        let growth = self.recount(before, table.len());
        drop(shard);
        wake(wakeups);
        self.common.observer.add(Gauge::Keys, growth);
        result
    }

    /// Closes the atomic word, runs `f`, and opens the word again if it can stand for the state.
    pub(super) fn with_keyless<T>(
        &self,
        mut now: Time,
        wakeups: &mut Wakeups,
        f: impl FnOnce(&mut KeyState, &mut Access<'_>) -> T,
    ) -> T {
        let shard = &mut *self.keyless.lock();
        let (state, opening) = &mut shard.state;
        if let Some(taken) = self.atomic.close(opening).filter(|taken| taken.tokens > 0) {
            state.meters.take(taken.at, taken.tokens);
            shard.admitted += taken.admissions;
            shard.refunds.last_serial += taken.admissions;
            // Those requests may have read the clock after this one did.
            now = self.clock.now().max(taken.at).max(now);
        }
        let ((state, opening), mut access) = shard.access(now, None, wakeups);
        state.serve(&mut access);
        let result = f(state, &mut access);
        if let Some(bucket) = state.bare_bucket(access.now) {
            self.atomic
                .open(opening, bucket, access.now, access.refunds.last_serial);
        }
        result
    }

    /// How many keys must leave a shard of this size for a new one to come.
    fn excess(&self, shard_len: usize) -> usize {
        let max = self.max_keys.load(Relaxed);
        let over_max = (self.keys.load(Relaxed) + 1).saturating_sub(max);
        if over_max > 0 {
            self.has_reached_max_keys.store(true, Relaxed);
        }
        // Left to chance, shards would drift apart in a flood, and the larger ones double in size.
        let shards = self.shards_in_use.load(Relaxed);
        let share = max.div_ceil(shards);
        // A state file can bring far too many keys, and then each shard sheds only its own part of them.
        let over_max = over_max.min(shard_len.saturating_sub(max / shards) + 1);
        let has_its_share = self.has_reached_max_keys.load(Relaxed) && shard_len >= share;
        over_max.max(has_its_share.into())
    }

    #[inline]
    pub(super) fn lock_shard(&self, key: Fingerprint) -> MutexGuard<'_, Shard<Table>> {
        let shards = self
            .shards
            .get()
            .map_or_else(|| self.make_shards(), Box::as_ref);
        loop {
            let in_use = self.shards_in_use.load(Relaxed);
            let shard = shards[shard_of(key, in_use)].lock();
            if self.shards_in_use.load(Relaxed) == in_use {
                return shard;
            }
        }
    }

    #[cold]
    pub(super) fn make_shards(&self) -> &[KeyShard] {
        let quota = self.quota.lock();
        let empty = |_| CachePadded::new(Mutex::new(Shard::new(Table::new(*quota))));
        self.shards.get_or_init(|| (0..SHARDS).map(empty).collect())
    }

    pub(super) fn each_shard(&self) -> impl Iterator<Item = MutexGuard<'_, Shard<Table>>> {
        self.shards
            .get()
            .into_iter()
            .flatten()
            .map(|shard| shard.lock())
    }

    /// Keeps the count of keys, and returns the change for the gauge.
    pub(super) fn recount(&self, before: usize, after: usize) -> f64 {
        if before != after {
            self.keys.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        after as f64 - before as f64
    }

    pub(super) fn quota(&self) -> Quota {
        *self.quota.lock()
    }
}

impl Drop for RateCore {
    fn drop(&mut self) {
        self.common
            .observer
            .add(Gauge::Keys, -(*self.keys.get_mut() as f64));
    }
}

impl fmt::Debug for RateCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter")
            .field("name", &self.common.observer.name())
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}
