//! A rate limiter's methods, for one key.

use std::time::Duration;

use super::limiter::RateLimiter;
use super::reservation::Reservation;
use super::shards::OnOtherPlan;
use super::tokens::Owner;
use crate::key::Key;
use crate::limit::decision::{Demand, Miss};
use crate::limit::interface::{Adjustment, Limit};
use crate::limit::usage::Usage;
use crate::quota::value::Quota;
use crate::rejection::Rejection;
use crate::time::END_OF_TIME;

/// One key of a [`RateLimiter`], from [`for_key`](RateLimiter::for_key).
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
    limiter: &'a RateLimiter,
    key: Option<Key>,
    plan: Option<Quota>,
}

impl<'a> RateScope<'a> {
    #[inline]
    pub(super) fn new(limiter: &'a RateLimiter, key: Option<Key>) -> Self {
        Self {
            limiter,
            key,
            plan: None,
        }
    }

    fn demand(&self, cost: u64) -> Demand {
        Demand {
            cost,
            key: self.key,
            quota: self.plan,
            ..Demand::ONE
        }
    }

    /// Uses `plan` in place of the limiter's quota. [`Quota::UNLIMITED`] exempts the key.
    ///
    /// When a key's plan changes, a bucket keeps its balance, capped at the new burst. A window
    /// keeps the amount used, so an upgrade makes room at once.
    ///
    /// ```
    /// use tower_weir::{Key, Quota, RateLimiter};
    ///
    /// let rate = RateLimiter::new(Quota::per_minute(10));
    /// rate.for_key(Key::new("acme")).with_plan(Quota::per_minute(1000)).try_acquire(500)?;
    /// # Ok::<(), tower_weir::Rejection>(())
    /// ```
    pub fn with_plan(self, plan: Quota) -> Self {
        Self {
            plan: Some(plan),
            ..self
        }
    }

    /// [`RateLimiter::try_acquire`] for this key.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<(), Rejection> {
        let mut miss = Miss::Undecided;
        if cost > 0 && self.plan.is_none() {
            let Err(missed) = self.limiter.try_take(cost, self.key, None) else {
                self.limiter.common().observer.admitted();
                return Ok(());
            };
            miss = missed;
        }
        Self::after_miss(self.limiter, miss, (cost, self.key, self.plan.as_ref()))
    }

    /// It takes the fields and not `self`, so that the fast path need not build a scope in memory.
    fn after_miss(
        limiter: &RateLimiter,
        miss: Miss,
        (cost, key, plan): (u64, Option<Key>, Option<&Quota>),
    ) -> Result<(), Rejection> {
        if let Some(rejection) = miss.rejection() {
            return Err(limiter.common().observer.refused(rejection));
        }
        limiter.try_acquire_directly(&Demand {
            cost,
            key,
            quota: plan.copied(),
            ..Demand::ONE
        })?;
        Ok(())
    }

    /// [`RateLimiter::acquire`] for this key.
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        let (limiter, demand) = (self.limiter.clone(), self.demand(cost));
        async move { limiter.acquire_directly(&demand, max_wait).await.map(drop) }
    }

    /// [`RateLimiter::acquire_in_chunks`] for this key.
    pub fn acquire_in_chunks(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        let (limiter, demand) = (self.limiter.clone(), self.demand(cost));
        async move {
            limiter
                .acquire_chunks_directly(demand, max_wait, || limiter.quota())
                .await
        }
    }

    /// [`RateLimiter::reserve`] for this key.
    pub fn reserve(&self, cost: u64) -> Result<Reservation, Rejection> {
        let (core, demand) = (&self.limiter.core, self.demand(cost));
        if demand.is_free() {
            return Ok(Reservation(None));
        }
        let lookup = core.lookup(&demand, OnOtherPlan::Switch);
        let booking = core.with(lookup, |state, access| {
            let due = state
                .due(access, cost, END_OF_TIME)
                .map_err(|s| s.rejection(access.now))?;
            *access.admitted += 1;
            Ok(state.book(access, cost, due))
        });
        let booking = booking.map_err(|rejection| core.common.observer.refused(rejection))?;
        core.common.observer.admitted();
        Ok(Reservation(Some((
            Owner {
                core: core.clone(),
                key: lookup.key,
            },
            booking,
        ))))
    }

    /// Corrects a charge, now that the `actual` cost is known.
    ///
    /// A refund stops at a full quota. A further charge always succeeds, and can leave a debt that
    /// later requests wait out.
    ///
    /// This call does not know when the charge was made, so a window takes it for the latest one
    /// that is large enough. A layer does know, and refunds only to the period that it charged.
    pub fn settle(&self, charged: u64, actual: u64) {
        if self.plan != Some(Quota::UNLIMITED) {
            self.limiter
                .adjust(&self.demand(charged), None, Adjustment::Settle(actual));
        }
    }

    /// [`RateLimiter::available`] for this key. It spends nothing, and changes no plan.
    pub fn available(&self) -> u64 {
        let (core, demand) = (&self.limiter.core, self.demand(0));
        core.with(core.lookup(&demand, OnOtherPlan::Stay), |state, access| {
            state.available(access, self.plan.as_ref())
        })
    }

    /// What this key has left of each quota. It spends nothing, and changes no plan.
    pub fn usage(&self) -> Vec<Usage> {
        self.limiter
            .levels(&self.demand(0))
            .iter()
            .map(Usage::new)
            .collect()
    }

    /// [`RateLimiter::pause`] for this key alone.
    pub fn pause(&self, length: Duration) {
        self.limiter
            .adjust(&self.demand(0), None, Adjustment::Pause(length));
    }

    /// Gives this key its whole quota again, and ends any pause or lock-out.
    pub fn reset(&self) {
        self.limiter
            .adjust(&self.demand(0), None, Adjustment::Reset);
    }
}
