//! A bulkhead's shared state: a lock, and a lane around it for the common case.
//!
//! While nobody waits, the free slots are lent to one atomic word, where a plain request takes and
//! returns them with one compare-and-swap. Whoever takes the lock first closes the lane and takes
//! the slots back, so the two never disagree, and nobody passes a waiter.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::task::Waker;

use slab::Slab;

use super::permit::Record;
use crate::engine::adaptive::Controller;
use crate::engine::slots::Slots;
use crate::engine::{Miss, Wakeups};
use crate::limiter::DEFAULT_MAX_KEYS;
use crate::limiter::clock::Clock;
use crate::limiter::observe::{Gauge, Kind, Observer};
use crate::sync::{AtomicU64, Mutex};
use crate::value::Fingerprinter;

/// The lane's low half is the free slots. Its high half counts admissions.
const FREE: u64 = u32::MAX as u64;
const ADMISSION: u64 = 1 << 32;
const CLOSED: u64 = u64::MAX;

pub(super) struct Gate {
    lane: AtomicU64,
    /// The limit when the lane was opened.
    lane_limit: AtomicU64,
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
    pub(super) wakeups: Wakeups,
    lane_is_open: bool,
}

// No hook runs under the lock, so a panic cannot leave the state half changed.
impl std::panic::RefUnwindSafe for Gate {}

impl Gate {
    pub(super) fn new(limit: u64, controller: Option<Controller>) -> Self {
        let slots = Slots::new(limit, DEFAULT_MAX_KEYS);
        Self {
            lane: AtomicU64::new(CLOSED),
            lane_limit: AtomicU64::new(0),
            state: Mutex::new(State {
                slots,
                controller,
                records: Slab::new(),
                admitted: 0,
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
        // A count that is about to overflow goes the way of a closed lane.
        let open = |word: u64| word < CLOSED - 2 * ADMISSION;
        let take = |word| (open(word) && word & FREE >= weight).then(|| word + ADMISSION - weight);
        match self.lane.fetch_update(AcqRel, Acquire, take) {
            Ok(_) => Ok(()),
            Err(word) if open(word) && weight <= self.lane_limit.load(Relaxed) => Err(Miss::Full),
            Err(_) => Err(Miss::Undecided),
        }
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
            state.admitted += word / ADMISSION;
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
            self.lane.store(free, Release);
            state.lane_is_open = true;
        }
        let wakeups = std::mem::take(&mut state.wakeups);
        drop(guard);
        wakeups.into_iter().for_each(Waker::wake);
        result
    }

    /// Tells the controller something, if there is one, and applies the limit that it then wants.
    pub(super) fn adapt(&self, state: &mut State, f: impl FnOnce(&mut Controller)) {
        let Some(controller) = &mut state.controller else { return };
        f(controller);
        let limit = controller.limit();
        if limit != state.slots.limit() {
            state.slots.resize(limit, state.slots.reserved(), &mut state.wakeups);
            self.observer.adapted(limit);
        }
    }
}
