//! Finds the rate that a provider accepts, from nothing but its refusals.
//!
//! When a call is accepted just after a refusal, the provider's allowance is known to be nearly
//! empty. Between two such moments it accepted what its rate allowed, unless the allowance filled
//! up and overflowed in between. So the client keeps its pace until it is refused a second time, and
//! takes the rate from that short span, or from the whole span since the last measurement if that
//! gives more. It then goes a little slower. After about a hundred calls it speeds up, gently at
//! first, until it is refused again. Those refusals are the price of noticing a higher rate.

use crate::engine::{END_OF_TIME, Time};
use crate::value::{NANOS_PER_SECOND, Quota};

const SECOND: f64 = NANOS_PER_SECOND as f64;
/// The share of the measured rate at which the client goes on.
const MARGIN: f64 = 0.96;
/// Speeding up is timed in ticks. A tick is one accepted call, but lasts at least this long.
const SHORTEST_TICK: f64 = 0.1;
/// After this many ticks the rate has grown by 5%, and that growth doubles every 12 ticks.
const PLATEAU: f64 = 115.0;
/// One call in ten minutes.
const SLOWEST: f64 = 1.0 / 600.0;
/// After this long without an answer, or without a refusal at the ceiling, the rate is forgotten.
const MEMORY: Time = 1200 * NANOS_PER_SECOND;

/// Spaces grants out evenly. Unlike a bucket it admits any cost, and the next grant waits it out.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    last_at: Time,
    last_cost: u64,
    nanos_per_token: f64,
}

impl Pace {
    /// Timers tick in milliseconds, so a caller that is this late may catch up.
    const SLACK: Time = 2_000_000;

    pub(super) fn new(rate: f64) -> Self {
        Self { last_at: 0, last_cost: 0, nanos_per_token: SECOND / rate }
    }

    pub(super) fn set_rate(&mut self, rate: f64) {
        self.nanos_per_token = SECOND / rate;
    }

    fn next(&self) -> Time {
        let gap = (self.last_cost as f64 * self.nanos_per_token) as Time;
        self.last_at.saturating_add(gap).min(END_OF_TIME)
    }

    pub(super) fn due(&self, now: Time) -> Time {
        self.next().max(now)
    }

    pub(super) fn take(&mut self, at: Time, cost: u64) {
        (self.last_at, self.last_cost) = (self.next().max(at.saturating_sub(Self::SLACK)), cost);
    }
}

/// How a provider answered a call.
#[derive(Clone, Copy)]
pub(crate) struct Answer {
    pub(crate) sent: Time,
    pub(crate) cost: u64,
    pub(crate) refused: bool,
}

/// The tokens that were accepted since a time at which the provider's allowance was empty.
#[derive(Clone, Copy)]
struct Span {
    start: Time,
    accepted: f64,
}

impl Span {
    fn rate(self, end: Time) -> f64 {
        self.accepted * SECOND / end.saturating_sub(self.start).max(1) as f64
    }
}

pub(super) struct PaceFinder {
    /// The rate at the last change, in tokens a second.
    base: f64,
    changed_at: Time,
    ticks: f64,
    since_measured: Option<Span>,
    since_first_refusal: Option<Span>,
    refusals_in_a_row: u32,
    last_refusal: Time,
    last_answer: Time,
}

impl PaceFinder {
    /// The quota's fastest rate.
    pub(super) fn ceiling(quota: &Quota) -> f64 {
        let rates = quota.parts().iter().map(|p| p.count() as f64 / p.usual_period() as f64);
        rates.reduce(f64::max).map_or(1e6, |rate| rate * SECOND).max(SLOWEST)
    }

    pub(super) fn new(ceiling: f64) -> Self {
        Self {
            base: ceiling,
            changed_at: 0,
            ticks: 0.0,
            since_measured: None,
            since_first_refusal: None,
            refusals_in_a_row: 0,
            last_refusal: 0,
            last_answer: 0,
        }
    }

    pub(super) fn is_stale(&self, now: Time) -> bool {
        now.saturating_sub(self.last_answer) > MEMORY
    }

    fn rate(&self) -> f64 {
        self.base * (1.0 + 0.05 * ((self.ticks - PLATEAU) / 12.0).exp2())
    }

    fn change(&mut self, now: Time, rate: f64) {
        (self.base, self.changed_at, self.ticks) = (rate.max(SLOWEST), now, 0.0);
    }

    /// Notes that the allowance is empty `at` that time. Returns the rate, once it is known.
    fn measure(&mut self, at: Time) -> Option<f64> {
        let new = Span { start: at, accepted: 0.0 };
        let short = *self.since_first_refusal.get_or_insert(new);
        if (at.saturating_sub(short.start) as f64) < SHORTEST_TICK * SECOND {
            return None;
        }
        self.since_first_refusal = None;
        let long = self.since_measured.replace(new);
        Some(short.rate(at).max(long.map_or(0.0, |long| long.rate(at))))
    }

    /// Returns the rate to go on at, or `None` once the quota alone will do.
    pub(super) fn on_answer(&mut self, now: Time, answer: Answer, ceiling: f64) -> Option<f64> {
        let rate = self.rate().min(ceiling);
        // A call that was sent before the last change says nothing about the present rate.
        let is_news = answer.sent >= self.changed_at;
        self.last_answer = now;
        if answer.refused {
            self.last_refusal = now;
            if is_news {
                self.refusals_in_a_row += 1;
                if self.refusals_in_a_row > 1 {
                    // Half is only a guess, so speeding up starts at once.
                    self.change(now, rate / 2.0);
                    (self.ticks, self.since_first_refusal) = (PLATEAU, None);
                }
            }
        } else {
            for span in self.since_measured.iter_mut().chain(&mut self.since_first_refusal) {
                span.accepted += answer.cost as f64;
            }
            if std::mem::take(&mut self.refusals_in_a_row) == 1
                && let Some(measured) = self.measure(answer.sent)
            {
                self.change(now, MARGIN * measured.max(rate / 16.0).min(ceiling));
            } else if rate < ceiling {
                self.ticks += (answer.cost as f64 / rate / SHORTEST_TICK).min(1.0);
            }
        }
        let is_settled = rate >= ceiling && now.saturating_sub(self.last_refusal) > MEMORY;
        (!is_settled).then(|| self.rate().min(ceiling))
    }
}
