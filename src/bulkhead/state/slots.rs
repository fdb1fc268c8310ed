//! A bulkhead's state: a pool of slots for each key, and the waiters for them.

use std::collections::HashMap;
use std::sync::Arc;

use super::claim::{Cap, Claim};
use super::pool::{Pool, QueuedClaim, WaitStatus, Waiters};
use crate::key::Fingerprint;
use crate::limit::common::DEFAULT_MAX_KEYS;
use crate::limit::decision::Order;
use crate::limit::queue::{Bound, Newcomer, QueuePlace, Rank, Signal, Wakeups};
use crate::rejection::Reason;
use crate::time::{Nanos, Time};

#[derive(Default)]
pub(crate) struct Slots {
    pub(crate) max_keys: usize,
    /// A store grants the slots, so waiters are woken but never served.
    pub(crate) is_gated: bool,
    pub(crate) wakeups: Wakeups,
    pub(super) cap: Cap,
    pub(super) pools: Pools,
    held_by_keys: u128,
    pub(super) waiters: Waiters,
    queued: usize,
    /// No waiter costs more, which spares most changes of the limit a look at each of them.
    costliest: u64,
}

#[derive(Default)]
pub(super) struct Pools {
    own: Pool,
    /// Only keys with work in flight or waiting.
    keys: HashMap<Fingerprint, Pool>,
    /// Only tenants' shares depend on the time, so this is `None` until a claim names a tenant.
    now: Option<Time>,
}

impl Pools {
    pub(super) fn get(&self, key: Option<Fingerprint>) -> Option<&Pool> {
        key.map_or(Some(&self.own), |key| self.keys.get(&key))
    }

    fn get_mut(&mut self, key: Option<Fingerprint>) -> Option<&mut Pool> {
        let pool = key.map_or(Some(&mut self.own), |key| self.keys.get_mut(&key))?;
        pool.advance(self.now);
        Some(pool)
    }

    /// The caller must leave work in the pool, or else [`serve`](Slots::serve) it.
    fn open(&mut self, key: Option<Fingerprint>) -> &mut Pool {
        let pool = key.map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        pool.advance(self.now);
        pool
    }

    /// The same, for a claim that may be the first in its pool to name a tenant.
    pub(super) fn open_for(&mut self, claim: &Claim) -> &mut Pool {
        let now = self.now;
        let pool = self.open(claim.key);
        if let Some(now) = now
            && claim.tenant.is_some()
            && !pool.has_tenants()
        {
            pool.start_sharing(now);
        }
        pool
    }
}

impl Slots {
    pub(crate) fn new(cap: Cap) -> Self {
        Self {
            max_keys: DEFAULT_MAX_KEYS,
            cap,
            ..Self::default()
        }
    }

    pub(crate) fn needs_time(&self) -> bool {
        self.pools.now.is_some()
    }

    /// It must be told before a claim that names a tenant, and from then on before every change.
    pub(crate) fn set_time(&mut self, now: Time) {
        self.pools.now = Some(now);
    }

    pub(crate) fn limit(&self) -> u64 {
        let raised_to = self.pools.own.raised_to;
        self.cap.limit.max(raised_to).min(self.cap.max)
    }

    pub(crate) fn cap(&self) -> Cap {
        self.cap
    }

    pub(crate) fn queued_for(&self, key: Option<Fingerprint>) -> usize {
        self.pools.get(key).map_or(0, |pool| pool.queued)
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued
    }

    pub(crate) fn keys(&self) -> usize {
        self.pools.keys.len()
    }

    pub(crate) fn held(&self, key: Option<Fingerprint>) -> u64 {
        self.pools.get(key).map_or(0, |pool| pool.held)
    }

    pub(crate) fn held_by_all(&self) -> u64 {
        (self.held_by_keys + u128::from(self.pools.own.held))
            .try_into()
            .unwrap_or(u64::MAX)
    }

    /// The free slots, if claims with no key, tenant or class need nothing but that number.
    pub(crate) fn plainly_free(&self) -> Option<u64> {
        let own = &self.pools.own;
        let plain = self.cap.reserved == 0 && own.queued == 0 && !own.has_tenants();
        self.cap.limit.checked_sub(own.held).filter(|_| plain)
    }

    /// Takes back what became of [`plainly_free`](Self::plainly_free).
    pub(crate) fn set_plainly_free(&mut self, free: u64) {
        self.pools.own.held = self.cap.limit - free;
    }

