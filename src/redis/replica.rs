//! What a shared limit keeps in this process, and what it does when the store is away.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{Either, FutureExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::backend::OnFailure;
use super::fleet::Fleet;
use super::link::store_down;
use super::store::RedisStore;
use crate::error::{ConfigError, check_name};
use crate::limit::common::Common;
use crate::limit::grant::Grant;
use crate::limit::labels::Kind;
use crate::rejection::Rejection;

pub(crate) struct Replica {
    pub(crate) common: Common,
    pub(super) fleet: Arc<Fleet>,
    /// The store's thread runs while any limit has this.
    pub(super) store: RedisStore,
    on_failure: Mutex<OnFailure>,
    pub(super) admitted: AtomicU64,
}

impl Replica {
    pub(super) fn new(
        store: &RedisStore,
        kind: Kind,
        name: &str,
        limit: u64,
    ) -> Result<Self, ConfigError> {
        check_name(name)?;
        let common = Common::new(kind, limit);
        common.observer.set_name(name);
        Ok(Self {
            common,
            fleet: store.enlist(kind, name),
            store: store.clone(),
            on_failure: Mutex::new(store.settings.on_failure),
            admitted: AtomicU64::new(0),
        })
    }

    pub(super) fn fleet_size(&self) -> u64 {
        self.fleet.size().max(self.store.settings.replicas).into()
    }

    pub(crate) fn set_on_failure(&self, choice: OnFailure) {
        *self.on_failure.lock() = choice;
    }

    pub(super) fn on_failure(&self) -> OnFailure {
        *self.on_failure.lock()
    }

    /// Counts a grant that is on its way to its caller.
    pub(super) fn granted(&self, grant: Grant) -> Grant {
        self.admitted.fetch_add(1, Relaxed);
        grant
    }
}

/// Makes sure that a decision which needs the store comes to its end.
///
/// A service can be left pending and never be polled again, and would then keep the front of its
/// queue for ever. So such a decision gets a task of its own. `T` must give itself back when dropped.
pub(super) fn attended<T, F>(
    runtime: &Handle,
    is_unattended: bool,
    deciding: F,
) -> Either<F, impl Future<Output = F::Output> + use<T, F>>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Rejection>> + Send + 'static,
{
    if !is_unattended {
        return Either::Left(deciding);
    }
    let task = AbortOnDropHandle::new(runtime.spawn(deciding));
    Either::Right(task.map(|ended| ended.unwrap_or_else(|_| Err(store_down()))))
}
