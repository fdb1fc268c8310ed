//! Tokens that are booked ahead.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::shards::{Lookup, RateCore};
use super::state::key::Booking;
use crate::key::Fingerprint;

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
pub struct Reservation {
    pub(super) core: Arc<RateCore>,
    pub(super) key: Option<Fingerprint>,
    /// `None` if it cost nothing.
    pub(super) booking: Option<Booking>,
}

impl Reservation {
    /// The time still to wait before the work may start. A change of quota does not move it.
    pub fn delay(&self) -> Duration {
        let due = self
            .booking
            .as_ref()
            .map(|booking| booking.receipt.at.local);
        self.core.clock.now().until(due.unwrap_or_default())
    }

    /// Says that the work will not be done, and gives the tokens back.
    ///
    /// Later reservations keep their times, so the tokens that those times depend on stay spent.
    /// Cancel promptly, because tokens that would have overflowed the bucket since do not come back.
    pub fn cancel(self) {
        if let Some(booking) = self.booking {
            self.core.with(Lookup::of(self.key), |state, access| {
                state.cancel(access, &booking)
            });
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("delay", &self.delay())
            .finish()
    }
}
