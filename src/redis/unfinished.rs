//! Follows all that a store has yet to get, so that a flush can wait for it.

use std::mem::take;
use std::pin::pin;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::rejection::{Reason, Rejection};

/// The most that one limit keeps of what it owes. Beyond that, it is lost.
pub(crate) const MAX_OWED: usize = 262_144;

/// How long a flush goes on without progress.
pub(crate) const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// Each unanswered call, each operation that is owed and each journal with entries holds a token. Each flush starts a new
/// tracker, so that it does not wait for what is sent after it.
#[derive(Default)]
pub(crate) struct Unfinished {
    current: Mutex<TaskTracker>,
    earlier: Mutex<Vec<TaskTracker>>,
    /// Counts the parts of journals that the store has taken.
    progress: AtomicU64,
    first_loss: OnceLock<Reason>,
}

impl Unfinished {
    pub(crate) fn token(&self) -> TaskTrackerToken {
        self.current.lock().token()
    }

    pub(crate) fn on_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    /// Something that was owed will never arrive, so no flush can succeed any more.
    pub(crate) fn on_loss(&self, reason: Reason) {
        _ = self.first_loss.set(reason);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open_trackers().is_empty()
    }

    /// Waits until the store has everything, or has taken nothing for `patience`.
    pub(crate) async fn wait(&self, patience: Duration) -> Result<(), Rejection> {
        let failure = Rejection::of;
        // Closing the current tracker first keeps later tokens out of the state.
        self.open_trackers();
        let mut answered = pin!(async {
            // An answer in the first round can lead to a refund, which the second round waits for.
            for _ in 0..2 {
                for tracker in self.open_trackers() {
                    tracker.wait().await;
                }
            }
        });
        loop {
            let before = self.state();
            if timeout(patience, &mut answered).await.is_ok() {
                let loss = self.first_loss.get();
                return loss.map_or(Ok(()), |&reason| Err(failure(reason)));
            } else if self.state() == before {
                return Err(failure(Reason::StoreDown));
            }
        }
    }

    /// It changes whenever the store takes something that a flush is waiting for.
    fn state(&self) -> (u64, usize) {
        let tokens = self.earlier.lock().iter().map(TaskTracker::len).sum();
        (self.progress.load(Relaxed), tokens)
    }

    /// The trackers of all tokens that have been taken so far and are not yet dropped.
    fn open_trackers(&self) -> Vec<TaskTracker> {
        let mut earlier = self.earlier.lock();
        let last = take(&mut *self.current.lock());
        last.close();
        earlier.push(last);
        earlier.retain(|tracker| !tracker.is_empty());
        earlier.clone()
    }
}
