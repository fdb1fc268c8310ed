//! Buys tokens from the store before they are needed, so that most requests need no round trip.
//!
//! A replica keeps a *stock* for each busy key, and a task tops it up when it runs low. The stock and
//! the tokens on order are together never more than one batch. The store has granted all of them, so
//! the fleet never goes over its quota. It only spends some tokens later than the store thinks.
//!
//! When the quota is used up, an order is a booking for a later time. The replicas then take turns.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::claim::Claim;
use super::journal::Journal;
use super::known::Known;
use super::shared::SharedRate;
use super::stock::{DemandRate, Draw, Errand, Stock, Supply, largest_batch};
use super::tokens::SharedTokens;
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::decision::Demand;
use crate::quota::value::Quota;
use crate::time::{Nanos, Time};

/// A batch for fewer requests than this would save too little to be worth being less exact.
const SMALLEST_BATCH: u64 = 8;
const LONGEST_BOOKING: Duration = Duration::from_secs(10);

impl Known {
    pub(super) fn take_from_stock(
        &mut self,
        journal: &Arc<Journal>,
        now: Time,
        claim: &Claim,
        horizon: Nanos,
    ) -> Draw {
        self.demand.record(now, claim.cost, horizon);
        let stock = self.stock.as_mut();
        match stock.filter(|stock| stock.follows(&claim.quota)) {
            Some(stock) => stock.take(now, claim.cost, self.heard_at),
            None => Draw {
                supply: Supply::AskTheStore,
                errand: self.start_stock(journal, now, claim, horizon),
            },
        }
    }

    /// A quiet key needs a stock too once it is being refused. Otherwise the bookings of busier
    /// replicas would leave it nothing.
    #[cold]
    fn start_stock(
        &mut self,
        journal: &Arc<Journal>,
        now: Time,
        claim: &Claim,
        horizon: Nanos,
    ) -> Option<Errand> {
        let smallest = claim.cost.saturating_mul(SMALLEST_BATCH);
        let was_refused = now < self.refusal.holds_until + Nanos::SECOND;
        let is_wanted = was_refused || self.demand.expected(horizon) >= smallest;
        let is_possible = self.stock.is_none() && self.paused_until <= now;
        if !is_possible || !is_wanted || largest_batch(&claim.quota, horizon) < smallest {
            return None;
        }
        let running_low = Arc::new(Notify::new());
        self.stock = Some(Box::new(Stock {
            journal: journal.clone(),
            key: self.key,
            quota: claim.quota,
            is_default: false,
            tokens: 0,
            booked: 0,
            booked_for: Time::EPOCH,
            last_wait: (self.refusal.due - self.heard_at).min(Nanos::SECOND),
            low_water: None,
            running_low: running_low.clone(),
            order: None,
        }));
        Some(Errand::Start(running_low))
    }

    /// Closes a stock of another quota. If that has an order under way, it returns the order instead.
    fn try_close_old_stock(&mut self, quota: &Quota) -> Option<CancellationToken> {
        let stock = self.stock.as_ref().filter(|stock| !stock.follows(quota))?;
        let order = stock.order.clone().filter(|order| !order.is_cancelled());
        if order.is_none() {
            self.stock = None;
        }
        order
    }

    /// Returns false if there is no stock to put them into.
    pub(super) fn put_back_in_stock(&mut self, quota: &Quota, tokens: u64) -> bool {
        let stock = self.stock.as_mut().filter(|stock| stock.quota == *quota);
        stock.map(|stock| stock.tokens += tokens).is_some()
    }
}

impl SharedRate {
    /// Takes from a stock that has plenty. The time then makes no difference, so no clock is read, and
    /// the charge is dated to when the tokens were bought.
    #[inline]
    pub(super) fn take_surplus(&self, demand: &Demand) -> Option<Time> {
        if demand.plan.is_some() || self.usable_horizon(demand.key) == Nanos::ZERO {
            return None;
        }
        self.known.admit(&self.replica.common, demand.key, |known| {
            let stock = known.stock.as_mut().filter(|stock| stock.is_default)?;
            stock.take_surplus(demand.cost).then(|| {
                known.demand.add(demand.cost);
                known.heard_at
            })
        })
    }

