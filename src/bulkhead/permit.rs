//! Slots that have been granted.

use std::fmt;

use crate::limit::class::Outcome;
use crate::limit::guard::{Event, Guard, Resize};
use crate::limit::labels::Enforcement;
use crate::rejection::{Reason, Rejection};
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
    /// Changes how many slots this holds, for work that finds out its size as it goes.
    ///
    /// Growing goes ahead of any waiter and never waits, because permits that each waited for more
    /// would block one another for good. Shrinking always succeeds.
    ///
    /// ```
    /// let memory = tower_weir::Bulkhead::new(100);
    /// let mut permit = memory.try_acquire(10)?;
    ///
    /// permit.try_resize(80)?;
    /// assert!(permit.try_resize(101).is_err());
    /// assert_eq!(memory.in_flight(), 80);
    /// # Ok::<(), tower_weir::Rejection>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Refuses if the slots are not free, and then keeps those that it has. A permit from Redis keeps its
    /// first cost until it is dropped, so it refuses to grow past that.
    pub fn try_resize(&mut self, cost: u64) -> Result<(), Rejection> {
        // Only a free permit from Redis has no issuer.
        if self.guard.is_empty() && cost > 0 {
            return Err(Rejection::of(Reason::TooCostly));
        }
        self.guard.record();
        self.guard.resize(Resize::To(cost), Enforcement::Refused)?;
        self.cost = cost;
        Ok(())
    }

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
