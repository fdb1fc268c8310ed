//! A request that waits for tokens.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use super::shards::{Lookup, RateCore};
use super::state::waiting::QueueProgress;
use crate::clock::{Deadline, Timer};
use crate::key::Fingerprint;
use crate::limit::grant::Grant;
use crate::limit::labels::Gauge;
use crate::limit::queue::Signal;
use crate::rejection::Rejection;
use crate::time::Time;

/// A place in a key's queue. Dropping it leaves the queue.
pub(super) struct Waiter {
    core: Arc<RateCore>,
    key: Option<Fingerprint>,
    /// `None` once it has left.
    id: Option<usize>,
    signal: Arc<Signal>,
    joined: Time,
}

impl Waiter {
    pub(super) fn new(
        core: Arc<RateCore>,
        key: Option<Fingerprint>,
        id: usize,
        signal: Arc<Signal>,
        joined: Time,
    ) -> Self {
        core.queued.fetch_add(1, Relaxed);
        core.common.observer.add(Gauge::Queued, 1.0);
        Self {
            core,
            key,
            id: Some(id),
            signal,
            joined,
        }
    }

    pub(super) async fn wait(mut self) -> Result<Grant, Rejection> {
        let mut timer = pin!(None::<Timer>);
        let mut set_for = None;
        let mut has_come = Time::EPOCH;
        poll_fn(|cx| {
            self.signal.register(cx.waker());
            loop {
                let (now, progress) = self.look(has_come);
                let due = match progress {
                    QueueProgress::SleepUntil(due) => due,
                    QueueProgress::Decided(result) => {
                        self.id = None;
                        self.core.common.observer.waited(self.joined.until(now));
                        let result = result.map_err(|shortage| shortage.rejection(now));
                        return Poll::Ready(result.map(Grant::from));
                    }
                };
                if set_for.replace(due) != Some(due) {
                    self.signal.set_due(due);
                    timer.set(Some(Deadline::after(now.until(due)).timer()));
                }
                if let Some(timer) = timer.as_mut().as_pin_mut() {
                    ready!(timer.poll(cx));
                }
                // The time has really passed, even if this runtime's clock is behind the limiter's.
                has_come = due;
                set_for = None;
            }
        })
        .await
    }

    fn look(&self, not_before: Time) -> (Time, QueueProgress) {
        let id = self.id.expect("polled after it ended");
        let mut lookup = Lookup::of(self.key);
        lookup.not_before = not_before;
        self.core.with(lookup, |state, access| {
            let progress = state.poll(access, id);
            *access.admitted += u64::from(matches!(progress, QueueProgress::Decided(Ok(_))));
            (access.now, progress)
        })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.core.with(Lookup::of(self.key), |state, access| {
                state.leave(access, id)
            });
        }
        self.core.queued.fetch_sub(1, Relaxed);
        self.core.common.observer.add(Gauge::Queued, -1.0);
    }
}
