//! A rate limiter's methods, for one key.

use std::sync::Arc;
use std::time::Duration;

use super::reservation::Reservation;
use super::shards::{OnOtherPlan, RateCore};
use super::state::access::Access;
use super::state::key::KeyState;
use crate::key::Key;
use crate::limit::admit::{acquire, try_acquire};
use crate::limit::decision::Demand;
use crate::limit::interface::{Adjustment, RateLimit, settle_directly};
use crate::limit::usage::Usage;
use crate::quota::value::Quota;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

/// One key of a [`RateLimiter`](crate::RateLimiter), from [`for_key`](crate::RateLimiter::for_key).
///
/// To count failed logins, charge before you check the password and refund on success. Guesses that
/// are made at the same time then cannot all slip through.
///
/// ```
/// use tower_weir::{Key, Quota, RateLimiter};
///
/// let attempts = RateLimiter::new(Quota::per_hour(5));
/// let user = attempts.for_key(Key::new("ada"));
///
/// user.try_acquire(1)?;
/// # let password_was_right = true;
/// if password_was_right {
///     user.settle(1, 0);
/// }
/// assert_eq!(user.available(), 5);
///
/// user.try_acquire(5)?;
/// user.reset(); // an operator unlocks the account
/// assert_eq!(user.available(), 5);
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RateScope<'a> {
    core: &'a Arc<RateCore>,
    key: Option<Key>,
    plan: Option<Quota>,
}

impl<'a> RateScope<'a> {
    #[inline]
    pub(super) fn new(core: &'a Arc<RateCore>, key: Option<Key>) -> Self {
        Self {
            core,
            key,
            plan: None,
        }
    }

    #[inline]
    fn demand(&self, cost: u64) -> Demand {
        Demand::for_rate(cost, self.key, self.plan.as_ref())
    }

    /// Uses `plan` in place of the limiter's quota. [`Quota::UNLIMITED`] exempts the key.
    ///
    /// When a key's plan changes, its counts carry over as in [`set_quota`](crate::RateLimiter::set_quota).
    /// So an upgrade makes room in a window at once.
    ///
    /// ```
    /// use tower_weir::{Key, Quota, RateLimiter};
    ///
    /// let rate = RateLimiter::new(Quota::per_minute(10));
    /// rate.for_key(Key::new("acme")).with_plan(Quota::per_minute(1000)).try_acquire(500)?;
    /// # Ok::<(), tower_weir::Rejection>(())
    /// ```
    pub fn with_plan(self, plan: Quota) -> Self {
        self.core.common.observer.note_plans();
        Self {
            plan: Some(plan),
            ..self
        }
    }

    /// [`try_acquire`](crate::RateLimiter::try_acquire) for this key.
    #[inline]
    pub fn try_acquire(&self, cost: u64) -> Result<(), Rejection> {
        try_acquire(self.core, &self.demand(cost)).map(drop)
    }

    /// [`acquire`](crate::RateLimiter::acquire) for this key.
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        let core = self.core.clone();
        let demand = self.demand(cost);
        async move { acquire(&core, demand, max_wait, |_| ()).await }
    }

    /// [`acquire_in_chunks`](crate::RateLimiter::acquire_in_chunks) for this key.
    pub fn acquire_in_chunks(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        let core = self.core.clone();
        let plan = self.plan;
        let mut demand = self.demand(cost);
        async move {
            // The quota may change between two chunks, or while one waits.
            let largest = || plan.unwrap_or_else(|| core.quota()).max_cost().max(1);
            let mut left = cost;
            while left > 0 {
                demand.cost = left.min(largest());
                match acquire(&core, demand, max_wait, |_| ()).await {
                    Ok(()) => left -= demand.cost,
                    Err(refusal)
                        if refusal.reason == Reason::TooCostly && largest() < demand.cost => {}
                    Err(refusal) => return Err(refusal),
                }
            }
            Ok(())
        }
    }

    /// [`reserve`](crate::RateLimiter::reserve) for this key.
    pub fn reserve(&self, cost: u64) -> Result<Reservation, Rejection> {
        let core = self.core.clone();
        let demand = self.demand(cost);
        let lookup = core.lookup(&demand, OnOtherPlan::Switch);
        let book = |state: &mut KeyState, access: &mut Access<'_>| {
            let due = state
                .due(access, cost, Time::END)
                .map_err(|shortage| shortage.rejection(access.now))?;
            *access.admitted += 1;
            Ok(state.book(access, cost, due))
        };
        let observer = &core.common.observer;
        let booked = match core.common.screen(&demand) {
            Ok(true) => core
                .with(lookup, book)
                .inspect(|_| observer.admitted(cost))
                .map(Some),
            Ok(false) => Ok(None),
            Err(reason) => Err(Rejection::of(reason)),
        };
        let booking = booked.map_err(|rejection| observer.refused(rejection))?;
        Ok(Reservation {
            core,
            key: lookup.key,
            booking,
        })
    }

    /// Corrects a charge, now that the `actual` cost is known.
    ///
    /// A refund stops at a full quota. A further charge always succeeds, and can leave a debt that
    /// later requests wait out.
    ///
    /// Without [`with_plan`](Self::with_plan), it corrects whichever plan the key is on.
    /// This call does not know when the charge was made, so a window takes it for the latest one
    /// that is large enough. A layer does know, and refunds only to the period that it charged.
    pub fn settle(&self, charged: u64, actual: u64) {
        settle_directly(self.core, &self.demand(charged), actual);
    }

    /// [`available`](crate::RateLimiter::available) for this key. It spends nothing, and changes no plan.
    pub fn available(&self) -> u64 {
        self.core.with_state_of(&self.demand(0), |state, access| {
            state.available(access, self.plan.as_ref())
        })
    }

    /// What this key has used of each quota. It spends nothing, and changes no plan.
    pub fn usage(&self) -> Vec<Usage> {
        self.core
            .levels(&self.demand(0))
            .iter()
            .map(Usage::new)
            .collect()
    }

    /// Sets how much this key has used, to seed or correct it from a ledger of your own. It also ends a lock-out.
    ///
    /// Of several quotas, it sets the one with the longest period, and lowers any other that has used more.
    /// The tokens count as if they were taken now. Requests that are running can still be charged more, but are no
    /// longer refunded. Without [`with_plan`](Self::with_plan), it sets whichever plan the key is on, and a new
    /// key is on the default quota.
    ///
    /// ```
    /// use tower_weir::{Key, RateLimiter};
    ///
    /// let rate = RateLimiter::new("10/s and 1000 in any 30d".parse()?);
    /// let acme = rate.for_key(Key::new("acme"));
    ///
    /// acme.set_used(2730);
    /// assert_eq!((acme.usage()[1].used(), acme.available()), (2730, 0));
    /// acme.set_used(900);
    /// assert_eq!((acme.usage()[1].remaining(), acme.available()), (100, 10));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn set_used(&self, used: u64) {
        self.core.set_used(&self.demand(0), used);
    }

    /// [`pause`](crate::RateLimiter::pause) for this key alone.
    pub fn pause(&self, length: Duration) {
        self.core
            .adjust(&self.demand(0), None, Adjustment::Pause(length));
    }

    /// Gives this key its whole quota again, and ends any pause or lock-out.
    pub fn reset(&self) {
        self.core.with_state_of(&self.demand(0), KeyState::reset);
    }
}
