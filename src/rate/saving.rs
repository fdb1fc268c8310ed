//! What a state file needs of a rate limiter.
//!
//! A request only marks its key as stale. The file's thread collects the marked keys, and then copies each
//! under a lock of its own. A key that changes in between is marked again, so no change is missed.

use std::sync::atomic::Ordering::Relaxed;

use super::shards::{Lookup, RateCore};
use super::state::key::KeyState;
use super::state::record::Page;
use super::state::stored::{OnDisk, Stored};
use super::state::table::StoredKey;
use crate::key::Fingerprint;
use crate::limit::labels::Gauge;
use crate::limit::queue::Wakeups;
use crate::quota::value::Quota;
use crate::time::Time;

impl RateCore {
    /// The keys of which the file's copy is out of date. From now on they count as saved.
    pub(crate) fn take_changes(&self) -> Vec<Fingerprint> {
        let mut changes = Vec::new();
        for mut shard in self.each_shard() {
            let table = &mut shard.state;
            let mut changed = std::mem::take(&mut table.removed);
            for StoredKey { id, stored } in &mut table.entries {
                if *stored.on_disk() != OnDisk::Current {
                    *stored.on_disk() = OnDisk::Current;
                    changed.push(*id);
                }
            }
            // Growing the long list takes too long to do it under the lock.
            drop(shard);
            changes.append(&mut changed);
        }
        changes
    }

    /// Drops the keys of one shard that have refilled, and returns how many are left. With `outdate`, all of
    /// those count as changed.
    pub(crate) fn tidy(&self, index: usize, now: Time, outdate: bool) -> usize {
        let Some(mut shard) = self.shards.get().map(|shards| shards[index].lock()) else {
            return 0;
        };
        let now = shard.advance(now);
        let table = &mut shard.state;
        let before = table.len();
        table.drop_full(now);
        if outdate {
            for entry in &mut table.entries {
                entry.stored.on_disk().outdate();
            }
        }
        let left = table.len();
        let growth = self.recount(before, left);
        drop(shard);
        self.common.observer.add(Gauge::Keys, growth);
        left
    }

    pub(crate) fn copy_to(&self, page: &mut Page, now: Time, key: Option<Fingerprint>) {
        let Some(id) = key else {
            return self.with(Lookup::of(None), |state, _| {
                page.add(now, None, Some(state))
            });
        };
        let table = &self.lock_shard(id).state;
        match table.get(id) {
            Some(Stored::Mark(mark, _)) => page.add(now, key, Some(&mark.state(&table.quota))),
            Some(Stored::Whole(state, _)) => page.add(now, key, Some(state)),
            None => page.add(now, key, None),
        }
    }

    /// Gives a key of a new limiter its saved state, and moves it to `plan` or today's quota as a reload would.
    pub(crate) fn restore(
        &self,
        now: Time,
        key: Option<Fingerprint>,
        mut saved: KeyState,
        plan: Option<&Quota>,
    ) {
        if saved.is_idle(now) {
            return;
        }
        if saved.can_be_locked_out() {
            self.switch_lock_outs(true);
        }
        let quota = self.quota();
        let Some(id) = key else {
            return self.with(Lookup::of(None), |state, access| {
                *state = saved;
                state.set_quota(access, &quota);
            });
        };
        let mut shard = self.lock_shard(id);
        let mut wakeups = Wakeups::new();
        let (table, mut access) = shard.access(now, key, &mut wakeups);
        if let Some(plan) = plan {
            self.clock.prepare_for(plan);
            saved.follow(&mut access, Some(plan), &quota);
        } else if !saved.meters.follows(&quota) {
            saved.follow_default(&mut access, &quota);
        }
        let before = table.len();
        let stored = Stored::new(saved, now, OnDisk::Stale);
        table.insert(now, StoredKey { id, stored });
        let growth = self.recount(before, table.len());
        drop(shard);
        self.common.observer.add(Gauge::Keys, growth);
    }

    pub(crate) fn now(&self) -> Time {
        self.clock.now()
    }

    pub(crate) fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    /// It grows whenever keys move between shards. Whoever has seen them moved sees that too, because it
    /// changes only while every shard is locked.
    pub(crate) fn reshards(&self) -> usize {
        self.reshards.load(Relaxed)
    }

    /// When the pause of all keys ends.
    pub(crate) fn paused_until(&self) -> Time {
        let first = self.each_shard().next();
        first.map_or(Time::EPOCH, |shard| shard.state.paused_until)
    }
}
