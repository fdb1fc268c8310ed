//! The one question that every limiter answers, whoever asks it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Grant;
use crate::engine::Time;
use crate::engine::bucket::Levels;
use crate::engine::room::Room;
use crate::value::{Key, Priority, Quota, Rejection};

/// What a request wants. Each kind of limiter reads the fields that apply to it.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub(crate) cost: u64,
    pub(crate) key: Option<Key>,
    pub(crate) plan: Option<&'a Quota>,
    pub(crate) tenant: Option<Key>,
    pub(crate) priority: Priority,
}

impl Demand<'_> {
    pub(crate) const ONE: Self =
        Self { cost: 1, key: None, plan: None, tenant: None, priority: Priority::Normal };

    #[inline]
    pub(crate) fn is_free(&self) -> bool {
        self.cost == 0 || self.plan.is_some_and(|plan| plan.rates().is_empty())
    }

    /// The key whose buckets are charged. Requests without one share a bucket for each plan.
    #[inline]
    pub(super) fn account(&self) -> Option<Key> {
        self.key.or_else(|| self.plan.map(Key::of_plan))
    }
}

/// How it may get it.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) max_wait: Duration,
    /// The layer's queue and its length. Direct callers have none.
    pub(crate) queue: Option<(&'a Arc<Queue>, usize)>,
    pub(crate) intent: Intent,
}

impl Terms<'_> {
    pub(crate) const NOW: Self = Self::within(Duration::ZERO);

    pub(crate) const fn within(max_wait: Duration) -> Self {
        Self { max_wait, queue: None, intent: Intent::Use }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    /// The work starts as soon as it is admitted.
    Use,
    /// The grant is for `poll_ready`, and may never be used.
    Hold,
    /// The work starts anyway, and the decision is only counted.
    Shadow,
}

pub(crate) enum Decision<G = Grant, W = Pending> {
    Admit(G),
    Refuse(Rejection),
    Wait(W),
}

/// A decision that takes time. Dropping it withdraws the request.
pub(crate) type Pending = Pin<Box<dyn Future<Output = Verdict> + Send + Sync>>;

pub(crate) struct Verdict {
    pub(crate) result: Result<Grant, Rejection>,
    /// The buckets after the decision, from a store that cannot be asked again for free.
    pub(crate) levels: Option<Box<Levels>>,
}

impl From<Result<Grant, Rejection>> for Verdict {
    #[inline]
    fn from(result: Result<Grant, Rejection>) -> Self {
        Self { result, levels: None }
    }
}

/// The waiters of one layer.
#[derive(Default)]
pub(crate) struct Queue {
    pub(super) room: Room,
    /// When each request that would be waiting, but for shadow mode, would be served.
    shadows: Mutex<BinaryHeap<Reverse<Time>>>,
}

impl Queue {
    /// Whether there would be a seat from `now` until `due`.
    pub(super) fn seat_shadow(&self, capacity: usize, now: Time, due: Time) -> bool {
        let mut shadows = self.shadows.lock();
        while shadows.peek().is_some_and(|&Reverse(due)| due <= now) {
            shadows.pop();
        }
        let seated = shadows.len() < capacity;
        shadows.extend(seated.then_some(Reverse(due)));
        seated
    }
}
