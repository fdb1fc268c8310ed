//! A bulkhead's shared state: a lock, and a lane around it for the common case.
//!
//! While nobody waits, the free slots are lent to one atomic word, where a plain request takes and
//! returns them with one compare-and-swap. Whoever takes the lock first closes the lane and takes
//! the slots back, so the two never disagree, and nobody passes a waiter.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::task::Waker;
use std::time::Duration;

use slab::Slab;

use super::permit::Record;
use crate::engine::adaptive::Controller;
use crate::engine::retry_hint::{self, RetryHint};
use crate::engine::slots::{Cap, Claim, Slots};
use crate::engine::{Miss, Wakeups};
use crate::limiter::DEFAULT_MAX_KEYS;
use crate::limiter::clock::Clock;
use crate::limiter::observe::{Gauge, Kind, Observer};
use crate::sync::{AtomicU64, Mutex};
use crate::value::{Fingerprinter, Reason, Rejection};

/// The lane's low half is the free slots. Its high half is how many more admissions may skip the
/// lock, before one is timed.
const FREE: u64 = u32::MAX as u64;
const ADMISSION: u64 = 1 << 32;
const CLOSED: u64 = u64::MAX;

pub(super) struct Gate {
    lane: AtomicU64,
    /// The limit when the lane was opened.
    lane_limit: AtomicU64,
    /// [`RetryHint::release_interval`] when the lane was opened, or 0.
    release_interval: AtomicU64,
    /// The count of refusals from which one takes the lock again, to be timed.
    next_timed_refusal: AtomicU64,
    state: Mutex<State>,
    pub(super) clock: Clock,
    pub(super) observer: Observer,
    pub(super) fingerprints: Fingerprinter,
}

pub(super) struct State {
    pub(super) slots: Slots,
    pub(super) controller: Option<Controller>,
    /// What there is to know about each permit that is more than a plain weight.
    pub(super) records: Slab<Record>,
    pub(super) admitted: u64,
    pub(super) retry_hint: RetryHint,
    /// How many more grants go untimed.
    pub(super) untimed: u64,
    pub(super) wakeups: Wakeups,
    lane_is_open: bool,
}

// No hook runs under the lock, so a panic cannot leave the state half changed.
impl std::panic::RefUnwindSafe for Gate {}

impl Gate {
    pub(super) fn new(limit: u64, controller: Option<Controller>) -> Self {
        let max = controller.as_ref().map_or(limit, |controller| *controller.range().end());
        let slots = Slots::new(Cap { limit, max, reserved: 0 }, DEFAULT_MAX_KEYS);
        Self {
            lane: AtomicU64::new(CLOSED),
            lane_limit: AtomicU64::new(0),
            release_interval: AtomicU64::new(0),
            next_timed_refusal: AtomicU64::new(0),
            state: Mutex::new(State {
                slots,
                controller,
                records: Slab::new(),
                admitted: 0,
                retry_hint: RetryHint::default(),
                untimed: 0,
                wakeups: Vec::new(),
                lane_is_open: false,
            }),
            clock: Clock::tokio(),
            observer: Observer::new(Kind::Bulkhead, limit),
            fingerprints: Fingerprinter::new(),
        }
    }

    /// Takes slots for a plain claim.
    #[inline]
    pub(super) fn take_in_lane(&self, weight: u64) -> Result<(), Miss> {
        let fits = |word: u64| word != CLOSED && word & FREE >= weight;
        let take = |word| (fits(word) && word >= ADMISSION).then(|| word - ADMISSION - weight);
        match self.lane.fetch_update(AcqRel, Acquire, take) {
            Ok(_) => Ok(()),
            Err(word) if word == CLOSED || fits(word) => Err(Miss::Undecided),
            Err(_) => Err(self.refuse_in_lane(weight)),
        }
    }

    fn refuse_in_lane(&self, weight: u64) -> Miss {
        let serial = self.observer.refusals();
        if weight > self.lane_limit.load(Relaxed) || serial >= self.next_timed_refusal.load(Relaxed)
        {
            return Miss::Undecided;
        }
        Miss::Full(match self.release_interval.load(Relaxed) {
            0 => 0,
            interval => retry_hint::spread(interval, weight, serial),
        })
    }

    /// Whether the slots of a plain claim went back without the lock.
    #[inline]
    pub(super) fn release_in_lane(&self, weight: u64) -> bool {
        let release = |word: u64| (word != CLOSED).then(|| word + weight);
        self.lane.fetch_update(AcqRel, Acquire, release).is_ok()
    }

    /// Runs `f` under the lock, and then wakes whoever that concerned.
    pub(super) fn with<T>(&self, f: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if std::mem::take(&mut state.lane_is_open) {
            let word = self.lane.swap(CLOSED, AcqRel);
            state.slots.set_plainly_free(word & FREE);
            state.admitted +=
                std::mem::replace(&mut state.untimed, word / ADMISSION) - state.untimed;
        }
        let load =
            |slots: &Slots| [slots.held_by_all(), slots.queued() as u64, slots.keys() as u64];
        let before = self.observer.is_metered().then(|| load(&state.slots));

        let result = f(state);

        if let Some(before) = before {
            let gauges = [Gauge::InFlight, Gauge::Queued, Gauge::Keys].into_iter().zip(before);
            for ((gauge, before), after) in gauges.zip(load(&state.slots)) {
                if before != after {
                    self.observer.gauge(gauge, after);
                }
            }
        } else if state.controller.is_none()
            && state.slots.limit() < FREE
            && let Some(free) = state.slots.plainly_free()
        {
            self.lane_limit.store(state.slots.limit(), Relaxed);
            let interval = state.retry_hint.release_interval(state.slots.limit());
            self.release_interval.store(interval.unwrap_or(0), Relaxed);
            self.lane.store(state.untimed * ADMISSION + free, Release);
            state.lane_is_open = true;
        }
        let wakeups = std::mem::take(&mut state.wakeups);
        drop(guard);
        wakeups.into_iter().for_each(Waker::wake);
        result
    }

    /// A refusal of `claim`, with an estimate of when there will be room behind those who wait.
    pub(super) fn refusal(&self, state: &mut State, claim: &Claim, reason: Reason) -> Rejection {
        let serial = self.observer.refusals();
        let untimed = state.retry_hint.on_timed_refusal(self.clock.now(), state.admitted);
        self.next_timed_refusal.store(serial + 1 + untimed, Relaxed);
        let weight = claim.weight.saturating_add(state.slots.queued_for(claim.key) as u64);
        let interval = state.retry_hint.release_interval(state.slots.limit());
        let wait = interval.map(|interval| retry_hint::spread(interval, weight, serial));
        Rejection::by_capacity(reason, claim.key.is_some())
            .with_estimate(wait.map(Duration::from_nanos))
    }

    /// Tells the controller something, if there is one, and applies the limit that it then wants.
    pub(super) fn adapt(&self, state: &mut State, f: impl FnOnce(&mut Controller)) {
        let Some(controller) = &mut state.controller else { return };
        f(controller);
        let limit = controller.limit();
        if limit != state.slots.cap().limit {
            state.slots.resize(Cap { limit, ..state.slots.cap() }, &mut state.wakeups);
            self.observer.adapted(limit);
        }
    }
}
