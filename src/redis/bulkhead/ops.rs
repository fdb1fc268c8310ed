//! What a shared bulkhead asks its store, and what it remembers having asked.

use std::collections::HashMap;

use crate::key::Key;
use crate::redis::link::{Arrival, Operation};

/// Running an operation twice has the same effect as running it once.
#[derive(Clone, PartialEq)]
pub(crate) struct LeaseOp {
    pub(crate) verb: LeaseVerb,
    /// It names the lease among those of this limit in this process.
    pub(crate) serial: u64,
    pub(crate) cost: u64,
    pub(crate) limit: u64,
}

impl Operation for LeaseOp {
    /// It is 1 for a grant, 0 for a refusal, and the cost in flight for a peek.
    type Answer = u64;

    /// A lease is released by its name, whatever became of its answer.
    fn undo(&self, _: &u64, _: Arrival) -> Option<Self> {
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeaseVerb {
    Try,
    /// Like `Try`, but a refusal keeps the lease's place among the fleet's waiters for a moment.
    Wait,
    Renew,
    Release,
    Peek,
}

/// The leases whose work is running, by serial.
#[derive(Default)]
pub(super) struct Running {
    pub(super) leases: HashMap<u64, LeaseRecord>,
    /// The number of connections when they were all last sent.
    pub(super) sent_on: u64,
    pub(super) has_renewer: bool,
}

#[derive(Clone, Copy)]
pub(super) struct LeaseRecord {
    pub(super) serial: u64,
    pub(super) key: Option<Key>,
    pub(super) cost: u64,
    /// Whether the store may know of it, and so must be told when it ends.
    pub(super) is_sent: bool,
}

impl LeaseRecord {
    pub(super) fn op(self, verb: LeaseVerb) -> LeaseOp {
        LeaseOp {
            verb,
            serial: self.serial,
            cost: self.cost,
            limit: 0,
        }
    }
}
