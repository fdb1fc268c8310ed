//! The state that the clones of a bulkhead share: a lock, and an atomic word around it.
//!
//! While nobody waits, the number of free slots is moved into one atomic word. A plain request takes
//! and returns slots there with one compare-and-swap. Whoever takes the lock first closes the word
//! and moves the number back. So the two never disagree, and nobody passes a waiter.
//!
//! # Memory ordering
//!
//! Every change of the word is `AcqRel`, so a bulkhead of one slot orders work as a mutex does. The
//! other atomics only shape a refusal or send it to the lock, so a stale value does no harm.

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use slab::Slab;

use super::state::adaptive::controller::Controller;
use super::state::claim::{Cap, Claim};
use super::state::retry_hint::{self, RetryHint};
use super::state::slots::Slots;
use crate::clock::Clock;
use crate::limit::class::Outcome;
use crate::limit::common::Common;
use crate::limit::guard::{Guard, Ticket};
use crate::limit::labels::{Gauge, Kind};
use crate::rejection::{Reason, Rejection};
use crate::sync::{AtomicU64, Mutex};
use crate::time::{Nanos, Time};

/// The word's low half is the free slots. Its high half is how many more admissions may skip the lock
/// before one is timed.
const FREE: u64 = u32::MAX as u64;
const ADMISSION: u64 = 1 << 32;
const CLOSED: u64 = u64::MAX;

/// A ticket is the cost of a plain claim, or else this bit and the index of a [`Loan`].
pub(super) const RECORDED: Ticket = Guard::LISTENS >> 1;

pub(crate) struct BulkheadCore {
    word: AtomicU64,
    limit_when_opened: AtomicU64,
    /// [`RetryHint::release_interval`] when the word was opened, or 0.
    release_interval: AtomicU64,
    /// The count of refusals from which one takes the lock again, to be timed.
    next_timed_refusal: AtomicU64,
    state: Mutex<Locked>,
    pub(super) clock: Clock,
    pub(super) common: Common,
}

pub(super) enum LockFreeClaim {
    Granted,
    /// The slots may be free after this long, if anything is known.
    Full(Option<Nanos>),
    /// Only the lock can tell. Nothing has changed.
    Undecided,
}

#[derive(Default)]
pub(super) struct Locked {
    pub(super) slots: Slots,
    pub(super) controller: Option<Controller>,
    /// Only the grants that are more than a plain cost.
    pub(super) loans: Slab<Loan>,
    pub(super) admitted: u64,
    pub(super) retry_hint: RetryHint,
    /// How many more grants go untimed.
    pub(super) untimed: u64,
    /// A new adaptive limit, to report once the lock is released.
    adapted_to: Option<u64>,
    is_open: bool,
}

pub(super) struct Loan {
    pub(super) claim: Claim,
    /// The part of its cost that the work has said it needs. The rest was only declared.
    pub(super) used: u64,
    pub(super) work: Work,
    /// When it was granted, if it is one of those that the retry hint learns from.
    pub(super) granted: Option<Time>,
}

/// What an adaptive limit knows about the work that holds some slots.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Untimed,
    Running {
        started: Time,
        unless_told: Outcome,
    },
    /// The limit has risen by this much for it.
    Streaming(u64),
}

// No foreign code runs under the lock, so a panic cannot leave the state half changed.
impl std::panic::RefUnwindSafe for BulkheadCore {}

impl BulkheadCore {
    pub(super) fn new(limit: u64, controller: Option<Controller>) -> Self {
        let max = controller
            .as_ref()
            .map_or(limit, |controller| *controller.range().end());
        let cap = Cap {
            limit,
            max,
            reserved: 0,
        };
        Self {
            word: AtomicU64::new(CLOSED),
            limit_when_opened: AtomicU64::new(0),
            release_interval: AtomicU64::new(0),
            next_timed_refusal: AtomicU64::new(0),
            state: Mutex::new(Locked {
                slots: Slots::new(cap),
                controller,
                ..Locked::default()
            }),
            clock: Clock::tokio(),
            common: Common::new(Kind::Bulkhead, limit),
        }
    }

    #[inline]
    pub(super) fn try_take(&self, claim: &Claim) -> LockFreeClaim {
        if !claim.is_plain() {
            return LockFreeClaim::Undecided;
        }
        let cost = claim.cost;
        let fits = |word: u64| word != CLOSED && word & FREE >= cost;
        let take = |word| (fits(word) && word >= ADMISSION).then(|| word - ADMISSION - cost);
        match self.word.fetch_update(AcqRel, Acquire, take) {
            Ok(_) => {
                self.common.observer.add(Gauge::InFlight, cost as f64);
                LockFreeClaim::Granted
            }
            Err(word) if word == CLOSED || fits(word) => LockFreeClaim::Undecided,
            Err(_) => self.try_refuse(cost),
        }
    }

