//! The tokens that a replica has bought ahead for one key, and how many it should buy.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::journal::Journal;
use super::ops::{RateOp, RateVerb};
use crate::key::Key;
use crate::quota::value::{Part, Quota};
use crate::time::{Nanos, Time};

/// How many tokens a key has been asking this replica for.
#[derive(Default)]
pub(super) struct DemandRate {
    since: Time,
    tokens: u64,
    per_nano: f64,
}

impl DemandRate {
    #[inline]
    pub(super) fn record(&mut self, now: Time, cost: u64, horizon: Nanos) {
        let elapsed = now - self.since;
        if elapsed >= horizon {
            let latest = self.tokens as f64 / elapsed.as_f64();
            let pull = (elapsed.as_f64() / (horizon * 2).as_f64()).min(1.0);
            self.per_nano += (latest - self.per_nano) * pull;
            self.since = now;
            self.tokens = 0;
        }
        self.add(cost);
    }

    /// Counts tokens without a look at the clock. The next `record` works them into the rate.
    #[inline]
    pub(super) fn add(&mut self, cost: u64) {
        self.tokens = self.tokens.saturating_add(cost);
    }

    fn average(&self, span: Nanos) -> u64 {
        (self.per_nano * span.as_f64()) as u64
    }

    /// The tokens that will be wanted in `span`. A sudden rise counts at once.
    pub(super) fn expected(&self, span: Nanos) -> u64 {
        self.average(span).max(self.tokens)
    }
}

/// Dropping it gives its tokens back, and ends the task that tops it up.
pub(super) struct Stock {
    pub(super) journal: Arc<Journal>,
    pub(super) key: Option<Key>,
    pub(super) quota: Quota,
    /// Whether `quota` is the limit's default, so that a request need not read and compare the two.
    pub(super) is_default: bool,
    pub(super) tokens: u64,
    /// Tokens that the store has granted for a later time, and that time.
    pub(super) booked: u64,
    pub(super) booked_for: Time,
    /// How long the last order had to wait.
    pub(super) last_wait: Nanos,
    /// The stock is topped up when it falls to this. `None` while an order is under way.
    pub(super) low_water: Option<u64>,
    pub(super) running_low: Arc<Notify>,
    /// The latest order. It is cancelled once its answer is in the stock.
    pub(super) order: Option<CancellationToken>,
}

impl Drop for Stock {
    fn drop(&mut self) {
        let charged = self.tokens + self.booked;
        if charged > 0 {
            let refund = RateVerb::Settle {
                charge: None,
                is_plan: true,
                charged,
                actual: 0,
            };
            self.journal.owe(self.key, RateOp::new(&self.quota, refund));
        }
        self.running_low.notify_one();
    }
}

pub(super) struct Draw {
    pub(super) supply: Supply,
    /// It must be carried out once the lock is released.
    pub(super) errand: Option<Errand>,
}

pub(super) enum Supply {
    Granted,
    EmptyUntil(Time),
    AskTheStore,
}

pub(super) enum Errand {
    Start(Arc<Notify>),
    TopUp(Arc<Notify>),
}

/// The most that one replica may hold.
pub(super) fn largest_batch(quota: &Quota, horizon: Nanos) -> u64 {
    let of_part = |part: &Part| match part {
        Part::Bucket(rate) => {
            let earned = rate.count as f64 * horizon.as_f64() / rate.period.as_f64();
            (earned as u64).min(rate.burst / 4)
        }
        Part::Window(_) => 0,
    };
    quota.parts().iter().map(of_part).min().unwrap_or(0)
}

impl Stock {
    #[inline]
    pub(super) fn follows(&self, quota: &Quota) -> bool {
        self.quota.parts() == quota.parts()
    }

    /// The size of the next batch, and the level at which to order again.
    ///
    /// While the quota is used up, each order has to wait. A quiet replica therefore orders again
    /// when it still has enough for one wait, and never runs out. A busy one would run out anyway.
    pub(super) fn next_batch(&self, demand: &DemandRate, horizon: Nanos) -> (u64, u64) {
        let largest = largest_batch(&self.quota, horizon);
        match demand.expected(horizon + self.last_wait * 2) {
            wanted if wanted > largest => (largest, largest / 4),
            wanted => (wanted, demand.average(self.last_wait).max(wanted / 4)),
        }
    }

    #[inline]
    pub(super) fn take_surplus(&mut self, cost: u64) -> bool {
        let surplus = self.tokens.saturating_sub(self.low_water.unwrap_or(0));
        let is_enough = self.booked == 0 && surplus > cost;
        if is_enough {
            self.tokens -= cost;
        }
        is_enough
    }

    /// `heard_at` is when the store last spoke of this key.
    #[inline]
    pub(super) fn take(&mut self, now: Time, cost: u64, heard_at: Time) -> Draw {
        if self.booked > 0 && self.booked_for <= now {
            self.tokens += std::mem::take(&mut self.booked);
        }
        let supply = if self.tokens >= cost {
            self.tokens -= cost;
            Supply::Granted
        } else if self.booked >= cost && now < heard_at + Nanos::SECOND {
            Supply::EmptyUntil(self.booked_for)
        } else {
            Supply::AskTheStore
        };
        let is_low = |low: &mut u64| self.booked == 0 && self.tokens <= *low;
        let errand = self
            .low_water
            .take_if(is_low)
            .map(|_| Errand::TopUp(self.running_low.clone()));
        Draw { supply, errand }
    }
}
