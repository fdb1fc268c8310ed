//! A request that waits for tokens.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};
use std::time::Duration;

use super::shards::Lookup;
use super::state::wait_queue::Progress;
use super::tokens::{Owner, Tokens};
use crate::clock::{Deadline, Timer};
use crate::limit::grant::Grant;
use crate::limit::observe::Gauge;
use crate::limit::queue::Signal;
use crate::rejection::Rejection;
use crate::time::Time;

/// An entry in a key's queue. Dropping it leaves the queue.
pub(super) struct Waiter {
    owner: Owner,
    /// `None` once it has left.
    id: Option<usize>,
    signal: Arc<Signal>,
    joined: Time,
}

impl Waiter {
    pub(super) fn new(owner: Owner, id: usize, signal: Arc<Signal>, joined: Time) -> Self {
        owner.core.queued.fetch_add(1, Relaxed);
        owner.core.common.observer.add(Gauge::Queued, 1.0);
        Self {
            owner,
            id: Some(id),
            signal,
            joined,
        }
    }

    pub(super) async fn wait(mut self) -> Result<Grant, Rejection> {
        let mut timer = pin!(None::<Timer>);
        let (mut set_for, mut has_come) = (None, 0);
        poll_fn(|cx| {
            self.signal.register(cx.waker());
            loop {
                let (now, due) = match self.look(has_come) {
                    Ok(result) => return Poll::Ready(result),
                    Err(times) => times,
                };
                if set_for.replace(due) != Some(due) {
                    self.signal.set_due(due);
                    let wait = Duration::from_nanos(due.saturating_sub(now));
                    timer.set(Some(Deadline::after(wait).timer()));
                }
                if let Some(timer) = timer.as_mut().as_pin_mut() {
                    ready!(timer.poll(cx));
                }
                // The time has really passed, even if this runtime's clock is behind the limiter's.
                (set_for, has_come) = (None, due);
            }
        })
        .await
    }

    /// Returns the decision, or else the time and when to look again.
    fn look(&mut self, not_before: Time) -> Result<Result<Grant, Rejection>, (Time, Time)> {
        let Owner { core, key } = &self.owner;
        let id = self.id.expect("polled after it ended");
        let (now, progress) =
            core.with(Lookup::of(*key).not_before(not_before), |state, access| {
                let progress = state.poll(access, id);
                *access.admitted += u64::from(matches!(progress, Progress::Decided(Ok(_))));
                (access.now, progress)
            });
        match progress {
            Progress::SleepUntil(due) => Err((now, due)),
            Progress::Decided(result) => {
                self.id = None;
                let result = result
                    .map(|receipt| Grant::Tokens(Tokens::new(self.owner.clone(), receipt)))
                    .map_err(|shortage| shortage.rejection(now));
                core.common
                    .observer
                    .waited(Duration::from_nanos(now - self.joined));
                Ok(result)
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.owner.with(|state, access| state.leave(access, id));
        }
        self.owner.core.queued.fetch_sub(1, Relaxed);
        self.owner.core.common.observer.add(Gauge::Queued, -1.0);
    }
}
