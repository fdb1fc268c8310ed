//! The requests that wait for one key's tokens, in order of arrival.
//!
//! A waiter takes nothing until its turn, so leaving costs the others nothing. Each one sleeps until
//! the time that it was given on joining. Whenever the queue is served, the first waiter's time is
//! worked out again, and it is woken if that is sooner. So the queue closes up one waiter at a time.

use super::access::Access;
use super::meters::Meters;
use super::shortage::Shortage;
use crate::limit::grant::Receipt;
use crate::limit::list::{List, Nodes};
use crate::limit::queue::{QueuePlace, Wakeups};
use crate::time::Time;

/// Working out every waiter's time takes a pass over the queue. A queue up to this long gets a pass
/// after each change. A longer one gets it after a number of changes that grows with its length, so
/// the cost of a change stays flat. Until then, newcomers are judged by a slightly old estimate.
const ALWAYS_EXACT: usize = 64;
const WAITERS_PER_CHANGE: usize = 8;

pub(super) struct WaitQueue {
    pub(super) tickets: Nodes<Ticket>,
    pub(super) order: List,
    /// When the queue was last served. Nobody who is still in it was due before then.
    pub(super) since: Time,
    /// The meters as they will be once everyone has been served.
    pub(super) tail: Meters,
    /// The changes that `tail` does not reflect yet.
    pub(super) changes: usize,
    pub(super) bookings: usize,
    /// The sum over `order`.
    pub(super) cost: u128,
}

pub(super) struct Ticket {
    pub(super) cost: u64,
    pub(super) due: Time,
    pub(super) standing: Standing,
}

pub(super) enum Standing {
    Waiting {
        deadline: Time,
        place: QueuePlace,
    },
    /// A reservation behind a waiter. It is charged when it reaches the front, so that it does not
    /// delay those who came first.
    Booked,
    /// It has left `order`, and is kept until its owner looks.
    Decided(Result<Receipt, Shortage>),
}

impl Ticket {
    pub(super) fn wake(&self, wakeups: &mut Wakeups) {
        if let Standing::Waiting { place, .. } = &self.standing {
            wakeups.push(place.signal.clone());
        }
    }

    /// When this waiter is due, if it comes next. `None` for anything but a waiter.
    pub(super) fn check(&self, meters: &Meters, since: Time) -> Option<Result<Time, Shortage>> {
        let Standing::Waiting { deadline, place } = &self.standing else {
            return None;
        };
        Some(match place.signal.is_displaced() {
            true => Err(Shortage::QueueFull(self.due)),
            false => Shortage::check(meters, since, self.cost, *deadline),
        })
    }
}

impl WaitQueue {
    pub(super) fn new(since: Time, tail: Meters) -> Self {
        Self {
            tickets: Nodes::default(),
            order: List::default(),
            since,
            tail,
            changes: 0,
            bookings: 0,
            cost: 0,
        }
    }

    pub(super) fn unlink(&mut self, id: usize) {
        self.tickets.unlink(&mut self.order, id);
        self.cost -= u128::from(self.tickets[id].cost);
        self.bookings -= usize::from(matches!(self.tickets[id].standing, Standing::Booked));
    }

    pub(super) fn decide(
        &mut self,
        id: usize,
        result: Result<Receipt, Shortage>,
        wakeups: &mut Wakeups,
    ) {
        self.unlink(id);
        self.changes += usize::from(result.is_err());
        self.tickets[id].wake(wakeups);
        self.tickets[id].standing = Standing::Decided(result);
    }

    pub(super) fn can_afford_a_pass(&self) -> bool {
        self.order.len() <= ALWAYS_EXACT || self.changes * WAITERS_PER_CHANGE > self.order.len()
    }

    pub(super) fn update_tail(&mut self, meters: &Meters, access: &mut Access<'_>) {
        if self.changes == 0 {
            return;
        }
        // One bucket with waiters is never full. Nothing overflows, so their costs simply add up.
        if let Ok(cost) = self.cost.try_into()
            && meters.is_one_bucket()
            && self.bookings == 0
        {
            self.tail = meters.clone();
            self.tail.take(access.now, cost);
            self.changes = 0;
        } else if self.can_afford_a_pass() {
            self.project(meters, access);
        }
    }

    /// Plays the queue forward, and refuses the waiters whose turn would now come too late.
    pub(super) fn project(&mut self, meters: &Meters, access: &mut Access<'_>) {
        self.tail = meters.clone();
        let mut next = self.order.front();
        let mut since = access.now;
        while let Some(id) = next {
            next = self.tickets.after(id);
            let ticket = &mut self.tickets[id];
            match ticket.check(&self.tail, since) {
                None => self.tail.take(ticket.due, ticket.cost),
                Some(Ok(due)) => {
                    self.tail.project(since, due, ticket.cost);
                    ticket.due = ticket.due.max(due);
                    since = due;
                }
                Some(Err(shortage)) => self.decide(id, Err(shortage), access.wakeups),
            }
        }
        self.changes = 0;
    }
}
