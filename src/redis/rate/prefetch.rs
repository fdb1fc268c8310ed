//! Buys tokens from the store before they are needed, so that most requests need no round trip.
//!
//! A replica keeps a *stock* for each busy key, and a task tops it up when it runs low. The stock and
//! the tokens on order are together never more than one batch. The store has granted all of them, so
//! the fleet never goes over its quota. It only spends some tokens later than the store thinks.
//!
//! When the quota is used up, an order is a booking for a later time. The replicas then take turns.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::known::Known;
use super::ops::RateVerb;
use super::shared::SharedRate;
use crate::clock;
use crate::key::Key;
use crate::limit::decision::Miss;
use crate::quota::value::{NANOS_PER_SECOND, Part, Quota};
use crate::time::Time;

/// A batch for fewer requests than this would save too little to be worth being less exact.
const SMALLEST_BATCH: u64 = 8;
const LONGEST_BOOKING: Duration = Duration::from_secs(10);

/// How many tokens a key has been asking this replica for.
#[derive(Default)]
pub(super) struct DemandRate {
    since: Time,
    tokens: u64,
    per_nano: f64,
}

impl DemandRate {
    #[inline]
    fn record(&mut self, now: Time, cost: u64, horizon: Time) {
        let elapsed = now.saturating_sub(self.since);
        if elapsed >= horizon {
            let latest = self.tokens as f64 / elapsed as f64;
            let weight = (elapsed as f64 / (2 * horizon) as f64).min(1.0);
            self.per_nano += (latest - self.per_nano) * weight;
            (self.since, self.tokens) = (now, 0);
        }
        self.add(cost);
    }

    /// Counts tokens without a look at the clock. The next `record` works them into the rate.
    #[inline]
    fn add(&mut self, cost: u64) {
        self.tokens = self.tokens.saturating_add(cost);
    }

    fn average(&self, span: Time) -> u64 {
        (self.per_nano * span as f64) as u64
    }

    /// The tokens that will be wanted in `span`. A sudden rise counts at once.
    fn expected(&self, span: Time) -> u64 {
        self.average(span).max(self.tokens)
    }
}

pub(super) struct Stock {
    quota: Quota,
    /// Whether `quota` is the limit's default, so that a request need not read and compare the two.
    pub(super) is_default: bool,
    tokens: u64,
    /// Tokens that the store has granted for a later time, and that time.
    booked: (u64, Time),
    /// How long the last order had to wait.
    last_wait: Time,
    /// The stock is topped up when it falls to this. `None` while an order is under way.
    low_water: Option<u64>,
    running_low: Arc<Notify>,
}

/// What the stock did for a request.
pub(super) struct Lookup {
    pub(super) outcome: Outcome,
    /// It must be carried out once the lock is released.
    pub(super) errand: Option<Errand>,
}

pub(crate) enum Outcome {
    Granted,
    /// The stock is empty until then.
    EmptyUntil(Time),
    AskTheStore,
}

pub(super) enum Errand {
    Start(Arc<Notify>),
    TopUp(Arc<Notify>),
}

/// The most that one replica may hold: what the quota earns in `horizon`, and a quarter of its burst.
fn largest_batch(quota: &Quota, horizon: Time) -> u64 {
    let of_part = |part: &Part| match part {
        Part::Bucket(rate) => {
            let earned = rate.count as f64 * horizon as f64 / rate.period as f64;
            (earned as u64).min(rate.burst / 4)
        }
        Part::Window(_) => 0,
    };
    quota.parts().iter().map(of_part).min().unwrap_or(0)
}

impl Stock {
    /// The size of the next batch, and the level at which to order again.
    ///
    /// While the quota is used up, each order has to wait. A quiet replica therefore orders again
    /// when it still has enough for one wait, and never runs out. A busy one would run out anyway.
    fn next_batch(&self, demand: &DemandRate, horizon: Time) -> (u64, u64) {
        let largest = largest_batch(&self.quota, horizon);
        match demand.expected(horizon + 2 * self.last_wait) {
            wanted if wanted > largest => (largest, largest / 4),
            wanted => (wanted, demand.average(self.last_wait).max(wanted / 4)),
        }
    }

