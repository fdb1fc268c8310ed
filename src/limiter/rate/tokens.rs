//! Claims on a rate limiter's tokens: a place in line, an unused grant, a reservation.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::time::sleep;

use super::ledger::{Address, Ledger};
use crate::engine::Time;
use crate::engine::account::{Booking, Receipt, Turn};
use crate::limiter::observe::Gauge;
use crate::value::{Fingerprint, Rejection};

/// How long readiness may go unused before its tokens count as a new grant. It covers a busy
/// scheduler, which must not cause refusals.
const FRESH: Time = 50_000_000;

/// One account of one limiter.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) ledger: Arc<Ledger>,
    pub(super) key: Option<Fingerprint>,
}

/// A place in line. Dropping it leaves the line.
pub(crate) struct Waiter {
    owner: Owner,
    id: Option<usize>,
    joined: Time,
}

impl Waiter {
    pub(super) fn new(owner: Owner, id: usize, joined: Time) -> Self {
        owner.ledger.queued.fetch_add(1, Relaxed);
        owner.ledger.observer.nudge(Gauge::Queued, 1.0);
        Self { owner, id: Some(id), joined }
    }

    pub(crate) async fn wait(mut self) -> Result<Tokens, Rejection> {
        let mut timer = pin!(None);
        let mut set_for = None;
        poll_fn(|cx| {
            loop {
                let id = self.id.expect("polled after it ended");
                let Owner { ledger, key } = &self.owner;
                let (now, turn) = ledger.with(Address::of(*key), |account, visit| {
                    let turn = account.poll(visit.now, id, cx.waker(), &mut visit.wakeups);
                    visit.admitted = matches!(turn, Turn::Decided(Ok(_)));
                    (visit.now, turn)
                });
                let due = match turn {
                    Turn::SleepUntil(due) => due,
                    Turn::Decided(result) => {
                        self.id = None;
                        ledger.observer.waited(Duration::from_nanos(now - self.joined));
                        let result = result.map(|receipt| Tokens::new(self.owner.clone(), receipt));
                        return Poll::Ready(result.map_err(|refusal| refusal.rejection(now)));
                    }
                };
                if set_for.replace(due) != Some(due) {
                    timer.set(Some(sleep(Duration::from_nanos(due.saturating_sub(now)))));
                }
                if let Some(timer) = timer.as_mut().as_pin_mut() {
                    ready!(timer.poll(cx));
                }
                set_for = None;
            }
        })
        .await
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let Owner { ledger, key } = &self.owner;
        if let Some(id) = self.id {
            ledger.with(Address::of(*key), |account, visit| {
                account.leave(visit.now, id, &mut visit.wakeups)
            });
        }
        ledger.queued.fetch_sub(1, Relaxed);
        ledger.observer.nudge(Gauge::Queued, -1.0);
    }
}

/// Tokens that are granted but not yet used. Dropping them gives them back.
pub(crate) struct Tokens {
    /// `None` once they are spent.
    owner: Option<Owner>,
    receipt: Receipt,
    offered: Time,
}

impl Tokens {
    pub(super) fn new(owner: Owner, receipt: Receipt) -> Self {
        Self { owner: Some(owner), receipt, offered: receipt.at }
    }

    pub(crate) fn spend(&mut self) {
        self.owner = None;
    }

    /// Notes that the service has turned ready only now, after a wait.
    pub(crate) fn offer(&mut self) {
        self.offered = self.owner.as_ref().map_or(0, |owner| owner.ledger.clock.now());
    }

    /// Decides again if they were offered long ago, or many idle holders could all start at once.
    pub(crate) fn confirm(&mut self) -> Result<(), Rejection> {
        let stale =
            |owner: &mut Owner| owner.ledger.clock.now().saturating_sub(self.offered) > FRESH;
        let Some(Owner { ledger, key }) = self.owner.take_if(stale) else { return Ok(()) };
        ledger.with(Address::of(key), |account, visit| {
            let renewed = account.renew(visit.now, &self.receipt, &mut visit.wakeups);
            renewed.map_err(|refusal| refusal.rejection(visit.now))
        })
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        if let Some(Owner { ledger, key }) = &self.owner {
            ledger.with(Address::of(*key), |account, visit| {
                account.give_back(visit.now, &self.receipt, &mut visit.wakeups);
            });
        }
    }
}

/// Tokens booked for a fixed time. Dropping it keeps them spent.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{Quota, RateLimiter};
///
/// let rate = RateLimiter::new(Quota::per_minute(5));
/// assert_eq!(rate.reserve(5)?.delay(), Duration::ZERO);
///
/// let booking = rate.reserve(3)?;
/// if booking.delay() > Duration::from_secs(10) {
///     booking.cancel();
/// }
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[must_use = "the work must not start until `delay` has passed"]
pub struct Reservation(pub(super) Option<(Owner, Booking)>);

impl Reservation {
    /// The time still to wait before the work may start. A change of quota does not move it.
    pub fn delay(&self) -> Duration {
        self.0.as_ref().map_or(Duration::ZERO, |(owner, booking)| {
            Duration::from_nanos(booking.receipt.at.saturating_sub(owner.ledger.clock.now()))
        })
    }

    /// Says that the work will not be done, and gives the tokens back.
    ///
    /// Later reservations keep their times, so the tokens that they rest on stay spent.
    pub fn cancel(self) {
        if let Some((Owner { ledger, key }, booking)) = self.0 {
            ledger.with(Address::of(key), |account, visit| {
                account.cancel(visit.now, &booking, &mut visit.wakeups);
            });
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("delay", &self.delay()).finish()
    }
}
