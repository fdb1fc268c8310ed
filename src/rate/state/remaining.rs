//! Keeps a client within the count that its provider reports.
//!
//! A count is out of date when it arrives, because other calls were under way. So it is a bound from which all
//! calls in flight are taken off. When one of those is answered, its own count shows whether it was already
//! included. Within a window, a call that was counted earlier has the higher count.
//!
//! A reset says when to look again, and not how much there will be. So what was left can still be spent after it,
//! and beyond that one call, the *probe*, goes ahead of the others to fetch a new count.

use std::collections::VecDeque;

use crate::limit::grant::ChargedAt;
use crate::limit::interface::ProviderCount;
use crate::time::{Nanos, Time};

/// The others wait this many round trips for a probe, and no less than the shortest patience.
const ROUND_TRIPS: u64 = 3;
const SHORTEST_PATIENCE: Nanos = Nanos::from_millis(250);
/// If this many probes bring no count, the provider has stopped sending one.
const PROBES: u8 = 3;

#[derive(Clone, Default)]
pub(crate) struct Remaining {
    bound: Option<Bound>,
    in_flight: u64,
    /// Tokens that were taken for calls which have not started, and since when there have been any.
    granted: u64,
    granted_since: Time,
    /// When the newest call that has brought a count was charged.
    newest: (Time, u64),
    /// The time and cost of each count that has come since then, and the sum of those costs.
    answers: VecDeque<(Time, u64)>,
    answered: u128,
    /// The longest of late. It fades with each probe and not with each answer, because refusals are many and quick.
    round_trip: Nanos,
}

#[derive(Clone, Copy)]
struct Bound {
    /// It does not reflect the calls in flight.
    left: u64,
    resets_at: Time,
    /// A count that resets before this time is about an earlier window.
    window_ends_after: Time,
    cap: Nanos,
    probed_at: Option<Time>,
    probes_left: u8,
}

impl Remaining {
    fn spare(&self, bound: &Bound) -> u64 {
        let promised = self.in_flight.saturating_add(self.granted);
        bound.left.saturating_sub(promised)
    }

    pub(super) fn due(&self, now: Time, cost: u64) -> Time {
        let Some(bound) = self.bound.filter(|bound| cost > self.spare(bound)) else {
            return now;
        };
        let patience = (self.round_trip * ROUND_TRIPS).max(SHORTEST_PATIENCE);
        let after_probe = bound.probed_at.map(|time| time + patience.min(bound.cap));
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
        if let Some(bound) = &mut self.bound
            && is_beyond
            && at >= bound.resets_at
        {
            bound.probed_at.get_or_insert(at);
        }
        if self.granted == 0 {
            self.granted_since = at;
        }
        self.granted = self.granted.saturating_add(cost);
    }

    pub(super) fn undo(&mut self, at: Time, cost: u64) {
        self.granted = self.granted.saturating_sub(cost);
        if let Some(bound) = &mut self.bound {
            bound.probed_at.take_if(|time| *time == at);
        }
    }

    pub(crate) fn on_start(&mut self, cost: u64) {
        self.granted = self.granted.saturating_sub(cost);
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
        match count {
            Some(count) => {
                if (sent.local, sent.serial) >= self.newest {
                    self.on_newest(now, sent, count);
                } else {
                    self.on_older(now, cost, count);
                }
                self.round_trip = self.round_trip.max(now - sent.local);
                self.answers.push_back((now, cost));
                self.answered += u128::from(cost);
            }
            None => self.on_no_count(sent.local, cost),
        }
        self.in_flight = self.in_flight.saturating_sub(cost);
    }

    fn on_newest(&mut self, now: Time, sent: ChargedAt, count: ProviderCount) {
        self.newest = (sent.local, sent.serial);
        // Whoever has not started by now took the tokens without this layer, and will report no end.
        if self.granted_since + Nanos::SECOND < sent.local {
            self.granted = 0;
        }
        if self.bound.is_some_and(|old| old.probed_at.is_some()) {
            self.round_trip = self.round_trip - self.round_trip / 8;
        }
        let earlier = self
            .answers
            .partition_point(|&(time, _)| time <= sent.local);
        for (_, cost) in self.answers.drain(..earlier) {
            self.answered -= u128::from(cost);
        }
        let left = match self.bound {
            // The provider has refilled, or else has counted this call before some that are already answered.
            Some(old) if count.left > old.left => {
                let answered = self.answered.try_into().unwrap_or(u64::MAX);
                count.left.saturating_sub(answered).max(old.left)
            }
            _ => count.left,
        };
        self.bound = Some(Bound {
            left,
            resets_at: now.after(count.resets_in),
            // A reset is rounded up to a second.
            window_ends_after: sent.local.after(count.resets_in) - Nanos::SECOND,
            cap: count.cap.into(),
            probed_at: None,
            probes_left: PROBES,
        });
    }

    fn on_older(&mut self, now: Time, cost: u64, count: ProviderCount) {
        let Some(bound) = &mut self.bound else { return };
        match bound.left.checked_sub(count.left) {
            _ if now.after(count.resets_in) < bound.window_ends_after => {}
            // The newer count has this call in it.
            None => {}
            // The calls in flight explain the difference, so this one was overtaken on its way there.
            Some(fall) if fall <= self.in_flight => bound.left = count.left,
            Some(_) => bound.left = bound.left.saturating_sub(cost),
        }
    }

    fn on_no_count(&mut self, sent: Time, cost: u64) {
        let Some(bound) = &mut self.bound else { return };
        bound.left = bound.left.saturating_sub(cost);
        if bound.probed_at.take_if(|time| sent >= *time).is_some() {
            bound.probes_left -= 1;
        }
        self.bound.take_if(|bound| bound.probes_left == 0);
    }

    /// Whether nothing is in flight, and the last reset was before `time`.
    pub(super) fn is_idle_since(&self, time: Time) -> bool {
        self.in_flight == 0 && self.bound.is_none_or(|bound| bound.resets_at < time)
    }
}
