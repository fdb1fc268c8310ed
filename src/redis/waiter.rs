//! What a waiter needs at either kind of shared limit.

use std::sync::Arc;

use tokio::time::Instant;

use crate::clock::Deadline;
use crate::limit::common::Common;
use crate::limit::decision::{Reclaim, Terms};
use crate::limit::labels::Gauge;
use crate::limit::queue::{Bound, QueueLimit};

/// [`Terms`] that a future can own.
pub(super) struct OwnedTerms {
    pub(super) deadline: Deadline,
    pub(super) may_wait: bool,
    pub(super) reclaims: bool,
    bound: Option<(Arc<QueueLimit>, usize)>,
}

impl OwnedTerms {
    pub(super) fn new(terms: &Terms<'_>) -> Self {
        let may_wait = !terms.max_wait.is_zero();
        let bound = terms
            .queue
            .filter(|_| may_wait)
            .map(|(limit, max)| (limit.clone(), max));
        Self {
            deadline: Deadline::after(terms.max_wait),
            may_wait,
            reclaims: terms.reclaim != Reclaim::Never,
            bound,
        }
    }

    pub(super) fn bound(&self) -> Bound<'_> {
        self.bound.as_ref().map(|(limit, max)| (limit, *max))
    }
}

/// Reports a request as queued while it lasts.
pub(super) struct Queued<'a>(&'a Common, Instant);

impl<'a> Queued<'a> {
    pub(super) fn new(common: &'a Common) -> Self {
        common.observer.add(Gauge::Queued, 1.0);
        Self(common, Instant::now())
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.observer.add(Gauge::Queued, -1.0);
        self.0.observer.waited(self.1.elapsed());
    }
}
