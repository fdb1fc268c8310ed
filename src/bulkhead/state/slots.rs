//! A bulkhead's state: the cost in flight for each key, and who waits for more.

use std::collections::HashMap;
use std::sync::Arc;

use super::fair_queue::{FairQueue, SlotChange};
use crate::key::Fingerprint;
use crate::limit::class::Priority;
use crate::limit::list::Nodes;
use crate::limit::queue::{Bound, Newcomer, QueuePlace, Rank, Signal, Wakeups};
use crate::rejection::Reason;

/// A request for slots, and later the record of holding them. Its cost is never 0.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) cost: u64,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) tenant: Option<Fingerprint>,
    pub(crate) priority: Priority,
    /// The limit that applies to this claim, in place of the bulkhead's own.
    pub(crate) plan: Option<u64>,
}

impl Claim {
    pub(crate) fn plain(cost: u64) -> Self {
        Self {
            cost,
            key: None,
            tenant: None,
            priority: Priority::Normal,
            plan: None,
        }
    }

    /// Whether its cost is all that needs to be known once it is granted.
    pub(crate) fn is_plain(&self) -> bool {
        self.key.is_none() && self.tenant.is_none() && self.priority != Priority::Essential
    }
}

pub(crate) struct Slots {
    pub(crate) max_keys: usize,
    cap: Cap,
    own: Pool,
    /// Only keys with work in flight or waiting.
    keys: HashMap<Fingerprint, Pool>,
    held_by_keys: u128,
    waiters: Nodes<QueuedClaim>,
    queued: usize,
    /// No waiter costs more, which spares most resizes a look at each of them.
    costliest: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Cap {
    pub(crate) limit: u64,
    /// The most that an adaptive limit can become. A fixed one is at its most.
    pub(crate) max: u64,
    pub(crate) reserved: u64,
}

#[derive(Default)]
struct Pool {
    held: u64,
    held_by_essential: u64,
    /// The limit that a running claim needed, if that was more than there was.
    raised_to: u64,
    queued: usize,
    queue: FairQueue,
}

struct QueuedClaim {
    claim: Claim,
    verdict: Fit,
}

enum Fit {
    Pending(QueuePlace),
    /// The waiter has left its queue, and is kept until its owner looks.
    Reached(Result<(), Reason>),
}

impl Cap {
    fn of(self, claim: &Claim) -> Self {
        claim.plan.map_or(self, |limit| Self {
            limit,
            max: limit,
            ..self
        })
    }

    /// The limit under which `claim` would fit, if nothing else ran.
    fn needed_for(self, claim: &Claim) -> u128 {
        let reserved = if claim.priority == Priority::Essential {
            0
        } else {
            self.reserved
        };
        u128::from(claim.cost) + u128::from(reserved)
    }

    fn can_ever_fit(self, claim: &Claim) -> bool {
        self.needed_for(claim) <= self.max.into()
    }

    /// Why a claim that can never fit is refused. A reserve that takes the whole limit is a passing
    /// state, so a later retry makes sense.
    fn reason_against(self, claim: &Claim) -> Reason {
        let all_reserved = self.reserved >= self.max && claim.cost <= self.max;
        if all_reserved {
            Reason::Full
        } else {
            Reason::TooCostly
        }
    }
}

impl Pool {
    /// An adaptive limit would never rise for work that it never admits. So a claim that costs more
    /// than the limit raises it for as long as that claim runs, and has all of it to itself.
    fn limit_for(&self, claim: &Claim, cap: Cap) -> u64 {
        let needed = cap.needed_for(claim).min(cap.max.into()) as u64;
        cap.limit.max(self.raised_to).max(needed).min(cap.max)
    }

    fn fits(&self, claim: &Claim, cap: Cap) -> bool {
        let limit = self.limit_for(claim, cap.of(claim));
        let unreserved = match claim.priority {
            Priority::Essential => u64::MAX,
            _ => limit
                .saturating_sub(cap.reserved)
                .saturating_sub(self.held - self.held_by_essential),
        };
        claim.cost <= limit.saturating_sub(self.held).min(unreserved)
    }

