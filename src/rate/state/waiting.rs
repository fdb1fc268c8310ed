//! How a key serves its queue, and how requests join and leave it.

use super::access::Access;
use super::key::KeyState;
use super::meters::Meters;
use super::shortage::Shortage;
use super::wait_queue::{Standing, Ticket, WaitQueue};
use crate::limit::grant::Receipt;
use crate::limit::queue::QueuePlace;
use crate::time::Time;

pub(crate) enum QueueProgress {
    Decided(Result<Receipt, Shortage>),
    SleepUntil(Time),
}

impl KeyState {
    /// Grants every waiter whose time has come, each at its own due time.
    pub(super) fn serve_queue(&mut self, access: &mut Access<'_>) {
        let Some(mut queue) = self.queue.take() else {
            return;
        };
        while let Some(first) = queue.order.front() {
            let ticket = &mut queue.tickets[first];
            match ticket.check(&self.meters, queue.since) {
                None => {
                    self.meters.take(ticket.due, ticket.cost);
                    self.note_booking(ticket.due);
                    queue.unlink(first);
                    queue.tickets.remove(first);
                }
                Some(Ok(due)) if due > access.now => {
                    if due < ticket.due {
                        ticket.wake(access.wakeups);
                    }
                    ticket.due = due;
                    break;
                }
                Some(Ok(due)) => {
                    self.meters.expire(due);
                    let receipt = self.take_with_receipt(access, (queue.since, due), ticket.cost);
                    queue.since = due;
                    queue.decide(first, Ok(receipt), access.wakeups);
                }
                Some(Err(shortage)) => queue.decide(first, Err(shortage), access.wakeups),
            }
        }
        queue.since = access.now;
        self.queue = (!queue.tickets.is_empty()).then_some(queue);
    }

    pub(crate) fn waiters(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.order.len())
    }

    /// The meters as a newcomer finds them, behind everyone who waits.
    pub(super) fn behind_waiters(&mut self, access: &mut Access<'_>) -> &Meters {
        let Some(queue) = &mut self.queue else {
            return &self.meters;
        };
        queue.update_tail(&self.meters, access);
        if queue.order.len() > 0 {
            &queue.tail
        } else {
            &self.meters
        }
    }

    /// The earliest time at which a newcomer can be served, since it cannot pass those who wait.
    pub(super) fn first_due(&self) -> Option<Time> {
        let queue = self.queue.as_ref()?;
        Some(queue.tickets[queue.order.front()?].due)
    }

    /// Joins the queue for tokens that [`due`](Self::due) has just promised.
    pub(crate) fn join(
        &mut self,
        now: Time,
        cost: u64,
        due: Time,
        deadline: Time,
        place: QueuePlace,
    ) -> usize {
        self.push(now, cost, due, Standing::Waiting { deadline, place })
    }

    pub(super) fn push(&mut self, now: Time, cost: u64, due: Time, standing: Standing) -> usize {
        let queue = self
            .queue
            .get_or_insert_with(|| Box::new(WaitQueue::new(now, self.meters.clone())));
        if queue.order.len() == 0 && !queue.tickets.is_empty() {
            queue.tail = self.meters.clone();
            queue.changes = 0;
        }
        if let Standing::Booked = standing {
            queue.bookings += 1;
            queue.tail.take(due, cost);
        } else {
            queue.tail.project(now, due, cost);
        }
        queue.cost += u128::from(cost);
        let ticket = Ticket {
            cost,
            due,
            standing,
        };
        queue.tickets.push(&mut queue.order, ticket)
    }

    /// Once this returns `Decided`, `id` is no longer in use.
    pub(crate) fn poll(&mut self, access: &mut Access<'_>, id: usize) -> QueueProgress {
        let queue = self.queue.as_mut().expect("a waiter keeps its queue");
        let due = queue.tickets[id].due;
        if let Standing::Waiting {
            deadline,
            ref place,
        } = queue.tickets[id].standing
        {
            if place.signal.is_displaced() {
                queue.decide(id, Err(Shortage::QueueFull(due)), access.wakeups);
            } else if due <= access.now {
                // Its time has passed without a grant, so something has slowed the queue.
                queue.changes += 1;
                if queue.can_afford_a_pass() {
                    queue.project(&self.meters, access);
                } else if deadline > access.now {
                    // It will be woken when it reaches the front.
                    queue.tickets[id].due = deadline;
                } else {
                    let due = queue.tail.due(access.now, queue.tickets[id].cost);
                    queue.decide(id, Err(Shortage::TooLate(due)), access.wakeups);
                }
            }
        }
        let Standing::Decided(result) = queue.tickets[id].standing else {
            return QueueProgress::SleepUntil(queue.tickets[id].due);
        };
        queue.tickets.remove(id);
        self.serve_queue(access);
        QueueProgress::Decided(result)
    }

    /// Takes a waiter or a booking out of the queue, and gives back whatever it was granted.
    pub(crate) fn leave(&mut self, access: &mut Access<'_>, id: usize) {
        let queue = self.queue.as_mut().expect("a waiter keeps its queue");
        if !matches!(queue.tickets[id].standing, Standing::Decided(_)) {
            queue.changes += 1;
            queue.unlink(id);
        }
        if let Standing::Decided(Ok(receipt)) = queue.tickets.remove(id).standing {
            self.give_back(access, &receipt);
        }
        self.serve_queue(access);
    }

    /// Whether `id` is still this booking. Equal bookings are interchangeable.
    pub(super) fn is_booked_in_queue(&self, id: usize, receipt: &Receipt) -> bool {
        self.queue
            .as_ref()
            .and_then(|queue| queue.tickets.get(id))
            .is_some_and(|ticket| {
                matches!(ticket.standing, Standing::Booked)
                    && (ticket.cost, ticket.due) == (receipt.cost, receipt.at.local)
            })
    }

    pub(super) fn refuse_waiters(&mut self, access: &mut Access<'_>, shortage: Shortage) {
        let Some(queue) = &mut self.queue else { return };
        let mut next = queue.order.front();
        while let Some(id) = next {
            next = queue.tickets.after(id);
            if let Standing::Waiting { .. } = queue.tickets[id].standing {
                queue.decide(id, Err(shortage), access.wakeups);
            }
        }
        self.serve_queue(access);
    }

    /// Follows a change to the balance.
    pub(super) fn rebalance(&mut self, access: &mut Access<'_>) {
        if let Some(queue) = &mut self.queue {
            queue.changes += 1;
            self.serve_queue(access);
        }
    }

    /// Follows a change to the rate. Every waiter is given a new time, or refused.
    pub(super) fn retime(&mut self, access: &mut Access<'_>) {
        let Some(queue) = &mut self.queue else { return };
        // They are woken in their order, in which they may go on to ask another limit.
        let mut next = queue.order.front();
        while let Some(id) = next {
            next = queue.tickets.after(id);
            let ticket = &mut queue.tickets[id];
            if let Standing::Waiting { .. } = ticket.standing {
                ticket.due = Time::EPOCH;
                ticket.wake(access.wakeups);
            }
        }
        queue.project(&self.meters, access);
        self.serve_queue(access);
    }
}
