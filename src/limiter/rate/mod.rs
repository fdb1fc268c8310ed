//! How often work may start.

mod lane;
mod ledger;
mod scope;
mod tokens;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ledger::{Address, Ledger, Visit};
pub use scope::RateScope;
pub use tokens::Reservation;
pub(super) use tokens::Tokens;
use tokens::{Owner, Waiter};

use super::clock::{self, Clock};
use super::observe::Observer;
use super::{Decision, Demand, Intent, Snapshot, Terms};
use crate::engine::account::{Account, Receipt};
use crate::engine::bucket::{Bucket, Levels};
use crate::engine::{Miss, Time};
use crate::value::{Key, Quota, Reason, Rejection};

/// A token bucket, and one more for each key. Clones share them, and
/// [`RateLayer::from`](crate::RateLayer) makes a layer of one.
///
/// A bucket starts with `burst` tokens and refills at the quota's rate. Over any span `t` it grants
/// at most `burst + rate × t`, and a caller who keeps asking gets all of them.
///
/// | To | Call |
/// |---|---|
/// | go now or not at all | [`try_acquire`](Self::try_acquire) |
/// | wait, with a bound | [`acquire`](Self::acquire) |
/// | book ahead, and do the waiting yourself | [`reserve`](Self::reserve) |
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{Key, Quota, RateLimiter};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_weir::Rejection> {
/// let rate = RateLimiter::new(Quota::per_second(10).burst(2));
///
/// rate.try_acquire(2)?;
/// assert_eq!(rate.available(), 0);
/// rate.acquire(1, Duration::from_secs(1)).await?; // takes 100 ms
///
/// rate.for_key(Key::new("user-42")).try_acquire(2)?; // a bucket of its own
///
/// rate.set_quota(Quota::per_second(50));
/// assert_eq!(rate.snapshot().admitted(), 3);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RateLimiter {
    ledger: Arc<Ledger>,
}

impl RateLimiter {
    /// Makes a limiter on tokio's clock, so it follows `tokio::time::pause`. It needs no runtime.
    pub fn new(quota: Quota) -> Self {
        Self { ledger: Arc::new(Ledger::new(quota, Clock::tokio())) }
    }

    /// Makes a limiter on the processor's cycle counter, which is cheaper to read.
    ///
    /// It ignores `tokio::time::pause`. The first one in a process calibrates the counter, which
    /// blocks for up to 200 ms.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer, RateLimiter};
    ///
    /// let layer = RateLayer::from(RateLimiter::with_fast_clock(Quota::per_second(100)));
    /// ```
    #[cfg(feature = "quanta")]
    pub fn with_fast_clock(quota: Quota) -> Self {
        Self { ledger: Arc::new(Ledger::new(quota, Clock::fast())) }
    }

    /// Names the limiter, for its rejections, headers and logs. Only a named one reports metrics.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLimiter};
    ///
    /// let rate = RateLimiter::new(Quota::per_second(1)).named("api");
    /// assert_eq!(rate.try_acquire(2).unwrap_err().name(), Some("api"));
    /// ```
    ///
    /// # Panics
    ///
    /// If the name is not 1 to 64 printable ASCII characters, or the limiter has another name.
    #[must_use]
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        self.observer().set_name(name);
        self
    }

    /// Takes `cost` tokens if they are there and nobody is waiting for them.
    ///
    /// # Errors
    ///
    /// A refusal charges nothing, and says when to try again.
    #[inline]
    pub fn try_acquire(&self, cost: u64) -> Result<(), Rejection> {
        self.scope().try_acquire(cost)
    }

    /// Takes `cost` tokens, waiting in line for at most `max_wait`.
    ///
    /// # Errors
    ///
    /// Refuses at once, and charges nothing, if the tokens would come too late.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place and its tokens, and those behind it move up.
    pub fn acquire(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        self.scope().acquire(cost, max_wait)
    }

    /// Books `cost` tokens, however far ahead.
    ///
    /// # Errors
    ///
    /// Refuses only if the tokens will never come.
    pub fn reserve(&self, cost: u64) -> Result<Reservation, Rejection> {
        self.scope().reserve(cost)
    }

    /// Corrects a charge, now that the `actual` cost is known. See [`RateScope::settle`].
    pub fn settle(&self, charged: u64, actual: u64) {
        self.scope().settle(charged, actual);
    }

    /// The whole tokens that could be taken now: 0 while in debt, or while anyone waits.
    pub fn available(&self) -> u64 {
        self.scope().available()
    }

    /// The same verbs, for one key's bucket.
    ///
    /// The limiter's own bucket serves callers that have no key. It is not an overall limit.
    #[inline]
    pub fn for_key(&self, key: Key) -> RateScope<'_> {
        RateScope::new(self, Some(key))
    }

    #[inline]
    fn scope(&self) -> RateScope<'_> {
        RateScope::new(self, None)
    }

    /// The default quota.
    pub fn quota(&self) -> Quota {
        self.ledger.quota()
    }

    /// Changes the quota of every key that is not on a [plan](RateScope::with_plan).
    ///
    /// Balances are kept, capped at the new burst. Waiters are timed afresh, and refused if their
    /// tokens would now come too late. It visits every key, locking a small part at a time.
    pub fn set_quota(&self, quota: Quota) {
        self.ledger.set_quota(quota);
    }

    /// Sets how many keys are remembered. The default is 100,000.
    ///
    /// At the cap the keys nearest to a full bucket are forgotten first.
    pub fn set_max_keys(&self, max: usize) {
        self.ledger.set_max_keys(max);
    }

    /// The state and counts at this moment.
    pub fn snapshot(&self) -> Snapshot {
        self.ledger.snapshot()
    }
}

