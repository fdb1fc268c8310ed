//! Keeps a client within the count that its provider reports.
//!
//! A count is out of date when it arrives, because other calls were under way. So it is a bound from which all
//! calls in flight are taken off. When one of those is answered, its own count shows whether it was already
//! included. Within a window, a call that was counted earlier has the higher count.
//!
//! A reset says when to look again, and not how much there will be. So what was left can still be spent after it,
//! and beyond that one call goes ahead of the others to fetch a new count.

use std::collections::VecDeque;

use crate::limit::grant::ChargedAt;
use crate::limit::interface::ProviderCount;
use crate::time::{Nanos, Time};

/// The others wait this many round trips for the call that has gone ahead, and no less than the shortest patience.
const ROUND_TRIPS: u64 = 3;
const SHORTEST_PATIENCE: Nanos = Nanos::from_millis(250);

#[derive(Clone, Default)]
pub(crate) struct Remaining {
    bound: Option<Bound>,
    in_flight: u64,
    /// Tokens that were taken for calls which have not started, and since when there have been any.
    granted: (u64, Time),
    /// When the newest call that has brought a count was charged.
    newest: (Time, u64),
    /// The time and cost of each count that has come since then, and the sum of those costs.
    overlapping: (VecDeque<(Time, u64)>, u128),
    /// About the longest of the last few.
    round_trip: Nanos,
}

#[derive(Clone, Copy)]
struct Bound {
    /// It does not reflect the calls in flight.
    left: u64,
    resets_at: Time,
    patience: Nanos,
    /// When a call went ahead after the reset.
    probed_at: Option<Time>,
}

impl Remaining {
    fn spare(&self, bound: &Bound) -> u64 {
        let promised = self.in_flight.saturating_add(self.granted.0);
        bound.left.saturating_sub(promised)
    }

    pub(super) fn due(&self, now: Time, cost: u64) -> Time {
        let Some(bound) = self.bound.filter(|bound| cost > self.spare(bound)) else {
            return now;
        };
        let after_probe = bound.probed_at.map(|time| time + bound.patience);
        after_probe
            .unwrap_or(bound.resets_at)
            .min(Time::END)
            .max(now)
    }

    pub(super) fn available(&self, now: Time) -> u64 {
        match &self.bound {
            Some(bound) if self.due(now, u64::MAX) > now => self.spare(bound),
            _ => u64::MAX,
        }
    }

    pub(super) fn take(&mut self, at: Time, cost: u64) {
        let is_beyond = self.bound.is_some_and(|bound| cost > self.spare(&bound));
        if let Some(bound) = self
            .bound
            .as_mut()
            .filter(|bound| is_beyond && at >= bound.resets_at)
        {
            bound.probed_at.get_or_insert(at);
        }
        let (tokens, since) = self.granted;
        self.granted = (
            tokens.saturating_add(cost),
            if tokens == 0 { at } else { since },
        );
    }

    pub(super) fn undo(&mut self, at: Time, cost: u64) {
        self.granted.0 = self.granted.0.saturating_sub(cost);
        if let Some(bound) = &mut self.bound {
            bound.probed_at.take_if(|time| *time == at);
        }
    }

    pub(crate) fn on_start(&mut self, cost: u64) {
        self.granted.0 = self.granted.0.saturating_sub(cost);
        self.in_flight = self.in_flight.saturating_add(cost);
    }

    /// The call that was `sent` then has been answered, or has failed or been dropped.
    pub(crate) fn on_end(
        &mut self,
        now: Time,
        sent: ChargedAt,
        cost: u64,
        count: Option<ProviderCount>,
    ) {
        let in_flight = self.in_flight;
        self.in_flight = in_flight.saturating_sub(cost);
        match (count, &mut self.bound) {
            (Some(count), _) if (sent.local, sent.serial) >= self.newest => {
                self.on_newest(now, sent, count)
            }
            (Some(count), Some(bound)) if count.left > bound.left => {}
            // The calls in flight explain the difference, so this one was overtaken on its way there.
            (Some(count), Some(bound)) if bound.left - count.left <= in_flight => {
                bound.left = count.left
            }
            (None, Some(bound)) if sent.local >= bound.resets_at => self.bound = None,
            (_, Some(bound)) => bound.left = bound.left.saturating_sub(cost),
            (_, None) => {}
        }
        if count.is_some() {
            self.overlapping.0.push_back((now, cost));
            self.overlapping.1 += u128::from(cost);
        }
    }

    fn on_newest(&mut self, now: Time, sent: ChargedAt, count: ProviderCount) {
        self.newest = (sent.local, sent.serial);
        let round_trip = now - sent.local;
        self.round_trip = round_trip.max(self.round_trip - self.round_trip / 8);
        // Whoever has not started by now took the tokens without this layer, and will report no end.
        if self.granted.1 + Nanos::SECOND < sent.local {
            self.granted.0 = 0;
        }
        let (answers, overlap) = &mut self.overlapping;
        let earlier = answers.partition_point(|&(time, _)| time <= sent.local);
        *overlap -= answers
            .drain(..earlier)
            .map(|(_, cost)| u128::from(cost))
            .sum::<u128>();

        let left = match self.bound {
            // The provider has refilled, or else has counted this call before some that are already answered.
            Some(old) if count.left > old.left => {
                let overlap = u64::try_from(*overlap).unwrap_or(u64::MAX);
                count.left.saturating_sub(overlap).max(old.left)
            }
            _ => count.left,
        };
        let patience = (self.round_trip * ROUND_TRIPS).max(SHORTEST_PATIENCE);
        self.bound = Some(Bound {
            left,
            resets_at: now.after(count.resets_in),
            patience: patience.min(count.cap.into()),
            probed_at: None,
        });
    }

    /// Whether nothing is in flight, and the last reset was before `time`.
    pub(super) fn is_idle_since(&self, time: Time) -> bool {
        self.in_flight == 0 && self.bound.is_none_or(|bound| bound.resets_at < time)
    }
}
