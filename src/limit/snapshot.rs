//! A limiter's counts.

/// A limiter's state and counts at one moment, over all its keys.
///
/// The counts run from when the limiter was made. A Redis limiter reports this process's part.
///
/// ```
/// let db = tower_weir::Bulkhead::new(1);
/// let _permit = db.try_acquire(1)?;
/// assert!(db.try_acquire(1).is_err());
///
/// let now = db.snapshot();
/// assert_eq!((now.admitted(), now.refused(), now.in_flight()), (1, 1, 1));
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub(crate) admitted: u64,
    pub(crate) refused: u64,
    pub(crate) would_refuse: u64,
    pub(crate) reclaimed: u64,
    pub(crate) store_failures: u64,
    pub(crate) limit: u64,
    pub(crate) in_flight: u64,
    pub(crate) queued: usize,
    pub(crate) keys: usize,
}

impl Snapshot {
    /// How many requests were admitted. Readiness counts only until it is given back unused. Requests
    /// of cost 0 do not count, nor do those that a [joined](crate::LimitLayer::and) limit refused.
    pub fn admitted(&self) -> u64 {
        self.admitted
    }

    /// How many requests were refused.
    pub fn refused(&self) -> u64 {
        self.refused
    }

    /// How many requests passed only because their layer was in shadow mode.
    pub fn would_refuse(&self) -> u64 {
        self.would_refuse
    }

    /// How many [stalled](crate::BulkheadLayer::stall_timeout) requests lost their slots to others.
    pub fn reclaimed(&self) -> u64 {
        self.reclaimed
    }

    /// How many decisions were made without Redis, because it did not answer.
    pub fn store_failures(&self) -> u64 {
        self.store_failures
    }

    /// A bulkhead's limit, or the largest cost that a rate limit's default quota admits. It says nothing
    /// about requests that bring a plan.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The cost that a bulkhead has in flight.
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// How many requests are waiting.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// How many keys are held in memory.
    pub fn keys(&self) -> usize {
        self.keys
    }
}
