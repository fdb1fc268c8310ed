//! The waiters at one set of buckets, in order of arrival.
//!
//! A waiter takes nothing until its turn, so leaving costs the others nothing. Each sleeps until
//! the time it was told on joining. The head's time is worked out afresh whenever the line is
//! served, and the head is woken if that is sooner, so the line closes up one wake-up at a time.

use std::task::Waker;

use super::account::{Account, Receipt, Refusal};
use super::bucket::Buckets;
use super::list::{List, Nodes};
use super::room::Seat;
use super::{Time, Wakeups};

pub(super) struct Line {
    places: Nodes<Place>,
    order: List,
    /// When the line was last served. Nobody still in it was due before.
    since: Time,
    /// The buckets once everyone has been served. `None` until it is next needed.
    tail: Option<Buckets>,
    bookings: usize,
    /// The cost of everything in the order.
    cost: u128,
}

struct Place {
    cost: u64,
    due: Time,
    state: State,
}

enum State {
    Waiting {
        deadline: Time,
        waker: Option<Waker>,
        _seat: Option<Seat>,
    },
    /// A reservation behind a waiter. It is charged when it reaches the head, so that it does not
    /// delay those who came first.
    Booked,
    /// Out of the order, and kept until its owner looks.
    Decided(Result<Receipt, Refusal>),
}

/// What a waiter learns when it looks.
pub(crate) enum Turn {
    Decided(Result<Receipt, Refusal>),
    SleepUntil(Time),
}

impl Line {
    fn unlink(&mut self, id: usize) {
        self.places.unlink(&mut self.order, id);
        self.cost -= u128::from(self.places[id].cost);
        self.bookings -= usize::from(matches!(self.places[id].state, State::Booked));
    }

    /// One bucket with waiters is never full, so nothing overflows, and their costs simply add up.
    fn summed(&self, buckets: &Buckets, now: Time) -> Option<Buckets> {
        let cost =
            self.cost.try_into().ok().filter(|_| buckets.is_single() && self.bookings == 0)?;
        let mut tail = buckets.clone();
        tail.take(now, cost);
        Some(tail)
    }

    fn decide(&mut self, id: usize, result: Result<Receipt, Refusal>, wakeups: &mut Wakeups) {
        self.unlink(id);
        self.places[id].wake(wakeups);
        self.places[id].state = State::Decided(result);
    }

    /// Plays the line forward, and refuses the waiters whose turn would now come too late.
    fn project(&mut self, buckets: &Buckets, now: Time, wakeups: &mut Wakeups) -> Buckets {
        let mut tail = buckets.clone();
        let (mut next, mut since) = (self.order.front(), now);
        while let Some(id) = next {
            next = self.places.after(id);
            let place = &mut self.places[id];
            let State::Waiting { deadline, .. } = place.state else {
                tail.take(place.due, place.cost);
                continue;
            };
            match Refusal::unless_due(&tail, since, place.cost, deadline) {
                Ok(due) => {
                    tail.take_when_due(since, due, place.cost);
                    place.due = place.due.max(due);
                    since = due;
                }
                Err(refusal) => self.decide(id, Err(refusal), wakeups),
            }
        }
        tail
    }
}

impl Place {
    fn wake(&mut self, wakeups: &mut Wakeups) {
        if let State::Waiting { waker, .. } = &mut self.state {
            wakeups.extend(waker.take());
        }
    }
}

impl Account {
    /// Grants every waiter whose time has come, each at its own due time.
    #[inline]
    pub(crate) fn serve(&mut self, now: Time, wakeups: &mut Wakeups) {
        if self.line.is_some() {
            self.serve_line(now, wakeups);
        }
    }

