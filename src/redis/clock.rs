//! The clock of Redis, as far as this process knows it.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::Clock;
use crate::time::StoreTime;

pub(crate) struct StoreClock {
    local: Clock,
    /// How far the server's clock is ahead of `local`, in nanoseconds.
    offset: AtomicI64,
}

impl StoreClock {
    pub(super) fn new() -> Self {
        Self {
            local: Clock::tokio(),
            offset: 0.into(),
        }
    }

    pub(super) fn now(&self) -> StoreTime {
        let local = self.local.now();
        StoreTime(local.0.saturating_add_signed(self.offset.load(Relaxed)))
    }

    pub(super) fn set(&self, now: StoreTime) {
        let offset = now.0 as i64 - self.local.now().0 as i64;
        self.offset.store(offset, Relaxed);
    }
}
