//! What a full table remembers of the keys that it has evicted, if they can be locked out.
//!
//! Otherwise a flood of made-up keys would wipe a victim's failures, and buy more guesses. Each key has
//! two cells, which it shares with other keys. A cell keeps the worst that was written to it, and a key
//! goes by the better of its two. So a key never gains by being evicted, and a new key inherits
//! failures only if evicted keys have marked both of its cells.

use crate::key::Fingerprint;
use crate::time::{Nanos, Time};

const MIN_CELLS: usize = 8192;
const CELLS_PER_KEY: usize = 8;

/// It is empty until the first eviction.
#[derive(Default)]
pub(super) struct Traces(Box<[Cell]>);

/// What a key had used when it was evicted.
pub(super) struct Trace {
    pub(super) used: u64,
    /// The part of that which counts towards a lock-out.
    pub(super) kept: u64,
    /// The tokens count as charged at this time.
    pub(super) charged_at: Time,
    pub(super) locked_until: Time,
    /// From then on, nothing of this matters.
    pub(super) expiry: Time,
}

/// The fields of a [`Trace`], with the times in whole seconds and rounded up.
#[derive(Clone, Copy, Default)]
struct Cell([u32; 5]);

impl Cell {
    fn new(trace: &Trace) -> Self {
        let times = [trace.charged_at, trace.locked_until, trace.expiry];
        let [charged_at, locked_until, expiry] = times.map(|time| time.0.div_ceil(Nanos::SECOND.0));
        let fields = [trace.used, trace.kept, charged_at, locked_until, expiry];
        Self(fields.map(|field| field.try_into().unwrap_or(u32::MAX)))
    }

    fn trace(self, now: Time) -> Option<Trace> {
        let [used, kept, times @ ..] = self.0.map(u64::from);
        let [charged_at, locked_until, expiry] =
            times.map(|seconds| Time::EPOCH + Nanos::SECOND * seconds);
        (expiry > now).then_some(Trace {
            used,
            kept,
            charged_at: charged_at.min(now),
            locked_until,
            expiry,
        })
    }

    fn zip(self, other: Self, pick: fn(u32, u32) -> u32) -> Self {
        Self(std::array::from_fn(|field| {
            pick(self.0[field], other.0[field])
        }))
    }
}

impl Traces {
    /// The middle bits are the same for all the keys of a shard, so it uses the ones around them.
    fn cells_of(&self, key: Fingerprint) -> [usize; 2] {
        [key.get(), key.get() >> 24].map(|bits| (bits & 0xff_ffff) as usize % self.0.len())
    }

    /// `keys` is how many keys the table holds.
    pub(super) fn write(&mut self, now: Time, key: Fingerprint, trace: &Trace, keys: usize) {
        if self.0.is_empty() {
            self.0 = vec![Cell::default(); MIN_CELLS.max(keys * CELLS_PER_KEY)].into();
        }
        let new = Cell::new(trace);
        for index in self.cells_of(key) {
            let cell = &mut self.0[index];
            *cell = match cell.trace(now) {
                Some(_) => cell.zip(new, u32::max),
                None => new,
            };
        }
    }

    pub(super) fn read(&self, now: Time, key: Fingerprint) -> Option<Trace> {
        if self.0.is_empty() {
            return None;
        }
        let [one, other] = self.cells_of(key).map(|index| self.0[index]);
        one.zip(other, u32::min).trace(now)
    }
}
