//! Slots in a store. Each is a lease that runs out unless this process renews it.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::shared::SharedBulkhead;
use crate::bulkhead::permit::Permit;
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::grant::{BoxedGrant, Started};
use crate::limit::guard::InFlightGuard;
use crate::limit::observe::{Gauge, Observer};
use crate::redis::link::{Delivery, Failure, Flush};

/// Routine renewals go out in groups of this size, so that requests get a turn between them.
const RENEWALS_AT_ONCE: usize = 200;

/// Running an operation twice has the same effect as running it once.
#[derive(Clone, PartialEq)]
pub(crate) struct LeaseOp {
    pub(crate) verb: LeaseVerb,
    /// It names the lease among those of this limit in this process.
    pub(crate) serial: u64,
    pub(crate) weight: u64,
    pub(crate) limit: u64,
}

/// The answer is 1 for a grant, 0 for a refusal, and the weight in flight for a peek.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeaseVerb {
    Try,
    /// Like `Try`, but a refusal keeps the lease's place among the fleet's waiters for a moment.
    Wait,
    Renew,
    Release,
    Peek,
}

/// Slots in a [`RedisBulkhead`](crate::RedisBulkhead). They are renewed for as long as this lives,
/// and freed when it is dropped.
///
/// ```
/// use tower_weir::{Lease, RedisBulkhead, Rejection};
///
/// async fn query(db: &RedisBulkhead) -> Result<(), Rejection> {
///     let _lease: Lease = db.try_acquire(1).await?;
///     // ...use the database...
///     Ok(())
/// }
/// ```
#[must_use = "the slots are freed when it is dropped, so keep it with `let _lease =`"]
pub struct Lease {
    pub(crate) guard: InFlightGuard,
    pub(crate) weight: u64,
}

// The released API lists this impl, so it stays although the guard would free the slots by itself.
impl Drop for Lease {
    fn drop(&mut self) {
        drop(std::mem::take(&mut self.guard));
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("weight", &self.weight)
            .finish_non_exhaustive()
    }
}

/// The leases whose work is running.
#[derive(Default)]
pub(super) struct Running {
    leases: HashMap<u64, Entry>,
    /// The number of connections when they were all last sent.
    sent_on: u64,
    has_renewer: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    key: Option<Key>,
    weight: u64,
    /// Whether the store may know of it, and so must be told when it ends.
    is_sent: bool,
}

/// A lease from the first time that it is asked for. It has its name before the store is asked, so
/// it can be released even if the answer never arrives.
pub(super) struct Holder {
    limit: Arc<SharedBulkhead>,
    serial: u64,
    entry: Entry,
    /// The same slots in the replica's own bulkhead. `None` until the lease is granted.
    permit: Option<Permit>,
}

impl Entry {
    fn op(self, verb: LeaseVerb, serial: u64) -> LeaseOp {
        LeaseOp {
            verb,
            serial,
            weight: self.weight,
            limit: 0,
        }
    }
}

impl Holder {
    pub(super) fn new(limit: &Arc<SharedBulkhead>, key: Option<Key>, weight: u64) -> Self {
        let (serial, entry) = (
            limit.serials.fetch_add(1, Relaxed),
            Entry {
                key,
                weight,
                is_sent: false,
            },
        );
        Self {
            limit: limit.clone(),
            serial,
            entry,
            permit: None,
        }
    }

    /// Returns whether the store granted the lease.
    pub(super) async fn ask(&mut self, verb: LeaseVerb, limit: u64) -> Result<bool, Failure> {
        let (shared, key, was_sent) = (&self.limit, self.entry.key, self.entry.is_sent);
        if !shared.store.is_up(key) {
            return Err(Failure::Outage);
        }
        shared.resend_after_reconnecting();
        self.entry.is_sent = true;
        let op = LeaseOp {
            limit,
            ..self.entry.op(verb, self.serial)
        };
        let granted = shared.store.call(key, op, |answer, _| answer == 1).await?;
        self.entry.is_sent = was_sent || granted || verb == LeaseVerb::Wait;
        Ok(granted)
    }

