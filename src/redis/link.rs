//! What a shared limit asks of its store.

use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::unfinished::Unfinished;
use crate::key::Key;
use crate::rejection::{Reason, Rejection};
use crate::time::StoreTime;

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

    fn unfinished(&self) -> &Unfinished;

    /// The time on the clock of the store, as far as this replica knows it.
    fn now(&self) -> StoreTime;
}

pub(crate) enum Delivery<Answer> {
    /// The operation must run exactly once, even if that has to wait for the end of an outage.
    Owed,
    /// The operation is dropped if the store is away.
    IfUp,
    Callback(Box<dyn Callback<Answer>>),
}

pub(crate) trait Callback<Answer>: Send {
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

struct PendingCall<T, F> {
    caller: Option<oneshot::Sender<Result<T, Failure>>>,
    convert: F,
}

impl<Answer, T: Send, F: FnOnce(Answer, Arrival) -> T + Send> Callback<Answer>
    for PendingCall<T, F>
{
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
    pub(crate) fn call<T: Send + 'static, F: FnOnce(Answer, Arrival) -> T + Send + 'static>(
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
                Delivery::Callback(Box::new(PendingCall {
                    caller: Some(caller),
                    convert,
                })),
            );
        }
        async { answer.await.unwrap_or(Err(Failure::Outage)) }
    }
}

pub(crate) fn store_down() -> Rejection {
    Rejection::by_capacity(Reason::StoreDown, false)
}
