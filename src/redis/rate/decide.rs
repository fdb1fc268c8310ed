//! A shared rate limit as a [`Limit`].

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};

use super::grant::SharedTokens;
use super::known::Known;
use super::prefetch::{Errand, Outcome};
use super::recovery::Fallback;
use super::shared::SharedRate;
use crate::clock;
use crate::key::Key;
use crate::limit::decision::{Decision, Demand, Intent, Terms};
use crate::limit::grant::Grant;
use crate::limit::interface::Answer;
use crate::limit::interface::{Adjustment, Capabilities, Common, Limit};
use crate::limit::snapshot::Snapshot;
use crate::quota::value::Quota;
use crate::rate::state::access::Levels;
use crate::rate::state::key::Shortage;
use crate::redis::link::{Failure, store_down};
use crate::redis::queue::OwnedTerms;
use crate::rejection::Rejection;
use crate::time::Time;

/// What this replica can say about a request without asking the store.
enum Local {
    FromStock,
    Short(Shortage),
    Unknown,
}

impl Known {
    /// Repeats the last refusal, if that still holds for this request.
    fn repeat_refusal(&self, now: Time, quota: &Quota, cost: u64) -> Option<Time> {
        let meters = self
            .meters
            .as_ref()
            .filter(|_| now < self.refusal.holds_until)?;
        if cost < self.refusal.cost || !meters.follows(quota) {
            return None;
        }
        let later = meters.due(now, cost).filter(|_| cost > self.refusal.cost);
        Some(self.refusal.due.max(later.unwrap_or(0)))
    }
}

impl SharedRate {
    #[inline]
    fn decide_locally(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        now: Time,
    ) -> Local {
        let horizon = self.usable_horizon();
        let mut errand = None;
        let local = self.known.get(&self.replica.common, key, |known| {
            let mut due = None;
            if horizon > 0 {
                let lookup = known.take_from_stock(now, quota, cost, horizon);
                errand = lookup.errand;
                if let (Some(Errand::Start(_)), Some(stock)) = (&errand, &mut known.stock) {
                    // This is under the key's lock, which `set_quota` takes after its change.
                    stock.is_default = *quota == self.quota();
                }
                match lookup.outcome {
                    Outcome::Granted => return Local::FromStock,
                    Outcome::EmptyUntil(time) => due = Some(time),
                    Outcome::AskTheStore => {}
                }
            }
            match due.or_else(|| known.repeat_refusal(now, quota, cost)) {
                Some(due) if known.locked_until > now => Local::Short(Shortage::LockedUntil(due)),
                Some(due) => Local::Short(Shortage::TooLate(Some(due))),
                None => Local::Unknown,
            }
        });
        if let Some(errand) = errand {
            self.run_errand(key, errand);
        }
        local.unwrap_or(Local::Unknown)
    }

    /// Asks the store, or decides alone if it is away. The request does not wait for tokens.
    pub(super) async fn take_now(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
    ) -> Result<Result<SharedTokens, Shortage>, Rejection> {
        match self.take(key, quota, cost, Duration::ZERO).await {
            Ok(result) => Ok(result),
            Err(Failure::Backlog) => Err(self.overloaded()),
            Err(Failure::Outage) => self.take_now_alone(key, quota, cost),
        }
    }

    fn take_now_alone(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
    ) -> Result<Result<SharedTokens, Shortage>, Rejection> {
        self.replica.common.observer.store_failed();
        match self.fall_back(key, quota, cost, Duration::ZERO) {
            Fallback::Granted(tokens) => Ok(Ok(tokens)),
            Fallback::Short(shortage) => Ok(Err(self.for_client(key, quota, cost, shortage))),
            Fallback::Refused => Err(store_down()),
        }
    }

    pub(super) fn overloaded(&self) -> Rejection {
        self.replica.common.observer.store_failed();
        store_down()
    }

    fn conclude(&self, taken: Result<SharedTokens, Shortage>) -> Result<Grant, Rejection> {
        taken
            .map(Grant::from)
            .map_err(|shortage| shortage.rejection(self.clock.now()))
    }

    /// A waiter on the default quota starts again when that changes, and so is timed afresh.
    async fn wait_under_current_quota(
        self: Arc<Self>,
        demand: Demand,
        terms: OwnedTerms,
        mut known_due: Option<Time>,
    ) -> Result<Grant, Rejection> {
        loop {
            let changed = pin!(self.quota_changed.notified());
            let (key, quota) = self.resolve(&demand);
            if quota.is_unlimited() {
                return Ok(Grant::Free);
            } else if demand.cost > quota.max_cost() {
                return self.conclude(Err(Shortage::TooCostly));
            }
            let waiting = pin!(self.wait(key, &quota, demand.cost, &terms, known_due.take()));
            if demand.quota.is_some() {
                return self.conclude(waiting.await?);
            } else if let Either::Left((taken, _)) = select(waiting, changed).await {
                return self.conclude(taken?);
            }
        }
    }
}

