//! Finds the rate that a provider accepts, from nothing but its refusals.
//!
//! A run of refusals is one signal however long it is, like a loss event in TCP, because a provider
//! that counts in windows refuses everything until the window ends. The client backs off while the
//! run lasts, and returns to its pace when a call is accepted.
//!
//! At the end of a run a bucket is nearly empty, or a window has just opened. Between two such
//! moments the provider accepted what its rate allowed, unless some allowance went unused. So the
//! client keeps its pace until a second run ends, and takes the rate from that short span, or from
//! the whole span since the last measurement if that gives more. It then goes a little slower.
//!
//! After about a hundred calls it probes: it speeds up, gently at first, until it is refused again.
//! Those refusals are the price of noticing a higher rate. A window shows an excess only as it
//! ends, so the longer the window, the slower the probe.

use crate::quota::value::Quota;
use crate::time::{Nanos, Time};

const SECOND: f64 = Nanos::SECOND.0 as f64;
/// The share of the measured rate at which the client goes on.
const MARGIN: f64 = 0.96;
/// A probe is timed in ticks. A tick is one accepted call, but lasts at least this share of a second
/// and of the provider's window.
const SHORTEST_TICK: f64 = 0.1;
/// After this many ticks the rate has grown by 5%, and that growth doubles every 12 ticks.
const PLATEAU: f64 = 115.0;
/// In a run of refusals, the gap between calls is its length so far divided by this.
const BACKOFF: u64 = 4;
/// One call in ten minutes.
const SLOWEST: f64 = 1.0 / 600.0;
/// After this long without an answer, or without a refusal at the ceiling, the rate is forgotten.
pub(super) const MEMORY: Nanos = Nanos::from_millis(1_200_000);

/// How far apart grants must be.
#[derive(Clone, Copy, Default)]
pub(super) struct Spacing {
    nanos_per_token: f64,
    /// The least gap, whatever the cost.
    backoff: Nanos,
}

/// Spaces grants out evenly. Unlike a bucket it admits any cost, and the next grant waits it out.
#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    last_at: Time,
    /// `None` if the last grant was given back.
    last_cost: Option<u64>,
    pub(super) spacing: Spacing,
}

impl Pace {
    /// Timers tick in milliseconds, so a caller that is this late may catch up.
    const SLACK: Nanos = Nanos::from_millis(2);

    fn next(&self) -> Time {
        let Some(last_cost) = self.last_cost else {
            return self.last_at;
        };
        let gap = Nanos((last_cost as f64 * self.spacing.nanos_per_token) as u64);
        (self.last_at + gap.max(self.spacing.backoff)).min(Time::END)
    }

    pub(super) fn due(&self, now: Time) -> Time {
        self.next().max(now)
    }

    pub(super) fn take(&mut self, at: Time, cost: u64) {
        self.last_at = self.next().max(at - Self::SLACK);
        self.last_cost = Some(cost);
    }

