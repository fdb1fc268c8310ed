//! A bulkhead's verbs, for one key, class or tenant.

use std::fmt;
use std::time::Duration;

use super::{Bulkhead, Permit};
use crate::limiter::{Decision, Demand, Terms};
use crate::value::{Key, Outcome, Priority, Rejection};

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
    pub(super) demand: Demand<'static>,
}

impl<'a> BulkheadScope<'a> {
    #[inline]
    pub(super) fn new(bulkhead: &'a Bulkhead) -> Self {
        Self { bulkhead, demand: Demand::ONE }
    }

    /// Asks in a class. A higher class is served before any waiter of a lower one.
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.demand.priority = priority;
        self
    }

    /// Asks for a tenant. Tenants share the slots, and within a class a free slot goes to the
    /// waiting tenant that holds the fewest.
    pub fn with_tenant(mut self, tenant: Key) -> Self {
        self.demand.tenant = Some(tenant);
        self
    }

    /// [`Bulkhead::try_acquire`] in this scope.
    #[inline]
    pub fn try_acquire(&self, weight: u64) -> Result<Permit, Rejection> {
        let demand = Demand { cost: weight, ..self.demand };
        if demand.is_free() {
            return Ok(Permit::plain(&self.bulkhead.gate, 0));
        }
        let result = match self.bulkhead.ask(&demand, &Terms::NOW) {
            Decision::Admit(permit) => Ok(permit),
            Decision::Refuse(rejection) => Err(rejection),
            Decision::Wait(_) => unreachable!("nothing waits for no time"),
        };
        hand_over(self.bulkhead, result)
    }

    /// [`Bulkhead::acquire`] in this scope.
    pub fn acquire(
        &self,
        weight: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Rejection>> + Send + Sync + use<> {
        let (bulkhead, demand) = (self.bulkhead.clone(), Demand { cost: weight, ..self.demand });
        async move {
            if demand.is_free() {
                return Ok(Permit::plain(&bulkhead.gate, 0));
            }
            let result = match bulkhead.ask(&demand, &Terms::within(max_wait)) {
                Decision::Admit(permit) => Ok(permit),
                Decision::Refuse(rejection) => Err(rejection),
                Decision::Wait(waiter) => waiter.wait().await,
            };
            hand_over(&bulkhead, result)
        }
    }

    /// The weight that this key has in flight, in all classes and tenants.
    pub fn in_flight(&self) -> u64 {
        let key = self.bulkhead.claim(&self.demand).key;
        self.bulkhead.gate.with(|state| state.slots.held(key))
    }
}

#[inline]
fn hand_over(bulkhead: &Bulkhead, result: Result<Permit, Rejection>) -> Result<Permit, Rejection> {
    let permit = bulkhead.observer().decided(result)?;
    permit.start(Outcome::Success);
    Ok(permit)
}

impl fmt::Debug for BulkheadScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkheadScope")
            .field("bulkhead", self.bulkhead)
            .field("priority", &self.demand.priority)
            .finish_non_exhaustive()
    }
}
