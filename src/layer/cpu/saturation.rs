//! Tells whether a thread has more to compute than it has time for.
//!
//! A *turn* is one pass of the scheduler, from one look at the sockets to the next. A thread is
//! saturated if a single turn holds a long queue of requests that compute, or if the work that it is
//! offered, refusals included, is more than it can do.

use tokio::task::Id;

use crate::time::{Nanos, Time};

/// A poll that takes this long was computing.
pub(crate) const LONG_POLL: Nanos = Nanos(250_000);
/// The load is judged over this span.
const WINDOW: Nanos = Nanos::from_millis(250);

#[derive(Default)]
pub(crate) struct Saturation {
    saturated: bool,
    window: Tally,
    /// Windows in a row in which the thread did next to nothing but compute.
    busy_windows: u8,
    queue: Turn,
}

#[derive(Default)]
struct Tally {
    start: Time,
    busy: Nanos,
    served: u32,
    /// How often a long poll was for another task than the one before. A single caller in a loop
    /// keeps a thread busy too, but nothing queues behind it.
    switches: u32,
}

/// The long polls of different tasks within one turn.
#[derive(Default)]
struct Turn {
    turn: u64,
    last_task: Option<Id>,
    len: u32,
    time: Nanos,
}

impl Turn {
    /// At 70% load, chance makes a queue of twelve about once in thousands of requests. Requests
    /// that are very slow would take too long to get that far.
    fn is_long(&self) -> bool {
        (self.len >= 12 && self.time >= Nanos::from_millis(25))
            || (self.len >= 3 && self.time >= Nanos::from_millis(200))
    }
}

impl Saturation {
    pub(crate) fn is_saturated(&self) -> bool {
        self.saturated
    }

    /// Judges the window if it is over. `refused` then gives the refusals since it was last called.
    pub(crate) fn advance(&mut self, now: Time, refused: impl FnOnce() -> u32) {
        let elapsed = Nanos(now.0.abs_diff(self.window.start.0));
        if elapsed < WINDOW {
            return;
        }
        let offered = 1.0 + f64::from(refused()) / f64::from(self.window.served.max(1));
        let load = if self.window.switches < 2 {
            0.0
        } else {
            offered * self.window.busy.as_f64() / elapsed.as_f64()
        };
        self.busy_windows = if load >= 0.95 {
            self.busy_windows.saturating_add(1)
        } else {
            0
        };
        self.saturated = if self.saturated {
            load >= 0.9
        } else {
            load >= 1.3 || self.busy_windows >= 4
        };
        self.window = Tally {
            start: now,
            ..Tally::default()
        };
    }

    pub(crate) fn on_poll(&mut self, took: Nanos, served: bool) {
        self.window.busy += took;
        self.window.served += u32::from(served);
    }

    /// Follows [`on_poll`](Self::on_poll), for a poll of at least [`LONG_POLL`].
    pub(crate) fn on_long_poll(&mut self, now: Time, took: Nanos, turn: u64, task: Option<Id>) {
        let queue = &mut self.queue;
        if queue.turn != turn {
            *queue = Turn {
                turn,
                last_task: queue.last_task,
                ..Turn::default()
            };
        }
        if std::mem::replace(&mut queue.last_task, task) == task {
            return;
        }
        self.window.switches += 1;
        queue.len += 1;
        queue.time += took;
        if queue.is_long() && !self.saturated {
            self.saturated = true;
            self.window = Tally {
                start: now,
                ..Tally::default()
            };
        }
    }
}
