//! Slots that have been granted.

use std::fmt;

use crate::limit::class::Outcome;
use crate::limit::guard::{Event, Guard};
use crate::time::Nanos;

/// Slots in a [`Bulkhead`](crate::Bulkhead) or a `RedisBulkhead`. Dropping it frees them.
///
/// ```
/// let db = tower_weir::Bulkhead::new(20);
///
/// let permit = db.try_acquire(4)?;
/// assert_eq!(db.in_flight(), 4);
/// drop(permit);
/// assert_eq!(db.in_flight(), 0);
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[must_use = "the slots are freed when it is dropped, so keep it with `let _permit =`"]
pub struct Permit {
    pub(crate) guard: Guard,
    pub(crate) cost: u64,
}

impl Permit {
    /// Tells an [adaptive](crate::Bulkhead::adaptive) bulkhead that the work has ended, and how.
    ///
    /// The slots stay held until the drop. Without this call a drop counts as a success, so make it
    /// on every path that fails. Only the first call counts, and a fixed bulkhead ignores it.
    pub fn report(&mut self, outcome: Outcome) {
        self.guard.notify(Event::Answered {
            outcome,
            queued: Nanos::ZERO,
        });
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("cost", &self.cost).finish()
    }
}