    /// Whether `claim` would be refused only because others hold the slots.
    pub(crate) fn lacks_room_for(&self, claim: &Claim) -> bool {
        let is_full = |pool: &Pool| !pool.has_room_for(claim, &self.waiters, self.cap);
        self.cap.check(claim).is_ok() && self.pools.get(claim.key).is_some_and(is_full)
    }

    /// Refuses a claim that could not fit even into an empty pool, or can have no pool.
    pub(super) fn check(&self, claim: &Claim) -> Result<(), Reason> {
        self.cap.check(claim)?;
        if self.keys() >= self.max_keys && self.pools.get(claim.key).is_none() {
            return Err(Reason::TooManyKeys);
        }
        Ok(())
    }

    /// `Full` is the only refusal that waiting can cure.
    pub(crate) fn try_take(&mut self, claim: &Claim) -> Result<(), Reason> {
        self.check(claim)?;
        let pool = self.pools.open_for(claim);
        pool.on_request(claim, self.cap);
        // A pool that has just been opened is empty, and so has room.
        if !pool.has_room_for(claim, &self.waiters, self.cap) {
            return Err(Reason::Full);
        }
        self.record(claim, 0, claim.cost);
        Ok(())
    }

    /// Changes the cost of running work, which goes ahead of any waiter.
    pub(crate) fn try_resize(&mut self, claim: &mut Claim, cost: u64) -> Result<(), Reason> {
        let resized = Claim {
            cost,
            // It cannot wait for its tenant's turn.
            max_wait: Nanos::ZERO,
            ..*claim
        };
        if cost > claim.cost {
            self.check(&resized)?;
            let pool = self.pools.open_for(claim);
            // Work that costs nothing was admitted without its tenant being looked at.
            if claim.cost == 0 {
                pool.on_request(&resized, self.cap);
            }
            if !pool.fits(&resized, cost - claim.cost, self.cap) {
                return Err(Reason::Full);
            }
        }
        self.record(claim, claim.cost, cost);
        claim.cost = cost;
        self.serve(claim.key);
        Ok(())
    }

    pub(crate) fn release(&mut self, claim: &Claim) {
        self.record(claim, claim.cost, 0);
        self.serve(claim.key);
    }

    pub(super) fn record(&mut self, claim: &Claim, from: u64, to: u64) {
        if from == to {
            return;
        }
        self.pools.open(claim.key).record(claim, from, to, self.cap);
        if claim.key.is_some() {
            self.held_by_keys = self.held_by_keys - u128::from(from) + u128::from(to);
        }
    }

    /// Counts towards its tenant's demand that `claim` has waited for `time`. A refusal is for ever.
    pub(crate) fn on_shortfall(&mut self, claim: &Claim, time: Nanos) {
        if let Some(pool) = self.pools.get_mut(claim.key) {
            pool.on_shortfall(claim, time);
        }
    }

    /// Queues a claim that was refused as `Full`, and returns its id.
    pub(crate) fn join(
        &mut self,
        claim: Claim,
        bound: Bound<'_>,
    ) -> Result<(usize, Arc<Signal>), Reason> {
        self.cap.check(&claim)?;
        let rank = Rank {
            priority: claim.priority,
            key: claim.key,
            tenant: claim.tenant,
        };
        let newcomer = Newcomer::Id(self.waiters.next_id());
        let (place, displaced) = QueuePlace::take(bound, rank, newcomer)
            .or_else(|| {
                self.overflow(&claim, bound)?;
                QueuePlace::take(bound, rank, newcomer)
            })
            .ok_or(Reason::QueueFull)?;
        let signal = place.signal.clone();
        let waiter = QueuedClaim {
            claim,
            status: WaitStatus::Pending(place),
        };
        let pool = self.pools.open(claim.key);
        let id = pool.enqueue(waiter, &mut self.waiters);
        if self.queued == 0 || claim.cost > self.costliest {
            self.costliest = claim.cost;
        }
        self.queued += 1;
        // A queue's places all belong to one bulkhead, so the displaced waiter is one of these.
        if let Some(displaced) = displaced {
            self.decide(displaced.waiter_id, Err(Reason::QueueFull));
            self.serve(self.waiters[displaced.waiter_id].claim.key);
        }
        self.serve(claim.key);
        Ok((id, signal))
    }

