//! A service behind the controller, simulated event by event. Times are in seconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use fastrand::Rng;

use crate::bulkhead::state::adaptive::{controller::Controller, samples::Sample};
use crate::limit::class::Outcome;
use crate::time::{Nanos, Time};

/// Service times, each with a mean of 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Narrow,
    Exponential,
    LogNormal,
    /// Nine fast requests for each one that takes fifty times as long.
    Mixed,
}

impl Shape {
    fn draw(self, rng: &mut Rng) -> f64 {
        match self {
            Self::Narrow => 0.95 + 0.1 * rng.f64(),
            Self::Exponential => exponential(rng),
            Self::LogNormal => {
                ((2.0 * exponential(rng)).sqrt() * (std::f64::consts::TAU * rng.f64()).cos() - 0.5)
                    .exp()
            }
            Self::Mixed => (if rng.u8(..10) == 0 { 50.0 } else { 1.0 }) / 5.9,
        }
    }

    fn p99(self) -> f64 {
        match self {
            Self::Narrow => 1.049,
            Self::Exponential => 100f64.ln(),
            Self::LogNormal => (2.326_348f64 - 0.5).exp(),
            Self::Mixed => 50.0 / 5.9,
        }
    }
}

fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

/// A pool of workers with a queue in front, under Poisson arrivals. Its fields can change mid-run.
pub struct Service {
    pub workers: usize,
    pub mean: f64,
    pub arrivals_per_second: f64,
    /// Requests end with these, in turn.
    pub outcomes: VecDeque<Outcome>,
    pub controller: Controller,
    shape: Shape,
    rng: Rng,
    now: f64,
    stalled_until: f64,
    /// The end and the arrival of each running request, in nanoseconds.
    running: BinaryHeap<Reverse<(u64, u64)>>,
    queued: VecDeque<u64>,
}

#[derive(Debug, Default)]
pub struct Report {
    /// The share of the workers' time that was used.
    pub goodput: f64,
    /// Over the unloaded p99.
    pub p99: f64,
    pub admitted: f64,
    pub lowest_limit: u64,
    pub highest_limit: u64,
    pub mean_limit: f64,
}

fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9) as u64
}

impl Service {
    pub fn new(
        workers: usize,
        mean: f64,
        shape: Shape,
        load: f64,
        range: std::ops::RangeInclusive<u64>,
        seed: u64,
    ) -> Self {
        Self {
            workers,
            mean,
            arrivals_per_second: load * workers as f64 / mean,
            outcomes: [Outcome::Success].into(),
            controller: Controller::new(range),
            shape,
            rng: Rng::with_seed(seed),
            now: 0.0,
            stalled_until: 0.0,
            running: BinaryHeap::new(),
            queued: VecDeque::new(),
        }
    }

    /// Nothing ends for `span`, and then the workers go on where they stopped.
    pub fn stall(&mut self, span: f64) {
        self.stalled_until = self.now + span;
        let later = |Reverse((end, arrived))| Reverse((end + nanos(span), arrived));
        self.running = self.running.drain().map(later).collect();
        self.run(span);
    }

    pub fn run(&mut self, span: f64) -> Report {
        let end = self.now + span;
        let mut report = Report {
            lowest_limit: u64::MAX,
            ..Report::default()
        };
        let (mut latencies, mut admitted, mut refused) = (Vec::new(), 0.0, 0.0);
        while self.now < end {
            while let Some(arrived) = (self.running.len() < self.workers)
                .then(|| self.queued.pop_front())
                .flatten()
            {
                let work = self.mean * self.shape.draw(&mut self.rng);
                self.running.push(Reverse((
                    nanos(self.now.max(self.stalled_until) + work),
                    arrived,
                )));
            }
            let limit = self.controller.limit();
            let full = (self.running.len() + self.queued.len()) as u64 >= limit;
            let done = self
                .running
                .peek()
                .map_or(f64::MAX, |next| next.0.0 as f64 / 1e9);
            let arrival = self.now + exponential(&mut self.rng) / self.arrivals_per_second;
            let next = arrival.min(done).min(end);

            report.goodput += (next - self.now) * self.running.len().min(self.workers) as f64;
            report.mean_limit += (next - self.now) * limit as f64 / span;
            report.lowest_limit = report.lowest_limit.min(limit);
            report.highest_limit = report.highest_limit.max(limit);
            self.now = next;

            if next == done {
                let Reverse((ended, arrived)) = self.running.pop().unwrap();
                self.outcomes.rotate_left(1);
                let sample = Sample {
                    started: Time(arrived),
                    queued: Nanos::ZERO,
                    cost: 1,
                    outcome: self.outcomes[0],
                };
                self.controller.on_done(Time(ended), sample);
                latencies.push(ended.saturating_sub(arrived));
            } else if next == arrival && full {
                self.controller.on_blocked();
                refused += 1.0;
            } else if next == arrival {
                self.queued.push_back(nanos(next));
                admitted += 1.0;
            }
        }
        if !latencies.is_empty() {
            let rank = latencies.len() * 99 / 100;
            report.p99 = *latencies.select_nth_unstable(rank).1 as f64
                / 1e9
                / (self.mean * self.shape.p99());
        }
        report.goodput /= span * self.workers as f64;
        report.admitted = admitted / f64::max(admitted + refused, 1.0);
        report
    }
}
