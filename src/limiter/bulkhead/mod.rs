//! How much work may run at once.

mod gate;
mod permit;
mod scope;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use gate::Gate;
pub use permit::Permit;
use permit::Waiter;
pub use scope::BulkheadScope;

use super::observe::Observer;
use super::{Decision, Demand, Intent, Snapshot, Terms};
use crate::engine::Miss;
use crate::engine::adaptive::Controller;
use crate::engine::slots::{Cap, Claim};
use crate::value::{Key, Priority, Reason, Rejection};

/// A cap on the weight of work in flight, and the same cap for each key. Clones share them.
///
/// Waiters are served in order, so a heavy one is not starved by lighter ones behind it.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::Bulkhead;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_weir::Rejection> {
/// let db = Bulkhead::new(20);
///
/// let lookup = db.try_acquire(1)?;
/// let report = db.acquire(4, Duration::from_millis(100)).await?;
/// assert_eq!((db.in_flight(), db.queued()), (5, 0));
///
/// db.set_limit(2); // both keep running
/// assert_eq!(db.limit(), 2);
/// assert!(db.try_acquire(1).is_err());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Bulkhead {
    gate: Arc<Gate>,
}

impl Bulkhead {
    /// Makes a bulkhead with a fixed limit. A limit of 0 admits nothing.
    pub fn new(limit: u64) -> Self {
        Self { gate: Arc::new(Gate::new(limit, None)) }
    }

    /// Makes a bulkhead that finds its own limit within `range`, from how long permits are held.
    ///
    /// Work that is heavier than the present limit, but within the range, runs when nothing else
    /// does. Tell it about work that fails with [`Permit::report`]. See the [guide](crate::guide::overload).
    ///
    /// ```
    /// let db = tower_weir::Bulkhead::adaptive(4..=256);
    /// assert!((4..=256).contains(&db.limit()));
    /// ```
    ///
    /// # Panics
    ///
    /// If the range is empty or starts at 0.
    #[track_caller]
    pub fn adaptive(range: RangeInclusive<u64>) -> Self {
        check_range(&range, 0);
        let controller = Controller::new(range);
        Self { gate: Arc::new(Gate::new(controller.limit(), Some(controller))) }
    }