/// What a demand got, other than plain tokens.
enum Claimed {
    Held(Receipt),
    Queued(usize, Time),
}

impl RateLimiter {
    #[inline]
    pub(super) fn observer(&self) -> &Observer {
        &self.ledger.observer
    }

    #[inline]
    fn address<'a>(&self, demand: &Demand<'a>, switch: bool) -> Address<'a> {
        let key = demand.account().map(|key| self.ledger.fingerprints.of(key));
        Address { key, plan: demand.plan, switch }
    }

    fn owner(&self, at: Address<'_>) -> Owner {
        Owner { ledger: self.ledger.clone(), key: at.key }
    }

    /// Takes tokens if one step can, and shows `seen` the bucket after it.
    #[inline(always)]
    pub(super) fn take_at_once(
        &self,
        cost: u64,
        key: Option<Key>,
        seen: impl FnMut(&Bucket, Time),
    ) -> Result<(), Miss> {
        self.ledger.try_take(cost, key, seen)
    }

    #[inline]
    pub(super) fn ask(
        &self,
        demand: &Demand<'_>,
        terms: &Terms<'_>,
    ) -> Decision<Option<Tokens>, Waiter> {
        let at = self.address(demand, true);
        match self.ledger.with(at, |account, visit| claim(account, visit, demand.cost, terms)) {
            Ok(None) => Decision::Admit(None),
            Ok(Some(Claimed::Held(receipt))) => {
                Decision::Admit(Some(Tokens::new(self.owner(at), receipt)))
            }
            Ok(Some(Claimed::Queued(id, now))) => {
                Decision::Wait(Waiter::new(self.owner(at), id, now))
            }
            Err(rejection) => Decision::Refuse(rejection),
        }
    }

    pub(super) fn levels(&self, demand: &Demand<'_>) -> Levels {
        self.ledger.with(self.address(demand, false), |account, visit| {
            account.levels(visit.now, demand.cost, &mut visit.wakeups)
        })
    }

    pub(super) fn correct(&self, demand: &Demand<'_>, actual: u64) {
        self.ledger.with(self.address(demand, false), |account, visit| {
            account.settle(visit.now, demand.cost, actual, &mut visit.wakeups);
        });
    }

    pub(super) fn pause(&self, demand: &Demand<'_>, wait: Duration) {
        self.ledger.with(self.address(demand, false), |account, visit| {
            account.pause(visit.now, clock::after(visit.now, wait), &mut visit.wakeups);
        });
    }
}

#[inline]
fn claim(
    account: &mut Account,
    visit: &mut Visit,
    cost: u64,
    terms: &Terms<'_>,
) -> Result<Option<Claimed>, Rejection> {
    let now = visit.now;
    let deadline = clock::after(now, terms.max_wait);
    let due = account
        .due(now, cost, deadline, &mut visit.wakeups)
        .map_err(|refusal| refusal.rejection(now))?;
    if due > now {
        return queue(account, visit, cost, terms, due, deadline);
    }
    visit.admitted = true;
    if terms.intent == Intent::Hold {
        return Ok(Some(Claimed::Held(account.take_with_receipt(now, now, cost))));
    }
    account.take(now, cost);
    Ok(None)
}

fn queue(
    account: &mut Account,
    visit: &mut Visit,
    cost: u64,
    terms: &Terms<'_>,
    due: Time,
    deadline: Time,
) -> Result<Option<Claimed>, Rejection> {
    let now = visit.now;
    let full = || Rejection::by_rate(Reason::QueueFull, Some(Duration::from_nanos(due - now)));
    if terms.intent == Intent::Shadow {
        // Booking charges the bucket just as the wait would have.
        if terms.queue.is_some_and(|(queue, capacity)| !queue.seat_shadow(capacity, now, due)) {
            return Err(full());
        }
        account.book(now, cost, due);
        visit.admitted = true;
        return Ok(None);
    }
    let seat = terms
        .queue
        .map(|(queue, capacity)| queue.room.seat(capacity).ok_or_else(full))
        .transpose()?;
    Ok(Some(Claimed::Queued(account.join(now, cost, due, deadline, seat), now)))
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter")
            .field("name", &self.observer().name())
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}
