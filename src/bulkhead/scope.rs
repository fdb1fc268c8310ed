//! A bulkhead's methods, for one key, class or tenant.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::core::BulkheadCore;
use super::permit::Permit;
use crate::key::Key;
use crate::limit::admit::{acquire, try_acquire};
use crate::limit::class::Priority;
use crate::limit::decision::{Demand, Plan};
use crate::limit::guard::Guard;
use crate::rejection::Rejection;

/// A [`Bulkhead`](crate::Bulkhead) as one key, class or tenant uses it.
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
/// let acme = db.with_tenant(Key::new("acme")).with_tenant_weight(4);
/// let _query = acme.with_priority(Priority::Optional).try_acquire(1)?;
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct BulkheadScope<'a> {
    core: &'a Arc<BulkheadCore>,
    pub(super) demand: Demand,
}

impl<'a> BulkheadScope<'a> {
    #[inline]
    pub(super) fn new(core: &'a Arc<BulkheadCore>) -> Self {
        Self {
            core,
            demand: Demand::one(),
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
        self.core.common.observer.note_plans();
        self.demand.plan = Some(Plan::Slots(limit));
        self
    }

    /// Gives the work a class. A higher class is served before any waiter of a lower one.
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.demand.priority = priority;
        self
    }

    /// Says whose work it is. Tenants share the slots [fairly](crate::BulkheadLayer::tenant).
    pub fn with_tenant(mut self, tenant: Key) -> Self {
        self.demand.tenant = Some(tenant);
        self
    }

    /// Gives the tenant a [weight](crate::BulkheadLayer::tenant_weight).
    pub fn with_tenant_weight(mut self, weight: u32) -> Self {
        self.demand.weight = weight.max(1);
        self
    }

    /// [`try_acquire`](crate::Bulkhead::try_acquire) in this scope.
    #[inline]
    pub fn try_acquire(&self, cost: u64) -> Result<Permit, Rejection> {
        let demand = Demand {
            cost,
            ..self.demand
        };
        let guard = try_acquire(self.core, &demand)?;
        Ok(permit(self.core, &demand, guard))
    }

    /// [`acquire`](crate::Bulkhead::acquire) in this scope.
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Rejection>> + Send + Sync + use<> {
        let core = self.core.clone();
        let demand = Demand {
            cost,
            ..self.demand
        };
        async move {
            acquire(&core, demand, max_wait, |guard| {
                permit(&core, &demand, std::mem::take(guard))
            })
            .await
        }
    }

    /// The cost that this key has in flight, in all classes and tenants.
    pub fn in_flight(&self) -> u64 {
        let key = self.core.claim(&self.demand).key;
        self.core.with(|state| state.slots.held(key))
    }
}

/// A demand of cost 0 passes unasked, but its permit may still grow.
#[inline]
fn permit(core: &Arc<BulkheadCore>, demand: &Demand, guard: Guard) -> Permit {
    let cost = demand.cost;
    let guard = match cost {
        0 => core.lend_nothing(core.claim(demand)),
        _ => guard,
    };
    Permit { guard, cost }
}

impl fmt::Debug for BulkheadScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadScope")
            .field("bulkhead", self.core)
            .field("priority", &self.demand.priority)
            .finish_non_exhaustive()
    }
}
