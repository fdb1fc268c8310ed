//! What a replica knows about all the replicas that share one limit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use tokio::sync::watch;

use crate::time::{Nanos, StoreTime};

/// The backend's roll call keeps it up to date, and leaves it alone during an outage.
#[derive(Default)]
pub(crate) struct Fleet {
    /// 0 until the store has answered.
    size: AtomicU32,
    /// What this replica has last heard for any limit of the same store.
    last_size: Arc<AtomicU32>,
    /// The end of a pause for every key, or 0.
    paused_until: AtomicU64,
    /// The end of the last pause that the store is known to have.
    announced: watch::Sender<u64>,
}

impl Fleet {
    pub(super) fn new(last_size: Arc<AtomicU32>) -> Arc<Self> {
        Arc::new(Self {
            last_size,
            ..Self::default()
        })
    }

    pub(super) fn counted(&self) -> u32 {
        self.size.load(Relaxed)
    }

    /// A limit that is new in an outage is taken to have as many replicas as the others.
    pub(super) fn size(&self) -> u32 {
        match self.counted() {
            0 => self.last_size.load(Relaxed),
            size => size,
        }
    }

    pub(super) fn on_roll_call(&self, size: u32, paused_until: StoreTime) {
        self.size.store(size, Relaxed);
        self.last_size.store(size, Relaxed);
        self.pause(paused_until);
        self.announced.send_replace(paused_until.0);
    }

    /// Ends when the store has this pause, whose end it rounds.
    pub(super) async fn announced(&self, until: StoreTime) {
        let least = (until - Nanos::from_millis(1)).0;
        let mut announced = self.announced.subscribe();
        _ = announced.wait_for(|&end| end >= least).await;
    }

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
