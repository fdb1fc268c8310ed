//! What one rate limit has charged one request.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Response;
use parking_lot::{Mutex, MutexGuard};

use super::builder::conflicts::Setting;
use super::rule::Gate;
use crate::http::counted::Counted;
use crate::http::grpc_web::StatusFinder;
use crate::limit::charges::Charges;
use crate::limit::decision::Demand;
use crate::limit::grant::ChargedAt;
use crate::limit::guard::{Event, Guard, Issuer, Ticket};
use crate::limit::interface::{Adjustment, Keep, Limit, ProviderCount};
use crate::limit::shadow::{Adjustments, Deferred};

pub(super) enum Charged {
    At(ChargedAt),
    /// Shadow mode has left the decision to a task.
    Undecided(Adjustments),
}

/// The charge is final when this is dropped.
pub(super) struct Bill {
    pub(super) limit: Arc<dyn Limit>,
    pub(super) demand: Demand,
    charged: Charged,
    settled: Mutex<Settled>,
    lock_out: Option<Duration>,
    counted: Option<Arc<Counted>>,
    /// The limit takes this call off its provider's count, until it is told of its end.
    is_in_flight: AtomicBool,
}

struct Settled {
    cost: u64,
    /// What the request has cost so far, if that is to become `cost` at the end.
    running: Option<u64>,
    /// A settlement takes this out while it calls the limiter, and goes on until it has caught up with
    /// `cost`. So racing settlements add up to the last, and no waiter is woken under this lock.
    charges: Option<Charges>,
}

impl Bill {
    pub(super) fn new(gate: &Gate, demand: Demand, charged: Charged) -> Arc<Self> {
        let charges = match charged {
            Charged::At(at) => Some(Charges::new(at, demand.cost)),
            Charged::Undecided(_) => None,
        };
        let obeys_count = gate.settings.has(Setting::ObeyRemaining);
        let bill = Arc::new(Self {
            limit: gate.limit.clone(),
            demand,
            charged,
            settled: Mutex::new(Settled {
                cost: demand.cost,
                running: None,
                charges,
            }),
            lock_out: gate.lock_out,
            counted: gate.counted.clone(),
            is_in_flight: obeys_count.into(),
        });
        if obeys_count {
            bill.adjust(Adjustment::Start);
        }
        bill
    }

    pub(super) fn end_call(&self, count: Option<ProviderCount>) {
        if self.is_in_flight.swap(false, Relaxed) {
            self.adjust(Adjustment::End(count));
        }
    }

    pub(super) fn adjust(&self, adjustment: Adjustment) {
        match (&self.charged, self.limit.as_rate()) {
            (Charged::At(at), Some(rate)) => rate.adjust(&self.demand, Some(*at), adjustment),
            (Charged::Undecided(task), _) => _ = task.send(Deferred::Adjust(adjustment)),
            (Charged::At(_), None) => {}
        }
    }

    pub(super) fn settle(&self, actual: u64) {
        let mut settled = self.settled.lock();
        settled.running = None;
        self.correct(settled, actual);
    }

    pub(super) fn record(&self, so_far: u64) {
        let mut settled = self.settled.lock();
        settled.running = Some(so_far);
        if so_far > settled.cost {
            self.correct(settled, so_far);
        }
    }

    pub(super) fn settle_as_recorded(&mut self) {
        if let Some(cost) = self.settled.get_mut().running {
            self.settle(cost);
        }
    }

    fn correct(&self, mut settled: MutexGuard<'_, Settled>, actual: u64) {
        settled.cost = actual;
        if let Charged::Undecided(task) = &self.charged {
            drop(settled);
            _ = task.send(Deferred::Settle(actual));
            return;
        }
        while let cost = settled.cost
            && let Some(rate) = self.limit.as_rate()
            && let Some(mut charges) = settled.charges.take_if(|charges| charges.cost() != cost)
        {
            MutexGuard::unlocked(&mut settled, || charges.settle(rate, &self.demand, cost));
            settled.charges = Some(charges);
        }
    }

    /// Whether the cost now differs from the estimate.
    pub(super) fn is_corrected(&self) -> bool {
        self.settled.lock().cost != self.demand.cost
    }

    /// Refunds a response whose status does not count. If that is still to come, `guard` waits for it.
    pub(super) fn settle_by_status<B>(self: &Arc<Self>, response: &Response<B>, guard: &mut Guard) {
        let Some(counted) = &self.counted else { return };
        match counted.includes(response) {
            Some(true) => {}
            Some(false) => self.settle(0),
            None => {
                let awaited = AwaitedStatus {
                    bill: self.clone(),
                    counted: counted.clone(),
                    in_body: StatusFinder::of(response.headers()).map(Mutex::new),
                };
                guard.take_over(&mut Guard::new(Arc::new(awaited), Guard::LISTENS));
            }
        }
    }
}

/// Settles a gRPC call when its status comes. A call that ends without one keeps its charge.
struct AwaitedStatus {
    bill: Arc<Bill>,
    counted: Arc<Counted>,
    in_body: Option<Mutex<StatusFinder>>,
}

impl Issuer for AwaitedStatus {
    fn on_event(&self, _: Ticket, event: Event<'_>) {
        let is_counted = match (event, &self.in_body) {
            (Event::Trailers(trailers), _) => self.counted.includes_status_in(trailers),
            (Event::Data(data), Some(finder)) => {
                let code = finder.lock().read(data);
                code.map(|code| self.counted.includes_code(code))
            }
            _ => None,
        };
        if is_counted == Some(false) {
            self.bill.settle(0);
        }
    }

    fn release(&self, _: Ticket) {}
}

impl Drop for Bill {
    fn drop(&mut self) {
        self.end_call(None);
        self.settle_as_recorded();
        let tokens = self.settled.get_mut().cost;
        if let Some(lock) = self.lock_out
            && tokens > 0
        {
            self.adjust(Adjustment::Keep(Keep { tokens, lock }));
        }
    }
}
