//! Waiting for tokens that are in a store.
//!
//! Waiters queue in their own replica, and only the front of the queue books tokens. The store
//! cannot take back a booking that later ones depend on, so a waiter that leaves passes its booking to
//! the next in the queue. During an outage the waiters keep their places. The first one draws on the
//! replica's allowance, and goes back to the store as soon as it can.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::grant::SharedTokens;
use super::recovery::Fallback;
use super::shared::SharedRate;
use crate::clock::{self, Deadline};
use crate::key::Key;
use crate::quota::value::{Part, Quota};
use crate::rate::state::key::Shortage;
use crate::redis::link::{Failure, OnDrop, store_down};
use crate::redis::queue::{OwnedTerms, Queue};
use crate::rejection::Rejection;
use crate::time::Time;

/// How much of the rate one replica books ahead. It must cover a round trip.
const BOOK_AHEAD: Time = 50_000_000;

type Taken = Result<Result<SharedTokens, Shortage>, Rejection>;

/// What the waiters for one key share.
pub(super) struct Backlog {
    /// The quota of the latest arrival, for which `due` holds.
    quota: Option<Quota>,
    /// The cost of the waiters that have no booking yet.
    unbooked: u128,
    /// When a request of this cost was last known to be due.
    due: Option<(Time, u64)>,
    /// Bookings whose waiters have left, earliest first.
    spare: Vec<SharedTokens>,
    /// During an outage, the waiters at the front go one at a time.
    outage_turn: Arc<Semaphore>,
}

impl Default for Backlog {
    fn default() -> Self {
        let outage_turn = Arc::new(Semaphore::new(1));
        Self {
            quota: None,
            unbooked: 0,
            due: None,
            spare: Vec::new(),
            outage_turn,
        }
    }
}

/// The nanoseconds between two tokens, at the fastest of the parts.
fn interval<'a>(parts: impl Iterator<Item = &'a Part>) -> f64 {
    parts
        .map(|part| part.usual_period() as f64 / part.count() as f64)
        .reduce(f64::min)
        .unwrap_or(0.0)
}

impl Backlog {
    /// Returns the earliest time at which the newcomer's tokens could come.
    fn join(&mut self, quota: &Quota, cost: u64, first_due: Option<Time>) -> Time {
        let is_same_quota = self.quota.replace(*quota) == Some(*quota);
        self.due = self
            .due
            .filter(|_| is_same_quota)
            .or(first_due.map(|due| (due, cost)));
        self.unbooked += u128::from(cost);
        let Some((due, of_cost)) = self.due else {
            return 0;
        };
        let spare: f64 = self.spare.iter().map(|booking| booking.cost as f64).sum();
        // A window can free all its tokens at once, so only buckets say how soon the next one comes.
        let buckets = quota
            .parts()
            .iter()
            .filter(|part| matches!(part, Part::Bucket(_)));
        let behind = (self.unbooked as f64 - spare - of_cost as f64) * interval(buckets);
        due.saturating_add(behind as Time)
    }

    /// The earliest spare booking that suits a waiter. If none does, all are returned to be dropped.
    fn adopt(
        &mut self,
        quota: &Quota,
        cost: u64,
        (now, deadline): (Time, Time),
    ) -> Result<SharedTokens, Vec<SharedTokens>> {
        // One that is long past would let its tokens out on top of later ones.
        let suits = |spare: &SharedTokens| {
            let is_in_time = spare.due + BOOK_AHEAD > now && spare.due <= deadline;
            is_in_time && spare.cost == cost && spare.quota == *quota
        };
        match self.spare.iter().position(suits) {
            Some(index) => Ok(self.spare.remove(index)),
            None => Err(self.take_spare()),
        }
    }

    /// Latest first, because the store takes a booking back in full only if it is the last.
    fn take_spare(&mut self) -> Vec<SharedTokens> {
        self.due = self.due.filter(|_| self.spare.is_empty());
        self.spare.drain(..).rev().collect()
    }
}

/// Gives the spare bookings back once nobody is left to adopt them.
fn tidy(backlog: &Mutex<Backlog>, change: impl FnOnce(&mut Backlog)) {
    let mut locked = backlog.lock();
    change(&mut locked);
    let unwanted = (locked.unbooked == 0).then(|| locked.take_spare());
    drop(locked);
    drop(unwanted);
}

/// A booking that is being slept for. If its waiter leaves, it becomes a spare one.
struct Sleeping<'a>(Option<SharedTokens>, &'a Mutex<Backlog>);

impl Drop for Sleeping<'_> {
    fn drop(&mut self) {
        if let Some(booking) = self.0.take() {
            tidy(self.1, |backlog| {
                let index = backlog
                    .spare
                    .partition_point(|spare| spare.due < booking.due);
                backlog.spare.insert(index, booking);
            });
        }
    }
}

