//! The states of many keys, in bounded memory and with no clean-up task.
//!
//! A key that is absent has its whole quota. So keys that have refilled are dropped before the table
//! grows. When the table is at its cap, the keys that have used the least are forgotten first,
//! because forgetting them gives away the least.

use hashbrown::HashTable;

use super::access::Access;
use super::key::KeyState;
use super::meters::Meters;
use super::stored::{HIGHEST_UNLOCKED, Mark, OnDisk, Stored};
use super::traces::Traces;
use crate::key::Fingerprint;
use crate::limit::usage::Levels;
use crate::quota::value::Quota;
use crate::time::{Nanos, Time};

/// One pass over the table frees one key in this many, so that a flood pays for few passes.
const BATCH: usize = 16;

pub(crate) struct Table {
    pub(crate) entries: HashTable<StoredKey>,
    pub(crate) quota: Quota,
    /// A pause of all keys. Each key is told when it is next used.
    pub(crate) paused_until: Time,
    /// Keys that have left since the last save, and of which a state file has a copy that may still count.
    pub(crate) removed: Vec<Fingerprint>,
    newest: Option<Fingerprint>,
    /// After a pass that could free only one key: that key's rank, and how many more times the
    /// newest key may be evicted without a pass, if it ranks no higher.
    lone_victim: (f64, u8),
    /// It is set by a pass that found too few keys without waiters.
    evictions_to_skip: usize,
    /// `None` unless keys can be locked out.
    traces: Option<Traces>,
}

pub(crate) struct StoredKey {
    pub(crate) id: Fingerprint,
    pub(crate) stored: Stored,
}

