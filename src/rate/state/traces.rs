//! What a full table remembers of the keys that it has evicted, if they can be locked out.
//!
//! Otherwise one made-up key could wipe a victim's failures, and buy more guesses. A trace is small, so
//! there is room for many. A new one replaces the oldest in its set that has no more failures. So a
//! victim's is lost only after thousands of other keys have failed as often.

use crate::key::Fingerprint;
use crate::time::{Nanos, Time};

const MIN_SETS: usize = 1024;
const SET_SIZE: usize = 8;

/// It is empty until the first eviction. Each set is in order of age, oldest first.
#[derive(Default)]
pub(super) struct Traces(Box<[[Packed; SET_SIZE]]>);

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
struct Packed {
    tag: u32,
    fields: [u32; 5],
}

fn tag_of(key: Fingerprint) -> u32 {
    (key.get() >> 32) as u32
}

impl Packed {
    fn new(key: Fingerprint, trace: &Trace) -> Self {
        let times = [trace.charged_at, trace.locked_until, trace.expiry];
        let [charged_at, locked_until, expiry] = times.map(|time| time.0.div_ceil(Nanos::SECOND.0));
        let fields = [trace.used, trace.kept, charged_at, locked_until, expiry];
        Self {
            tag: tag_of(key),
            fields: fields.map(|field| field.try_into().unwrap_or(u32::MAX)),
        }
    }

    fn unpack(self, now: Time) -> Option<Trace> {
        let [used, kept, times @ ..] = self.fields.map(u64::from);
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

    /// How much would be lost with it. That is `None` once it has expired.
    fn worth(self, now: Time) -> Option<(bool, u64)> {
        let trace = self.unpack(now)?;
        Some((trace.locked_until > now, trace.used))
    }
}

impl Traces {
    fn set_of(&mut self, key: Fingerprint) -> Option<&mut [Packed; SET_SIZE]> {
        let index = ((key.get() & 0xff_ffff) as usize).checked_rem(self.0.len())?;
        self.0.get_mut(index)
    }

    /// `keys` is how many keys the table holds.
    pub(super) fn write(&mut self, now: Time, key: Fingerprint, trace: &Trace, keys: usize) {
        let new = Packed::new(key, trace);
        let Some(worth) = new.worth(now) else { return };
        if self.0.is_empty() {
            self.0 = vec![Default::default(); MIN_SETS.max(keys)].into();
        }
        let set = self.set_of(key).expect("there are sets");
        let free = set.iter().position(|old| old.worth(now).is_none());
        let lesser = || set.iter().position(|old| old.worth(now) <= Some(worth));
        let replaced = free.or_else(lesser).unwrap_or(0);
        set[replaced] = new;
        set[replaced..].rotate_left(1);
    }

    pub(super) fn take(&mut self, now: Time, key: Fingerprint) -> Option<Trace> {
        let is_its_own =
            |packed: &&mut Packed| packed.tag == tag_of(key) && packed.worth(now).is_some();
        std::mem::take(self.set_of(key)?.iter_mut().find(is_its_own)?).unpack(now)
    }
}
