//! The requests that wait for one key's tokens, in order of arrival.
//!
//! A waiter takes nothing until its turn, so leaving costs the others nothing. Each one sleeps until
//! the time that it was given on joining. Whenever the queue is served, the first waiter's time is
//! worked out again, and it is woken if that is sooner. So the queue closes up one waiter at a time.

use super::access::Access;
use super::key::{KeyState, Shortage};
use super::meters::Meters;
use super::refunds::Receipt;
use crate::limit::list::{List, Nodes};
use crate::limit::queue::{QueuePlace, Wakeups};
use crate::time::Time;

/// Working out every waiter's time takes a pass over the queue. A queue up to this long gets a pass
/// after each change. A longer one gets it after a number of changes that grows with its length, so
/// the cost of a change stays flat. Until then, newcomers are judged by a slightly old estimate.
const ALWAYS_EXACT: usize = 64;
const WAITERS_PER_CHANGE: usize = 8;

pub(super) struct WaitQueue {
    entries: Nodes<Entry>,
    order: List,
    /// When the queue was last served. Nobody who is still in it was due before then.
    since: Time,
    /// The meters as they will be once everyone has been served.
    tail: Meters,
    /// The changes that `tail` does not reflect yet.
    changes: usize,
    bookings: usize,
    /// The sum over `order`.
    cost: u128,
}

struct Entry {
    cost: u64,
    due: Time,
    stage: Stage,
}

enum Stage {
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

/// What a waiter learns when it looks.
pub(crate) enum Progress {
    Decided(Result<Receipt, Shortage>),
    SleepUntil(Time),
}

impl Entry {
    fn wake(&self, wakeups: &mut Wakeups) {
        if let Stage::Waiting { place, .. } = &self.stage {
            wakeups.push(place.signal.clone());
        }
    }

    /// When this waiter is due, if it comes next. `None` for anything but a waiter.
    fn check(&self, meters: &Meters, since: Time) -> Option<Result<Time, Shortage>> {
        let Stage::Waiting { deadline, place } = &self.stage else {
            return None;
        };
        Some(match place.signal.is_displaced() {
            true => Err(Shortage::QueueFull(self.due)),
            false => Shortage::check(meters, since, self.cost, *deadline),
        })
    }
}

impl WaitQueue {
    fn unlink(&mut self, id: usize) {
        self.entries.unlink(&mut self.order, id);
        self.cost -= u128::from(self.entries[id].cost);
        self.bookings -= usize::from(matches!(self.entries[id].stage, Stage::Booked));
    }

    fn decide(&mut self, id: usize, result: Result<Receipt, Shortage>, wakeups: &mut Wakeups) {
        self.unlink(id);
        self.changes += usize::from(result.is_err());
        self.entries[id].wake(wakeups);
        self.entries[id].stage = Stage::Decided(result);
    }

    fn can_afford_a_pass(&self) -> bool {
        self.order.len() <= ALWAYS_EXACT || self.changes * WAITERS_PER_CHANGE > self.order.len()
    }

    fn update_tail(&mut self, meters: &Meters, access: &mut Access<'_>) {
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
    fn project(&mut self, meters: &Meters, access: &mut Access<'_>) {
        self.tail = meters.clone();
        let (mut next, mut since) = (self.order.front(), access.now);
        while let Some(id) = next {
            next = self.entries.after(id);
            let entry = &mut self.entries[id];
            match entry.check(&self.tail, since) {
                None => self.tail.take(entry.due, entry.cost),
                Some(Ok(due)) => {
                    self.tail.project(since, due, entry.cost);
                    entry.due = entry.due.max(due);
                    since = due;
                }
                Some(Err(shortage)) => self.decide(id, Err(shortage), access.wakeups),
            }
        }
        self.changes = 0;
    }
}

impl KeyState {
    /// Grants every waiter whose time has come, each at its own due time.
    pub(super) fn serve_queue(&mut self, access: &mut Access<'_>) {
        let Some(mut queue) = self.queue.take() else {
            return;
        };
        while let Some(first) = queue.order.front() {
            let entry = &mut queue.entries[first];
            match entry.check(&self.meters, queue.since) {
                None => {
                    self.meters.take(entry.due, entry.cost);
                    self.note_booking(entry.due);
                    queue.unlink(first);
                    queue.entries.remove(first);
                }
                Some(Ok(due)) if due > access.now => {
                    if due < entry.due {
                        entry.wake(access.wakeups);
                    }
                    entry.due = due;
                    break;
                }
                Some(Ok(due)) => {
                    self.meters.expire(due);
                    let receipt = self.take_with_receipt(access, (queue.since, due), entry.cost);
                    queue.since = due;
                    queue.decide(first, Ok(receipt), access.wakeups);
                }
                Some(Err(shortage)) => queue.decide(first, Err(shortage), access.wakeups),
            }
        }
        queue.since = access.now;
        self.queue = (!queue.entries.is_empty()).then_some(queue);
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.queue
            .as_ref()
            .is_some_and(|queue| queue.order.len() > 0)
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
        Some(queue.entries[queue.order.front()?].due)
    }