impl SharedRate {
    /// Takes tokens, and waits for them if it must. `known_due` is when they are due, if a recent
    /// refusal has said so.
    pub(super) async fn wait(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        terms: &OwnedTerms,
        mut known_due: Option<Time>,
    ) -> Taken {
        let deadline = clock::after(self.clock.now(), terms.deadline.time_left());
        if known_due.is_none() && self.queues.get(key).is_none() {
            known_due = Some(match self.take(key, quota, cost, Duration::ZERO).await {
                Ok(Err(Shortage::TooLate(Some(due)))) if due <= deadline => due,
                Ok(taken) => return Ok(taken),
                Err(Failure::Backlog) => return Err(self.overloaded()),
                Err(Failure::Outage) => {
                    match self.take_alone(key, quota, cost, Duration::ZERO, deadline) {
                        Break(taken) => return taken,
                        Continue(due) => self.retry_time(key, quota, cost, due),
                    }
                }
            });
        }
        let one_turn = interval(quota.parts().iter()) * cost as f64;
        let after_one_turn = || {
            let due = self.clock.now().saturating_add(one_turn as Time);
            if self.store.is_up(key) {
                due
            } else {
                self.retry_time(key, quota, cost, due)
            }
        };
        let front = (BOOK_AHEAD as f64 / one_turn).clamp(1.0, 4096.0) as usize;
        let Some(member) = self.queues.join(&self.replica.common, key, terms, front) else {
            return Ok(Err(Shortage::QueueFull(
                known_due.unwrap_or_else(after_one_turn),
            )));
        };
        let Queue {
            front,
            shared: backlog,
            ..
        } = &*member.queue;
        let waiting = async {
            let earliest = backlog.lock().join(quota, cost, known_due);
            let unbooked = OnDrop(Some(|| {
                tidy(backlog, |all| all.unbooked -= u128::from(cost))
            }));
            if earliest > deadline {
                return Ok(Err(Shortage::TooLate(Some(earliest))));
            }
            let Some(_front) = terms.deadline.limit(front.acquire()).await else {
                return Ok(Err(Shortage::TooLate(Some(after_one_turn()))));
            };
            let booking = match self.book(key, quota, cost, terms, backlog).await? {
                Ok(booking) => booking,
                Err(shortage) => return Ok(Err(shortage)),
            };
            drop(unbooked);
            let (due, mut sleeping) = (booking.due, Sleeping(Some(booking), backlog));
            self.sleep_until(due).await;
            Ok(sleeping.0.take().ok_or(Shortage::TooLate(Some(due))))
        };
        let displaced = || Ok(Err(Shortage::QueueFull(after_one_turn())));
        member
            .unless_displaced(waiting)
            .await
            .unwrap_or_else(displaced)
    }

    async fn sleep_until(&self, time: Time) {
        if let Some(wait @ 1..) = time.checked_sub(self.clock.now()) {
            Deadline::after(Duration::from_nanos(wait)).timer().await;
        }
    }

    /// Gets tokens that are due by the deadline, for a waiter at the front.
    async fn book(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        terms: &OwnedTerms,
        backlog: &Mutex<Backlog>,
    ) -> Taken {
        let mut turn = None;
        loop {
            let (now, time_left) = (self.clock.now(), terms.deadline.time_left());
            let deadline = clock::after(now, time_left);
            let adopted = backlog.lock().adopt(quota, cost, (now, deadline));
            match adopted {
                Ok(booking) => return Ok(Ok(booking)),
                Err(unwanted) => drop(unwanted),
            }
            match self.take(key, quota, cost, time_left).await {
                Ok(taken) => {
                    if let Some(booking) = taken.as_ref().ok().filter(|b| b.due > self.clock.now())
                    {
                        backlog.lock().due = Some((booking.due, 0));
                    }
                    return Ok(taken);
                }
                Err(Failure::Backlog) => return Err(self.overloaded()),
                Err(Failure::Outage) if turn.is_none() => {
                    let outage_turn = backlog.lock().outage_turn.clone();
                    turn = terms.deadline.limit(outage_turn.acquire_owned()).await;
                    if turn.is_some() && self.store.is_up(key) {
                        continue;
                    }
                }
                Err(Failure::Outage) => {}
            }
            // It books only a little ahead, so that few waiters depend on the allowance when the store
            // comes back.
            let soon = terms
                .deadline
                .time_left()
                .min(Duration::from_nanos(BOOK_AHEAD));
            match self.take_alone(key, quota, cost, soon, deadline) {
                Break(taken) => return taken,
                Continue(_) => self.sleep_until(self.clock.now() + BOOK_AHEAD / 2).await,
            }
        }
    }

    /// Decides without the store, booking at most `ahead`. If the waiter's tokens come later than that
    /// but by its deadline, it only says when.
    fn take_alone(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        cost: u64,
        ahead: Duration,
        deadline: Time,
    ) -> ControlFlow<Taken, Time> {
        let taken = match self.fall_back(key, quota, cost, ahead) {
            Fallback::Short(Shortage::TooLate(Some(due))) if due <= deadline => {
                return Continue(due);
            }
            Fallback::Granted(tokens) => Ok(Ok(tokens)),
            Fallback::Short(shortage) => Ok(Err(self.for_client(key, quota, cost, shortage))),
            Fallback::Refused => Err(store_down()),
        };
        self.replica.common.observer.store_failed();
        Break(taken)
    }
}