    fn is_idle(&self) -> bool {
        self.held == 0 && self.queue.next().is_none()
    }
}

impl Slots {
    pub(crate) fn new(cap: Cap, max_keys: usize) -> Self {
        Self {
            max_keys,
            cap,
            own: Pool::default(),
            keys: HashMap::new(),
            held_by_keys: 0,
            waiters: Nodes::default(),
            queued: 0,
            costliest: 0,
        }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.cap.limit.max(self.own.raised_to).min(self.cap.max)
    }

    pub(crate) fn cap(&self) -> Cap {
        self.cap
    }

    pub(crate) fn queued_for(&self, key: Option<Fingerprint>) -> usize {
        self.pool(key).map_or(0, |pool| pool.queued)
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued
    }

    pub(crate) fn keys(&self) -> usize {
        self.keys.len()
    }

    pub(crate) fn held(&self, key: Option<Fingerprint>) -> u64 {
        self.pool(key).map_or(0, |pool| pool.held)
    }

    pub(crate) fn held_by_all(&self) -> u64 {
        (self.held_by_keys + u128::from(self.own.held))
            .try_into()
            .unwrap_or(u64::MAX)
    }

    /// The free slots, if claims with no key, tenant or class need nothing but that number.
    pub(crate) fn plainly_free(&self) -> Option<u64> {
        let plain = self.cap.reserved == 0 && self.own.queue.next().is_none();
        self.cap.limit.checked_sub(self.own.held).filter(|_| plain)
    }

    /// Takes back what became of [`plainly_free`](Self::plainly_free).
    pub(crate) fn set_plainly_free(&mut self, free: u64) {
        self.own.held = self.cap.limit - free;
    }

    fn pool(&self, key: Option<Fingerprint>) -> Option<&Pool> {
        key.map_or(Some(&self.own), |key| self.keys.get(&key))
    }

    /// `Full` is the only refusal that waiting can cure.
    pub(crate) fn try_take(&mut self, claim: &Claim) -> Result<(), Reason> {
        let cap = self.cap.of(claim);
        if !cap.can_ever_fit(claim) {
            return Err(cap.reason_against(claim));
        }
        match self.pool(claim.key) {
            None if self.keys.len() >= self.max_keys => return Err(Reason::TooManyKeys),
            None => {}
            Some(pool) => {
                let first = pool
                    .queue
                    .next()
                    .is_none_or(|(_, waiting)| waiting < claim.priority);
                if !(first && pool.fits(claim, self.cap)) {
                    return Err(Reason::Full);
                }
            }
        }
        self.record(claim, SlotChange::Grant);
        Ok(())
    }

    /// Takes slots whether or not they are free, for work that something else has admitted.
    #[cfg(feature = "redis")]
    pub(crate) fn force(&mut self, claim: &Claim) {
        self.record(claim, SlotChange::Grant);
    }

    fn record(&mut self, claim: &Claim, change: SlotChange) {
        let cap = self.cap.of(claim);
        let granted = change == SlotChange::Grant;
        let pool = claim
            .key
            .map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        let step = |held: u64| change.apply(held, claim.cost);
        let before = pool.held;
        let needed = cap.needed_for(claim);
        if granted && needed > cap.limit.into() {
            pool.raised_to = pool.limit_for(claim, cap);
        } else if !granted && (needed >= pool.raised_to.into() || before == claim.cost) {
            pool.raised_to = 0;
        }
        pool.held = step(before);
        if claim.priority == Priority::Essential {
            pool.held_by_essential = step(pool.held_by_essential);
        }
        if claim.key.is_some() {
            self.held_by_keys = self.held_by_keys + u128::from(pool.held) - u128::from(before);
        }
        pool.queue
            .record(claim.tenant, claim.cost, change, pool.held);
    }

    pub(crate) fn release(&mut self, claim: &Claim, wakeups: &mut Wakeups) {
        self.record(claim, SlotChange::Release);
        self.serve(claim.key, wakeups);
    }

