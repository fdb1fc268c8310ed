//! A bulkhead's state: the weight in flight for each key, and who waits for more.

use std::collections::HashMap;
use std::task::Waker;

use super::Wakeups;
use super::list::Nodes;
use super::room::{Room, Seating};
use super::turns::Turns;
use crate::value::{Fingerprint, Priority, Reason};

/// A request for slots, and later the record of holding them. Its weight is never 0.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) weight: u64,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) tenant: Option<Fingerprint>,
    pub(crate) priority: Priority,
}

impl Claim {
    pub(crate) fn plain(weight: u64) -> Self {
        Self { weight, key: None, tenant: None, priority: Priority::Normal }
    }

    /// Whether its weight is all that needs to be known once it is granted.
    #[inline]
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
    waiters: Nodes<Waiter>,
    queued: usize,
    /// No waiter weighs more, which spares most resizes a look at each of them.
    heaviest: u64,
    seating: Seating,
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
    turns: Turns,
}

struct Waiter {
    claim: Claim,
    seat: Option<usize>,
    waker: Option<Waker>,
    /// Once this is set the waiter is in no line, and is kept until its owner looks.
    decided: Option<Result<(), Reason>>,
}

impl Cap {
    /// The limit under which `claim` would fit, if nothing else ran.
    fn needed_for(self, claim: &Claim) -> u128 {
        let reserved = if claim.priority == Priority::Essential { 0 } else { self.reserved };
        u128::from(claim.weight) + u128::from(reserved)
    }

    fn can_ever_fit(self, claim: &Claim) -> bool {
        self.needed_for(claim) <= self.max.into()
    }
}

impl Pool {
    /// An adaptive limit would never rise for work that it never admits. So a claim that is heavier
    /// than the limit raises it for as long as that claim runs, and has all of it to itself.
    fn limit_for(&self, claim: &Claim, cap: Cap) -> u64 {
        let needed = cap.needed_for(claim).min(cap.max.into()) as u64;
        cap.limit.max(self.raised_to).max(needed).min(cap.max)
    }

    fn fits(&self, claim: &Claim, cap: Cap) -> bool {
        let limit = self.limit_for(claim, cap);
        let unreserved = match claim.priority {
            Priority::Essential => u64::MAX,
            _ => limit
                .saturating_sub(cap.reserved)
                .saturating_sub(self.held - self.held_by_essential),
        };
        claim.weight <= limit.saturating_sub(self.held).min(unreserved)
    }

    fn is_idle(&self) -> bool {
        self.held == 0 && self.turns.next().is_none()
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
            heaviest: 0,
            seating: Seating::default(),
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
        (self.held_by_keys + u128::from(self.own.held)).try_into().unwrap_or(u64::MAX)
    }

    /// The free slots, if claims with no key, tenant or class need nothing but that number.
    pub(crate) fn plainly_free(&self) -> Option<u64> {
        let plain = self.cap.reserved == 0 && self.own.turns.next().is_none();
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
        if !self.cap.can_ever_fit(claim) {
            return Err(Reason::TooCostly);
        }
        match self.pool(claim.key) {
            None if self.keys.len() >= self.max_keys => return Err(Reason::TooManyKeys),
            None => {}
            Some(pool) => {
                let first = pool.turns.next().is_none_or(|(_, waiting)| waiting < claim.priority);
                if !(first && pool.fits(claim, self.cap)) {
                    return Err(Reason::Full);
                }
            }
        }
        self.hold(claim, true);
        Ok(())
    }

    /// Takes slots whether or not they are free, for work that something else has admitted.
    #[cfg(feature = "redis")]
    pub(crate) fn force(&mut self, claim: &Claim) {
        self.hold(claim, true);
    }

    fn hold(&mut self, claim: &Claim, granted: bool) {
        let pool = claim.key.map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        let step = |held: u64| if granted { held + claim.weight } else { held - claim.weight };
        let (before, needed) = (pool.held, self.cap.needed_for(claim));
        if granted && needed > self.cap.limit.into() {
            pool.raised_to = pool.limit_for(claim, self.cap);
        } else if !granted && (needed >= pool.raised_to.into() || before == claim.weight) {
            pool.raised_to = 0;
        }
        pool.held = step(before);
        if claim.priority == Priority::Essential {
            pool.held_by_essential = step(pool.held_by_essential);
        }
        if claim.key.is_some() {
            self.held_by_keys = self.held_by_keys + u128::from(pool.held) - u128::from(before);
        }
        pool.turns.hold(claim.tenant, claim.weight, granted, pool.held);
    }

    pub(crate) fn release(&mut self, claim: &Claim, wakeups: &mut Wakeups) {
        self.hold(claim, false);
        self.serve(claim.key, wakeups);
    }

