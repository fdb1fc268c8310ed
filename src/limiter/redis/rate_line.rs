//! Waiting for tokens that are in Redis.
//!
//! Waiters stand in a line in their own replica, and only its front books tokens. Redis cannot take
//! back a booking that later ones rest on, so one whose waiter leaves goes to the next in line.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::rate_decision::{Aged, Shared};
use super::rate_script::{Answer, ExactQuota, Verb, micros};
use super::remote::{OnDrop, Question};
use crate::limiter::{Demand, clock};
use crate::value::{Key, Reason};

/// How many seconds of the rate one replica books ahead. It must cover a round trip.
const BOOK_AHEAD: f64 = 0.05;

/// What the waiters for one key share.
#[derive(Default)]
pub(super) struct Backlog {
    /// The quota of the latest arrival, which the rest of this holds for.
    quota: Option<Arc<ExactQuota>>,
    /// The cost of the waiters that have no booking yet.
    unbooked: u128,
    /// When a request of this cost was last known to be due.
    due: Option<(Instant, f64)>,
    /// Bookings whose waiters have left, earliest first.
    spare: Vec<Booking>,
}

#[derive(Clone)]
struct Booking {
    quota: Arc<ExactQuota>,
    cost: u64,
    due: Instant,
    /// Redis's view of the time left lies within this of ours.
    round_trip: Duration,
    answer: Answer,
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl Backlog {
    /// Returns the earliest that the newcomer's tokens could come.
    fn join(
        &mut self,
        quota: &Arc<ExactQuota>,
        cost: u64,
        first_due: Option<(Instant, f64)>,
    ) -> Duration {
        let unchanged = self.quota.replace(quota.clone()).as_ref() == Some(quota);
        self.due = self.due.filter(|_| unchanged).or(first_due);
        self.unbooked += u128::from(cost);
        let spare: f64 = self.spare.iter().map(|booking| booking.cost as f64).sum();
        self.due.map_or(Duration::ZERO, |(due, of)| {
            let behind = seconds((self.unbooked as f64 - spare - of) * quota.interval());
            (due - Instant::now()).saturating_add(behind).saturating_sub(Instant::now() - due)
        })
    }

    /// The earliest spare booking that suits a waiter.
    fn adopt(
        &mut self,
        quota: &Arc<ExactQuota>,
        cost: u64,
        time_left: Duration,
    ) -> Option<Booking> {
        let now = Instant::now();
        // One that is long past would let its tokens out on top of later ones.
        self.spare.retain(|booking| now - booking.due < seconds(BOOK_AHEAD));
        let suits = |spare: &Booking| {
            spare.cost == cost && spare.quota == *quota && spare.due - now <= time_left
        };
        self.spare.iter().position(suits).map(|index| self.spare.remove(index))
    }
}

impl Shared {
    /// Stands in line, gets a booking at its front, and sleeps until the tokens are due.
    pub(super) async fn wait(
        &self,
        question: &Question,
        quota: &Arc<ExactQuota>,
        first_due: Option<(Instant, f64)>,
    ) -> Option<Result<Aged, (Reason, Duration)>> {
        let Demand { cost, key, .. } = question.demand();
        let one_turn = quota.interval() * cost as f64;
        let Some(place) =
            self.remote.join(question, (BOOK_AHEAD / one_turn).clamp(1.0, 4096.0) as u32)
        else {
            return Some(Err((Reason::QueueFull, seconds(one_turn))));
        };
        let backlog = &place.line.shared;
        let earliest = backlog.lock().join(quota, cost, first_due);
        let unbooked = OnDrop(Some(|| {
            backlog.lock().unbooked -= u128::from(cost);
            self.cancel_unless_wanted(key, backlog);
        }));
        if earliest > question.time_left() {
            return Some(Err((Reason::RateLimited, earliest)));
        }
        let Some(_front) = clock::until(question.deadline, place.line.front.acquire()).await else {
            return Some(Err((Reason::RateLimited, seconds(one_turn))));
        };

        let adopted = backlog.lock().adopt(quota, cost, question.time_left());
        let booking = match adopted {
            Some(booking) => booking,
            None => {
                self.cancel_spare(key, &mut backlog.lock());
                let asked = Instant::now();
                let (answer, age) = self.take(key, quota, cost, question.time_left()).await?;
                if !answer.admitted || answer.wait.is_zero() {
                    return Some(Ok((answer, age)));
                }
                let due = Instant::now() + answer.wait;
                backlog.lock().due = Some((due, 0.0));
                Booking { quota: quota.clone(), cost, due, round_trip: asked.elapsed(), answer }
            }
        };
        drop(unbooked);
        let mut pass_on = OnDrop(Some(|| {
            let mut locked = backlog.lock();
            let index = locked.spare.partition_point(|spare| spare.due < booking.due);
            locked.spare.insert(index, booking.clone());
            drop(locked);
            self.cancel_unless_wanted(key, backlog);
        }));
        sleep_until(booking.due).await;
        pass_on.0 = None;
        Some(Ok((booking.answer.clone(), booking.answer.wait)))
    }

    fn cancel_unless_wanted(&self, key: Option<Key>, backlog: &Mutex<Backlog>) {
        let mut backlog = backlog.lock();
        if backlog.unbooked == 0 {
            self.cancel_spare(key, &mut backlog);
        }
    }

    /// Latest first, because Redis takes back only a booking that is the last.
    fn cancel_spare(&self, key: Option<Key>, backlog: &mut Backlog) {
        while let Some(Booking { quota, cost, due, round_trip, .. }) = backlog.spare.pop() {
            let left = micros(due - Instant::now() + round_trip);
            self.remote.batcher.tell(key, quota.op(Verb::Cancel, cost as f64, left));
            self.remote.forget(key);
            backlog.due = None;
        }
    }
}