impl Limit for Arc<SharedRate> {
    fn common(&self) -> &Common {
        &self.replica.common
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            shared: true,
            prefetches: self.prefetch_horizon() > 0,
            ..Default::default()
        }
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        let ((key, quota), cost, now) = (self.resolve(demand), demand.cost, self.clock.now());
        if cost > quota.max_cost() {
            return Decision::Refuse(Shortage::TooCostly.rejection(now));
        }
        let may_wait = !terms.max_wait.is_zero();
        let local = match quota.is_unlimited() {
            true => Local::FromStock,
            false => self.decide_locally(key, &quota, cost, now),
        };
        let known_due = match local {
            Local::FromStock if terms.intent == Intent::Use || quota.is_unlimited() => {
                self.replica.admitted.fetch_add(1, Relaxed);
                return Decision::Admit(Grant::Charged(self.store.store_time(now)));
            }
            Local::FromStock => {
                let limit = Some(self.clone());
                let tokens = SharedTokens {
                    limit,
                    key,
                    quota,
                    cost,
                    due: now,
                    receipt: None,
                };
                return Decision::Admit(tokens.into());
            }
            Local::Short(Shortage::TooLate(Some(due)))
                if due <= clock::after(now, terms.max_wait) =>
            {
                Some(due)
            }
            Local::Short(shortage) => return Decision::Refuse(shortage.rejection(now)),
            Local::Unknown => None,
        };
        let (limit, runtime) = (self.clone(), self.store.runtime());
        if may_wait {
            let waiting =
                limit.wait_under_current_quota(*demand, OwnedTerms::new(terms), known_due);
            self.replica.wait(runtime, terms.intent, waiting)
        } else if self.store.is_up(key) {
            let asking = async move { limit.conclude(limit.take_now(key, &quota, cost).await?) };
            self.replica.wait(runtime, terms.intent, asking)
        } else {
            self.take_now_alone(key, &quota, cost)
                .and_then(|taken| self.conclude(taken))
                .into()
        }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            limit: self.quota().max_cost(),
            queued: self.queues.len(),
            keys: self.known.len(),
            ..self
                .common()
                .observer
                .snapshot(self.replica.admitted.load(Relaxed))
        }
    }

    fn set_max_keys(&self, max: usize) {
        self.known.set_max_keys(max);
    }

    fn adjust(&self, demand: &Demand, at: Option<Time>, adjustment: Adjustment) {
        let ((key, quota), cost) = (self.resolve(demand), demand.cost);
        match (adjustment, at) {
            _ if quota.is_unlimited() => {}
            (Adjustment::Settle(actual), _) => self.settle((key, &quota), at, cost, actual),
            (Adjustment::Undo, _) => self.undo_local_grant(key, &quota, cost),
            (Adjustment::Keep(lock), Some(at)) => self.keep((key, &quota), at, cost, lock),
            // Layers rule the others out for a shared limit.
            _ => {}
        }
    }

    fn levels(&self, demand: &Demand) -> Levels {
        let ((key, quota), now) = (self.resolve(demand), self.clock.now());
        let levels = self.known.get(self.common(), key, |known| {
            // During an outage the fleet's balance is not known, so there is nothing true to report.
            let meters = known.meters.as_ref().filter(|_| known.allowance.is_none());
            let mut levels = meters
                .filter(|meters| meters.follows(&quota))?
                .levels(now, demand.cost);
            if known.locked_until > now {
                let locked_for = Duration::from_nanos(known.locked_until - now);
                levels
                    .iter_mut()
                    .for_each(|level| level.hold_back(locked_for));
            }
            Some(levels)
        });
        levels.flatten().unwrap_or_default()
    }

    fn current_levels(&self, demand: &Demand) -> Answer<Levels> {
        let (limit, demand) = (self.clone(), *demand);
        Box::pin(async move { Ok(limit.peek(&demand).await?.1) })
    }

    fn reset(&self, demand: &Demand) -> Answer<()> {
        let (limit, demand) = (self.clone(), *demand);
        Box::pin(async move { limit.reset_key(&demand).await })
    }

    fn expect_lock_outs(&self) {
        self.may_be_locked.store(true, Relaxed);
    }
}

impl fmt::Debug for SharedRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisRateLimiter")
            .field("name", &self.replica.common.observer.name())
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}