    /// Queues a claim that was refused as `Full`, in a room of the given capacity if it has one.
    pub(crate) fn join(
        &mut self,
        claim: Claim,
        room: Option<(&Room, usize)>,
        wakeups: &mut Wakeups,
    ) -> Result<usize, Reason> {
        let mut displaced = None;
        let seat = match room {
            None => None,
            Some((room, capacity)) => Some(match room.seat(capacity) {
                Some(seat) => seat,
                None => {
                    let outranked = self.seating.outranked(room, claim.priority, claim.tenant);
                    let id = outranked.ok_or(Reason::QueueFull)?;
                    self.decide(id, Err(Reason::QueueFull), wakeups);
                    displaced = Some(self.waiters[id].claim.key);
                    // A swap, even if the room has shrunk below its occupants.
                    room.seat(usize::MAX).ok_or(Reason::QueueFull)?
                }
            }),
        };
        let pool = claim.key.map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        let waiter = Waiter { claim, seat: None, waker: None, decided: None };
        let id = self.waiters.push(pool.turns.line(claim.tenant, claim.priority), waiter);
        pool.turns.rerank(claim.tenant, false, pool.held);
        self.heaviest = claim.weight.max(if self.queued == 0 { 0 } else { self.heaviest });
        self.queued += 1;
        pool.queued += 1;
        self.waiters[id].seat =
            seat.map(|seat| self.seating.add(seat, claim.priority, claim.tenant, id));
        for key in displaced.into_iter().chain([claim.key]) {
            self.serve(key, wakeups);
        }
        Ok(id)
    }

    fn decide(&mut self, id: usize, result: Result<(), Reason>, wakeups: &mut Wakeups) {
        let waiter = &mut self.waiters[id];
        let claim = waiter.claim;
        waiter.decided = Some(result);
        wakeups.extend(waiter.waker.take());
        if let Some(seat) = waiter.seat.take() {
            self.seating.remove(seat);
        }
        let pool = claim.key.map_or(&mut self.own, |key| self.keys.entry(key).or_default());
        self.waiters.unlink(pool.turns.line(claim.tenant, claim.priority), id);
        self.queued -= 1;
        pool.queued -= 1;
        match result {
            Ok(()) => self.hold(&claim, true),
            Err(_) => pool.turns.rerank(claim.tenant, false, pool.held),
        }
    }

    /// Grants waiters in turn until one does not fit. Nobody passes it, so it cannot starve.
    fn serve(&mut self, key: Option<Fingerprint>, wakeups: &mut Wakeups) {
        while let Some(pool) = self.pool(key) {
            match (pool.turns.next(), key) {
                (Some((id, _)), _) if pool.fits(&self.waiters[id].claim, self.cap) => {
                    self.decide(id, Ok(()), wakeups);
                }
                (None, Some(key)) if pool.is_idle() => _ = self.keys.remove(&key),
                _ => break,
            }
        }
    }

    /// Once this returns a result, `id` is no longer in use.
    pub(crate) fn poll(&mut self, id: usize, task: &Waker) -> Option<Result<(), Reason>> {
        let waiter = &mut self.waiters[id];
        if waiter.decided.is_none() {
            waiter.waker = Some(task.clone());
            return None;
        }
        self.waiters.remove(id).decided
    }

    /// Stops waiting. `Ok` means that the slots were granted first, and are still held.
    pub(crate) fn leave(&mut self, id: usize, wakeups: &mut Wakeups) -> Result<(), Reason> {
        if self.waiters[id].decided.is_none() {
            self.waiters[id].waker = None;
            self.decide(id, Err(Reason::TimedOut), wakeups);
            self.serve(self.waiters[id].claim.key, wakeups);
        }
        self.waiters.remove(id).decided.unwrap_or(Err(Reason::TimedOut))
    }

    pub(crate) fn resize(&mut self, cap: Cap, wakeups: &mut Wakeups) {
        self.cap = cap;
        if self.queued == 0 {
            return;
        }
        if !cap.can_ever_fit(&Claim::plain(self.heaviest)) {
            let hopeless = self
                .waiters
                .iter_mut()
                .filter(|(_, waiter)| waiter.decided.is_none() && !cap.can_ever_fit(&waiter.claim));
            for id in hopeless.map(|(id, _)| id).collect::<Vec<_>>() {
                self.decide(id, Err(Reason::TooCostly), wakeups);
            }
        }
        for key in self.keys.keys().copied().collect::<Vec<_>>() {
            self.serve(Some(key), wakeups);
        }
        self.serve(None, wakeups);
    }
}
