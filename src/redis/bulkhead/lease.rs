//! Slots in a store. Each is a lease that runs out unless this process renews it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::ops::{LeaseOp, LeaseRecord, LeaseVerb};
use super::shared::SharedBulkhead;
use crate::clock::Deadline;
use crate::key::Key;
use crate::limit::guard::{Event, Guard, Issuer, Resize, Ticket};
use crate::limit::labels::{Enforcement, Gauge};
use crate::limit::stalls::Lister;
use crate::redis::link::{Delivery, Failure};
use crate::redis::store::Flush;
use crate::rejection::{Reason, Rejection};

/// Routine renewals go out in groups of this size, so that requests get a turn between them.
const RENEWALS_AT_ONCE: usize = 200;

/// It has its name before the store is asked, so it can be released even if the answer never arrives.
pub(super) struct Lease {
    limit: Arc<SharedBulkhead>,
    record: LeaseRecord,
    /// The same slots in the replica's own bulkhead. `None` until the lease is granted.
    slots: Option<Guard>,
}

impl Lease {
    pub(super) fn new(limit: &Arc<SharedBulkhead>, key: Option<Key>, cost: u64) -> Self {
        let record = LeaseRecord {
            serial: limit.serials.fetch_add(1, Relaxed),
            key,
            cost,
            is_sent: false,
        };
        Self {
            limit: limit.clone(),
            record,
            slots: None,
        }
    }

    /// Returns whether the store granted the lease.
    pub(super) async fn ask(&mut self, verb: LeaseVerb, limit: u64) -> Result<bool, Failure> {
        let shared = &self.limit;
        let key = self.record.key;
        let was_sent = self.record.is_sent;
        if !shared.store.is_up(key) {
            return Err(Failure::Outage);
        }
        shared.resend_after_reconnecting();
        self.record.is_sent = true;
        let op = LeaseOp {
            limit,
            ..self.record.op(verb)
        };
        let granted = shared.store.ask(key, &op).await? == 1;
        self.record.is_sent = was_sent || granted || verb == LeaseVerb::Wait;
        Ok(granted)
    }

    /// Gives up its place among the fleet's waiters, if it has one.
    pub(super) fn stop_waiting(&mut self) {
        if std::mem::take(&mut self.record.is_sent) {
            self.limit.release(self.record);
        }
    }

    pub(super) fn grant(mut self, slots: Guard) -> Self {
        self.slots = Some(slots);
        let limit = &self.limit;
        let observer = &limit.replica.common.observer;
        observer.add(Gauge::InFlight, self.record.cost as f64);
        let mut running = limit.running.lock();
        running.leases.insert(self.record.serial, self.record);
        if !std::mem::replace(&mut running.has_renewer, true) {
            let lease_time = limit.replica.store.settings.lease;
            let renewer = renew(Arc::downgrade(limit), lease_time);
            limit.store.runtime().spawn(renewer);
        }
        drop(running);
        self
    }
}

impl Issuer for Lease {
    fn on_event(&self, _: Ticket, _: Event<'_>) {}

    fn release(&self, _: Ticket) {}

    fn list(&self, _: Ticket, stall_timeout: Duration, lister: &mut Lister) {
        let pool = self.limit.pool(self.record.key);
        lister.list(&self.limit.replica.common.stalls, pool, stall_timeout);
    }

    /// A lease has its cost in its name, and there is no time to ask the store for another.
    fn resize(
        &self,
        _: Ticket,
        change: Resize,
        enforcement: Enforcement,
    ) -> Result<u64, Rejection> {
        match change {
            Resize::To(cost) | Resize::AtLeast(cost) if cost > self.record.cost => {
                let rejection = Rejection::of(Reason::TooCostly);
                let observer = &self.limit.replica.common.observer;
                Err(observer.enforce(rejection, enforcement))
            }
            _ => Ok(self.record.cost),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let limit = &*self.limit;
        let record = match self.slots {
            Some(_) => limit.running.lock().leases.remove(&self.record.serial),
            None => Some(self.record),
        };
        if let Some(record) = record.filter(|record| record.is_sent) {
            limit.release(record);
        }
        if let Some(slots) = self.slots.take() {
            limit.forget_refusal(self.record.key);
            drop(slots);
            let (common, cost) = (&limit.replica.common, self.record.cost);
            common.observer.add(Gauge::InFlight, -(cost as f64));
            common.on_release();
        }
    }
}

impl SharedBulkhead {
    fn release(&self, record: LeaseRecord) {
        let op = record.op(LeaseVerb::Release);
        self.store.send(record.key, op, Delivery::Owed);
    }

    /// Renewals are sent under the lock, so that none can come after its lease's release.
    fn send_renewal(&self, record: &mut LeaseRecord) {
        if self.store.is_up(record.key) {
            record.is_sent = true;
            let op = record.op(LeaseVerb::Renew);
            self.store.send(record.key, op, Delivery::IfUp);
        }
    }

    /// After a new connection, the store may not know about the running work. It must hear of that
    /// before this replica asks for more.
    fn resend_after_reconnecting(&self) {
        let connections = *self.connections.borrow();
        let running = &mut *self.running.lock();
        if std::mem::replace(&mut running.sent_on, connections) != connections {
            for record in running.leases.values_mut() {
                self.send_renewal(record);
            }
        }
    }

    async fn renew_all(&self) {
        let serials: Vec<_> = self.running.lock().leases.keys().copied().collect();
        for (index, group) in serials.chunks(RENEWALS_AT_ONCE).enumerate() {
            let mut last_key = None;
            for &serial in group {
                if let Some(record) = self.running.lock().leases.get_mut(&serial) {
                    self.send_renewal(record);
                    last_key = record.key;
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
    fn give_everything_back(&self) {
        for (_, record) in self.running.lock().leases.drain() {
            if record.is_sent {
                self.release(record);
            }
        }
    }
}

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
