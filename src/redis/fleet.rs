//! What a replica knows about all the replicas that share one limit.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::time::StoreTime;

/// The backend's roll call keeps it up to date, and leaves it alone during an outage.
#[derive(Default)]
pub(crate) struct Fleet {
    /// 0 until the store has answered.
    pub(super) size: AtomicU32,
    /// The end of a pause for every key, or 0.
    paused_until: AtomicU64,
}

impl Fleet {
    pub(super) fn pause(&self, until: StoreTime) {
        self.paused_until.fetch_max(until.0, Relaxed);
    }

    pub(super) fn paused_until(&self) -> StoreTime {
        StoreTime(self.paused_until.load(Relaxed))
    }

    /// It forgets a pause that has ended, so that later calls need not read the clock.
    #[inline]
    pub(super) fn paused_for(&self, now: impl FnOnce() -> StoreTime) -> Duration {
        let until = self.paused_until.load(Relaxed);
        if until == 0 {
            return Duration::ZERO;
        }
        let left = Duration::from_nanos(until.saturating_sub(now().0));
        if left.is_zero() {
            _ = self
                .paused_until
                .compare_exchange(until, 0, Relaxed, Relaxed);
        }
        left
    }
}
