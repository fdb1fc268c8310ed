//! The part of a rate limiter's state that one lock guards, and which part a key belongs to.

use crossbeam_utils::CachePadded;

use super::state::access::Access;
use super::state::refunds::RefundLog;
use super::state::table::Table;
use crate::key::Fingerprint;
use crate::limit::decision::Reply;
use crate::limit::grant::Kinds;
use crate::limit::queue::Wakeups;
use crate::sync::Mutex;
use crate::time::Time;

/// With many small tables, cores rarely meet and no table takes long to grow or to search. A table's
/// size is a power of two, and with this many they are three quarters full at a million keys.
pub(crate) const SHARDS: usize = 320;

/// Eviction compares only the keys of one shard, so each shard must have enough to choose from.
const KEYS_PER_SHARD: usize = 1000;

pub(super) type KeyShard = CachePadded<Mutex<Shard<Table>>>;

pub(super) struct Shard<T> {
    /// Threads race from the clock to the lock, so the time that never goes back is kept here.
    pub(super) now: Time,
    pub(super) admitted: u64,
    pub(super) state: T,
    pub(super) refunds: RefundLog,
}

impl<T> Shard<T> {
    pub(super) fn new(state: T) -> Self {
        Self {
            now: Time::EPOCH,
            admitted: 0,
            state,
            refunds: RefundLog::default(),
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, now: Time) -> Time {
        self.now = self.now.max(now).min(Time::END);
        self.now
    }

    #[inline]
    pub(super) fn access<'a>(
        &'a mut self,
        now: Time,
        key: Option<Fingerprint>,
        wakeups: &'a mut Wakeups,
    ) -> (&'a mut T, Access<'a>) {
        let access = Access {
            now: self.advance(now),
            key,
            wakeups,
            refunds: &mut self.refunds,
            admitted: &mut self.admitted,
        };
        (&mut self.state, access)
    }
}

impl Shard<Table> {
    #[inline]
    pub(super) fn take_from_mark(
        &mut self,
        now: Time,
        key: Fingerprint,
        cost: u64,
        wants_levels: bool,
        reply: &mut Reply,
    ) -> bool {
        let now = self.advance(now);
        let levels = wants_levels.then_some(&mut reply.levels);
        let Some(until_full) = self.state.take_from_mark(now, key, cost, levels) else {
            return false;
        };
        self.admitted += 1;
        reply.grant.tokens = Some(self.refunds.issue(now, Kinds::BUCKETS, cost, until_full));
        true
    }
}

pub(super) fn shards_for(max_keys: usize) -> usize {
    (max_keys / KEYS_PER_SHARD).clamp(1, SHARDS)
}

/// Uses the middle bits, because hashbrown uses the highest and the lowest.
#[inline]
pub(super) fn shard_of(key: Fingerprint, shards: usize) -> usize {
    ((u64::from((key.get() >> 24) as u32) * shards as u64) >> 32) as usize
}
