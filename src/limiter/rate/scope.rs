//! A rate limiter's verbs, for one key.

use std::time::Duration;

use super::{RateLimiter, Reservation};
use crate::engine::{END_OF_TIME, Miss};
use crate::limiter::{Decision, Demand, Terms};
use crate::value::{Key, Quota, Rejection};

/// One key of a [`RateLimiter`], from [`for_key`](RateLimiter::for_key).
///
/// Counting failed logins: charge before the password is checked, so that guesses made at the same
/// time cannot all slip through, and refund on success.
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
        Self { limiter, key, plan: None }
    }

    #[inline]
    fn demand(&self, cost: u64) -> Demand<'_> {
        Demand { cost, key: self.key, plan: self.plan.as_ref(), ..Demand::ONE }
    }

    /// Uses `plan` in place of the limiter's quota. [`Quota::UNLIMITED`] exempts the key.
    ///
    /// A key that asks under another plan than last time keeps its balance, capped at the new
    /// burst.
    ///
    /// ```
    /// use tower_weir::{Key, Quota, RateLimiter};
    ///
    /// let rate = RateLimiter::new(Quota::per_minute(10));
    /// rate.for_key(Key::new("acme")).with_plan(Quota::per_minute(1000)).try_acquire(500)?;
    /// # Ok::<(), tower_weir::Rejection>(())
    /// ```
    pub fn with_plan(self, plan: Quota) -> Self {
        Self { plan: Some(plan), ..self }
    }

    /// [`RateLimiter::try_acquire`] for this key.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<(), Rejection> {
        let mut miss = Miss::Undecided;
        if cost > 0 && self.plan.is_none() {
            let Err(missed) = self.limiter.take_at_once(cost, self.key, |_, _| ()) else {
                self.limiter.observer().admitted();
                return Ok(());
            };
            miss = missed;
        }
        Self::decide_now(self.limiter, self.demand(cost), miss)
    }

    fn decide_now(limiter: &RateLimiter, demand: Demand<'_>, miss: Miss) -> Result<(), Rejection> {
        if let Some(rejection) = miss.rejection() {
            return Err(limiter.observer().refused(rejection));
        } else if demand.is_free() {
            return Ok(());
        }
        limiter.observer().decided(match limiter.ask(&demand, &Terms::NOW) {
            Decision::Admit(_) => Ok(()),
            Decision::Refuse(rejection) => Err(rejection),
            Decision::Wait(_) => unreachable!("nothing waits for no time"),
        })
    }

    /// [`RateLimiter::acquire`] for this key.
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        let (limiter, key, plan) = (self.limiter.clone(), self.key, self.plan);
        async move {
            let demand = Demand { cost, key, plan: plan.as_ref(), ..Demand::ONE };
            if demand.is_free() {
                return Ok(());
            }
            limiter.observer().decided(match limiter.ask(&demand, &Terms::within(max_wait)) {
                Decision::Admit(_) => Ok(()),
                Decision::Refuse(rejection) => Err(rejection),
                Decision::Wait(waiter) => waiter.wait().await.map(|mut tokens| tokens.spend()),
            })
        }
    }

    /// [`RateLimiter::reserve`] for this key.
    pub fn reserve(&self, cost: u64) -> Result<Reservation, Rejection> {
        let demand = self.demand(cost);
        if demand.is_free() {
            return Ok(Reservation(None));
        }
        let at = self.limiter.address(&demand, true);
        let booking = self.limiter.ledger.with(at, |account, visit| {
            let due = account.due(visit.now, cost, END_OF_TIME, &mut visit.wakeups);
            visit.admitted = due.is_ok();
            due.map(|due| account.book(visit.now, cost, due))
                .map_err(|refusal| refusal.rejection(visit.now))
        });
        let booking = self.limiter.observer().decided(booking)?;
        Ok(Reservation(Some((self.limiter.owner(at), booking))))
    }

    /// Corrects a charge, now that the `actual` cost is known.
    ///
    /// A refund stops at a full bucket. A further charge always succeeds, and can leave a debt that
    /// later requests wait out.
    pub fn settle(&self, charged: u64, actual: u64) {
        if self.plan != Some(Quota::UNLIMITED) {
            self.limiter.correct(&self.demand(charged), actual);
        }
    }

    /// [`RateLimiter::available`] for this key. It spends nothing, and changes no plan.
    pub fn available(&self) -> u64 {
        self.limiter.ledger.with(self.limiter.address(&self.demand(0), false), |account, visit| {
            account.available(visit.now, self.plan.as_ref(), &mut visit.wakeups)
        })
    }

    /// Fills this key's bucket.
    pub fn reset(&self) {
        self.limiter.ledger.with(self.limiter.address(&self.demand(0), false), |account, visit| {
            account.reset(visit.now, &mut visit.wakeups);
        });
    }
}