    fn serve_line(&mut self, now: Time, wakeups: &mut Wakeups) {
        let Some(mut line) = self.line.take() else { return };
        while let Some(head) = line.order.front() {
            let place = &mut line.places[head];
            let State::Waiting { deadline, .. } = place.state else {
                self.buckets.take(place.due, place.cost);
                self.note_booking(place.due);
                line.unlink(head);
                line.places.remove(head);
                continue;
            };
            match Refusal::unless_due(&self.buckets, line.since, place.cost, deadline) {
                Ok(due) if due > now => {
                    if due < place.due {
                        place.wake(wakeups);
                    }
                    place.due = due;
                    break;
                }
                Ok(due) => {
                    let receipt = self.take_with_receipt(line.since, due, place.cost);
                    line.since = due;
                    line.decide(head, Ok(receipt), wakeups);
                }
                Err(refusal) => {
                    line.tail = None;
                    line.decide(head, Err(refusal), wakeups);
                }
            }
        }
        line.since = now;
        self.line = (!line.places.is_empty()).then_some(line);
    }

    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.line.as_ref().is_some_and(|line| line.order.len() > 0)
    }

    /// The buckets as a newcomer finds them, behind everyone who waits.
    pub(super) fn tail(&mut self, now: Time, wakeups: &mut Wakeups) -> &Buckets {
        if let Some(line) = self.line.as_mut().filter(|line| line.tail.is_none()) {
            let summed = line.summed(&self.buckets, now);
            line.tail = Some(summed.unwrap_or_else(|| line.project(&self.buckets, now, wakeups)));
        }
        let waiting = self.line.as_ref().filter(|line| line.order.len() > 0);
        waiting.and_then(|line| line.tail.as_ref()).unwrap_or(&self.buckets)
    }

    /// Joins the line for tokens that [`due`](Self::due) has just promised.
    pub(crate) fn join(
        &mut self,
        now: Time,
        cost: u64,
        due: Time,
        deadline: Time,
        seat: Option<Seat>,
    ) -> usize {
        let state = State::Waiting { deadline, waker: None, _seat: seat };
        self.push(now, Place { cost, due, state })
    }

    pub(super) fn book_in_line(&mut self, now: Time, cost: u64, due: Time) -> usize {
        self.push(now, Place { cost, due, state: State::Booked })
    }

    fn push(&mut self, now: Time, place: Place) -> usize {
        let line = self.line.get_or_insert_with(|| {
            let (places, order) = Default::default();
            Box::new(Line { places, order, since: now, tail: None, bookings: 0, cost: 0 })
        });
        if line.order.len() == 0 {
            line.tail = Some(self.buckets.clone());
        }
        let booked = matches!(place.state, State::Booked);
        line.bookings += usize::from(booked);
        line.cost += u128::from(place.cost);
        match &mut line.tail {
            Some(tail) if booked => tail.take(place.due, place.cost),
            Some(tail) => tail.take_when_due(now, place.due, place.cost),
            None => {}
        }
        line.places.push(&mut line.order, place)
    }

    /// Once this returns `Decided`, `id` is no longer in use.
    pub(crate) fn poll(
        &mut self,
        now: Time,
        id: usize,
        task: &Waker,
        wakeups: &mut Wakeups,
    ) -> Turn {
        let line = self.line.as_mut().expect("a waiter keeps its line");
        let place = &line.places[id];
        if place.due <= now && matches!(place.state, State::Waiting { .. }) {
            // Its time has passed without a grant, so something has slowed the line.
            line.tail = Some(line.project(&self.buckets, now, wakeups));
        }
        let place = &mut line.places[id];
        match &mut place.state {
            State::Waiting { waker, .. } => {
                *waker = Some(task.clone());
                Turn::SleepUntil(place.due)
            }
            &mut State::Decided(result) => {
                line.places.remove(id);
                self.serve(now, wakeups);
                Turn::Decided(result)
            }
            State::Booked => unreachable!("a reservation is never polled"),
        }
    }

    /// Takes a waiter or a booking out of the line, with everything that it was granted.
    pub(crate) fn leave(&mut self, now: Time, id: usize, wakeups: &mut Wakeups) {
        let line = self.line.as_mut().expect("a waiter keeps its line");
        if !matches!(line.places[id].state, State::Decided(_)) {
            line.tail = None;
            line.unlink(id);
        }
        if let State::Decided(Ok(receipt)) = line.places.remove(id).state {
            self.give_back(now, &receipt, wakeups);
        }
        self.serve(now, wakeups);
    }

    /// Whether `id` is still this booking. Equal bookings are interchangeable.
    pub(super) fn is_booked_in_line(&self, id: usize, receipt: &Receipt) -> bool {
        self.line.as_ref().and_then(|line| line.places.get(id)).is_some_and(|place| {
            matches!(place.state, State::Booked)
                && (place.cost, place.due) == (receipt.cost, receipt.at)
        })
    }

    /// Follows a change to the balance.
    pub(super) fn rebalance(&mut self, now: Time, wakeups: &mut Wakeups) {
        if let Some(line) = &mut self.line {
            line.tail = None;
            self.serve(now, wakeups);
        }
    }

    /// Follows a change to the rate: every waiter is told a new time, or refused.
    pub(super) fn retime(&mut self, now: Time, wakeups: &mut Wakeups) {
        let Some(line) = &mut self.line else { return };
        for (_, place) in line.places.iter_mut() {
            if matches!(place.state, State::Waiting { .. }) {
                place.due = 0;
                place.wake(wakeups);
            }
        }
        line.tail = Some(line.project(&self.buckets, now, wakeups));
        self.serve(now, wakeups);
    }
}