    /// Takes tokens if that leaves enough. The time then makes no difference, so no clock is read.
    #[inline]
    fn take_surplus(&mut self, cost: u64) -> bool {
        let surplus = self.tokens.saturating_sub(self.low_water.unwrap_or(0));
        let is_enough = self.booked.0 == 0 && surplus > cost;
        if is_enough {
            self.tokens -= cost;
        }
        is_enough
    }

    /// `heard_at` is when the store last spoke of this key.
    #[inline]
    fn take(&mut self, now: Time, cost: u64, heard_at: Time) -> Lookup {
        if self.booked.0 > 0 && self.booked.1 <= now {
            self.tokens += std::mem::take(&mut self.booked.0);
        }
        let outcome = if self.tokens >= cost {
            self.tokens -= cost;
            Outcome::Granted
        } else if self.booked.0 >= cost && now < heard_at + NANOS_PER_SECOND {
            Outcome::EmptyUntil(self.booked.1)
        } else {
            Outcome::AskTheStore
        };
        let is_low = |low: &mut u64| self.booked.0 == 0 && self.tokens <= *low;
        let errand = self
            .low_water
            .take_if(is_low)
            .map(|_| Errand::TopUp(self.running_low.clone()));
        Lookup { outcome, errand }
    }
}

impl Known {
    pub(super) fn take_from_stock(
        &mut self,
        now: Time,
        quota: &Quota,
        cost: u64,
        horizon: Time,
    ) -> Lookup {
        self.demand.record(now, cost, horizon);
        match self
            .stock
            .as_mut()
            .filter(|stock| stock.quota.parts() == quota.parts())
        {
            Some(stock) => stock.take(now, cost, self.heard_at),
            None => Lookup {
                outcome: Outcome::AskTheStore,
                errand: self.start_stock(now, quota, cost, horizon),
            },
        }
    }

    /// A quiet key needs a stock too once it is being refused. Otherwise the bookings of busier
    /// replicas would leave it nothing.
    #[cold]
    fn start_stock(
        &mut self,
        now: Time,
        quota: &Quota,
        cost: u64,
        horizon: Time,
    ) -> Option<Errand> {
        let smallest = cost.saturating_mul(SMALLEST_BATCH);
        let was_refused = now < self.refusal.holds_until + NANOS_PER_SECOND;
        let is_wanted = was_refused || self.demand.expected(horizon) >= smallest;
        if self.stock.is_some() || !is_wanted || largest_batch(quota, horizon) < smallest {
            return None;
        }
        let running_low = Arc::new(Notify::new());
        self.stock = Some(Box::new(Stock {
            quota: *quota,
            is_default: false,
            tokens: 0,
            booked: (0, 0),
            last_wait: self
                .refusal
                .due
                .saturating_sub(self.heard_at)
                .min(NANOS_PER_SECOND),
            low_water: None,
            running_low: running_low.clone(),
        }));
        Some(Errand::Start(running_low))
    }

    /// Returns false if there is no stock to put them into.
    pub(super) fn put_back_in_stock(&mut self, quota: &Quota, tokens: u64) -> bool {
        let stock = self.stock.as_mut().filter(|stock| stock.quota == *quota);
        stock.map(|stock| stock.tokens += tokens).is_some()
    }

    /// Ends the stock, and returns what must go back to the store.
    pub(super) fn close_stock(&mut self) -> Option<(Quota, u64)> {
        self.stock
            .take()
            .map(|stock| (stock.quota, stock.tokens + stock.booked.0))
    }
}

impl SharedRate {
    /// The fast path, for a caller on the default quota who will not wait.
    #[inline]
    pub(crate) fn try_take(self: &Arc<Self>, cost: u64, key: Option<Key>) -> Result<(), Miss> {
        let (common, horizon) = (&self.replica.common, self.usable_horizon());
        if horizon == 0 || cost == 0 || common.draining.is_on() {
            return Err(Miss::Undecided);
        }
        let lookup = self.known.get(common, key, |known| {
            let stock = known.stock.as_mut().filter(|stock| stock.is_default)?;
            if stock.take_surplus(cost) {
                known.demand.add(cost);
                return Some((Ok(()), None));
            }
            let now = self.clock.now();
            let Lookup { outcome, errand } = stock.take(now, cost, known.heard_at);
            let result = match outcome {
                Outcome::Granted => Ok(()),
                Outcome::EmptyUntil(due) => Err(Miss::Short(due - now)),
                // The slower path counts this request.
                Outcome::AskTheStore => return Some((Err(Miss::Undecided), errand)),
            };
            known.demand.record(now, cost, horizon);
            Some((result, errand))
        });
        let (result, errand) = lookup.flatten().ok_or(Miss::Undecided)?;
        if let Some(errand) = errand {
            self.run_errand(key, errand);
        }
        result.inspect(|()| _ = self.replica.admitted.fetch_add(1, Relaxed))
    }

