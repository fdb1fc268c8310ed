//! All that yielding needs of tokio's scheduler. tokio promises none of it, so `tests/cpu.rs` checks it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, RawWakerVTable, Wake, Waker};

use tokio::runtime::Handle;

/// The table that the wakers of all tokio tasks share.
static TASK_WAKER: OnceLock<&'static RawWakerVTable> = OnceLock::new();

/// Spawns a task to look at its waker, unless one has run already.
pub(super) fn find_task_waker() {
    if TASK_WAKER.get().is_none()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn(poll_fn(|cx| {
            TASK_WAKER.get_or_init(|| cx.waker().vtable());
            Poll::Ready(())
        }));
    }
}

/// Whether a tokio task polls with this waker, so that `Pending` leads back to the scheduler.
pub(super) fn is_a_tasks_own(waker: &Waker) -> bool {
    TASK_WAKER
        .get()
        .is_some_and(|&table| std::ptr::eq(table, waker.vtable()))
}

/// Counts the scheduler's turns, by leaving it a waker that it lets go of when a turn ends.
#[derive(Default)]
pub(super) struct TurnCounter {
    count: u64,
    marker: Arc<TurnWaker>,
}

#[derive(Default)]
struct TurnWaker;

#[allow(
    unknown_lints,
    clippy::manual_noop_waker,
    reason = "its reference count is the signal"
)]
impl Wake for TurnWaker {
    fn wake(self: Arc<Self>) {}
}

impl TurnCounter {
    pub(super) fn is_in(&self, turn: u64) -> bool {
        self.count == turn && Arc::strong_count(&self.marker) > 1
    }

    pub(super) fn current(&mut self) -> u64 {
        if Arc::strong_count(&self.marker) == 1 {
            self.count += 1;
            wake_after_this_turn(&self.marker.clone().into());
        }
        self.count
    }
}

/// Unlike a plain wake, `yield_now` lets the scheduler run its other tasks and poll its sockets
/// first. Outside a runtime it wakes at once.
pub(super) fn wake_after_this_turn(waker: &Waker) {
    _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker));
}
