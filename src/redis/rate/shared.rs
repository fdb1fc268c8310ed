//! A rate limit whose state is in a store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::grant::SharedTokens;
use super::known::{KnownKeys, Refusal};
use super::ops::{RateAnswer, RateOp, RateVerb};
use super::waiting::Backlog;
use crate::clock::{self, Clock};
use crate::key::Key;
use crate::limit::decision::Demand;
use crate::limit::observe::Gauge;
use crate::quota::value::{NANOS_PER_SECOND, Quota};
use crate::rate::state::access::Levels;
use crate::rate::state::key::Shortage;
use crate::rate::state::meters::Meters;
use crate::redis::link::{Arrival, Delivery, Failure, Flush, Replica, Store, store_down};
use crate::redis::queue::Queues;
use crate::rejection::Rejection;
use crate::time::Time;

/// How long a replica repeats a refusal without asking again. It is therefore also the time in which
/// a reset, a refund or an upgrade reaches the whole fleet.
pub(super) const REFUSAL_HOLDS: Time = NANOS_PER_SECOND / 10 * 9;

pub(crate) struct SharedRate {
    pub(crate) replica: Replica,
    pub(super) store: Box<dyn Store<RateOp, RateAnswer>>,
    pub(super) clock: Clock,
    pub(super) quota: RwLock<Quota>,
    pub(super) quota_changed: Notify,
    pub(super) known: KnownKeys,
    pub(super) queues: Queues<Mutex<Backlog>>,
    /// In nanoseconds. 0 turns prefetching off.
    pub(super) prefetch_horizon: AtomicU64,
    pub(super) may_be_locked: AtomicBool,
    /// Whether a task is waiting to charge the store for an outage.
    pub(super) is_recovering: AtomicBool,
}

impl SharedRate {
    pub(crate) fn new(
        replica: Replica,
        store: impl Store<RateOp, RateAnswer> + 'static,
        quota: Quota,
    ) -> Arc<Self> {
        Arc::new(Self {
            replica,
            store: Box::new(store),
            clock: Clock::cheapest(),
            quota: RwLock::new(quota),
            quota_changed: Notify::new(),
            known: KnownKeys::new(),
            queues: Queues::default(),
            prefetch_horizon: AtomicU64::new(0),
            may_be_locked: AtomicBool::new(false),
            is_recovering: AtomicBool::new(false),
        })
    }

    pub(crate) fn quota(&self) -> Quota {
        *self.quota.read()
    }

    pub(crate) fn set_quota(&self, quota: Quota) {
        let old = std::mem::replace(&mut *self.quota.write(), quota);
        if old != quota {
            self.known
                .for_each(|known| known.stock.iter_mut().for_each(|s| s.is_default = false));
            self.quota_changed.notify_waiters();
            self.replica
                .common
                .observer
                .configured(quota.max_cost(), quota);
        }
    }

    #[inline]
    pub(crate) fn prefetch_horizon(&self) -> Time {
        self.prefetch_horizon.load(Relaxed)
    }

    pub(crate) fn set_prefetch_horizon(&self, horizon: Duration) {
        self.prefetch_horizon.store(clock::nanos(horizon), Relaxed);
    }

    #[inline]
    pub(crate) fn may_be_locked(&self) -> bool {
        self.may_be_locked.load(Relaxed)
    }

    /// The key that is charged, and its quota. Requests without a key share one for each plan.
    #[inline]
    pub(super) fn resolve(&self, demand: &Demand) -> (Option<Key>, Quota) {
        let key = demand
            .key
            .or_else(|| demand.quota.as_ref().map(Key::of_plan_text));
        (key, demand.quota.unwrap_or_else(|| self.quota()))
    }

    pub(super) fn op(&self, quota: &Quota, verb: RateVerb) -> RateOp {
        RateOp {
            quota: *quota,
            verb,
            may_be_locked: self.may_be_locked(),
        }
    }

    pub(super) fn owe(&self, key: Option<Key>, quota: &Quota, verb: RateVerb) {
        self.store.send(key, self.op(quota, verb), Delivery::Owed);
    }

