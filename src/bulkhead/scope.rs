//! A bulkhead's methods, for one key, class or tenant.

use std::fmt;
use std::time::Duration;

use super::limiter::Bulkhead;
use super::permit::Permit;
use crate::key::Key;
use crate::limit::class::Priority;
use crate::limit::decision::{Demand, Miss};
use crate::limit::grant::Started;
use crate::limit::guard::InFlightGuard;
use crate::limit::interface::Limit;
use crate::rejection::Rejection;

/// A [`Bulkhead`] as one key, class or tenant uses it.
///
/// ```
/// use tower_weir::{Bulkhead, Key, Priority};
///
/// let exports = Bulkhead::new(2);
/// let user = exports.for_key(Key::new("user-42"));
/// let _both = user.try_acquire(2)?;
/// assert_eq!(user.in_flight(), 2);
/// assert_eq!(user.try_acquire(1).unwrap_err().status(), 429);
///
/// let db = Bulkhead::new(20);
/// let _query = db.with_tenant(Key::new("acme")).with_priority(Priority::Optional).try_acquire(1)?;
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct BulkheadScope<'a> {
    bulkhead: &'a Bulkhead,
    pub(super) demand: Demand,
}

impl<'a> BulkheadScope<'a> {
    #[inline]
    pub(super) fn new(bulkhead: &'a Bulkhead) -> Self {
        Self {
            bulkhead,
            demand: Demand::ONE,
        }
    }

    /// Uses `limit` in place of the bulkhead's own, so that each customer can have their own cap.
    ///
    /// ```
    /// use tower_weir::{Bulkhead, Key};
    ///
    /// let streams = Bulkhead::new(1);
    /// let _five = streams.for_key(Key::new("acme")).with_plan(5).try_acquire(5)?;
    /// # Ok::<(), tower_weir::Rejection>(())
    /// ```
    pub fn with_plan(mut self, limit: u64) -> Self {
        self.demand.limit = Some(limit);
        self
    }

    /// Gives the work a class. A higher class is served before any waiter of a lower one.
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.demand.priority = priority;
        self
    }

    /// Says whose work it is. Tenants share the slots, and within a class a free slot goes to the
    /// waiting tenant that holds the fewest.
    pub fn with_tenant(mut self, tenant: Key) -> Self {
        self.demand.tenant = Some(tenant);
        self
    }

    /// [`Bulkhead::try_acquire`] in this scope.
    #[inline]
    pub fn try_acquire(&self, weight: u64) -> Result<Permit, Rejection> {
        let demand = Demand {
            cost: weight,
            ..self.demand
        };
        if demand.is_plain() && demand.key.is_none() {
            match self.bulkhead.try_take(weight).map_err(Miss::rejection) {
                Ok(permit) => return Ok(permit),
                Err(Some(rejection)) => {
                    return Err(self.bulkhead.common().observer.refused(rejection));
                }
                Err(None) => {}
            }
        }
        self.bulkhead
            .try_acquire_directly(&demand)
            .map(|started| permit(self.bulkhead, started))
    }

    /// [`Bulkhead::acquire`] in this scope.
    pub fn acquire(
        &self,
        weight: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Rejection>> + Send + Sync + use<> {
        let (bulkhead, demand) = (
            self.bulkhead.clone(),
            Demand {
                cost: weight,
                ..self.demand
            },
        );
        async move {
            Ok(permit(
                &bulkhead,
                bulkhead.acquire_directly(&demand, max_wait).await?,
            ))
        }
    }

    /// The weight that this key has in flight, in all classes and tenants.
    pub fn in_flight(&self) -> u64 {
        let key = self.bulkhead.claim(&self.demand).key;
        self.bulkhead.core.with(|state| state.slots.held(key))
    }
}

/// Work of weight 0 gets a permit for no slots.
fn permit(bulkhead: &Bulkhead, started: Started) -> Permit {
    match started.guard {
        InFlightGuard::Permit(permit) => permit,
        InFlightGuard::Other(_) => Permit::plain(&bulkhead.core, 0),
    }
}

impl fmt::Debug for BulkheadScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadScope")
            .field("bulkhead", self.bulkhead)
            .field("priority", &self.demand.priority)
            .finish_non_exhaustive()
    }
}
