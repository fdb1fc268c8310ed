//! What every limiter has, and what holds for a request whichever limiter it asks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::sync::Notify;

use super::decision::{Demand, Plan, Terms, Unit};
use super::grant::Grant;
use super::labels::Kind;
use super::line::Lines;
use super::observe::Observer;
use super::queue::QueueLimit;
use super::stalls::{Handover, Stalls};
use super::switch::Switch;
use crate::key::{Fingerprint, Fingerprinter};
use crate::rejection::Reason;

pub(crate) const DEFAULT_MAX_KEYS: usize = 100_000;

pub(crate) struct Common {
    pub(crate) observer: Observer,
    pub(crate) fingerprints: Fingerprinter,
    pub(crate) draining: Switch,
    /// Tells a drain that slots have been freed.
    pub(crate) released: Notify,
    pub(crate) stalls: Arc<Stalls>,
    pub(crate) lines: Arc<Lines>,
    /// Code has given a layer a lock-out, so a limits file cannot turn lock-outs off.
    pub(crate) has_lock_out_in_code: AtomicBool,
    /// Limiters are numbered as they are made, so that all layers can ask them in one order.
    pub(crate) serial: usize,
    /// The queue of callers that use no layer, and its capacity.
    queue: Arc<QueueLimit>,
    max_queue: AtomicUsize,
}

impl Common {
    pub(crate) fn new(kind: Kind, limit: u64) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        Self {
            observer: Observer::new(kind, limit),
            fingerprints: Fingerprinter::new(),
            draining: Switch::default(),
            released: Notify::new(),
            stalls: Arc::default(),
            lines: Arc::default(),
            has_lock_out_in_code: AtomicBool::new(false),
            serial: MADE.fetch_add(1, Relaxed),
            queue: Arc::default(),
            max_queue: AtomicUsize::new(usize::MAX),
        }
    }

    pub(crate) fn set_max_queue(&self, max: usize) {
        self.max_queue.store(max, Relaxed);
    }

    /// The terms of a caller that uses no layer.
    #[inline]
    pub(super) fn direct_terms(&self, max_wait: Duration) -> Terms<'_> {
        let capacity = self.max_queue.load(Relaxed);
        let queue = (capacity < usize::MAX).then_some((&self.queue, capacity));
        Terms {
            max_wait,
            queue,
            ..Terms::now()
        }
    }

    /// Returns whether the limiter must be asked. If not, the demand passes uncounted.
    #[inline]
    pub(crate) fn screen(&self, demand: &Demand) -> Result<bool, Reason> {
        if demand.cost > 0 && self.draining.is_on() {
            return Err(Reason::Draining);
        }
        if demand.is_free() {
            return Ok(false);
        }
        // Where nobody is limited, it does not matter who is asking.
        if let Some(reason) = demand.unidentified
            && self.limit_for(demand) < u64::MAX
        {
            return Err(reason);
        }
        if demand.unit == Unit::UnknownBytes {
            return Err(Reason::LengthRequired);
        }
        Ok(true)
    }

    /// The most that the demand's key can have at once.
    pub(crate) fn limit_for(&self, demand: &Demand) -> u64 {
        match &demand.plan {
            Some(Plan::Quota(quota)) => quota.max_cost(),
            Some(Plan::Slots(limit)) => *limit,
            None => self.observer.limit(),
        }
    }

    /// Takes back slots that were granted while a drain began. That drain may have seen nothing in
    /// flight, and already ended.
    #[inline]
    pub(super) fn revokes(&self, grant: &Grant) -> bool {
        let is_too_late = !grant.slots.is_empty() && self.draining.is_on();
        if is_too_late {
            self.observer.withdrawn();
        }
        is_too_late
    }

    #[inline]
    pub(crate) fn make_room(
        &self,
        pool: Option<Fingerprint>,
        lacks_room: impl FnMut() -> bool,
    ) -> Option<Handover> {
        self.stalls.make_room(pool, &self.observer, lacks_room)
    }

    /// A bulkhead calls this after it has freed slots.
    pub(crate) fn on_release(&self) {
        if self.draining.is_on() {
            self.released.notify_waiters();
        }
    }
}
