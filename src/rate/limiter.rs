//! The public handle of a local rate limit.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use super::reservation::Reservation;
use super::scope::RateScope;
use super::shards::RateCore;
use crate::clock::Clock;
use crate::key::Key;
use crate::limit::interface::{Limit, Sending};
use crate::limit::snapshot::Snapshot;
use crate::limit::usage::Usage;
use crate::quota::value::Quota;
use crate::rejection::Rejection;

/// A rate limit that you call yourself. Clones share it, and [`RateLayer::from`](crate::RateLayer)
/// makes a layer of it.
///
/// Each key has a [`Quota`] of its own. Callers that give no key share one more, which is not a limit on
/// the sum of all keys.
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
    pub(crate) core: Arc<RateCore>,
    pub(crate) saver: Option<Arc<dyn Saver>>,
}

/// A limiter's state file, which stays open for as long as the limiter has it.
pub(crate) trait Saver: Send + Sync + RefUnwindSafe {
    fn save(&self) -> Sending;
}

impl RateLimiter {
    /// Makes a limiter. It needs no runtime, and in tests it follows `tokio::time::pause`.
    pub fn new(quota: Quota) -> Self {
        Self::with_clock(quota, Clock::for_rates())
    }

    fn with_clock(quota: Quota, clock: Clock) -> Self {
        Self {
            core: Arc::new(RateCore::new(quota, clock)),
            saver: None,
        }
    }

    /// Makes a limiter whose calendar says that it is now `start`. Use it with `tokio::time::pause`
    /// to test the end of a day or a month.
    ///
    /// ```
    /// use std::time::{Duration, UNIX_EPOCH};
    /// use tower_weir::RateLimiter;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let new_years_eve = UNIX_EPOCH + Duration::from_secs(1_798_761_540); // 2026, at 23:59 UTC
    /// let rate = RateLimiter::with_start_time("100 per calendar month".parse()?, new_years_eve);
    /// rate.try_acquire(100)?;
    ///
    /// tokio::time::advance(Duration::from_secs(60)).await;
    /// assert_eq!(rate.available(), 100);
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "calendar")]
    pub fn with_start_time(quota: Quota, start: std::time::SystemTime) -> Self {
        Self::with_clock(quota, Clock::starting_at(start))
    }

    /// Names the limiter in its rejections, headers and logs. Only a named limiter reports metrics.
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
        self.core.common.observer.set_name(name);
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

    /// Takes `cost` tokens, waiting in a queue for at most `max_wait`.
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

    /// Takes `cost` tokens even if that is more than the burst, by taking a burst at a time. A limit
    /// in bytes a second needs this.
    ///
    /// Each chunk waits for at most `max_wait`. If the quota is lowered meanwhile, the remaining chunks
    /// get smaller and slower.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{Quota, RateLimiter};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), tower_weir::Rejection> {
    /// let bytes = RateLimiter::new(Quota::per_second(1_000_000).burst(64_000));
    /// bytes.acquire_in_chunks(5_064_000, Duration::MAX).await?; // takes 5 s
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Refuses if a chunk would come too late, or the quota admits nothing.
    ///
    /// # Cancel safety
    ///
    /// After an error or a drop, the chunks that were already taken stay spent.
    pub fn acquire_in_chunks(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Rejection>> + Send + Sync + use<> {
        self.scope().acquire_in_chunks(cost, max_wait)
    }

    /// Books `cost` tokens, however far ahead.
    ///
    /// # Errors
    ///
    /// Refuses only if the tokens will never come.
    pub fn reserve(&self, cost: u64) -> Result<Reservation, Rejection> {
        self.scope().reserve(cost)
    }

    /// Corrects a charge, as [`RateScope::settle`] does for one key.
    pub fn settle(&self, charged: u64, actual: u64) {
        self.scope().settle(charged, actual);
    }

    /// The whole tokens that could be taken now: 0 while in debt, or while anyone waits.
    pub fn available(&self) -> u64 {
        self.scope().available()
    }

    /// What callers without a key have used of each quota. See [`Usage`].
    pub fn usage(&self) -> Vec<Usage> {
        self.scope().usage()
    }

    /// Grants nothing to any key for `length`. Use it when a provider announces a pause in a way
    /// of its own. [`RateScope::pause`] pauses one key.
    ///
    /// Those who waited then resume at the steady rate, and not all at once. A pause never shortens
    /// an earlier one.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_weir::{Quota, RateLimiter};
    ///
    /// let rate = RateLimiter::new(Quota::per_second(10));
    /// rate.pause(Duration::from_secs(30));
    /// assert!(rate.try_acquire(1).unwrap_err().retry_after() > Some(Duration::from_secs(29)));
    /// ```
    pub fn pause(&self, length: Duration) {
        self.core.pause_all(length);
    }

    /// The same methods, for one key.
    #[inline]
    pub fn for_key(&self, key: Key) -> RateScope<'_> {
        RateScope::new(&self.core, Some(key))
    }

    #[inline]
    fn scope(&self) -> RateScope<'_> {
        RateScope::new(&self.core, None)
    }

    /// The default quota.
    pub fn quota(&self) -> Quota {
        self.core.quota()
    }

    /// Changes the quota of every key that is not on a [plan](RateScope::with_plan).
    ///
    /// A bucket keeps its balance, capped at the new burst, and a window keeps the amount used.
    /// Waiters get new times, and are refused if their tokens would now come too late. The call visits
    /// every key, but locks only a small part of them at a time.
    pub fn set_quota(&self, quota: Quota) {
        self.core.set_quota(quota);
    }

    /// Sets how many keys are remembered. The default is 100,000.
    ///
    /// When the table is full, the keys that have used the least of their quota are forgotten.
    pub fn set_max_keys(&self, max: usize) {
        self.core.set_max_keys(max);
    }

    /// Lets at most `max` callers of [`acquire`](Self::acquire) wait, over all keys. By default any
    /// number may wait. A layer has [a bound of its own](crate::LimitLayer::max_queue).
    pub fn set_max_queue(&self, max: usize) {
        self.core.common.set_max_queue(max);
    }

    /// The state and counts at this moment.
    pub fn snapshot(&self) -> Snapshot {
        self.core.snapshot()
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