    /// The queue has no place for `claim`. If it is standing already, its places hold waiters that will
    /// never be served, so this refuses the oldest. Returns `Some` if that has freed a place.
    fn overflow(&mut self, claim: &Claim, bound: Bound<'_>) -> Option<()> {
        let pool = self.pools.get_mut(claim.key)?;
        if claim.order == Order::Kept || pool.queued == 0 {
            return None;
        }
        let was_standing = std::mem::replace(&mut pool.is_standing, true);
        let oldest = pool.oldest_peer(claim).filter(|_| was_standing)?;
        let peer = &self.waiters[oldest];
        if peer.claim.order == Order::Kept || !peer.place()?.is_in(bound) {
            return None;
        }
        self.decide(oldest, Err(Reason::QueueFull));
        self.pools.open(claim.key).is_standing = true;
        Some(())
    }

    fn decide(&mut self, id: usize, result: Result<(), Reason>) {
        let waiter = &mut self.waiters[id];
        let claim = waiter.claim;
        if let Some(place) = waiter.place() {
            self.wakeups.push(place.signal.clone());
        }
        waiter.status = WaitStatus::Decided(result);
        self.pools.open(claim.key).dequeue(id, &mut self.waiters);
        self.queued -= 1;
        if result.is_ok() {
            self.record(&claim, 0, claim.cost);
        }
    }

    /// Grants waiters in turn until one does not fit. Nobody passes it, so it cannot starve.
    pub(super) fn serve(&mut self, key: Option<Fingerprint>) {
        while let Some(pool) = self.pools.get_mut(key) {
            if self.is_gated
                && let Some(id) = pool.front(&self.waiters, self.cap)
                && let Some(place) = self.waiters[id].place()
            {
                return self.wakeups.push(place.signal.clone());
            }
            let fits = |&id: &usize| {
                let claim = &self.waiters[id].claim;
                pool.fits(claim, claim.cost, self.cap)
            };
            match (pool.next(&self.waiters, self.cap).filter(fits), key) {
                (Some(id), _) => self.decide(id, Ok(())),
                (None, Some(key)) if pool.is_idle() => _ = self.pools.keys.remove(&key),
                _ => break,
            }
        }
    }

    pub(crate) fn is_pending(&self, id: usize) -> bool {
        self.waiters[id].place().is_some()
    }

    /// Tenants' shares change as time passes, even if nothing else happens.
    pub(crate) fn review(&mut self, claim: &Claim) {
        if let Some(pool) = self.pools.get_mut(claim.key) {
            pool.review(claim, self.cap);
            self.serve(claim.key);
        }
    }

    /// Once this returns a result, `id` is no longer in use.
    pub(crate) fn poll(&mut self, id: usize) -> Option<Result<(), Reason>> {
        let WaitStatus::Decided(result) = self.waiters[id].status else {
            return None;
        };
        self.waiters.remove(id);
        Some(result)
    }

    /// Stops waiting at the deadline. `Ok` means that the slots were granted first.
    pub(crate) fn time_out(&mut self, id: usize) -> Result<(), Reason> {
        let claim = self.waiters[id].claim;
        if self.is_pending(id) && claim.order == Order::Loose {
            self.pools.open(claim.key).is_standing = true;
        }
        self.leave(id)
    }

    /// Stops waiting. `Ok` means that the slots were granted first, and are still held.
    pub(crate) fn leave(&mut self, id: usize) -> Result<(), Reason> {
        if self.is_pending(id) {
            // The one who leaves needs no wake-up.
            self.decide(id, Err(Reason::TimedOut));
            self.wakeups.pop();
            self.serve(self.waiters[id].claim.key);
        }
        self.poll(id).unwrap_or(Err(Reason::TimedOut))
    }

    pub(crate) fn set_cap(&mut self, cap: Cap) {
        self.cap = cap;
        if self.queued == 0 {
            return;
        }
        if cap.check(&Claim::plain(self.costliest)).is_err() {
            let hopeless = self.waiters.iter_mut().filter_map(|(id, waiter)| {
                let reason = cap.check(&waiter.claim).err()?;
                waiter.place().is_some().then_some((id, reason))
            });
            for (id, reason) in hopeless.collect::<Vec<_>>() {
                self.decide(id, Err(reason));
            }
        }
        for key in self.pools.keys.keys().copied().collect::<Vec<_>>() {
            self.serve(Some(key));
        }
        self.serve(None);
    }
}
