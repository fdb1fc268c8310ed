//! What a shared limit asks of its store.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::unfinished::Unfinished;
use crate::key::Key;
use crate::rejection::{Reason, Rejection};
use crate::time::StoreTime;

pub(crate) trait Operation: Clone + PartialEq + Send + Sync + 'static {
    type Answer: Send + Sync;

    /// What gives back a grant that has found nobody waiting for it.
    fn undo(&self, answer: &Self::Answer, arrival: Arrival) -> Option<Self>;
}

/// One limit's connection to its store. The operations on one key run in the order of sending.
pub(crate) trait Store<Op: Operation>: Send + Sync {
    /// Whether it is worth sending anything for this key.
    fn is_up(&self, key: Option<Key>) -> bool;

    /// It never blocks. Without a reply it runs no foreign code, so it may be called under a lock.
    fn send(&self, key: Option<Key>, op: Op, delivery: Delivery<Op>);

    /// Counts the connections that have been made. After a new one, the store may have lost its data.
    fn connections(&self) -> watch::Receiver<u64>;

    /// The store's own runtime, which runs whatever becomes of the callers' runtimes.
    fn runtime(&self) -> &Handle;

    fn unfinished(&self) -> &Unfinished;

    /// The time on the clock of the store, as far as this replica knows it.
    fn now(&self) -> StoreTime;
}

pub(crate) enum Delivery<Op: Operation> {
    /// The operation must run exactly once, even if that has to wait for the end of an outage.
    Owed,
    /// The operation is dropped if the store is away.
    IfUp,
    /// It is dropped too if its caller leaves before it is sent.
    Reply(oneshot::Sender<Result<Op::Answer, Failure>>),
    /// Its caller has been told of a failure, but it may have run all the same.
    Failed,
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

impl<Op: Operation> Delivery<Op> {
    pub(super) fn is_wanted(&self) -> bool {
        match self {
            Self::Reply(caller) => !caller.is_closed(),
            other => !matches!(other, Self::Failed),
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        if let Self::Reply(_) = self
            && let Self::Reply(caller) = std::mem::replace(self, Self::Failed)
        {
            _ = caller.send(Err(failure));
        }
    }

    /// Passes on the answer to `op`. Returns what the store is owed if nobody takes it.
    pub(super) fn answer(self, op: &Op, answer: Op::Answer) -> Option<Op> {
        match self {
            Self::Reply(caller) => match caller.send(Ok(answer)) {
                Err(Ok(unheard)) => op.undo(&unheard, Arrival::InTime),
                _ => None,
            },
            Self::Failed => op.undo(&answer, Arrival::Late),
            Self::Owed | Self::IfUp => None,
        }
    }
}

/// The answer to an operation. Dropping it gives back whatever was granted, before or after it arrives.
pub(crate) struct Asking<'a, Op: Operation> {
    store: &'a dyn Store<Op>,
    key: Option<Key>,
    op: &'a Op,
    answer: oneshot::Receiver<Result<Op::Answer, Failure>>,
}

impl<Op: Operation> dyn Store<Op> {
    /// The operation is sent now, and not when the result is first polled.
    pub(crate) fn ask<'a>(&'a self, key: Option<Key>, op: &'a Op) -> Asking<'a, Op> {
        let (caller, answer) = oneshot::channel();
        if self.is_up(key) {
            self.send(key, op.clone(), Delivery::Reply(caller));
        }
        Asking {
            store: self,
            key,
            op,
            answer,
        }
    }
}

impl<Op: Operation> Future for Asking<'_, Op> {
    type Output = Result<Op::Answer, Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = Pin::new(&mut self.answer).poll(cx);
        answer.map(|answer| answer.unwrap_or(Err(Failure::Outage)))
    }
}

impl<Op: Operation> Drop for Asking<'_, Op> {
    /// Once the channel is closed, an answer is either in it already or goes back to its sender.
    fn drop(&mut self) {
        self.answer.close();
        if let Ok(Ok(answer)) = self.answer.try_recv()
            && let Some(undo) = self.op.undo(&answer, Arrival::InTime)
        {
            self.store.send(self.key, undo, Delivery::Owed);
        }
    }
}

pub(crate) fn store_down() -> Rejection {
    Rejection::of(Reason::StoreDown)
}
