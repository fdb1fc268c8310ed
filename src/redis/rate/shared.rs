//! One replica's state for a shared rate limit.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::claim::Claim;
use super::journal::Journal;
use super::known::{Known, KnownKeys, LastRefusal, end_of};
use super::ops::{Locks, RateAnswer, RateOp, RateVerb};
use super::queue::Queues;
use crate::key::Key;
use crate::limit::decision::Demand;
use crate::limit::labels::Gauge;
use crate::limit::usage::{Levels, hold_back};
use crate::quota::value::Quota;
use crate::redis::link::{Failure, Store, store_down};
use crate::redis::replica::Replica;
use crate::redis::store::Flush;
use crate::rejection::Rejection;
use crate::time::{Nanos, Time};

pub(crate) struct SharedRate {
    pub(super) journal: Arc<Journal>,
    pub(super) quota: RwLock<Quota>,
    pub(super) quota_changed: Notify,
    pub(super) known: KnownKeys,
    pub(super) queues: Queues,
    /// In nanoseconds. 0 turns prefetching off.
    pub(super) prefetch_horizon: AtomicU64,
    locks: AtomicCell<Locks>,
    /// The serial of the store's latest answer, which a guess at its clock must not fall behind.
    pub(super) last_serial: AtomicU64,
    /// It comes last, so that the stocks have gone back before it lets go of the store.
    pub(crate) replica: Replica,
}

impl SharedRate {
    pub(crate) fn new(replica: Replica, journal: Arc<Journal>, quota: Quota) -> Arc<Self> {
        Arc::new(Self {
            replica,
            journal,
            quota: RwLock::new(quota),
            quota_changed: Notify::new(),
            known: KnownKeys::new(),
            queues: Queues::default(),
            prefetch_horizon: AtomicU64::new(0),
            locks: AtomicCell::new(Locks::Unexpected),
            last_serial: AtomicU64::new(0),
        })
    }

    #[inline]
    pub(super) fn store(&self) -> &(dyn Store<RateOp> + 'static) {
        &*self.journal.store
    }

    #[inline]
    pub(super) fn now(&self) -> Time {
        self.journal.clock.now()
    }

    #[inline]
    pub(super) fn with_known<T>(
        &self,
        key: Option<Key>,
        f: impl FnOnce(&mut Known) -> T,
    ) -> Option<T> {
        self.known.get(&self.replica.common, key, f)
    }

    pub(super) fn update_known<T>(
        &self,
        key: Option<Key>,
        now: Time,
        f: impl FnOnce(&mut Known) -> T,
    ) -> T {
        self.known.update(&self.replica.common, key, now, f)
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
            let observer = &self.replica.common.observer;
            observer.configured(quota.max_cost(), quota);
        }
    }

    #[inline]
    pub(crate) fn prefetch_horizon(&self) -> Nanos {
        Nanos(self.prefetch_horizon.load(Relaxed))
    }

    pub(crate) fn set_prefetch_horizon(&self, horizon: Duration) {
        self.prefetch_horizon.store(Nanos::from(horizon).0, Relaxed);
    }

    #[inline]
    pub(crate) fn may_be_locked(&self) -> bool {
        self.locks.load() == Locks::Expected
    }

    pub(super) fn set_locks(&self, locks: Locks) {
        if self.locks.swap(locks) == Locks::Expected && locks == Locks::Ignored {
            self.known.for_each(|known| {
                known.refusal = LastRefusal::default();
                known.locked_until = Time::EPOCH;
            });
        }
    }

    /// Requests without a key share one for each plan.
    #[inline]
    pub(super) fn resolve(&self, demand: &Demand) -> Claim {
        Claim {
            key: demand.key.or_else(|| demand.quota().map(Key::of_plan_text)),
            quota: demand.quota().copied().unwrap_or_else(|| self.quota()),
            is_plan: demand.plan.is_some(),
            cost: demand.cost,
        }
    }

    fn op(&self, quota: &Quota, verb: RateVerb) -> RateOp {
        RateOp {
            locks: self.locks.load(),
            ..RateOp::new(quota, verb)
        }
    }

    pub(super) fn owe(&self, key: Option<Key>, quota: &Quota, verb: RateVerb) {
        self.journal.owe(key, self.op(quota, verb));
    }

    pub(super) async fn ask(&self, claim: &Claim, verb: RateVerb) -> Result<RateAnswer, Failure> {
        let op = self.op(&claim.quota, verb);
        self.store().ask(claim.key, &op).await
    }

    /// What the key has available, and the levels of its quota. It charges nothing.
    pub(crate) async fn peek(&self, demand: &Demand) -> Result<(u64, Levels), Rejection> {
        let claim = self.resolve(demand);
        if claim.quota.is_unlimited() {
            return Ok((u64::MAX, Levels::new()));
        }
        self.journal.pay(claim.key);
        let as_plan = claim.is_plan;
        let peek = RateVerb::Peek { as_plan };
        let answer = self.ask(&claim, peek).await.map_err(|_| store_down())?;
        let now = self.now();
        let mut levels = answer.meters(&claim.quota, now).levels(now, 0);
        hold_back(&mut levels, answer.locked_for.max(answer.paused_for));
        Ok((answer.available, levels))
    }

    pub(crate) async fn reset_key(&self, demand: &Demand) -> Result<(), Rejection> {
        let is_plan = demand.plan.is_some();
        self.overwrite(demand, RateVerb::Reset { is_plan }).await
    }

    pub(crate) async fn set_used(&self, demand: &Demand, used: u64) -> Result<(), Rejection> {
        if demand.quota().is_some_and(Quota::is_unlimited) {
            return Ok(());
        }
        let is_plan = demand.plan.is_some();
        self.overwrite(demand, RateVerb::SetUsed { used, is_plan })
            .await
    }

    /// Runs an operation that replaces the key's counts, and forgets what this replica knew of the old ones.
    async fn overwrite(&self, demand: &Demand, verb: RateVerb) -> Result<(), Rejection> {
        let claim = self.resolve(demand);
        self.journal.pay(claim.key);
        // Tokens that were bought ahead would otherwise be spent on top of the new count.
        self.with_known(claim.key, |known| known.stock = None);
        let answer = self.ask(&claim, verb).await.map_err(|_| store_down())?;
        let now = self.now();
        let serial = answer.receipt.charge.serial;
        self.last_serial.fetch_max(serial, Relaxed);
        self.update_known(claim.key, now, |known| {
            known.hear(&answer, &claim.quota, now);
            known.refusal = LastRefusal::default();
            known.locked_until = Time::EPOCH;
            known.paused_until = end_of(answer.paused_for, now);
        });
        Ok(())
    }
}

impl Flush for SharedRate {
    fn give_everything_back(&self) {
        self.known.for_each(|known| known.stock = None);
    }
}

impl Drop for SharedRate {
    fn drop(&mut self) {
        let observer = &self.replica.common.observer;
        observer.add(Gauge::Keys, -(self.known.len() as f64));
    }
}