    /// Queues a claim that was refused as `Full`. Returns its id, and the signal that wakes it.
    pub(crate) fn join(
        &mut self,
        claim: Claim,
        bound: Bound<'_>,
        wakeups: &mut Wakeups,
    ) -> Result<(usize, Arc<Signal>), Reason> {
        if !self.cap.of(&claim).can_ever_fit(&claim) {
            return Err(Reason::Full);
        }
        let rank = Rank {
            priority: claim.priority,
            key: claim.key,
            tenant: claim.tenant,
        };
        let (place, displaced) =
            QueuePlace::take(bound, rank, Newcomer::Id(self.waiters.next_id()))
                .ok_or(Reason::QueueFull)?;
        let signal = place.signal.clone();
        let pool = claim
            .key
            .map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        let waiter = QueuedClaim {
            claim,
            verdict: Fit::Pending(place),
        };
        let id = self
            .waiters
            .push(pool.queue.queue(claim.tenant, claim.priority), waiter);
        pool.queue.rerank(claim.tenant, pool.held);
        self.costliest = claim
            .cost
            .max(if self.queued == 0 { 0 } else { self.costliest });
        self.queued += 1;
        pool.queued += 1;
        // A queue's places all belong to one bulkhead, so the displaced waiter is one of these.
        if let Some(displaced) = displaced {
            self.decide(displaced.waiter_id, Err(Reason::QueueFull), wakeups);
            self.serve(self.waiters[displaced.waiter_id].claim.key, wakeups);
        }
        self.serve(claim.key, wakeups);
        Ok((id, signal))
    }

    fn decide(&mut self, id: usize, result: Result<(), Reason>, wakeups: &mut Wakeups) {
        let QueuedClaim {
            claim,
            ref mut verdict,
        } = self.waiters[id];
        if let Fit::Pending(place) = std::mem::replace(verdict, Fit::Reached(result)) {
            wakeups.push(place.signal.clone());
        }
        let pool = claim
            .key
            .map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        self.waiters
            .unlink(pool.queue.queue(claim.tenant, claim.priority), id);
        self.queued -= 1;
        pool.queued -= 1;
        match result {
            Ok(()) => self.record(&claim, SlotChange::Grant),
            Err(_) => pool.queue.rerank(claim.tenant, pool.held),
        }
    }

    /// Grants waiters in turn until one does not fit. Nobody passes it, so it cannot starve.
    fn serve(&mut self, key: Option<Fingerprint>, wakeups: &mut Wakeups) {
        while let Some(pool) = self.pool(key) {
            match (pool.queue.next(), key) {
                (Some((id, _)), _) if pool.fits(&self.waiters[id].claim, self.cap) => {
                    self.decide(id, Ok(()), wakeups);
                }
                (None, Some(key)) if pool.is_idle() => _ = self.keys.remove(&key),
                _ => break,
            }
        }
    }

    /// Once this returns a result, `id` is no longer in use.
    pub(crate) fn poll(&mut self, id: usize) -> Option<Result<(), Reason>> {
        let Fit::Reached(result) = self.waiters[id].verdict else {
            return None;
        };
        self.waiters.remove(id);
        Some(result)
    }

    /// Stops waiting. `Ok` means that the slots were granted first, and are still held.
    pub(crate) fn leave(&mut self, id: usize, wakeups: &mut Wakeups) -> Result<(), Reason> {
        if let Fit::Pending(_) = self.waiters[id].verdict {
            // The one who leaves needs no wake-up.
            self.decide(id, Err(Reason::TimedOut), wakeups);
            wakeups.pop();
            self.serve(self.waiters[id].claim.key, wakeups);
        }
        self.poll(id).unwrap_or(Err(Reason::TimedOut))
    }

    pub(crate) fn resize(&mut self, cap: Cap, wakeups: &mut Wakeups) {
        self.cap = cap;
        if self.queued == 0 {
            return;
        }
        if !cap.can_ever_fit(&Claim::plain(self.costliest)) {
            let hopeless = self
                .waiters
                .iter_mut()
                .filter(|(_, QueuedClaim { claim, verdict })| {
                    matches!(verdict, Fit::Pending(_)) && !cap.of(claim).can_ever_fit(claim)
                });
            for id in hopeless.map(|(id, _)| id).collect::<Vec<_>>() {
                let claim = &self.waiters[id].claim;
                self.decide(id, Err(cap.of(claim).reason_against(claim)), wakeups);
            }
        }
        for key in self.keys.keys().copied().collect::<Vec<_>>() {
            self.serve(Some(key), wakeups);
        }
        self.serve(None, wakeups);
    }
}