    /// Joins the queue for tokens that [`due`](Self::due) has just promised.
    pub(crate) fn join(
        &mut self,
        now: Time,
        cost: u64,
        (due, deadline): (Time, Time),
        place: QueuePlace,
    ) -> usize {
        self.push(
            now,
            Entry {
                cost,
                due,
                stage: Stage::Waiting { deadline, place },
            },
        )
    }

    pub(super) fn book_in_queue(&mut self, now: Time, cost: u64, due: Time) -> usize {
        self.push(
            now,
            Entry {
                cost,
                due,
                stage: Stage::Booked,
            },
        )
    }

    fn push(&mut self, now: Time, entry: Entry) -> usize {
        let queue = self.queue.get_or_insert_with(|| {
            let (entries, order, changes, bookings, cost) = Default::default();
            let tail = self.meters.clone();
            Box::new(WaitQueue {
                entries,
                order,
                since: now,
                tail,
                changes,
                bookings,
                cost,
            })
        });
        if queue.order.len() == 0 && !queue.entries.is_empty() {
            (queue.tail, queue.changes) = (self.meters.clone(), 0);
        }
        if let Stage::Booked = entry.stage {
            queue.bookings += 1;
            queue.tail.take(entry.due, entry.cost);
        } else {
            queue.tail.project(now, entry.due, entry.cost);
        }
        queue.cost += u128::from(entry.cost);
        queue.entries.push(&mut queue.order, entry)
    }

    /// Once this returns `Decided`, `id` is no longer in use.
    pub(crate) fn poll(&mut self, access: &mut Access<'_>, id: usize) -> Progress {
        let queue = self.queue.as_mut().expect("a waiter keeps its queue");
        let Entry { due, ref stage, .. } = queue.entries[id];
        if let Stage::Waiting {
            deadline,
            ref place,
        } = *stage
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
                    queue.entries[id].due = deadline;
                } else {
                    let due = queue.tail.due(access.now, queue.entries[id].cost);
                    queue.decide(id, Err(Shortage::TooLate(due)), access.wakeups);
                }
            }
        }
        match queue.entries[id] {
            Entry {
                stage: Stage::Decided(result),
                ..
            } => {
                queue.entries.remove(id);
                self.serve_queue(access);
                Progress::Decided(result)
            }
            Entry { due, .. } => Progress::SleepUntil(due),
        }
    }

    /// Takes a waiter or a booking out of the queue, and gives back whatever it was granted.
    pub(crate) fn leave(&mut self, access: &mut Access<'_>, id: usize) {
        let queue = self.queue.as_mut().expect("a waiter keeps its queue");
        if !matches!(queue.entries[id].stage, Stage::Decided(_)) {
            queue.changes += 1;
            queue.unlink(id);
        }
        if let Stage::Decided(Ok(receipt)) = queue.entries.remove(id).stage {
            self.give_back(access, &receipt);
        }
        self.serve_queue(access);
    }

    /// Whether `id` is still this booking. Equal bookings are interchangeable.
    pub(super) fn is_booked_in_queue(&self, id: usize, receipt: &Receipt) -> bool {
        self.queue
            .as_ref()
            .and_then(|queue| queue.entries.get(id))
            .is_some_and(|entry| {
                matches!(entry.stage, Stage::Booked)
                    && (entry.cost, entry.due) == (receipt.cost, receipt.at)
            })
    }

    pub(super) fn refuse_waiters(&mut self, access: &mut Access<'_>, shortage: Shortage) {
        let Some(queue) = &mut self.queue else { return };
        let mut next = queue.order.front();
        while let Some(id) = next {
            next = queue.entries.after(id);
            if let Stage::Waiting { .. } = queue.entries[id].stage {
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
        for (_, entry) in queue.entries.iter_mut() {
            if let Stage::Waiting { .. } = entry.stage {
                entry.due = 0;
                entry.wake(access.wakeups);
            }
        }
        queue.project(&self.meters, access);
        self.serve_queue(access);
    }
}
