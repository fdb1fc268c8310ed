//! What stands behind a store: Redis, or its stand-in for tests.

use std::sync::{Arc, Weak};
use std::time::Duration;

use redis::StreamingCredentialsProvider;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::bulkhead::ops::LeaseOp;
use super::fleet::Fleet;
use super::link::Store;
use super::rate::ops::RateOp;
use super::unfinished::Unfinished;
use crate::limit::labels::Kind;

pub(crate) trait Backend: Send + Sync {
    fn rates(self: Arc<Self>, settings: &StoreSettings, name: &str) -> Box<dyn Store<RateOp>>;

    fn leases(self: Arc<Self>, settings: &StoreSettings, name: &str) -> Box<dyn Store<LeaseOp>>;

    /// Counts this replica among those that share a limit, and keeps `fleet` up to date while it lasts.
    fn enlist(&self, settings: &StoreSettings, kind: Kind, name: &str, fleet: Weak<Fleet>);

    /// Brings every [`Fleet`] up to date as soon as it can.
    fn call_roll(&self);

    fn set_credentials(&self, provider: Arc<dyn StreamingCredentialsProvider>);

    /// Starts to connect, and returns the runtime of its tasks.
    fn start(self: Arc<Self>, settings: &StoreSettings) -> Handle;

    fn status(&self) -> watch::Receiver<StoreStatus>;

    fn unfinished(&self) -> &Unfinished;

    /// Sends what it can, and then ends its tasks.
    fn close(&self);

    fn hosts(&self) -> &str;
}

#[derive(Clone)]
pub(crate) struct StoreSettings {
    /// `None` follows the round trip.
    pub(crate) timeout: Option<Duration>,
    pub(crate) on_failure: OnFailure,
    pub(crate) replicas: u32,
    /// Escaped.
    pub(crate) prefix: String,
    pub(crate) lease: Duration,
}

/// What a shared limit does while Redis does not answer.
///
/// ```
/// use tower_weir::{OnFailure, RedisStore};
///
/// let strict = RedisStore::new("redis://127.0.0.1")?.on_failure(OnFailure::Refuse);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnFailure {
    /// Each replica grants its [share](crate::guide::redis#what-local-grants) of what it knows to be left.
    #[default]
    Local,
    /// Everything is admitted.
    Allow,
    /// Everything is refused with a 503.
    Refuse,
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
    /// The first connection is not made yet. Requests wait for it for up to 2 s, or for a timeout that you set.
    Connecting,
    /// Redis decides.
    Up,
    /// Redis decides, but it has evicted keys in the last minute. A client whose key is evicted has its
    /// whole quota again.
    Evicting,
    /// Redis is being skipped, and each limit does what its [`OnFailure`] says.
    #[non_exhaustive]
    Down {
        /// What went wrong. It names the host, and never a password.
        cause: String,
        /// Only some nodes of a cluster are away. Redis still decides for the keys on the others.
        partial: bool,
    },
}
