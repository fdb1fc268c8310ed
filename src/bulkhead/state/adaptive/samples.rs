//! What the adaptive controller has seen since its last decision.

use crate::limit::class::Outcome;
use crate::time::{Nanos, Time};

/// One piece of work that has ended.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) started: Time,
    /// How much of its time it is known to have spent waiting for the CPU.
    pub(crate) queued: Nanos,
    pub(crate) cost: u64,
    pub(crate) outcome: Outcome,
}

/// A mean latency, and the number of samples behind it.
#[derive(Clone, Copy, Default)]
pub(super) struct Estimate {
    pub(super) mean: f64,
    pub(super) samples: f64,
}

impl Estimate {
    /// Old samples count for at most `memory` times the new ones.
    pub(super) fn absorb(&mut self, new: Self, memory: f64) {
        let old = self.samples.min(memory * new.samples);
        self.samples = old + new.samples;
        self.mean = (self.mean * old + new.mean * new.samples) / self.samples;
    }

    /// The larger of the two latencies over the smaller.
    pub(super) fn ratio_to(self, other: f64) -> f64 {
        self.mean.max(other) / self.mean.min(other).max(1.0)
    }
}

/// The work that has ended under one limit.
///
/// Spans are measured in latencies. One latency passes in about the time that a full bulkhead takes
/// to replace all its work, so a span also ends once that much work has. Without that, a minute's
/// hang would set a pause of minutes for a service that is quick again.
#[derive(Default)]
pub(super) struct Round {
    /// Work that ends before this time mostly ran under the previous limit, and is skipped.
    opens: Time,
    /// The largest cost that is skipped.
    to_skip: f64,
    limit_set_at: Time,
    /// The most work that was in flight then, if the limit fell. It met the old queue, however late it ends.
    backlog: f64,
    pub(super) samples: f64,
    cost: f64,
    sum: f64,
    queued: f64,
    last: Option<f64>,
    /// Squared steps from each latency to the next. Unlike a variance, a shift barely moves them.
    steps: f64,
    pub(super) successes: f64,
    failures: f64,
    pub(super) overloads: f64,
    pub(super) blocked: f64,
}

impl Round {
    /// A round that opens `settling` latencies after the limit went from `before` to `limit`.
    pub(super) fn after(now: Time, settling: f64, latency: f64, limit: f64, before: f64) -> Self {
        let has_fallen = settling > 0.0 && limit < before;
        Self {
            opens: now + Nanos((settling * latency) as u64),
            to_skip: settling * limit + (before - limit).max(0.0),
            limit_set_at: now,
            backlog: if has_fallen { before } else { 0.0 },
            ..Self::default()
        }
    }

    /// Returns whether the work counted. `latency` is `None` if it says nothing about the load.
    pub(super) fn record(&mut self, now: Time, sample: Sample, latency: Option<f64>) -> bool {
        let cost = sample.cost as f64;
        let in_backlog = sample.started < self.limit_set_at && self.backlog > 0.0;
        self.backlog -= cost;
        if in_backlog || (now < self.opens && self.to_skip > 0.0) {
            if self.ended() == 0.0 {
                self.opens = self.opens.max(now);
            }
            self.to_skip -= cost;
            self.blocked = 0.0;
            return false;
        }
        self.opens = self.opens.min(now);
        match sample.outcome {
            Outcome::Success => self.successes += 1.0,
            Outcome::Failure => self.failures += 1.0,
            Outcome::Overload => self.overloads += 1.0,
        }
        if let Some(latency) = latency {
            self.samples += 1.0;
            self.cost += cost;
            self.sum += cost * latency;
            self.queued += cost * latency.min(sample.queued.as_f64());
            self.steps += self.last.map_or(0.0, |last| (latency - last).powi(2));
            self.last = Some(latency);
        }
        true
    }

    pub(super) fn age(&self, now: Time) -> Nanos {
        now - self.opens
    }

    /// How long it has been open, in latencies.
    pub(super) fn length(&self, now: Time, limit: f64, baseline: f64) -> f64 {
        let latency = self.latency().mean.max(baseline).max(1.0);
        (self.age(now).as_f64() / latency).max(self.cost / limit)
    }

    pub(super) fn latency(&self) -> Estimate {
        Estimate {
            mean: self.sum / self.cost.max(1.0),
            samples: self.samples,
        }
    }

    /// The latency without the wait for the CPU, if that wait was a good part of it.
    pub(super) fn latency_without_queue(&self) -> Option<Estimate> {
        let mean = ((self.sum - self.queued) / self.cost).max(1.0);
        (self.queued > self.sum / 5.0).then_some(Estimate {
            mean,
            samples: self.samples,
        })
    }

    /// The variance of latency over its squared mean.
    pub(super) fn spread(&self) -> f64 {
        self.steps / (2.0 * self.samples * self.latency().mean.powi(2)).max(1.0)
    }

    pub(super) fn ended(&self) -> f64 {
        self.successes + self.failures + self.overloads
    }

    /// Requests that found no room, for each one that ended.
    pub(super) fn blocked_share(&self) -> f64 {
        self.blocked / self.ended()
    }
}