    /// Names the bulkhead, for its rejections and logs. Only a named one reports metrics.
    ///
    /// ```
    /// let db = tower_weir::Bulkhead::new(0).named("db");
    /// assert_eq!(db.try_acquire(1).unwrap_err().name(), Some("db"));
    /// ```
    ///
    /// # Panics
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the bulkhead has another name.
    #[must_use]
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        self.observer().set_name(name);
        // A visit closes the lane, which would hide admissions from the gauges.
        self.gate.with(|_| ());
        self
    }

    /// Keeps `slots` for [essential](Priority::Essential) work, which may use the others too.
    /// Like every setting of a limiter, it holds for all its clones.
    ///
    /// ```
    /// use tower_weir::{Bulkhead, Priority};
    ///
    /// let pool = Bulkhead::new(100).reserved(20);
    /// let _browsing = pool.try_acquire(80)?;
    /// assert!(pool.try_acquire(1).is_err());
    /// let _checkout = pool.with_priority(Priority::Essential).try_acquire(20)?;
    /// # Ok::<(), tower_weir::Rejection>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `slots` is above a fixed limit, or not below an adaptive range.
    #[must_use]
    #[track_caller]
    pub fn reserved(self, slots: u64) -> Self {
        match self.range() {
            Some(range) => check_range(&range, slots),
            None => assert!(
                slots <= self.limit(),
                "`reserved({slots})` is above the limit of {}",
                self.limit()
            ),
        }
        self.gate.with(|state| {
            state.slots.resize(Cap { reserved: slots, ..state.slots.cap() }, &mut state.wakeups)
        });
        self
    }

    /// Takes `weight` slots if they are free and nobody is waiting for them.
    ///
    /// # Errors
    ///
    /// Refuses if that would pass the limit, or pass a waiter.
    #[inline]
    pub fn try_acquire(&self, weight: u64) -> Result<Permit, Rejection> {
        BulkheadScope::new(self).try_acquire(weight)
    }

    /// Takes `weight` slots, waiting in line for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// Refuses after `max_wait`, or as soon as `weight` is above the limit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place and any slots, and those behind it move up.
    pub fn acquire(
        &self,
        weight: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Rejection>> + Send + Sync + use<> {
        BulkheadScope::new(self).acquire(weight, max_wait)
    }

    /// The same verbs, for one key's own slots.
    ///
    /// The bulkhead's own slots serve callers that have no key. They are not an overall limit.
    /// An adaptive limit learns only from those callers, and applies to every key.
    pub fn for_key(&self, key: Key) -> BulkheadScope<'_> {
        let mut scope = BulkheadScope::new(self);
        scope.demand.key = Some(key);
        scope
    }

    /// The same verbs, in a class. See [`BulkheadScope::with_priority`].
    pub fn with_priority(&self, priority: Priority) -> BulkheadScope<'_> {
        BulkheadScope::new(self).with_priority(priority)
    }

    /// The same verbs, for a tenant that waits fairly. See [`BulkheadScope::with_tenant`].
    pub fn with_tenant(&self, tenant: Key) -> BulkheadScope<'_> {
        BulkheadScope::new(self).with_tenant(tenant)
    }

    /// The limit at this moment.
    pub fn limit(&self) -> u64 {
        self.gate.with(|state| state.slots.limit())
    }

    /// The weight in flight, over all keys.
    pub fn in_flight(&self) -> u64 {
        self.gate.with(|state| state.slots.held_by_all())
    }

    /// The number of waiters, over all keys.
    pub fn queued(&self) -> usize {
        self.gate.with(|state| state.slots.queued())
    }

    /// Fixes the limit, for every key. An adaptive bulkhead stops adapting.
    ///
    /// Running work is left to finish. Waiters that can no longer fit are refused.
    pub fn set_limit(&self, limit: u64) {
        self.resize(limit..=limit, false, None);
    }

    /// Sets how many keys can have work in flight. The default is 100,000.
    ///
    /// Such a key is never forgotten, so at the cap new keys get [`Reason::TooManyKeys`].
    pub fn set_max_keys(&self, max: usize) {
        self.gate.with(|state| state.slots.max_keys = max);
    }

    /// The state and counts at this moment.
    pub fn snapshot(&self) -> Snapshot {
        self.gate.with(|state| Snapshot {
            admitted: state.admitted,
            limit: state.slots.limit(),
            in_flight: state.slots.held_by_all(),
            queued: state.slots.queued(),
            keys: state.slots.keys(),
            ..self.observer().snapshot()
        })
    }
}

#[track_caller]
fn check_range(range: &RangeInclusive<u64>, reserved: u64) {
    assert!(*range.start() > 0 && !range.is_empty(), "`adaptive({range:?})` needs 1 <= min <= max");
    assert!(
        reserved < *range.start(),
        "`reserved({reserved})` leaves nothing of `adaptive({range:?})`"
    );
}

impl Bulkhead {
    #[inline]
    pub(super) fn observer(&self) -> &Observer {
        &self.gate.observer
    }

    pub(super) fn range(&self) -> Option<RangeInclusive<u64>> {
        self.gate.with(|state| state.controller.as_ref().map(Controller::range))
    }

