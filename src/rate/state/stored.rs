//! One key's state, as a table holds it.

use super::bucket::Bucket;
use super::key::KeyState;
use super::meters::Meters;
use crate::quota::value::{Part, Quota};
use crate::time::Time;

/// The rank of a locked key starts here, above that of any key in debt.
const LOCKED: f64 = 1e9;
pub(super) const HIGHEST_UNLOCKED: f64 = LOCKED / 2.0;

/// Most keys have one bucket on the default quota and no waiters, and need only its mark.
pub(crate) enum Stored {
    Mark(Mark, OnDisk),
    Whole(Box<KeyState>, OnDisk),
}

const _: () = assert!(size_of::<Stored>() <= 16);

/// What a state file has of a key. It stays `Missing` in a limiter that has no such file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnDisk {
    Current,
    Stale,
    Missing,
}

/// 112 bits, which leaves two bytes of `Stored` for its tag and its [`OnDisk`].
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
pub(crate) struct Mark(u16, u32, u64);

impl Mark {
    #[inline]
    pub(super) fn new(mark: u128) -> Option<Self> {
        let high = (mark >> 96).try_into().ok()?;
        Some(Self(high, (mark >> 64) as u32, mark as u64))
    }

    fn of(state: &KeyState, now: Time) -> Option<Self> {
        Self::new(state.bare_bucket(now)?.mark)
    }

    #[inline]
    pub(super) fn bucket(self, quota: &Quota) -> Bucket {
        let [Part::Bucket(rate)] = *quota.parts() else {
            unreachable!("only a bucket has a mark")
        };
        let mark = u128::from(self.0) << 96 | u128::from(self.1) << 64 | u128::from(self.2);
        Bucket { rate, mark }
    }

    pub(crate) fn state(self, quota: &Quota) -> KeyState {
        KeyState::new(Meters::of_bucket(self.bucket(quota)), false)
    }
}

impl OnDisk {
    #[inline]
    pub(crate) fn outdate(&mut self) {
        if *self == Self::Current {
            *self = Self::Stale;
        }
    }
}

impl Stored {
    pub(crate) fn new(state: KeyState, now: Time, on_disk: OnDisk) -> Self {
        match Mark::of(&state, now) {
            Some(mark) => Self::Mark(mark, on_disk),
            None => Self::Whole(Box::new(state), on_disk),
        }
    }

    pub(crate) fn on_disk(&mut self) -> &mut OnDisk {
        let (Self::Mark(_, on_disk) | Self::Whole(_, on_disk)) = self;
        on_disk
    }

    pub(super) fn update<T>(
        &mut self,
        quota: &Quota,
        now: Time,
        f: impl FnOnce(&mut KeyState) -> T,
    ) -> T {
        self.on_disk().outdate();
        match self {
            Self::Mark(mark, on_disk) => {
                let mut state = mark.state(quota);
                let result = f(&mut state);
                *self = Self::new(state, now, *on_disk);
                result
            }
            Self::Whole(state, on_disk) => {
                let result = f(state);
                if let Some(mark) = Mark::of(state, now) {
                    *self = Self::Mark(mark, *on_disk);
                }
                result
            }
        }
    }

    /// The state, to change it, unless it is just a mark.
    pub(super) fn whole(&mut self) -> Option<&mut KeyState> {
        let Self::Whole(state, on_disk) = self else {
            return None;
        };
        on_disk.outdate();
        Some(state)
    }

    pub(super) fn is_idle(&self, quota: &Quota, now: Time) -> bool {
        match self {
            Self::Mark(mark, _) => mark.bucket(quota).is_full(now),
            Self::Whole(state, _) => state.is_idle(now),
        }
    }

    /// The lowest rank is evicted first. A key with waiters must stay, so its rank is infinite.
    pub(super) fn rank(&self, quota: &Quota, now: Time) -> f64 {
        match self {
            Self::Mark(mark, _) => mark.bucket(quota).spent(now).min(HIGHEST_UNLOCKED),
            Self::Whole(state, _) if state.queue.is_some() => f64::INFINITY,
            Self::Whole(state, _) => match state.locked_until(now) {
                Some(end) => LOCKED + (end - now).as_f64(),
                None => state.meters.spent(now).min(HIGHEST_UNLOCKED),
            },
        }
    }
}
