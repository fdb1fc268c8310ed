//! How many slots a tenant, or a group of tenants, has lately wanted.

use crate::time::{Nanos, Time};

/// The means cover this many holding times, so they smooth slow work as well as quick work.
const HOLDS_IN_WINDOW: f64 = 4.0;
const SHORTEST_WINDOW: f64 = Nanos::SECOND.0 as f64;
/// The holding time and the usual cost follow about this many requests.
const MEMORY: f64 = 16.0;

/// Amounts are in slots, and times in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) held: u64,
    /// The usual cost of a request.
    pub(super) cost: f64,
    updated: Time,
    /// Fading means, of which only the part `seen` of the window has been observed.
    used: f64,
    wanted: f64,
    seen: f64,
    /// By Little's law their ratio is the holding time. They fade as work ends and not with time, so
    /// work that never ends counts with its age.
    slot_time: f64,
    granted: f64,
}

impl Traffic {
    pub(super) fn new(now: Time) -> Self {
        Self {
            updated: now,
            ..Self::default()
        }
    }

    /// Call this before any change.
    pub(super) fn advance(&mut self, now: Time) {
        let elapsed = (now - self.updated).as_f64();
        if elapsed == 0.0 {
            return;
        }
        self.updated = now;
        let held = self.held as f64;
        self.slot_time += held * elapsed;
        let step = -(-elapsed / self.window()).exp_m1();
        self.used += (held - self.used) * step;
        self.wanted += (held - self.wanted) * step;
        self.seen += (1.0 - self.seen) * step;
    }

    pub(super) fn holding_time(&self) -> Option<f64> {
        (self.granted > 0.0).then(|| self.slot_time / self.granted)
    }

    fn window(&self) -> f64 {
        SHORTEST_WINDOW.max(HOLDS_IN_WINDOW * self.holding_time().unwrap_or(0.0))
    }

    /// A mean over less than one holding time would say little.
    fn observed(&self) -> f64 {
        self.seen.max(1.0 / HOLDS_IN_WINDOW)
    }

    /// The mean number of slots that it has held.
    pub(super) fn usage(&self) -> f64 {
        self.used / self.observed()
    }

    /// The mean number of slots that it would have held if there had always been room.
    pub(super) fn demand(&self) -> f64 {
        self.wanted / self.observed()
    }

    /// What one request adds to the demand, if it takes no longer than is usual.
    pub(super) fn grain(&self, usual_time: f64) -> f64 {
        self.cost * self.time_or(usual_time).min(usual_time) / self.window() / self.observed()
    }

    /// The holding time, or a guess if nothing has been granted.
    pub(super) fn time_or(&self, usual_time: f64) -> f64 {
        self.holding_time()
            .unwrap_or(usual_time.min(SHORTEST_WINDOW / HOLDS_IN_WINDOW))
    }

    pub(super) fn on_request(&mut self, cost: u64) {
        let memory = if self.cost == 0.0 { 1.0 } else { MEMORY };
        self.cost += (cost as f64 - self.cost) / memory;
    }

    pub(super) fn on_change(&mut self, from: u64, to: u64) {
        if to > from {
            self.granted += (to - from) as f64;
        } else if from > to {
            let freed = (from - to) as f64;
            let kept = 1.0 - freed / (self.held as f64 + MEMORY * freed);
            self.slot_time *= kept;
            self.granted *= kept;
        }
        self.held = self.held - from + to;
    }

    pub(super) fn on_shortfall(&mut self, cost: u64, time: f64) {
        self.wanted += cost as f64 * (time / self.window()).min(1.0);
    }

    pub(super) fn add(&mut self, member: &Self) {
        self.held += member.held;
        self.wanted += member.wanted;
        self.granted += member.held as f64;
        self.slot_time += member.held as f64 * member.holding_time().unwrap_or(0.0);
    }

    /// The group's window differs from its member's, so a little may stay behind, which fades.
    pub(super) fn remove(&mut self, member: &Self) {
        self.held -= member.held;
        self.wanted = (self.wanted - member.wanted).max(0.0);
    }
}