    pub(super) fn grant(mut self, permit: Permit) -> Box<Self> {
        self.permit = Some(permit);
        let limit = &self.limit;
        limit
            .replica
            .common
            .observer
            .add(Gauge::InFlight, self.entry.weight as f64);
        let mut running = limit.running.lock();
        running.leases.insert(self.serial, self.entry);
        if !std::mem::replace(&mut running.has_renewer, true) {
            limit
                .store
                .runtime()
                .spawn(renew(Arc::downgrade(limit), limit.lease_time));
        }
        drop(running);
        Box::new(self)
    }
}

impl BoxedGrant for Holder {
    fn start(self: Box<Self>, observer: &Observer) -> Started {
        self.limit.replica.admitted.fetch_add(1, Relaxed);
        observer.admitted();
        Started {
            guard: InFlightGuard::keeping(self),
            charge: None,
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let limit = &*self.limit;
        let entry = match self.permit {
            Some(_) => limit.running.lock().leases.remove(&self.serial),
            None => Some(self.entry),
        };
        if let Some(entry) = entry.filter(|entry| entry.is_sent) {
            limit.store.send(
                entry.key,
                entry.op(LeaseVerb::Release, self.serial),
                Delivery::Owed,
            );
        }
        if self.permit.take().is_some() {
            limit
                .replica
                .common
                .observer
                .add(Gauge::InFlight, -(self.entry.weight as f64));
            limit.on_release(self.entry.key);
        }
    }
}

impl SharedBulkhead {
    /// Renewals are sent under the lock, so that none can come after its lease's release.
    fn send_renewal(&self, serial: u64, entry: &mut Entry) {
        if self.store.is_up(entry.key) {
            entry.is_sent = true;
            self.store.send(
                entry.key,
                entry.op(LeaseVerb::Renew, serial),
                Delivery::IfUp,
            );
        }
    }

    /// After a new connection, the store may not know about the running work. It must hear of that
    /// before this replica asks for more.
    fn resend_after_reconnecting(&self) {
        let connections = *self.connections.borrow();
        let running = &mut *self.running.lock();
        if std::mem::replace(&mut running.sent_on, connections) != connections {
            running
                .leases
                .iter_mut()
                .for_each(|(&serial, entry)| self.send_renewal(serial, entry));
        }
    }

    async fn renew_all(&self) {
        let serials: Vec<_> = self.running.lock().leases.keys().copied().collect();
        for (index, group) in serials.chunks(RENEWALS_AT_ONCE).enumerate() {
            let mut last_key = None;
            for &serial in group {
                if let Some(entry) = self.running.lock().leases.get_mut(&serial) {
                    self.send_renewal(serial, entry);
                    last_key = entry.key;
                }
            }
            if (index + 1) * RENEWALS_AT_ONCE < serials.len() {
                // Its answer comes after those of the renewals.
                _ = self.in_flight(last_key).await;
            }
        }
    }
}

impl Flush for SharedBulkhead {
    fn send_everything(&self) {
        for (serial, entry) in self
            .running
            .lock()
            .leases
            .drain()
            .filter(|(_, entry)| entry.is_sent)
        {
            self.store.send(
                entry.key,
                entry.op(LeaseVerb::Release, serial),
                Delivery::Owed,
            );
        }
    }
}

/// Renews three times in each lease time, and as soon as there is a new connection.
async fn renew(limit: Weak<SharedBulkhead>, lease_time: Duration) {
    let Some(mut connections) = limit.upgrade().map(|limit| limit.connections.clone()) else {
        return;
    };
    let mut next = Deadline::after(lease_time / 3);
    loop {
        let reconnected = next.limit(connections.changed()).await;
        let Some(limit) = limit.upgrade() else { return };
        if reconnected.is_some() {
            limit.resend_after_reconnecting();
            continue;
        }
        next = Deadline::after(lease_time / 3);
        limit.renew_all().await;
        let mut running = limit.running.lock();
        if running.leases.is_empty() {
            running.has_renewer = false;
            return;
        }
    }
}
