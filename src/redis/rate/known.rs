//! What this replica has last heard about each key, in bounded memory.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;

use super::ops::RateAnswer;
use super::outage::Allowance;
use super::stock::{DemandRate, Stock};
use crate::key::Key;
use crate::limit::common::{Common, DEFAULT_MAX_KEYS};
use crate::limit::labels::Gauge;
use crate::quota::value::Quota;
use crate::rate::state::meters::Meters;
use crate::sync::Mutex;
use crate::time::{Nanos, Time};

const SHARDS: usize = 64;

pub(super) struct KnownKeys {
    shards: Box<[KnownShard]>,
    max_keys: AtomicUsize,
}

type KnownShard = CachePadded<Mutex<Shard>>;

#[derive(Default)]
struct Shard {
    table: HashTable<(u64, Known)>,
    admitted: u64,
}

impl Shard {
    #[inline]
    fn find(&mut self, hash: u64, key: Option<Key>) -> Option<&mut Known> {
        Some(&mut self.table.find_mut(hash, |entry| entry.1.key == key)?.1)
    }
}

#[derive(Default)]
pub(super) struct Known {
    pub(super) key: Option<Key>,
    /// The fleet's meters at the last answer, and when that came.
    pub(super) meters: Option<Meters>,
    pub(super) heard_at: Time,
    /// The serial of that answer. Callers can take up their answers in any order.
    pub(super) serial: u64,
    pub(super) locked_until: Time,
    pub(super) paused_until: Time,
    pub(super) refusal: LastRefusal,
    /// When this replica last sent a correction. The answer to an earlier question knows nothing of that.
    pub(super) corrected_at: Time,
    pub(super) demand: DemandRate,
    pub(super) allowance: Option<Box<Allowance>>,
    pub(super) stock: Option<Box<Stock>>,
}

/// When a lock-out or a pause ends. One of no length must not end `now`, because it would then hold for a
/// request that has read the clock a moment earlier.
pub(super) fn end_of(length: Duration, now: Time) -> Time {
    if length.is_zero() {
        Time::EPOCH
    } else {
        now.after(length)
    }
}

/// A refusal that this replica may repeat without asking.
#[derive(Clone, Copy, Default)]
pub(super) struct LastRefusal {
    pub(super) holds_until: Time,
    pub(super) cost: u64,
    pub(super) due: Time,
}

impl Known {
    /// An answer ends the key's outage.
    pub(super) fn hear(&mut self, answer: &RateAnswer, quota: &Quota, now: Time) {
        self.meters = Some(answer.meters(quota, now));
        self.heard_at = now;
        self.serial = answer.receipt.charge.serial;
        self.allowance = None;
    }

    pub(super) fn meters_under(&self, quota: &Quota) -> Option<&Meters> {
        self.meters.as_ref().filter(|meters| meters.follows(quota))
    }

    pub(super) fn was_on_other_than(&self, quota: &Quota) -> bool {
        self.meters.as_ref().is_some_and(|old| !old.follows(quota))
    }

    pub(super) fn closed_until(&self) -> Time {
        self.locked_until.max(self.paused_until)
    }

    pub(super) fn last_quota(&self) -> Option<Quota> {
        let alone = self.allowance.as_ref().map(|allowance| allowance.quota);
        alone.or_else(|| Some(self.meters.as_ref()?.quota()))
    }

    /// How much would be lost by forgetting the key. At 0, nothing would be.
    fn worth(&self, now: Time) -> f64 {
        let (meters, locked_alone) = match &self.allowance {
            Some(alone) => (Some(&alone.meters), alone.locked_until),
            None => (self.meters.as_ref(), Time::EPOCH),
        };
        let spent = meters.map_or(0.0, |meters| meters.spent(now));
        let is_recent = now < self.heard_at + Nanos::SECOND;
        if self.closed_until().max(locked_alone) > now {
            3.0 + spent
        } else if self.stock.is_some() {
            2.0
        } else {
            spent.min(1.0) + if is_recent { f64::EPSILON } else { 0.0 }
        }
    }
}

