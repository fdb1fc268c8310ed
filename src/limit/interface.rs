//! The one interface between a limiter and its callers.

use std::any::Any;
use std::fmt::Debug;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::class::Outcome;
use super::decision::{Decision, Demand, Intent, Miss, Terms};
use super::grant::{Grant, Started};
use super::guard::InFlightGuard;
use super::observe::{Kind, Observer};
use super::queue::QueueLimit;
use super::snapshot::Snapshot;
use super::switch::Switch;
use crate::bulkhead::limiter::Bulkhead;
use crate::key::{Fingerprinter, Key};
use crate::quota::value::Quota;
use crate::rate::limiter::RateLimiter;
use crate::rate::state::access::Levels;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

/// An answer that may have to come from a store.
pub(crate) type Answer<T> = Pin<Box<dyn Future<Output = Result<T, Rejection>> + Send>>;

/// Anything that can admit or refuse a request.
pub(crate) trait Limit: Any + Debug + Send + Sync {
    fn common(&self) -> &Common;

    fn capabilities(&self) -> Capabilities;

    /// Decides a demand that is not free. Callers use [`admit`](Self::admit).
    fn decide(&self, demand: &Demand, terms: &Terms<'_>) -> Decision;

    fn snapshot(&self) -> Snapshot;

    fn set_max_keys(&self, max: usize);

    fn fast_path(&self) -> FastPath {
        FastPath::None
    }

    /// Follows up on `demand`, which was charged `at` that time if the caller knows it.
    fn adjust(&self, _demand: &Demand, _at: Option<Time>, _adjustment: Adjustment) {}

    /// How full a rate limit's meters are for `demand`. A shared limit reports what it last heard.
    fn levels(&self, _demand: &Demand) -> Levels {
        Levels::new()
    }

    /// Like [`levels`](Self::levels), but a shared limit asks its store.
    #[allow(dead_code, reason = "only the admin routes need it")]
    fn current_levels(&self, demand: &Demand) -> Answer<Levels> {
        Box::pin(std::future::ready(Ok(self.levels(demand))))
    }

    /// Gives a rate limit's key its whole quota again.
    #[allow(dead_code, reason = "only the admin routes need it")]
    fn reset(&self, demand: &Demand) -> Answer<()> {
        self.adjust(demand, None, Adjustment::Reset);
        Box::pin(std::future::ready(Ok(())))
    }

    /// Says that [`Adjustment::Keep`] will be used.
    fn expect_lock_outs(&self) {}

    /// Decides any demand. Nothing is counted until the grant starts or the refusal is delivered.
    fn admit(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        if demand.is_free() {
            return Decision::Admit(Grant::Free);
        } else if demand.lacks_address {
            return Decision::Refuse(Rejection::by_capacity(Reason::NoAddress, false));
        }
        let is_draining = || self.common().draining.is_on();
        if !is_draining() {
            let decision = self.decide(demand, terms);
            // A drain that began meanwhile may have seen nothing in flight, and already ended.
            if !is_draining() {
                return decision;
            } else if let Decision::Admit(grant) = decision {
                grant.withdraw(self, demand);
            }
        }
        Decision::Refuse(draining())
    }

    /// Decides and counts for a caller that uses the limiter without a layer.
    async fn acquire_directly(
        &self,
        demand: &Demand,
        max_wait: Duration,
    ) -> Result<Started, Rejection>
    where
        Self: Sized,
    {
        let common = self.common();
        let capacity = common.max_queue.load(Relaxed);
        let queue = (capacity < usize::MAX).then_some((&common.queue, capacity));
        let result = match self.admit(
            demand,
            &Terms {
                max_wait,
                queue,
                intent: Intent::Use,
            },
        ) {
            Decision::Admit(grant) => Ok(grant),
            Decision::Refuse(rejection) => Err(rejection),
            Decision::Wait(pending) => pending.await,
        };
        common.hand_over(result)
    }

    /// Takes a cost in chunks that each fit the quota, which may change meanwhile.
    async fn acquire_chunks_directly(
        &self,
        mut demand: Demand,
        max_wait: Duration,
        default_quota: impl Fn() -> Quota,
    ) -> Result<(), Rejection>
    where
        Self: Sized,
    {
        let (mut left, plan) = (demand.cost, demand.quota);
        let largest = || plan.unwrap_or_else(&default_quota).max_cost().max(1);
        while left > 0 {
            demand.cost = left.min(largest());
            match self.acquire_directly(&demand, max_wait).await {
                Ok(_) => left -= demand.cost,
                Err(refusal) if refusal.reason == Reason::TooCostly && largest() < demand.cost => {}
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(())
    }

    /// Like [`acquire_directly`](Self::acquire_directly), for a local limit and with no wait.
    fn try_acquire_directly(&self, demand: &Demand) -> Result<Started, Rejection>
    where
        Self: Sized,
    {
        self.common()
            .hand_over(match self.admit(demand, &Terms::NOW) {
                Decision::Admit(grant) => Ok(grant),
                Decision::Refuse(rejection) => Err(rejection),
                Decision::Wait(_) => unreachable!("a local limit does not wait for no time"),
            })
    }
}

/// What a layer must know to check its settings and to order its limits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Capabilities {
    /// A grant lasts as long as the work does.
    pub(crate) holds_slots: bool,
    /// The state is in a store that a fleet shares, so a decision can take a round trip.
    pub(crate) shared: bool,
    pub(crate) adaptive: bool,
    pub(crate) prefetches: bool,
}

/// A change to one key of a rate limit. Most follow from a request that it has admitted.
#[derive(Clone, Copy)]
pub(crate) enum Adjustment {
    /// The request really cost this much.
    Settle(u64),
    /// The request will not run after all.
    Undo,
    /// The request has ended and keeps its charge, which may lock its key out for this long.
    Keep(Duration),
    /// The far side has asked to be left alone for this long.
    Pause(Duration),
    /// The far side has accepted the call.
    Accepted,
    /// The far side has refused the call for coming too fast.
    Refused,
    /// The key starts afresh.
    Reset,
}

/// What every limiter has.
pub(crate) struct Common {
    pub(crate) observer: Observer,
    pub(crate) fingerprints: Fingerprinter,
    pub(crate) draining: Arc<Switch>,
    /// Limiters are numbered as they are made, so that all layers can take slots in one order.
    pub(crate) serial: usize,
    /// The queue of callers that use no layer, and its capacity.
    queue: Arc<QueueLimit>,
    max_queue: AtomicUsize,
}

impl Common {
    pub(crate) fn new(kind: Kind, limit: u64) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        Self {
            serial: MADE.fetch_add(1, Relaxed),
            observer: Observer::new(kind, limit),
            fingerprints: Fingerprinter::new(),
            draining: Arc::default(),
            queue: Arc::default(),
            max_queue: AtomicUsize::new(usize::MAX),
        }
    }

    pub(crate) fn set_max_queue(&self, max: usize) {
        self.max_queue.store(max, Relaxed);
    }

    /// A decision that takes time. A drain ends it.
    ///
    /// It takes a closure, because an async block would store a captured future twice.
    pub(crate) fn wait<F>(&self, waiting: impl FnOnce() -> F + Send + Sync + 'static) -> Decision
    where
        F: Future<Output = Result<Grant, Rejection>> + Send + Sync + 'static,
    {
        let drain = self.draining.clone();
        Decision::Wait(Box::pin(async move {
            match drain.unless_on(pin!(waiting())).await {
                Some(result) if !drain.is_on() => return result,
                Some(Ok(too_late)) => too_late.discard(),
                _ => {}
            }
            Err(draining())
        }))
    }

    fn hand_over(&self, result: Result<Grant, Rejection>) -> Result<Started, Rejection> {
        match result {
            Ok(grant) => Ok(grant.start(&self.observer, Outcome::Success)),
            Err(rejection) => Err(self.observer.refused(rejection)),
        }
    }
}

fn draining() -> Rejection {
    Rejection::by_capacity(Reason::Draining, false)
}

/// Makes `limits` refuse their waiters and all newcomers. The future ends when nothing is in flight.
pub(crate) fn drain(limits: Vec<Arc<dyn Limit>>) -> impl Future<Output = ()> + Send + Sync {
    for limit in &limits {
        limit.common().draining.set(true);
        // This takes a bulkhead's lock, which closes its fast path for good.
        limit.snapshot();
    }
    async move {
        for limit in limits {
            // Asking now and then keeps the drain out of the code that frees a slot.
            while limit.snapshot().in_flight() > 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    }
}

/// Decides a [plain](Demand::is_plain) demand in one step and without a virtual call, if it can.
#[derive(Clone)]
pub(crate) enum FastPath {
    Rate(RateLimiter),
    Bulkhead(Bulkhead),
    None,
}

impl FastPath {
    /// Admits, counts and starts a request in one go, and fills in `levels` if they are wanted.
    #[inline(always)]
    pub(crate) fn try_start(
        &self,
        cost: u64,
        key: Option<Key>,
        levels: Option<&mut Levels>,
    ) -> Result<InFlightGuard, Miss> {
        match self {
            Self::Rate(rate) => {
                rate.try_take(cost, key, levels)?;
                rate.common().observer.admitted();
                Ok(InFlightGuard::default())
            }
            // A bulkhead that has metrics keeps its fast path closed, so there is nothing to count.
            Self::Bulkhead(bulkhead) if key.is_none() => {
                bulkhead.try_take(cost).map(InFlightGuard::Permit)
            }
            _ => Err(Miss::Undecided),
        }
    }

    /// Admits a request without starting it, and fills in `levels` if they are wanted.
    #[inline]
    pub(crate) fn try_admit(
        &self,
        demand: &Demand,
        levels: Option<&mut Levels>,
    ) -> Result<Grant, Miss> {
        match self {
            Self::Rate(rate) => rate
                .try_take(demand.cost, demand.key, levels)
                .map(Grant::Charged),
            Self::Bulkhead(bulkhead) if demand.key.is_none() => {
                bulkhead.try_take(demand.cost).map(Grant::Permit)
            }
            _ => Err(Miss::Undecided),
        }
    }
}

/// How many keys a limiter holds unless told otherwise.
pub(crate) const DEFAULT_MAX_KEYS: usize = 100_000;
