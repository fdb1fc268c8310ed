//! Waiting for tokens that are in a store.
//!
//! Waiters queue in their own replica, and only the front of the queue books tokens. The store
//! cannot take back a booking that later ones depend on, so a waiter that leaves passes its booking to
//! the next in the queue. During an outage the waiters keep their places. The first one draws on the
//! replica's allowance, and goes back to the store as soon as it can.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::backlog::{BOOK_AHEAD, Backlog, interval, tidy};
use super::claim::Claim;
use super::queue::Queue;
use super::recovery::{Step, Taken};
use super::shared::SharedRate;
use super::tokens::SharedTokens;
use crate::clock::Deadline;
use crate::limit::grant::Receipt;
use crate::rate::state::shortage::Shortage;
use crate::redis::link::{Failure, store_down};
use crate::redis::waiter::OwnedTerms;
use crate::rejection::Rejection;
use crate::time::{Nanos, Time};

impl SharedRate {
    /// `known_due` is when the tokens are due, if a recent refusal has said so.
    pub(super) async fn wait(
        self: &Arc<Self>,
        claim: &Claim,
        terms: &OwnedTerms,
        mut known_due: Option<Time>,
    ) -> Taken {
        let deadline = self.now().after(terms.deadline.time_left());
        // A request that will not wait has no place in the queue to respect.
        if known_due.is_none() && (!terms.may_wait || !self.queues.has_waiters(claim.key)) {
            let step = match self.take(claim, Duration::ZERO).await {
                Ok(Err(Shortage::TooLate(Some(due)))) if due <= deadline => Step::DueAt(due),
                Ok(taken) => return Ok(taken),
                Err(Failure::Backlog) => return Err(self.overloaded()),
                Err(Failure::Outage) => self.fall_back(claim, Duration::ZERO, deadline),
            };
            match step {
                Step::Decided(taken) => return taken,
                Step::DueAt(due) => known_due = Some(due),
            }
        }
        // Most requests never get here, and would otherwise carry this large future around.
        Box::pin(self.wait_in_queue(claim, terms, known_due)).await
    }

    async fn wait_in_queue(
        self: &Arc<Self>,
        claim: &Claim,
        terms: &OwnedTerms,
        known_due: Option<Time>,
    ) -> Taken {
        let deadline = self.now().after(terms.deadline.time_left());
        let Claim { key, cost, .. } = *claim;
        let one_turn = interval(claim.quota.parts().iter()) * cost as f64;
        let after_one_turn = || {
            let due = self.now() + Nanos(one_turn as u64);
            if self.store().is_up(key) {
                due
            } else {
                self.retry_time(claim, due)
            }
        };
        let front = (BOOK_AHEAD.as_f64() / one_turn).clamp(1.0, 4096.0) as usize;
        let Some(member) = self.queues.join(&self.replica.common, key, terms, front) else {
            let due = known_due.unwrap_or_else(after_one_turn);
            return Ok(Err(Shortage::QueueFull(due)));
        };
        let Queue { front, backlog, .. } = &*member.queue;
        // The waiters book for themselves, and tokens in a stock would be ahead of them.
        self.with_known(key, |known| known.stock = None);
        let waiting = async {
            let earliest = backlog.lock().join(claim, known_due);
            let unbooked = scopeguard::guard((), |()| {
                tidy(backlog, |all| all.unbooked -= u128::from(cost))
            });
            if earliest > deadline {
                return Ok(Err(Shortage::TooLate(Some(earliest))));
            }
            let Some(_front) = terms.deadline.limit(front.acquire()).await else {
                return Ok(Err(Shortage::TooLate(Some(after_one_turn()))));
            };
            let mut unbooked = Some(unbooked);
            loop {
                let booking = match self.book(claim, terms, backlog).await? {
                    Ok(booking) => booking,
                    Err(shortage) => return Ok(Err(shortage)),
                };
                let mut booking = scopeguard::guard(booking, |booking| {
                    tidy(backlog, |all| all.keep_spare(booking))
                });
                backlog.lock().trade_in(&mut booking, self.now());
                drop(unbooked.take());
                self.sleep_until_due(claim, &mut booking, backlog).await;
                let booking = scopeguard::ScopeGuard::into_inner(booking);
                // A booking that falls into a pause goes back, and the waiter keeps its place.
                if !self.is_paused(key) {
                    return Ok(Ok(booking));
                }
            }
        };
        let displaced = || Ok(Err(Shortage::QueueFull(after_one_turn())));
        member
            .unless_displaced(waiting)
            .await
            .unwrap_or_else(displaced)
    }

