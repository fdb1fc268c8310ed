//! The changes that reach every key of a rate limiter, one shard at a time.

#[cfg(feature = "config")]
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::shard::{shard_of, shards_for};
use super::shards::{Lookup, RateCore, wake};
use super::state::refunds::RefundLog;
use crate::limit::labels::Gauge;
use crate::limit::queue::Wakeups;
use crate::quota::value::Quota;
use crate::time::Time;
#[cfg(feature = "config")]
use {super::shards::OnOtherPlan, crate::key::Key, crate::limit::decision::Demand};

impl RateCore {
    pub(crate) fn set_quota(&self, quota: Quota) {
        self.clock.prepare_for(&quota);
        let mut wakeups = Wakeups::new();
        let mut growth = 0.0;
        let mut current = self.quota.lock();
        if std::mem::replace(&mut *current, quota) == quota {
            return;
        }
        let now = || self.clock.now();
        self.with_keyless(now(), &mut wakeups, |state, access| {
            state.set_quota(access, &quota)
        });
        for mut shard in self.each_shard() {
            let (table, mut access) = shard.access(now(), None, &mut wakeups);
            let before = table.len();
            table.set_quota(&mut access, quota);
            growth += self.recount(before, table.len());
        }
        drop(current);
        wake(wakeups);
        self.common.observer.add(Gauge::Keys, growth);
        self.common.observer.configured(quota.max_cost(), quota);
    }

    pub(super) fn switch_lock_outs(&self, on: bool) {
        if self.has_lock_outs.swap(on, Relaxed) == on {
            return;
        }
        for shard in self.make_shards() {
            shard.lock().state.set_lock_outs(on);
        }
        if !on {
            self.with(Lookup::of(None), |state, _| state.unlock());
        }
    }

    pub(crate) fn pause_all(&self, length: Duration) {
        let now = self.clock.now();
        let mut wakeups = Wakeups::new();
        let until = now.after(length);
        self.with_keyless(now, &mut wakeups, |state, access| {
            state.pause(access, until)
        });
        for shard in self.make_shards() {
            let mut shard = shard.lock();
            let (table, mut access) = shard.access(now, None, &mut wakeups);
            table.pause(&mut access, until);
        }
        wake(wakeups);
    }

    /// Spreads the keys over the shards that `max` calls for, and returns the change for the gauge.
    pub(super) fn reshard(&self, max: usize) -> f64 {
        let _changing = self.quota.lock();
        if self.max_keys.swap(max, Relaxed) == max {
            return 0.0;
        }
        let mut shards: Vec<_> = self.each_shard().collect();
        let in_use = shards_for(max);
        self.has_reached_max_keys.store(false, Relaxed);
        self.shards_in_use.store(in_use, Relaxed);
        self.reshards.fetch_add(1, Relaxed);
        let now = shards
            .iter()
            .map(|shard| shard.now)
            .fold(self.clock.now(), Time::max);
        // A receipt may now be redeemed in another shard than the one that issued it.
        let log = RefundLog::after(shards.iter().map(|shard| &shard.refunds));
        let tables: Vec<_> = shards
            .iter_mut()
            .map(|shard| std::mem::take(&mut shard.state.entries))
            .collect();
        for entry in tables.into_iter().flatten() {
            shards[shard_of(entry.id, in_use)].state.insert(now, entry);
        }
        let is_over = shards.iter().map(|shard| shard.state.len()).sum::<usize>() > max;
        let mut held = 0;
        for shard in &mut shards {
            shard.advance(now);
            shard.refunds = log.clone();
            if is_over {
                let excess = shard.state.len().saturating_sub(max / in_use);
                shard.state.evict(now, excess);
            }
            held += shard.state.len();
        }
        self.recount(self.keys.load(Relaxed), held)
    }
}

#[cfg(feature = "config")]
impl RateCore {
    /// Moves a key to `plan` or to the default quota, as its next request would.
    pub(crate) fn move_key(&self, key: Key, plan: Option<&Quota>) {
        let demand = Demand::for_rate(0, Some(key), plan);
        self.with(self.lookup(&demand, OnOtherPlan::Switch), |_, _| {});
    }

    /// Does the same for every key that is on one of these plans, but for those in `except`.
    pub(crate) fn move_plans(&self, moves: &HashMap<Quota, Option<Quota>>, except: &[Key]) {
        let fingerprints = except.iter().map(|&key| self.common.fingerprints.of(key));
        let except: HashSet<_> = fingerprints.collect();
        let mut wakeups = Wakeups::new();
        for mut shard in self.each_shard() {
            let (table, mut access) = shard.access(self.clock.now(), None, &mut wakeups);
            table.move_plans(&mut access, |key, plan| {
                moves.get(plan).copied().filter(|_| !except.contains(&key))
            });
        }
        wake(wakeups);
    }
}