    fn try_refuse(&self, cost: u64) -> LockFreeClaim {
        let serial = self.common.observer.refusals();
        if cost > self.limit_when_opened.load(Relaxed)
            || serial >= self.next_timed_refusal.load(Relaxed)
        {
            return LockFreeClaim::Undecided;
        }
        let interval = self.release_interval.load(Relaxed);
        let wait = (interval > 0).then(|| retry_hint::spread(Nanos(interval), cost, serial));
        LockFreeClaim::Full(wait)
    }

    /// Whether the slots of a plain claim went back without the lock.
    #[inline]
    pub(super) fn try_release(&self, cost: u64) -> bool {
        let release = |word: u64| (word != CLOSED).then(|| word + cost);
        let is_released = self.word.fetch_update(AcqRel, Acquire, release).is_ok();
        if is_released {
            self.common.observer.add(Gauge::InFlight, -(cost as f64));
        }
        is_released
    }

    /// Runs `f` under the lock, and then wakes whoever that concerned.
    pub(super) fn with<T>(&self, f: impl FnOnce(&mut Locked) -> T) -> T {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if std::mem::take(&mut state.is_open) {
            let word = self.word.swap(CLOSED, AcqRel);
            state.slots.set_plainly_free(word & FREE);
            state.admitted += state.untimed - word / ADMISSION;
            state.untimed = word / ADMISSION;
        }
        if state.slots.needs_time() {
            state.slots.set_time(self.clock.now());
        }
        let observer = &self.common.observer;
        let load = |slots: &Slots| {
            [
                slots.held_by_all() as f64,
                slots.queued() as f64,
                slots.keys() as f64,
            ]
        };
        let before = observer.has_metrics().then(|| load(&state.slots));

        let result = f(state);

        let change = before.map(|before| (before, load(&state.slots)));
        // The word would hide releases from a drain.
        if !self.common.draining.is_on() {
            self.open_if_possible(state);
        }
        let wakeups = std::mem::take(&mut state.slots.wakeups);
        let adapted_to = state.adapted_to.take();
        drop(guard);
        wakeups.iter().for_each(|waiter| waiter.wake());
        if let Some((before, after)) = change {
            for gauge in [Gauge::InFlight, Gauge::Queued, Gauge::Keys] {
                observer.add(gauge, after[gauge as usize] - before[gauge as usize]);
            }
        }
        if let Some(limit) = adapted_to {
            observer.adapted(limit);
        }
        result
    }

    /// The same, for a claim that may be the first to name a tenant.
    pub(super) fn with_newcomer<T>(&self, claim: &Claim, f: impl FnOnce(&mut Locked) -> T) -> T {
        self.with(|state| {
            if claim.tenant.is_some() && !state.slots.needs_time() {
                state.slots.set_time(self.clock.now());
            }
            f(state)
        })
    }

    fn open_if_possible(&self, state: &mut Locked) {
        let limit = state.slots.limit();
        if state.controller.is_none()
            && limit < RECORDED.into()
            && let Some(free) = state.slots.plainly_free()
        {
            self.limit_when_opened.store(limit, Relaxed);
            let interval = state.retry_hint.release_interval(limit);
            self.release_interval
                .store(interval.unwrap_or_default().0, Relaxed);
            self.word.store(state.untimed * ADMISSION + free, Release);
            state.is_open = true;
        }
    }

    /// A refusal of `claim`, with an estimate of when there will be room behind those who wait.
    pub(super) fn refusal(&self, state: &mut Locked, claim: &Claim, reason: Reason) -> Rejection {
        if matches!(reason, Reason::Full | Reason::QueueFull | Reason::TimedOut) {
            state.slots.on_shortfall(claim, Nanos::FOREVER);
        }
        let serial = self.common.observer.refusals();
        let untimed = state
            .retry_hint
            .on_timed_refusal(self.clock.now(), state.admitted);
        self.next_timed_refusal.store(serial + 1 + untimed, Relaxed);
        let ahead = state.slots.queued_for(claim.key) as u64;
        let cost = claim.cost.saturating_add(ahead);
        let limit = claim.plan.unwrap_or(state.slots.limit());
        let interval = state.retry_hint.release_interval(limit);
        let wait = interval.map(|interval| retry_hint::spread(interval, cost, serial));
        Rejection::by_capacity(reason, claim.key.is_some()).with_estimate(wait)
    }

    /// Tells the controller something, if there is one, and applies the limit that it then wants.
    pub(super) fn adapt(&self, state: &mut Locked, f: impl FnOnce(&mut Controller)) {
        let Some(controller) = &mut state.controller else {
            return;
        };
        f(controller);
        let limit = controller.limit();
        let cap = state.slots.cap();
        if limit != cap.limit {
            state.slots.set_cap(Cap { limit, ..cap });
            state.adapted_to = Some(limit);
        }
    }
}

impl fmt::Debug for BulkheadCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, in_flight) =
            self.with(|state| (state.slots.limit(), state.slots.held_by_all()));
        f.debug_struct("Bulkhead")
            .field("name", &self.common.observer.name())
            .field("limit", &limit)
            .field("in_flight", &in_flight)
            .finish_non_exhaustive()
    }
}