impl KnownKeys {
    pub(super) fn new() -> Self {
        let shards = (0..SHARDS).map(|_| KnownShard::default()).collect();
        Self {
            shards,
            max_keys: AtomicUsize::new(DEFAULT_MAX_KEYS),
        }
    }

    pub(super) fn set_max_keys(&self, max: usize) {
        self.max_keys.store(max, Relaxed);
    }

    pub(super) fn len(&self) -> usize {
        self.shards
            .iter()
            .map(|shard| shard.lock().table.len())
            .sum()
    }

    pub(super) fn admitted(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().admitted).sum()
    }

    #[inline]
    fn shard(&self, common: &Common, key: Option<Key>) -> (u64, &KnownShard) {
        let hash = key.map_or(0, |key| common.fingerprints.of(key).get());
        (hash, &self.shards[(hash >> 32) as usize % SHARDS])
    }

    /// Runs `f` under a lock, if the key is known.
    #[inline]
    pub(super) fn get<T>(
        &self,
        common: &Common,
        key: Option<Key>,
        f: impl FnOnce(&mut Known) -> T,
    ) -> Option<T> {
        let (hash, shard) = self.shard(common, key);
        shard.lock().find(hash, key).map(f)
    }

    /// The same for an `f` that may admit a request. Counting that under the lock saves an atomic write.
    #[inline]
    pub(super) fn admit<T>(
        &self,
        common: &Common,
        key: Option<Key>,
        f: impl FnOnce(&mut Known) -> Option<T>,
    ) -> Option<T> {
        let (hash, shard) = self.shard(common, key);
        let mut shard = shard.lock();
        let result = shard.find(hash, key).and_then(f)?;
        shard.admitted += 1;
        Some(result)
    }

    /// Runs `f` under a lock, on a blank entry if the key is new.
    pub(super) fn update<T>(
        &self,
        common: &Common,
        key: Option<Key>,
        now: Time,
        f: impl FnOnce(&mut Known) -> T,
    ) -> T {
        let (hash, shard) = self.shard(common, key);
        let mut shard = shard.lock();
        if let Some(known) = shard.find(hash, key) {
            return f(known);
        }
        let table = &mut shard.table;
        let before = table.len();
        make_room(table, self.max_keys.load(Relaxed).div_ceil(SHARDS), now);
        let known = Known {
            key,
            ..Known::default()
        };
        let entry = table.insert_unique(hash, (hash, known), |entry| entry.0);
        let result = f(&mut entry.into_mut().1);
        let growth = table.len() as f64 - before as f64;
        drop(shard);
        common.observer.add(Gauge::Keys, growth);
        result
    }

    pub(super) fn for_each(&self, mut f: impl FnMut(&mut Known)) {
        for shard in &self.shards {
            for (_, known) in &mut shard.lock().table {
                f(known);
            }
        }
    }
}

/// Forgets the keys that have refilled before the table grows. At `max`, it forgets an eighth.
fn make_room(table: &mut HashTable<(u64, Known)>, max: usize, now: Time) {
    if table.len() >= max {
        let mut worths: Vec<_> = table.iter().map(|entry| entry.1.worth(now)).collect();
        let mut excess = (table.len() - max + max / 8 + 1).min(table.len());
        let Some(last) = excess.checked_sub(1) else {
            return;
        };
        let highest = *worths.select_nth_unstable_by(last, f64::total_cmp).1;
        table.retain(|entry| {
            let goes = excess > 0 && entry.1.worth(now) <= highest;
            excess -= usize::from(goes);
            !goes
        });
    } else if table.len() == table.capacity() {
        table.retain(|entry| entry.1.worth(now) > 0.0);
        table.reserve(table.len() / 8 + 1, |entry| entry.0);
    }
}
