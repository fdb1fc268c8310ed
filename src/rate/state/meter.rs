//! One part of a quota, with what a key has used of it.

use super::bucket::Bucket;
use super::provider::Provider;
use super::window::Window;
use crate::limit::grant::Kinds;
use crate::quota::value::Part;
use crate::time::Time;

#[derive(Clone)]
pub(crate) enum Meter {
    Bucket(Bucket),
    Window(Window),
    /// This one is no part of the quota. It holds a client to what its provider accepts.
    Provider(Box<Provider>),
}

impl Meter {
    pub(crate) fn new(part: Part) -> Self {
        match part {
            Part::Bucket(rate) => Self::Bucket(Bucket { rate, mark: 0 }),
            Part::Window(rule) => Self::Window(Window::new(rule)),
        }
    }

    pub(super) fn part(&self) -> Option<Part> {
        match self {
            Self::Bucket(bucket) => Some(Part::Bucket(bucket.rate)),
            Self::Window(window) => Some(Part::Window(window.rule)),
            Self::Provider(_) => None,
        }
    }

    pub(super) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        match self {
            Self::Bucket(bucket) => bucket.due(now, cost),
            Self::Window(window) => window.due(now, cost),
            Self::Provider(provider) => Some(provider.due(now, cost)),
        }
    }

    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        match self {
            Self::Bucket(bucket) => bucket.take(at, cost),
            Self::Window(window) => window.take(at, cost),
            Self::Provider(provider) => provider.take(at, cost),
        }
    }

    pub(super) fn kind(&self) -> Kinds {
        match self {
            Self::Bucket(_) => Kinds::BUCKETS,
            Self::Window(_) => Kinds::WINDOWS,
            Self::Provider(_) => Kinds::NONE,
        }
    }

    pub(super) fn kinds(meters: &[Self]) -> Kinds {
        meters.iter().map(Self::kind).fold(Kinds::NONE, Kinds::or)
    }

    pub(super) fn is_of(&self, kinds: Kinds) -> bool {
        match self {
            Self::Bucket(_) => kinds.buckets,
            Self::Window(_) => kinds.windows,
            Self::Provider(_) => false,
        }
    }

    pub(super) fn is_full(&self, now: Time) -> bool {
        match self {
            Self::Bucket(bucket) => bucket.is_full(now),
            Self::Window(window) => window.last_expiry(now).is_none(),
            Self::Provider(_) => true,
        }
    }
}