    /// Later grants were spaced from this one, so only the last can be undone.
    pub(super) fn undo(&mut self, at: Time) {
        self.last_cost.take_if(|_| at >= self.last_at);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ProviderAnswer {
    pub(crate) sent: Time,
    pub(crate) cost: u64,
    pub(crate) refused: bool,
}

fn seconds(from: Time, to: Time) -> f64 {
    (to - from).as_f64() / SECOND
}

/// The tokens that were accepted since the end of a run of refusals.
#[derive(Clone, Copy)]
struct Stretch {
    start: Time,
    first_rate: f64,
    accepted: f64,
}

#[derive(Clone, Default)]
pub(super) struct PaceFinder {
    /// The rate that the last measurement gave, in tokens a second.
    base: f64,
    ticks: f64,
    /// The provider's window is at least this many seconds.
    window: f64,
    since_measured: Option<Stretch>,
    since_first_run: Option<Stretch>,
    /// When the present run of refusals began.
    run_start: Option<Time>,
    last_run_end: Time,
    last_refusal: Time,
    last_acceptance: Time,
}

impl PaceFinder {
    /// The quota's fastest rate, in tokens a second.
    pub(super) fn ceiling(quota: &Quota) -> f64 {
        let rates = quota
            .parts()
            .iter()
            .map(|p| p.count() as f64 / p.usual_period().as_f64());
        rates
            .reduce(f64::max)
            .map_or(1e6, |rate| rate * SECOND)
            .max(SLOWEST)
    }

    pub(super) fn new(ceiling: f64) -> Self {
        Self {
            base: ceiling,
            ..Self::default()
        }
    }

    pub(super) fn is_stale(&self, now: Time) -> bool {
        now - self.last_refusal.max(self.last_acceptance) > MEMORY
    }

    fn rate(&self, ceiling: f64) -> f64 {
        (self.base * (1.0 + 0.05 * ((self.ticks - PLATEAU) / 12.0).exp2())).min(ceiling)
    }

    /// Ends the run that began at `start`, with a call that was `sent` then and accepted.
    fn end_run(&mut self, start: Time, sent: Time, paused_until: Time, ceiling: f64) {
        let rate = self.rate(ceiling);
        let pause_end = paused_until.min(sent);
        // If the pace has doubled since the first run, that run was about another limit.
        self.since_first_run
            .take_if(|span| rate > 2.0 * span.first_rate);
        let new = Stretch {
            start: sent,
            first_rate: rate,
            accepted: 0.0,
        };
        let Some(short) = self.since_first_run else {
            self.since_first_run = Some(new);
            return;
        };
        // Only a second run tells of a window. A first one may be an outage.
        let length = seconds(
            start.max(self.last_acceptance),
            self.last_refusal.max(pause_end),
        );
        self.window = self.window.max(length);
        // A part of a window says little about the whole.
        if seconds(short.start, sent) < SHORTEST_TICK.max(0.75 * self.window) {
            return;
        }
        // `Retry-After` is rounded up, so most of the last second of a pause may have gone unused.
        let unused = 0.75 * seconds(self.last_refusal, pause_end).min(1.0);
        let rate_of = |span: Stretch| span.accepted / (seconds(span.start, sent) - unused);
        let measured = rate_of(short).max(self.since_measured.replace(new).map_or(0.0, rate_of));
        // An idle client measures too little. So the rate falls by a limited step, and if only a
        // probe was refused, no lower than where the probe began.
        let floor = if self.ticks > PLATEAU {
            self.base
        } else {
            MARGIN * rate / 16.0
        };
        self.base = (MARGIN * measured.min(ceiling)).max(floor).max(SLOWEST);
        self.ticks = 0.0;
        self.since_first_run = None;
    }

    /// Returns the spacing to go on at, or `None` once the quota alone will do.
    pub(super) fn on_answer(
        &mut self,
        now: Time,
        answer: ProviderAnswer,
        paused_until: Time,
        ceiling: f64,
    ) -> Option<Spacing> {
        let rate = self.rate(ceiling);
        let mut backoff = Nanos::ZERO;
        // Answers come late and out of order, so only a call that was sent after a run ended can
        // start the next, and only one that was sent after a run began can end it.
        if answer.refused {
            self.last_refusal = now;
            if answer.sent >= self.last_run_end {
                let start = *self.run_start.get_or_insert(now);
                backoff = (now - start.max(self.last_acceptance)) / BACKOFF;
            }
        } else {
            for span in self
                .since_measured
                .iter_mut()
                .chain(&mut self.since_first_run)
            {
                span.accepted += answer.cost as f64;
            }
            if let Some(start) = self.run_start.take_if(|start| answer.sent >= *start) {
                self.end_run(start, answer.sent, paused_until, ceiling);
                self.last_run_end = now;
            } else if self.run_start.is_none() && rate < ceiling {
                let tick = SHORTEST_TICK * self.window.max(1.0);
                self.ticks += (answer.cost as f64 / rate / tick).min(1.0);
            }
            self.last_acceptance = now;
        }
        let is_settled = rate >= ceiling && now - self.last_refusal > MEMORY;
        (!is_settled).then(|| Spacing {
            nanos_per_token: SECOND / self.rate(ceiling),
            backoff: backoff.min(Nanos((SECOND / SLOWEST) as u64)),
        })
    }
}