    /// Asks the store for tokens that are due within `max_wait`.
    pub(super) fn take(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Result<SharedTokens, Shortage>, Failure>> + use<> {
        self.pay_debt(key);
        let (limit, quota, asked) = (self.clone(), *quota, self.clock.now());
        let op = self.op(&quota, RateVerb::Take { cost, max_wait });
        self.store.call(key, op, move |answer, arrival| {
            // A late answer does not know what the outage granted, so its balance is not remembered.
            if arrival == Arrival::Late {
                if answer.granted {
                    let receipt = answer.receipt;
                    limit.owe(
                        key,
                        &quota,
                        RateVerb::Undo {
                            cost,
                            receipt,
                            arrival,
                        },
                    );
                }
                return Err(Shortage::TooLate(None));
            }
            let now = limit.clock.now();
            let due = clock::after(now, answer.wait);
            // Counting from before the question errs towards asking again early, and wastes no token.
            let holds_until = clock::after(asked, answer.wait).min(asked + REFUSAL_HOLDS);
            let refusal = (!answer.granted).then_some(Refusal {
                holds_until,
                cost,
                due,
            });
            limit.remember(key, &quota, &answer, now, refusal);
            match answer {
                RateAnswer {
                    granted: true,
                    receipt,
                    ..
                } => Ok(SharedTokens {
                    limit: Some(limit),
                    key,
                    quota,
                    cost,
                    due,
                    receipt: Some(receipt),
                }),
                RateAnswer {
                    locked_for: Duration::ZERO,
                    ..
                } => Err(Shortage::TooLate(Some(due))),
                _ => Err(Shortage::LockedUntil(due)),
            }
        })
    }

    pub(super) fn remember(
        &self,
        key: Option<Key>,
        quota: &Quota,
        answer: &RateAnswer,
        now: Time,
        refusal: Option<Refusal>,
    ) {
        let meters = answer.meters(quota, now);
        self.known
            .update(&self.replica.common, (key, now), |known| {
                if refusal.is_some() || known.meters.as_ref().is_some_and(|old| !old.follows(quota))
                {
                    known.refusal = refusal.unwrap_or_default();
                }
                (known.meters, known.heard_at) = (Some(meters), now);
                known.locked_until = clock::after(now, answer.locked_for);
                known
                    .allowance
                    .take_if(|allowance| !allowance.owes_the_store());
            });
    }

    /// Applies a settlement that is on its way to the store to what this replica knows.
    pub(super) fn note_settlement(&self, key: Option<Key>, charged: u64, actual: u64) {
        let now = self.clock.now();
        self.known.get(&self.replica.common, key, |known| {
            known.refusal = Refusal::default();
            if let Some(meters) = &mut known.meters {
                meters.settle(now, None, charged, actual);
            }
        });
    }

    /// What the key has available, and the levels of its quota. It charges nothing.
    pub(crate) async fn peek(
        self: &Arc<Self>,
        demand: &Demand,
    ) -> Result<(u64, Levels), Rejection> {
        let (key, quota) = self.resolve(demand);
        if quota.is_unlimited() {
            return Ok((u64::MAX, Levels::new()));
        }
        self.pay_debt(key);
        let op = self.op(
            &quota,
            RateVerb::Peek {
                as_plan: demand.quota.is_some(),
            },
        );
        let answer = self
            .store
            .call(key, op, |answer, _| answer)
            .await
            .map_err(|_| store_down())?;
        let now = self.clock.now();
        let mut levels = answer.meters(&quota, now).levels(now, 0);
        if !answer.locked_for.is_zero() {
            levels
                .iter_mut()
                .for_each(|level| level.hold_back(answer.locked_for));
        }
        Ok((answer.available, levels))
    }

    pub(crate) async fn reset_key(&self, demand: &Demand) -> Result<(), Rejection> {
        let (key, quota) = self.resolve(demand);
        self.pay_debt(key);
        let op = self.op(&quota, RateVerb::Reset);
        self.store
            .call(key, op, |_, _| ())
            .await
            .map_err(|_| store_down())?;
        self.known.get(&self.replica.common, key, |known| {
            (known.refusal, known.locked_until) = Default::default();
            (known.meters, known.allowance) = (Some(Meters::full(&quota)), None);
        });
        Ok(())
    }
}

impl Flush for SharedRate {
    fn send_everything(&self) {
        let (now, mut stocks, mut debts) = (self.clock.now(), Vec::new(), Vec::new());
        self.known.for_each(|known| {
            stocks.extend(known.close_stock().map(|stock| (known.key, stock)));
            debts.extend(self.take_debt(known, now).map(|debt| (known.key, debt)));
        });
        stocks
            .into_iter()
            .for_each(|(key, stock)| self.return_stock(key, stock));
        debts
            .into_iter()
            .for_each(|(key, op)| self.store.send(key, op, Delivery::Owed));
    }
}

impl Drop for SharedRate {
    fn drop(&mut self) {
        self.send_everything();
        self.replica
            .common
            .observer
            .add(Gauge::Keys, -(self.known.len() as f64));
    }
}
