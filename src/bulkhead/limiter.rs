//! The public handle of a local bulkhead.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::core::BulkheadCore;
use super::permit::Permit;
use super::scope::BulkheadScope;
use super::state::adaptive::controller::Controller;
use super::state::claim::Cap;
use crate::key::Key;
use crate::limit::class::Priority;
use crate::limit::drain::drain;
use crate::limit::interface::Limit;
use crate::limit::snapshot::Snapshot;
use crate::rejection::Rejection;

/// A limit on the work in flight that you call yourself. Clones share it, and
/// [`BulkheadLayer::from`](crate::BulkheadLayer) makes a layer of it.
///
/// Waiters are served in order, so a costly one is not starved by cheaper ones behind it.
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
    pub(crate) core: Arc<BulkheadCore>,
}

impl Bulkhead {
    /// Makes a bulkhead with a fixed limit. A limit of 0 admits nothing.
    pub fn new(limit: u64) -> Self {
        Self {
            core: Arc::new(BulkheadCore::new(limit, None)),
        }
    }

    /// Makes a bulkhead that finds its own limit within `range`, from how long permits are held.
    ///
    /// Work that costs more than the present limit, but within the range, runs when nothing else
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
        Self {
            core: Arc::new(BulkheadCore::new(controller.limit(), Some(controller))),
        }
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
        self.core.common.observer.set_name(name);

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
        self.core.with(|state| {
            let mut cap = state.slots.cap();
            cap.reserved = slots;
            state.slots.set_cap(cap);
        });
        self
    }

    /// Takes `cost` slots if they are free and nobody is waiting for them.
    ///
    /// # Errors
    ///
    /// Refuses if that would pass the limit, or pass a waiter.
    #[inline]
    pub fn try_acquire(&self, cost: u64) -> Result<Permit, Rejection> {
        BulkheadScope::new(&self.core).try_acquire(cost)
    }

    /// Takes `cost` slots, waiting in a queue for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// Refuses after `max_wait`, or as soon as `cost` is above the limit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place and any slots, and those behind it move up.
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Permit, Rejection>> + Send + Sync + use<> {
        BulkheadScope::new(&self.core).acquire(cost, max_wait)
    }

    /// The same methods, for one key's own slots.
    ///
    /// Callers without a key have slots of their own, which are not a limit on the sum of all keys.
    /// An adaptive limit learns only from those callers, but applies to every key.
    pub fn for_key(&self, key: Key) -> BulkheadScope<'_> {
        let mut scope = BulkheadScope::new(&self.core);
        scope.demand.key = Some(key);
        scope
    }

    /// The same methods, in a class. See [`BulkheadScope::with_priority`].
    pub fn with_priority(&self, priority: Priority) -> BulkheadScope<'_> {
        BulkheadScope::new(&self.core).with_priority(priority)
    }

    /// The same methods, for one tenant. See [`BulkheadScope::with_tenant`].
    pub fn with_tenant(&self, tenant: Key) -> BulkheadScope<'_> {
        BulkheadScope::new(&self.core).with_tenant(tenant)
    }

    /// The limit at this moment.
    pub fn limit(&self) -> u64 {
        self.core.with(|state| state.slots.limit())
    }

    /// The cost in flight, over all keys.
    pub fn in_flight(&self) -> u64 {
        self.core.with(|state| state.slots.held_by_all())
    }

    /// The number of waiters, over all keys.
    pub fn queued(&self) -> usize {
        self.snapshot().queued()
    }

    /// Fixes the limit, for every key. An adaptive bulkhead stops adapting.
    ///
    /// Running work is left to finish. Waiters that can no longer fit are refused.
    pub fn set_limit(&self, limit: u64) {
        self.resize(Size::Fixed(limit), None);
    }

    /// Sets how many keys can have work in flight. The default is 100,000.
    ///
    /// Such a key is never forgotten, so at the cap new keys get [`TooManyKeys`](crate::Reason::TooManyKeys).
    pub fn set_max_keys(&self, max: usize) {
        self.core.set_max_keys(max);
    }

    /// Lets at most `max` callers of [`acquire`](Self::acquire) wait, over all keys. By default any
    /// number may wait. A layer has [a bound of its own](crate::LimitLayer::max_queue).
    pub fn set_max_queue(&self, max: usize) {
        self.core.common.set_max_queue(max);
    }

    /// Refuses all waiters and newcomers from now on, with a 503 that a client can retry elsewhere.
    /// The future ends when the last permit has been dropped. A drain cannot be undone.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let jobs = tower_weir::Bulkhead::new(8);
    /// let running = jobs.try_acquire(1).unwrap();
    ///
    /// let drained = jobs.drain();
    /// assert_eq!(jobs.try_acquire(1).unwrap_err().status(), 503);
    /// drop(running);
    /// drained.await;
    /// # }
    /// ```
    pub fn drain(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        drain(vec![Arc::new(self.core.clone())])
    }

    /// The state and counts at this moment.
    pub fn snapshot(&self) -> Snapshot {
        self.core.snapshot()
    }
}

#[track_caller]
fn check_range(range: &RangeInclusive<u64>, reserved: u64) {
    assert!(
        *range.start() > 0 && !range.is_empty(),
        "`adaptive({range:?})` needs 1 <= min <= max"
    );
    assert!(
        reserved < *range.start(),
        "`reserved({reserved})` leaves nothing of `adaptive({range:?})`"
    );
}

/// A bulkhead's limit, as a user sets it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Size {
    Fixed(u64),
    #[allow(dead_code, reason = "only the limits file changes a range")]
    Adaptive(RangeInclusive<u64>),
}

impl Bulkhead {
    pub(crate) fn range(&self) -> Option<RangeInclusive<u64>> {
        self.core
            .with(|state| state.controller.as_ref().map(Controller::range))
    }

    /// Changes the size, and keeps what an adaptive limit has learnt. If `reserved` is given, it
    /// changes in the same step, so that no waiter is judged by half of a new setting.
    pub(crate) fn resize(&self, size: Size, reserved: Option<u64>) {
        let (old_size, cap) = self.core.with(|state| {
            let old = state.slots.limit();
            let old_size = match &state.controller {
                Some(controller) => Size::Adaptive(controller.range()),
                None => Size::Fixed(old),
            };
            let (limit, max) = match &size {
                Size::Fixed(limit) => {
                    state.controller = None;
                    (*limit, *limit)
                }
                Size::Adaptive(range) => {
                    let new = || Controller::new(range.clone()).starting_from(old);
                    let controller = state.controller.get_or_insert_with(new);
                    controller.set_range(range.clone());
                    (controller.limit(), *range.end())
                }
            };
            let cap = Cap {
                limit,
                max,
                reserved: reserved.unwrap_or(state.slots.cap().reserved),
            };
            state.slots.set_cap(cap);
            (old_size, cap)
        });
        let observer = &self.core.common.observer;
        let Cap {
            limit,
            max,
            reserved,
        } = cap;
        match &size {
            _ if size == old_size => return,
            Size::Fixed(_) => observer.configured(limit, limit),
            Size::Adaptive(range) => observer.configured(limit, format_args!("{range:?}")),
        }
        if reserved > 0 && reserved >= max {
            observer.warn(format_args!(
                "{reserved} slots are reserved and the limit is {limit}, so only essential work runs"
            ));
        }
    }
}

impl fmt::Debug for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
