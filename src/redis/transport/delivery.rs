//! Sends one call, and passes its answers on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::call::{CallError, ScriptCall};
use super::channel::{Channel, Queued};
use crate::key::Key;
use crate::limit::labels::Kind;
use crate::redis::link::{Delivery, Failure};
use crate::redis::scripts::script::{CallHeader, MAX_DOUBT, Run, Script};
use crate::rejection::Reason;

/// The operations of one call, grouped by key.
pub(super) struct Call<S: Script> {
    pub(super) keys: Vec<Option<Key>>,
    pub(super) ops: Vec<Queued<S>>,
    pub(super) serial: u64,
    /// Its calls are sent one at a time, so one record remembers them all. On a sharded store each key
    /// has its own record, in its own slot.
    pub(super) sequence: Option<usize>,
    pub(super) in_doubt_since: Option<Instant>,
    /// It may be granted something that must go back, so a flush waits for it.
    pub(super) _unfinished: TaskTrackerToken,
}

pub(super) enum Ending {
    Answered(Vec<u8>),
    InDoubt,
    NotRun,
}

impl<S: Script> Channel<S> {
    pub(super) async fn send(&self, mut call: Call<S>) -> (Call<S>, Ending) {
        let ending = self.try_call(&mut call).await;
        (call, ending)
    }

    async fn try_call(&self, call: &mut Call<S>) -> Ending {
        // After this long the store has forgotten the call, and what is owed might count twice.
        if call
            .in_doubt_since
            .is_some_and(|since| since.elapsed() > MAX_DOUBT)
        {
            return self.give_up(call);
        }
        let mut keys: Vec<_> = call.keys.iter().map(|&key| self.redis_key(key)).collect();
        let record = match call.sequence {
            Some(sequence) => format!("{}{sequence}", self.record_prefix),
            None => format!("{}{{{}}}", self.record_prefix, keys[0]),
        };
        let is_stripped = call.in_doubt_since.is_some();
        let header = CallHeader {
            record: &record,
            serial: call.serial,
            owes: call.ops.iter().any(|op| op.is_owed()),
            is_stripped,
        };
        let runs = call.runs(|op| !is_stripped || op.is_owed());
        let arguments = self.script.encode(&header, &runs, &mut keys);
        let script = ScriptCall {
            source: S::SOURCE,
            hash: Some(&self.hash),
            keys: &keys,
            arguments: &arguments,
            timeout: self.timeout,
            may_have_run: is_stripped,
        };
        match script.run(&self.connector).await {
            Ok(answer) => Ending::Answered(answer),
            // It may have run before the server turned out to be sharded, and cannot be asked about.
            Err(CallError::CrossSlot) if is_stripped => self.give_up(call),
            Err(CallError::CrossSlot) => Ending::NotRun,
            Err(error) => {
                for queued in &mut call.ops {
                    queued.delivery.fail(Failure::Outage);
                }
                if matches!(error, CallError::Migrating) && !is_stripped {
                    return Ending::NotRun;
                }
                call.in_doubt_since.get_or_insert_with(Instant::now);
                Ending::InDoubt
            }
        }
    }

    /// Drops a call that may or may not have run. A lease that is not released runs out by itself.
    fn give_up(&self, call: &Call<S>) -> Ending {
        if S::KIND == Kind::Rate && call.ops.iter().any(|op| op.is_owed()) {
            self.connector.unfinished.on_loss(Reason::StoreDown);
        }
        Ending::Answered(Vec::new())
    }

    /// Returns what must go back because nobody took it. A reply that gets no answer is dropped, which tells
    /// its caller to fall back.
    pub(super) fn deliver(&self, mut call: Call<S>, answer: &[u8]) -> Vec<Queued<S>> {
        let take = |queued: &mut Queued<S>| std::mem::replace(&mut queued.delivery, Delivery::IfUp);
        let deliveries: Vec<_> = call.ops.iter_mut().map(take).collect();
        let mut waiting = call.ops.iter().zip(deliveries);
        let mut refunds = Vec::new();
        let pass_on = |answer| {
            if let Some(((queued, delivery), answer)) = waiting.next().zip(answer)
                && let Some(undo) = delivery.answer(&queued.op, answer)
            {
                refunds.push(self.queued(queued.key, undo, Delivery::Owed));
            }
        };
        let ops = call.ops.iter().map(|queued| &queued.op);
        // A caller's waker is foreign code, and its panic must not end the store.
        _ = catch_unwind(AssertUnwindSafe(|| {
            self.script.decode(answer, ops, pass_on)
        }));
        refunds
    }
}

impl<S: Script> Call<S> {
    fn runs(&self, is_included: impl Fn(&Queued<S>) -> bool) -> Vec<Run<'_, S::Op>> {
        let mut runs = Vec::<Run<'_, S::Op>>::new();
        let mut key = 0;
        for queued in self.ops.iter().filter(|queued| is_included(queued)) {
            while self.keys[key] != queued.key {
                key += 1;
            }
            match runs.last_mut() {
                Some(run) if run.key == key && *run.op == queued.op => run.repeats += 1,
                _ => runs.push(Run {
                    key,
                    op: &queued.op,
                    repeats: 1,
                }),
            }
        }
        runs
    }
}