impl Table {
    pub(crate) fn new(quota: Quota) -> Self {
        Self {
            entries: HashTable::new(),
            quota,
            paused_until: Time::EPOCH,
            removed: Vec::new(),
            newest: None,
            lone_victim: (0.0, 0),
            evictions_to_skip: 0,
            traces: None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn get(&self, id: Fingerprint) -> Option<&Stored> {
        let entry = self.entries.find(id.get(), |entry| entry.id == id)?;
        Some(&entry.stored)
    }

    /// Takes tokens if the key is stored as a mark and has them, which needs no [`KeyState`].
    #[inline]
    pub(crate) fn take_from_mark(
        &mut self,
        now: Time,
        id: Fingerprint,
        cost: u64,
        levels: Option<&mut Levels>,
    ) -> Option<[Nanos; Quota::MAX_PARTS]> {
        let entry = self.entries.find_mut(id.get(), |entry| entry.id == id)?;
        let Stored::Mark(mark, on_disk) = &mut entry.stored else {
            return None;
        };
        let mut bucket = mark.bucket(&self.quota);
        if self.paused_until > now || !bucket.fits(now, cost) {
            return None;
        }
        let until_full = bucket.take_alone(now, cost);
        *mark = Mark::new(bucket.mark)?;
        on_disk.outdate();
        if let Some(levels) = levels {
            levels.push(bucket.level(now, cost));
        }
        Some(until_full)
    }

    /// Runs `f` on a key's state, which is up to date, and on the default quota.
    ///
    /// A new key starts full on `plan`, and is stored only if `f` used something. `excess` then says
    /// how many keys must be evicted for it.
    pub(crate) fn with<T>(
        &mut self,
        access: &mut Access<'_>,
        id: Fingerprint,
        plan: Option<&Quota>,
        excess: impl FnOnce() -> usize,
        f: impl FnOnce(&mut KeyState, &mut Access<'_>, &Quota) -> T,
    ) -> T {
        let now = access.now;
        let quota = &self.quota;
        let paused_until = self.paused_until;
        let run = |state: &mut KeyState| {
            state.serve(access);
            state.pause(access, paused_until);
            f(state, access, quota)
        };
        if let Some(entry) = self.entries.find_mut(id.get(), |entry| entry.id == id) {
            return entry.stored.update(quota, now, run);
        }
        let mut state = KeyState::new(Meters::full(plan.unwrap_or(quota)), plan.is_some());
        if let Some(trace) = self.traces.as_mut().and_then(|traces| traces.take(now, id)) {
            state.inherit(now, &trace);
        }
        let result = run(&mut state);
        if !state.is_idle(now) {
            self.make_room(now, excess());
            self.newest = Some(id);
            let stored = Stored::new(state, now, OnDisk::Missing);
            self.insert(now, StoredKey { id, stored });
        }
        result
    }

    pub(crate) fn insert(&mut self, now: Time, entry: StoredKey) {
        let hash = |entry: &StoredKey| entry.id.get();
        let before = self.len();
        if before == self.entries.capacity() {
            self.drop_full(now);
            let spare = self.len() / BATCH + 8;
            if self.len() * 3 < before {
                self.entries.reserve(spare, hash);
            } else {
                // Left to itself, hashbrown doubles a table that is merely clogged by removals.
                let fresh = HashTable::with_capacity(self.len() + spare);
                for entry in std::mem::replace(&mut self.entries, fresh) {
                    self.entries.insert_unique(hash(&entry), entry, hash);
                }
            }
        }
        self.entries.insert_unique(hash(&entry), entry, hash);
    }

    pub(crate) fn drop_full(&mut self, now: Time) {
        self.entries.retain(|entry| {
            let is_idle = entry.stored.is_idle(&self.quota, now);
            if is_idle && *entry.stored.on_disk() == OnDisk::Stale {
                self.removed.push(entry.id);
            }
            !is_idle
        });
    }

    fn make_room(&mut self, now: Time, needed: usize) {
        if needed > 0 && self.evictions_to_skip > 0 {
            self.evictions_to_skip -= 1;
        } else if needed != 1 || !self.evict_newest(now) {
            self.evict(now, needed);
        }
    }

    /// Forgets the `needed` keys of the lowest rank, and more of a similar rank while it is at it.
    pub(crate) fn evict(&mut self, now: Time, needed: usize) {
        if needed == 0 {
            return;
        }
        let ranked = self
            .entries
            .iter()
            .map(|entry| (entry.stored.rank(&self.quota, now), entry.id));
        let mut victims: Vec<_> = ranked.filter(|(rank, _)| rank.is_finite()).collect();
        let with_waiters = self.len() - victims.len();
        self.evictions_to_skip = if victims.len() < needed {
            with_waiters / 8
        } else {
            0
        };

        let batch = needed.max(self.len() / BATCH);
        if batch < victims.len() {
            victims.select_nth_unstable_by(batch, |a, b| a.0.total_cmp(&b.0));
            victims.truncate(batch);
        }
        victims.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let Some(&(least, _)) = victims.first() else {
            return;
        };
        // The rest of the batch only saves time, so it never includes a much emptier or locked key.
        // Where evicted keys leave traces, nothing is given away.
        let similar = match self.traces {
            Some(_) => f64::INFINITY,
            None => least.midpoint(least.max(1.0)).min(HIGHEST_UNLOCKED),
        };
        let like_the_first = victims.partition_point(|(rank, _)| *rank <= similar);
        let is_lone = like_the_first <= 1 && batch > 1;
        self.lone_victim = (least, if is_lone { 64 } else { 0 });
        for &(_, id) in victims.iter().take(needed.max(like_the_first)) {
            self.remove(now, id);
        }
    }

    fn remove(&mut self, now: Time, id: Fingerprint) {
        let Ok(entry) = self.entries.find_entry(id.get(), |entry| entry.id == id) else {
            return;
        };
        let mut stored = entry.remove().0.stored;
        if *stored.on_disk() != OnDisk::Missing {
            self.removed.push(id);
        }
        if let Some(traces) = &mut self.traces {
            let trace = stored.update(&self.quota, now, |state| state.trace(now));
            traces.write(now, id, &trace, self.entries.len());
        }
    }

    /// In a table of spent keys, each key of a flood only replaces the one before it. That needs no
    /// pass over the table.
    fn evict_newest(&mut self, now: Time) -> bool {
        let (Some(id), (rank, times @ 1..)) = (self.newest, self.lone_victim) else {
            return false;
        };
        self.lone_victim.1 = times - 1;
        // The margin allows for what the last victim had refilled before the pass.
        let highest = (rank * 1.1).min(HIGHEST_UNLOCKED);
        let is_victim = self
            .get(id)
            .is_some_and(|stored| stored.rank(&self.quota, now) <= highest);
        if is_victim {
            self.remove(now, id);
        }
        is_victim
    }

    /// Moves every key that is not on a plan to a new default quota.
    pub(crate) fn set_quota(&mut self, access: &mut Access<'_>, quota: Quota) {
        // Whether a refilled key happens to be stored must make no difference to its new balance.
        self.drop_full(access.now);
        for entry in &mut self.entries {
            access.key = Some(entry.id);
            entry.stored.update(&self.quota, access.now, |state| {
                state.follow_default(access, &quota);
            });
        }
        access.refunds.record_new_quota(None, access.now);
        self.quota = quota;
    }

    /// Moves each key that is on a plan to the one that `successor` names for it, if it names one. The
    /// inner `None` stands for the default quota.
    #[cfg(feature = "config")]
    pub(crate) fn move_plans(
        &mut self,
        access: &mut Access<'_>,
        successor: impl Fn(Fingerprint, &Quota) -> Option<Option<Quota>>,
    ) {
        for entry in &mut self.entries {
            if let Some(state) = entry.stored.whole()
                && state.meters.on_plan
                && let Some(plan) = successor(entry.id, &state.meters.quota())
            {
                access.key = Some(entry.id);
                state.serve(access);
                state.follow(access, plan.as_ref(), &self.quota);
            }
        }
    }

    pub(crate) fn set_lock_outs(&mut self, on: bool) {
        self.traces = on.then(Traces::default);
        if on {
            return;
        }
        for entry in &mut self.entries {
            if let Some(state) = entry.stored.whole() {
                state.unlock();
            }
        }
    }

    /// Pauses every key, known or not.
    pub(crate) fn pause(&mut self, access: &mut Access<'_>, until: Time) {
        self.paused_until = self.paused_until.max(until);
        for entry in &mut self.entries {
            if let Some(state) = entry.stored.whole() {
                access.key = Some(entry.id);
                state.serve(access);
                state.pause(access, until);
            }
        }
    }
}