    /// It is 0 under a lock-out, which only the store can know of, and while nobody may pass the key's waiters.
    #[inline]
    pub(super) fn usable_horizon(&self, key: Option<Key>) -> Nanos {
        let horizon = self.prefetch_horizon();
        let is_usable = horizon > Nanos::ZERO
            && !self.may_be_locked()
            && !self.queues.has_waiters(key)
            && self.all_paused_for().is_zero();
        if is_usable { horizon } else { Nanos::ZERO }
    }

    pub(super) fn run_errand(self: &Arc<Self>, key: Option<Key>, errand: Errand) {
        match errand {
            Errand::TopUp(running_low) => running_low.notify_one(),
            Errand::Start(running_low) => {
                let task = keep_stocked(Arc::downgrade(self), key, running_low);
                self.store().runtime().spawn(task);
            }
        }
    }

    /// Gives back a stock that was bought under another quota, ahead of the operation that follows.
    ///
    /// The store converts a balance to the quota of each order or request. A late order would therefore use
    /// up the new quota's tokens, and a late refund would add to them. An order starts under the key's lock
    /// and only for an open stock, so none can follow the refund.
    pub(super) async fn close_old_stock(&self, key: Option<Key>, quota: &Quota) {
        let try_close = |known: &mut Known| known.try_close_old_stock(quota);
        while let Some(order) = self.with_known(key, try_close).flatten() {
            order.cancelled().await;
        }
    }

    /// Runs `f` on the key, unless its stock is no longer the one that belongs to `running_low`.
    fn with_stock<T>(
        &self,
        key: Option<Key>,
        running_low: &Arc<Notify>,
        f: impl FnOnce(&mut Stock, &DemandRate) -> T,
    ) -> Option<T> {
        self.with_known(key, |known| {
            let stock = known
                .stock
                .as_mut()
                .filter(|s| Arc::ptr_eq(&s.running_low, running_low));
            Some(f(stock?, &known.demand))
        })?
    }

    /// Orders a batch. Returns when whatever is left goes back, or `None` if the stock has been closed.
    async fn top_up(self: &Arc<Self>, key: Option<Key>, running_low: &Arc<Notify>) -> Option<Time> {
        // A flush closes the stock, and must then wait for this order to go back.
        let _unfinished = self.store().unfinished().token();
        let horizon = self.prefetch_horizon();
        let under_way = CancellationToken::new();
        let _ends_the_order = under_way.drop_guard_ref();
        let (quota, (batch, low_water), held) =
            self.with_stock(key, running_low, |stock, demand| {
                stock.order = Some(under_way.clone());
                (stock.quota, stock.next_batch(demand, horizon), stock.tokens)
            })?;
        let order = batch.saturating_sub(held);
        let claim = Claim {
            key,
            quota,
            is_plan: true,
            cost: order,
        };
        let taken = match order {
            0 => None,
            _ => self.take(&claim, LONGEST_BOOKING).await.ok(),
        };
        let taken = taken.and_then(Result::ok);
        let now = self.now();
        let due = taken.as_ref().map_or(now, SharedTokens::due);
        let expires = self.with_stock(key, running_low, |stock, _| {
            stock.last_wait = due - now;
            // After an order that failed, the next one waits until the stock has expired.
            stock.low_water = (order == 0 || taken.is_some()).then_some(low_water);
            let granted = if taken.is_some() { order } else { 0 };
            if due > now {
                stock.booked = granted;
                stock.booked_for = due;
            } else {
                // As a booking, they would not be due for a request that has read the clock already.
                stock.tokens += granted;
            }
            due + horizon * 4 + stock.last_wait * 2
        })?;
        if let Some(tokens) = taken {
            tokens.spend();
        }
        Some(expires)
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
        let time_left = shared.now().until(expires);
        drop(shared);
        let ran_low = Deadline::after(time_left).limit(running_low.notified());
        if ran_low.await.is_none() {
            break;
        }
    }
    if let Some(shared) = limit.upgrade() {
        let is_this = |stock: &mut Box<Stock>| Arc::ptr_eq(&stock.running_low, &running_low);
        shared.with_known(key, |known| known.stock.take_if(is_this));
    }
}
