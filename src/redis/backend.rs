//! What stands behind a store: Redis, or its stand-in for tests.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::bulkhead::ops::LeaseOp;
use super::link::Store;
use super::rate::ops::{RateAnswer, RateOp};
use super::replica::OnFailure;

pub(crate) trait Backend: Send + Sync {
    fn rates(
        self: Arc<Self>,
        settings: &StoreSettings,
        name: &str,
    ) -> Box<dyn Store<RateOp, RateAnswer>>;

    fn leases(
        self: Arc<Self>,
        settings: &StoreSettings,
        name: &str,
    ) -> Box<dyn Store<LeaseOp, u64>>;

    fn status(self: Arc<Self>, settings: &StoreSettings) -> watch::Receiver<StoreStatus>;

    fn runtime(self: Arc<Self>) -> Handle;

    fn unfinished(&self) -> &Unfinished;

    fn hosts(&self) -> &str;
}

#[derive(Clone)]
pub(crate) struct StoreSettings {
    pub(crate) timeout: Duration,
    pub(crate) on_failure: OnFailure,
    pub(crate) replicas: u32,
    /// Escaped.
    pub(crate) prefix: String,
    pub(crate) lease: Duration,
}

/// Says whether a [`RedisStore`](crate::RedisStore) is deciding requests.
///
/// ```
/// use tower_weir::{RedisStore, StoreStatus};
///
/// async fn alert_on_outages(store: RedisStore) {
///     let mut status = store.status();
///     while status.changed().await.is_ok() {
///         if let StoreStatus::Down { cause, .. } = &*status.borrow() {
///             eprintln!("{cause}");
///         }
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreStatus {
    /// The first connection is not made yet. Requests wait for it, up to the timeout.
    Connecting,
    /// Redis decides.
    Up,
    /// Redis is being skipped, and each limit does what its [`OnFailure`] says.
    #[non_exhaustive]
    Down {
        /// What went wrong. It names the host, and never a password.
        cause: String,
        /// Only some nodes of a cluster are away. Redis still decides for the keys on the others.
        partial: bool,
    },
}

/// A limit that may hold something which its store should have before the process exits.
pub(crate) trait Flush: Send + Sync {
    fn send_everything(&self);
}

/// The operations that have been sent and not answered. Each flush starts a new tracker, so that it
/// does not wait for what is sent after it.
#[derive(Default)]
pub(crate) struct Unfinished {
    current: Mutex<TaskTracker>,
    earlier: Mutex<Vec<TaskTracker>>,
}

impl Unfinished {
    pub(crate) fn token(&self) -> TaskTrackerToken {
        self.current.lock().token()
    }

    /// Ends when every token that has been taken so far is dropped.
    pub(super) async fn wait(&self) {
        for tracker in self.close() {
            tracker.wait().await;
        }
    }

    fn close(&self) -> Vec<TaskTracker> {
        let mut earlier = self.earlier.lock();
        let last = take(&mut *self.current.lock());
        last.close();
        earlier.push(last);
        earlier.retain(|tracker| !tracker.is_empty());
        earlier.clone()
    }
}