    /// It is 0 under a lock-out, which only the store can know of.
    #[inline]
    pub(super) fn usable_horizon(&self) -> Time {
        if self.may_be_locked() {
            0
        } else {
            self.prefetch_horizon()
        }
    }

    pub(super) fn run_errand(self: &Arc<Self>, key: Option<Key>, errand: Errand) {
        match errand {
            Errand::TopUp(running_low) => running_low.notify_one(),
            Errand::Start(running_low) => {
                self.store
                    .runtime()
                    .spawn(keep_stocked(Arc::downgrade(self), key, running_low));
            }
        }
    }

    /// Runs `f` on the key, unless its stock is no longer the one that belongs to `running_low`.
    fn with_stock<T>(
        &self,
        key: Option<Key>,
        running_low: &Arc<Notify>,
        f: impl FnOnce(&mut Stock, &DemandRate) -> T,
    ) -> Option<T> {
        self.known.get(&self.replica.common, key, |known| {
            let stock = known
                .stock
                .as_mut()
                .filter(|s| Arc::ptr_eq(&s.running_low, running_low));
            Some(f(stock?, &known.demand))
        })?
    }

    /// Orders a batch. Returns when whatever is left goes back, or `None` if the stock has been closed.
    async fn top_up(self: &Arc<Self>, key: Option<Key>, running_low: &Arc<Notify>) -> Option<Time> {
        let horizon = self.prefetch_horizon();
        let (quota, (batch, low_water), held) =
            self.with_stock(key, running_low, |stock, demand| {
                (stock.quota, stock.next_batch(demand, horizon), stock.tokens)
            })?;
        let order = batch.saturating_sub(held);
        let taken = match order {
            0 => None,
            _ => self
                .take(key, &quota, order, LONGEST_BOOKING)
                .await
                .ok()
                .and_then(Result::ok),
        };
        let now = self.clock.now();
        let due = taken.as_ref().map_or(now, |tokens| tokens.due);
        let expires = self.with_stock(key, running_low, |stock, _| {
            stock.last_wait = due.saturating_sub(now);
            // After an order that failed, the next one waits until the stock has expired.
            stock.low_water = (order == 0 || taken.is_some()).then_some(low_water);
            stock.booked = (if taken.is_some() { order } else { 0 }, due);
            due + 4 * horizon + 2 * stock.last_wait
        })?;
        if let Some(tokens) = taken {
            tokens.spend();
        }
        Some(expires)
    }

    pub(super) fn return_stock(&self, key: Option<Key>, (quota, tokens): (Quota, u64)) {
        if tokens > 0 {
            self.owe(
                key,
                &quota,
                RateVerb::Settle {
                    at: None,
                    charged: tokens,
                    actual: 0,
                },
            );
        }
    }
}

/// It holds the limit weakly while it sleeps, so that it does not keep the limit alive.
async fn keep_stocked(limit: Weak<SharedRate>, key: Option<Key>, running_low: Arc<Notify>) {
    loop {
        let Some(shared) = limit.upgrade() else {
            return;
        };
        let Some(expires) = shared.top_up(key, &running_low).await else {
            return;
        };
        let time_left = Duration::from_nanos(expires.saturating_sub(shared.clock.now()));
        drop(shared);
        if clock::Deadline::after(time_left)
            .limit(running_low.notified())
            .await
            .is_none()
        {
            break;
        }
    }
    if let Some(shared) = limit.upgrade()
        && shared.with_stock(key, &running_low, |_, _| ()).is_some()
        && let Some(Some(left)) = shared
            .known
            .get(&shared.replica.common, key, Known::close_stock)
    {
        shared.return_stock(key, left);
    }
}
