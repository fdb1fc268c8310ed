//! What one rate limit has charged one request.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Response;

use super::rule::Gate;
use crate::http::response::Counted;
use crate::limit::decision::Demand;
use crate::limit::grant::ChargedAt;
use crate::limit::guard::{Event, Guard, Issuer, Ticket};
use crate::limit::interface::{Adjustment, Limit};
use crate::limit::shadow::Adjustments;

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
    /// Each settlement swaps it and applies the difference, so racing ones add up to the last.
    cost: AtomicU64,
    lock_out: Option<Duration>,
    counted: Option<Arc<Counted>>,
}

impl Bill {
    pub(super) fn new(gate: &Gate, demand: Demand, charged: Charged) -> Arc<Self> {
        Arc::new(Self {
            limit: gate.limit.clone(),
            demand,
            charged,
            cost: demand.cost.into(),
            lock_out: gate.lock_out,
            counted: gate.counted.clone(),
        })
    }

    fn adjust_from(&self, cost: u64, adjustment: Adjustment) {
        match (&self.charged, self.limit.as_rate()) {
            (Charged::At(at), Some(rate)) => rate.adjust(
                &Demand {
                    cost,
                    ..self.demand
                },
                Some(*at),
                adjustment,
            ),
            (Charged::Undecided(task), _) => _ = task.send((cost, adjustment)),
            (Charged::At(_), None) => {}
        }
    }

    pub(super) fn adjust(&self, adjustment: Adjustment) {
        self.adjust_from(self.demand.cost, adjustment);
    }

    pub(super) fn settle(&self, actual: u64) {
        let charged = self.cost.swap(actual, Relaxed);
        if charged != actual {
            self.adjust_from(charged, Adjustment::Settle(actual));
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.cost.load(Relaxed) != self.demand.cost
    }

    /// Refunds a response whose status does not count. If that is still to come, `guard` waits for it.
    pub(super) fn settle_by_status<B>(self: &Arc<Self>, response: &Response<B>, guard: &mut Guard) {
        let Some(counted) = &self.counted else { return };
        match counted.includes(response) {
            Some(true) => {}
            Some(false) => self.settle(0),
            None => guard.take_over(&mut Guard::new(self.clone(), Guard::LISTENS)),
        }
    }
}

impl Issuer for Bill {
    fn on_event(&self, _: Ticket, event: Event<'_>) {
        if let Event::Trailers(trailers) = event
            && let Some(counted) = &self.counted
            && !counted.includes_grpc_status(trailers)
        {
            self.settle(0);
        }
    }

    fn release(&self, _: Ticket) {}
}

impl Drop for Bill {
    fn drop(&mut self) {
        let kept = self.cost.load(Relaxed);
        if let Some(length) = self.lock_out
            && kept > 0
        {
            self.adjust_from(kept, Adjustment::Keep(length));
        }
    }
}
