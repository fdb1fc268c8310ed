//! What a client has learned from its provider, as one more meter.

use super::pace::{MEMORY, Pace, PaceFinder, ProviderAnswer};
use super::remaining::Remaining;
use crate::time::Time;

#[derive(Clone, Default)]
pub(crate) struct Provider {
    pace: Option<(PaceFinder, Pace)>,
    pub(crate) remaining: Remaining,
}

impl Provider {
    pub(super) fn due(&self, now: Time, cost: u64) -> Time {
        self.paced(now).max(self.remaining.due(now, cost))
    }

    fn paced(&self, now: Time) -> Time {
        self.pace.as_ref().map_or(now, |(_, pace)| pace.due(now))
    }

    pub(super) fn available(&self, now: Time) -> u64 {
        match self.paced(now) > now {
            true => 0,
            false => self.remaining.available(now),
        }
    }

    pub(super) fn take(&mut self, at: Time, cost: u64) {
        self.charge_more(at, cost);
        self.remaining.take(at, cost);
    }

    /// The provider's own count will show what a call has really cost, so only the pace needs this.
    pub(super) fn charge_more(&mut self, at: Time, cost: u64) {
        if let Some((_, pace)) = &mut self.pace {
            pace.take(at, cost);
        }
    }

    /// Lets the next grant have the turn of one that was made `at` that time and never used.
    pub(super) fn undo(&mut self, at: Time, cost: u64) {
        if let Some((_, pace)) = &mut self.pace {
            pace.undo(at);
        }
        self.remaining.undo(at, cost);
    }

    pub(super) fn learn(
        &mut self,
        now: Time,
        answer: ProviderAnswer,
        paused_until: Time,
        ceiling: f64,
    ) {
        if answer.refused && self.pace.is_none() {
            self.pace = Some((PaceFinder::new(ceiling), Pace::default()));
        }
        let Some((finder, pace)) = &mut self.pace else {
            return;
        };
        match finder.on_answer(now, answer, paused_until, ceiling) {
            Some(spacing) => pace.spacing = spacing,
            None => self.pace = None,
        }
    }

    pub(super) fn is_idle(&self, now: Time) -> bool {
        let is_stale = |(finder, _): &(PaceFinder, Pace)| finder.is_stale(now);
        self.pace.as_ref().is_none_or(is_stale) && self.remaining.is_idle_since(now - MEMORY)
    }
}
