//! A flag that tasks can wait for.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Poll;

use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct Switch {
    on: AtomicBool,
    turned_on: Notify,
}

impl Switch {
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.on.load(Acquire)
    }

    pub(crate) fn set(&self, on: bool) {
        self.on.store(on, Release);
        if on {
            crate::sync::assert_unlocked();
            self.turned_on.notify_waiters();
        }
    }

    /// Runs `future` until it ends or this is switched on. `None` means that it was switched on.
    pub(crate) async fn unless_on<F: Future + Unpin>(&self, mut future: F) -> Option<F::Output> {
        // This is made before the flag is read, so it cannot miss a change that the read misses.
        let mut turned_on = pin!(self.turned_on.notified());
        poll_fn(|cx| {
            if self.is_on() {
                return Poll::Ready(None);
            }
            match Pin::new(&mut future).poll(cx) {
                Poll::Pending => turned_on.as_mut().poll(cx).map(|()| None),
                ready => ready.map(Some),
            }
        })
        .await
    }
}
