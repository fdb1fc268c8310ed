//! How much a request matters, and how it ended.

/// How much a request matters when a [`Bulkhead`](crate::Bulkhead) is full.
///
/// Higher classes are served first, and take the place of lower ones in a full queue.
///
/// ```
/// use tower_weir::{BulkheadLayer, Priority};
///
/// let layer = BulkheadLayer::new(100).priority(|req| match req.uri.path() {
///     "/checkout" => Priority::Essential,
///     "/sitemap.xml" => Priority::Optional,
///     _ => Priority::Normal,
/// });
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Work that can be dropped: crawlers, prefetches, reports.
    Optional,
    /// Everything that was given no other class.
    #[default]
    Normal,
    /// Work that must get through. Only this class may use
    /// [reserved](crate::Bulkhead::reserved) slots.
    Essential,
}

/// What finished work tells an [adaptive](crate::Bulkhead::adaptive) bulkhead.
///
/// ```
/// use tower_weir::{Bulkhead, Outcome};
///
/// let db = Bulkhead::adaptive(4..=64);
/// let mut permit = db.try_acquire(1)?;
/// permit.report(Outcome::Overload); // the database said "too many connections"
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The work was done, so its duration says how busy the service is.
    Success,
    /// The work was not done, for a reason other than load. It never raises the limit.
    Failure,
    /// The service said that it has too much to do. This lowers the limit.
    Overload,
}
