//! A request's slots in one bulkhead, when its handler or its body can change their number.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::guard::{Event, Guard, Issuer, Resize, Ticket};
use super::labels::Enforcement;
use super::stalls::{Holder, Lister, Listings, Reclaimed};
use super::switch::Switch;
use crate::rejection::Rejection;

/// The slots are freed when the last owner lets go.
pub(crate) struct SharedSlots {
    guard: Guard,
    pub(crate) counts_bytes: bool,
    shadow: Arc<Switch>,
    /// Shadow mode has let it pass once, which is counted once.
    is_waived: AtomicBool,
    /// When its body began, if it was charged for more than has arrived.
    declared: OnceLock<(Instant, Listings)>,
}

impl SharedSlots {
    /// Moves the slots out of `guard`, which becomes one of their owners.
    pub(crate) fn new(guard: &mut Guard, counts_bytes: bool, shadow: Arc<Switch>) -> Arc<Self> {
        guard.record();
        guard.wrap(|guard| Self {
            guard,
            counts_bytes,
            shadow,
            is_waived: AtomicBool::new(false),
            declared: OnceLock::new(),
        })
    }

    /// Returns the cost before the change, unless shadow mode has waived a refusal.
    pub(crate) fn resize(&self, change: Resize) -> Result<Option<u64>, Rejection> {
        if !self.shadow.is_on() {
            return self.guard.resize(change, Enforcement::Refused).map(Some);
        }
        if self.is_waived.load(Relaxed) {
            return Ok(None);
        }
        let before = self.guard.resize(change, Enforcement::Shadowed).ok();
        self.is_waived.store(before.is_none(), Relaxed);
        Ok(before)
    }

    /// Lets others have what has not arrived, once the upload is older than the stall timeout.
    pub(crate) fn watch_declared(self: &Arc<Self>) {
        self.declared.get_or_init(|| {
            let mut lister = Lister::new(self);
            let began = Instant::now();
            self.guard.list(&mut lister);
            (began, lister.listings)
        });
    }
}

impl Issuer for SharedSlots {
    fn on_event(&self, _: Ticket, event: Event<'_>) {
        self.guard.notify(event);
    }

    fn release(&self, _: Ticket) {}

    fn list(&self, _: Ticket, _: Duration, lister: &mut Lister) {
        self.guard.list(lister);
    }
}

impl Holder for SharedSlots {
    fn stalls_at(&self, timeout: Duration) -> Option<Instant> {
        let began = self.declared.get().map(|&(began, _)| began);
        Some(began.unwrap_or_else(Instant::now) + timeout)
    }

    fn reclaim(&self) -> Option<Reclaimed> {
        self.resize(Resize::ToUsed).ok().map(|_| Reclaimed::Part)
    }
}
