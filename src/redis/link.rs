//! What a shared limit asks of its store, and what it does when the store is away.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use crate::error::ConfigError;
use crate::key::Key;
use crate::limit::decision::{Decision, Intent};
use crate::limit::grant::Grant;
use crate::limit::interface::Common;
use crate::limit::observe::Kind;
use crate::name::check_name;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

/// One limit's connection to its store. The operations on one key run in the order of sending.
pub(crate) trait Store<Op, Answer>: Send + Sync {
    /// Whether it is worth sending anything for this key.
    fn is_up(&self, key: Option<Key>) -> bool;

    /// It never blocks. Without a reply it runs no foreign code, so it may be called under a lock.
    fn send(&self, key: Option<Key>, op: Op, delivery: Delivery<Answer>);

    /// Counts the connections that have been made. After a new one, the store may have lost its data.
    fn connections(&self) -> watch::Receiver<u64>;

    /// The store's own runtime, which runs whatever becomes of the callers' runtimes.
    fn runtime(&self) -> &Handle;

    /// Converts a time on this machine to the store's clock.
    fn store_time(&self, local: Time) -> Time;
}

pub(crate) enum Delivery<Answer> {
    /// The operation must run exactly once, even if that has to wait for the end of an outage.
    Owed,
    /// The operation is dropped if the store is away.
    IfUp,
    Reply(Box<dyn Reply<Answer>>),
}

pub(crate) trait Reply<Answer>: Send {
    /// Whether anyone still waits. If not, an operation that has not been sent is dropped.
    fn is_wanted(&self) -> bool;

    fn fail(&mut self, failure: Failure);

    /// This can follow [`fail`](Self::fail), if the operation turns out to have run after all.
    fn answer(self: Box<Self>, answer: Answer);
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Failure {
    /// The store cannot decide for this key.
    Outage,
    /// This process asks for more than the store can answer. That is no reason to lift a limit.
    Backlog,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arrival {
    InTime,
    /// The caller has already been told of an outage, and has decided without the answer.
    Late,
}

struct Call<T, F> {
    caller: Option<oneshot::Sender<Result<T, Failure>>>,
    convert: F,
}

impl<Answer, T: Send, F: FnOnce(Answer, Arrival) -> T + Send> Reply<Answer> for Call<T, F> {
    fn is_wanted(&self) -> bool {
        self.caller
            .as_ref()
            .is_some_and(|caller| !caller.is_closed())
    }

    fn fail(&mut self, failure: Failure) {
        if let Some(caller) = self.caller.take() {
            _ = caller.send(Err(failure));
        }
    }

    fn answer(self: Box<Self>, answer: Answer) {
        let arrival = if self.caller.is_some() {
            Arrival::InTime
        } else {
            Arrival::Late
        };
        let converted = (self.convert)(answer, arrival);
        if let Some(caller) = self.caller {
            _ = caller.send(Ok(converted));
        }
    }
}

impl<Op, Answer> dyn Store<Op, Answer> {
    /// Sends an operation now. `convert` runs even if the caller has gone by the time of the answer,
    /// so a result that gives itself back when it is dropped can never be lost.
    pub(super) fn call<T: Send + 'static, F: FnOnce(Answer, Arrival) -> T + Send + 'static>(
        &self,
        key: Option<Key>,
        op: Op,
        convert: F,
    ) -> impl Future<Output = Result<T, Failure>> + Send + Sync + use<T, F, Op, Answer> {
        let (caller, answer) = oneshot::channel();
        if self.is_up(key) {
            self.send(
                key,
                op,
                Delivery::Reply(Box::new(Call {
                    caller: Some(caller),
                    convert,
                })),
            );
        }
        async { answer.await.unwrap_or(Err(Failure::Outage)) }
    }
}

/// A limit that may hold something which its store should have before the process exits.
pub(crate) trait Flush: Send + Sync {
    fn send_everything(&self);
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
    /// Each replica grants its [share](crate::RedisStore::replicas) of what it knows to be left.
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

/// What both kinds of shared limit keep in this process.
pub(crate) struct Replica {
    pub(crate) common: Common,
    /// How many replicas there are.
    pub(super) fleet_size: u32,
    on_failure: AtomicU8,
    pub(super) admitted: AtomicU64,
}

impl Replica {
    pub(crate) fn new(
        kind: Kind,
        name: &str,
        limit: u64,
        fleet_size: u32,
    ) -> Result<Self, ConfigError> {
        check_name(name)?;
        let common = Common::new(kind, limit);
        common.observer.set_name(name);
        Ok(Self {
            common,
            fleet_size,
            on_failure: AtomicU8::new(0),
            admitted: AtomicU64::new(0),
        })
    }

    pub(crate) fn set_on_failure(&self, choice: OnFailure) {
        self.on_failure.store(choice as u8, Relaxed);
    }

    pub(super) fn on_failure(&self) -> OnFailure {
        let choices = [OnFailure::Local, OnFailure::Allow, OnFailure::Refuse];
        choices[usize::from(self.on_failure.load(Relaxed))]
    }

    /// A decision that needs the store.
    ///
    /// A service can be left pending and never be polled again, and would then keep the front of its
    /// queue for ever. So a decision for `poll_ready` gets a task of its own.
    pub(super) fn wait<F>(&self, runtime: &Handle, intent: Intent, deciding: F) -> Decision
    where
        F: Future<Output = Result<Grant, Rejection>> + Send + Sync + 'static,
    {
        if intent != Intent::Readiness {
            return self.common.wait(|| deciding);
        }
        let task = runtime.spawn(deciding);
        let abort = task.abort_handle();
        let withdraw = OnDrop(Some(move || abort.abort()));
        self.common.wait(|| async move {
            let _withdraw = withdraw;
            task.await.unwrap_or_else(|_| Err(store_down()))
        })
    }
}

pub(crate) fn store_down() -> Rejection {
    Rejection::by_capacity(Reason::StoreDown, false)
}

/// Runs its closure when it is dropped, unless that has been taken out.
pub(super) struct OnDrop<F: FnOnce()>(pub(super) Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(f) = self.0.take() {
            f();
        }
    }
}