    /// Sets the limit, or the range of an adaptive one, keeping what has been learnt. It changes
    /// the reserve in the same step if `reserved` is given, so that no waiter is judged by half of
    /// it.
    pub(crate) fn resize(&self, range: RangeInclusive<u64>, adaptive: bool, reserved: Option<u64>) {
        self.gate.with(|state| {
            let fixed = state.slots.limit()..=state.slots.limit();
            let changed = state.controller.as_ref().map_or(fixed, Controller::range) != range;
            state.controller = adaptive.then(|| {
                let mut controller = state.controller.take().unwrap_or_else(|| {
                    Controller::new(range.clone()).starting_from(state.slots.limit())
                });
                controller.set_range(range.clone());
                controller
            });
            let limit = state.controller.as_ref().map_or(*range.end(), Controller::limit);
            let reserved = reserved.unwrap_or(state.slots.cap().reserved);
            state.slots.resize(Cap { limit, max: *range.end(), reserved }, &mut state.wakeups);
            match (changed, adaptive) {
                (false, _) => {}
                (true, false) => self.observer().configured(limit, limit),
                (true, true) => self.observer().configured(limit, format_args!("{range:?}")),
            }
        });
    }

    #[inline]
    fn claim(&self, demand: &Demand<'_>) -> Claim {
        let fingerprint = |key| self.gate.fingerprints.of(key);
        Claim {
            weight: demand.cost,
            key: demand.key.map(fingerprint),
            tenant: demand.tenant.map(fingerprint),
            priority: demand.priority,
        }
    }

    /// Takes slots for a [plain](Claim::is_plain) claim, if the lane can.
    #[inline]
    pub(super) fn take_at_once(&self, weight: u64) -> Result<Permit, Miss> {
        self.gate.take_in_lane(weight).map(|()| Permit::plain(&self.gate, weight))
    }

    #[inline]
    pub(super) fn ask(&self, demand: &Demand<'_>, terms: &Terms<'_>) -> Decision<Permit, Waiter> {
        let claim = self.claim(demand);
        // Nobody can know when a slot would have come, so shadow mode counts a wait as a refusal.
        let waits = !terms.max_wait.is_zero() && terms.intent != Intent::Shadow;
        match claim.is_plain().then(|| self.take_at_once(claim.weight)) {
            Some(Ok(permit)) => Decision::Admit(permit),
            Some(Err(miss)) if !waits => {
                miss.rejection().map_or_else(|| self.ask_under_lock(claim, None), Decision::Refuse)
            }
            _ => self.ask_under_lock(claim, waits.then_some(terms)),
        }
    }

    /// Counts work that something else has admitted, even above the limit.
    #[cfg(feature = "redis")]
    pub(super) fn force(&self, demand: &Demand<'_>) -> Permit {
        let claim = self.claim(demand);
        self.gate.with(|state| {
            state.slots.force(&claim);
            Permit::granted(&self.gate, state, claim)
        })
    }

    fn ask_under_lock(&self, claim: Claim, wait: Option<&Terms<'_>>) -> Decision<Permit, Waiter> {
        self.gate.with(|state| {
            let reason = match state.slots.try_take(&claim) {
                Ok(()) => return Decision::Admit(Permit::granted(&self.gate, state, claim)),
                Err(reason) => reason,
            };
            if let (Reason::Full, None, Some(controller)) =
                (reason, claim.key, &mut state.controller)
            {
                controller.on_blocked();
            }
            let Some(terms) = wait.filter(|_| reason == Reason::Full) else {
                return Decision::Refuse(self.gate.refusal(state, &claim, reason));
            };
            let room = terms.queue.map(|(queue, capacity)| (&queue.room, capacity));
            match state.slots.join(claim, room, &mut state.wakeups) {
                Ok(id) => Decision::Wait(Waiter::new(&self.gate, claim, id, terms.max_wait)),
                Err(reason) => Decision::Refuse(self.gate.refusal(state, &claim, reason)),
            }
        })
    }

    /// When `demand` may find room, for a refusal that something else has made.
    #[cfg(feature = "redis")]
    pub(super) fn refusal(&self, demand: &Demand<'_>, reason: Reason) -> Rejection {
        self.gate.with(|state| self.gate.refusal(state, &self.claim(demand), reason))
    }
}

impl fmt::Debug for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bulkhead")
            .field("name", &self.observer().name())
            .field("limit", &self.limit())
            .field("in_flight", &self.in_flight())
            .finish_non_exhaustive()
    }
}