    fn overloaded(&self) -> Rejection {
        self.replica.common.observer.store_failed();
        store_down()
    }

    /// Meanwhile it takes over any earlier tokens that another request gives back.
    /// Shortly before the end, it asks whether another replica has paused the key.
    async fn sleep_until_due(
        &self,
        claim: &Claim,
        booking: &mut SharedTokens,
        backlog: &Mutex<Backlog>,
    ) {
        if self.sleep_until_before(booking, BOOK_AHEAD, backlog).await {
            let now = self.now();
            let is_stale = backlog.lock().looked_at + BOOK_AHEAD <= now;
            if is_stale {
                backlog.lock().looked_at = now;
                let looking = self.look_for_pause(claim);
                Deadline::after(now.until(booking.due()))
                    .limit(looking)
                    .await;
            }
        }
        self.sleep_until_before(booking, Nanos::ZERO, backlog).await;
    }

    /// Sleeps until `margin` before the booking is due, and returns whether it had to.
    async fn sleep_until_before(
        &self,
        booking: &mut SharedTokens,
        margin: Nanos,
        backlog: &Mutex<Backlog>,
    ) -> bool {
        let given_back = backlog.lock().given_back.clone();
        loop {
            let notified = given_back.notified();
            let now = self.now();
            tidy(backlog, |all| all.trade_in(booking, now));
            let wait = now.until(booking.due() - margin);
            if wait.is_zero() || Deadline::after(wait).limit(notified).await.is_none() {
                return !wait.is_zero();
            }
        }
    }

    /// Gives back a grant, to the next waiter if there is one. That may have booked later tokens already,
    /// and then the store could not take these back.
    pub(super) fn pass_on(self: &Arc<Self>, claim: &Claim, receipt: &Receipt) {
        let tokens = self.tokens(claim, *receipt);
        if let Some(queue) = self.queues.get(claim.key) {
            let mut backlog = queue.backlog.lock();
            backlog.keep_spare(tokens);
            let given_back = backlog.given_back.clone();
            drop(backlog);
            given_back.notify_waiters();
        }
    }

    /// Gets tokens that are due by the deadline, for a waiter at the front.
    async fn book(
        self: &Arc<Self>,
        claim: &Claim,
        terms: &OwnedTerms,
        backlog: &Mutex<Backlog>,
    ) -> Taken {
        let mut turn = None;
        loop {
            let now = self.now();
            let time_left = terms.deadline.time_left();
            let deadline = now.after(time_left);
            let adopted = backlog.lock().adopt(claim, now, deadline);
            match adopted {
                Ok(booking) => return Ok(Ok(booking)),
                Err(unwanted) => drop(unwanted),
            }
            match self.take(claim, time_left).await {
                Ok(taken) => {
                    if let Some(booking) = taken.as_ref().ok().filter(|b| b.due() > self.now()) {
                        backlog.lock().due = Some((booking.due(), 0));
                    }
                    return Ok(taken);
                }
                Err(Failure::Backlog) => return Err(self.overloaded()),
                Err(Failure::Outage) if turn.is_none() => {
                    let outage_turn = backlog.lock().outage_turn.clone();
                    turn = terms.deadline.limit(outage_turn.acquire_owned()).await;
                    if turn.is_some() && self.store().is_up(claim.key) {
                        continue;
                    }
                }
                Err(Failure::Outage) => {}
            }
            // It books only a little ahead, so that few waiters depend on the allowance when the store
            // comes back.
            let soon = terms.deadline.time_left().min(BOOK_AHEAD.into());
            match self.fall_back(claim, soon, deadline) {
                Step::Decided(taken) => return taken,
                Step::DueAt(_) => Deadline::after((BOOK_AHEAD / 2).into()).timer().await,
            }
        }
    }
}
