//! Finds a bulkhead's limit from how long its work takes.
//!
//! Work takes the *baseline* time until the service is full, and longer in proportion after that.
//! So while the limit holds requests back, `limit × baseline / latency` is the service's capacity,
//! and the next limit is that plus some headroom.
//!
//! A loaded service cannot show its baseline, and learning it from one makes baseline and limit
//! climb together. So once start-up is over only a *probe* can raise it: a short dip of the limit
//! to below the capacity, where nothing queues.

use std::ops::RangeInclusive;

use super::Time;
use crate::value::Outcome;

/// Low enough that few services queue, high enough to gather samples quickly.
const FIRST_LIMIT: f64 = 8.0;
/// The limit over the capacity. Enough to keep the service busy when the estimate is off.
const HEADROOM: f64 = 1.4;
/// A probe's limit over the capacity.
const DIP: f64 = 0.75;
/// Time between probes over the time that one takes, which sets what they cost in goodput.
const PROBE_SPACING: u64 = 25;
/// The standard error of a window's mean latency, as a share of it.
const PRECISION: f64 = 0.08;
const SAMPLES: RangeInclusive<f64> = 32.0..=500.0;
/// Outlasts a timer tick or a short stall of the runtime.
const SHORTEST_WINDOW: Time = 20_000_000;
/// In latencies.
const LONGEST_WINDOW: u64 = 50;

pub(crate) struct Controller {
    range: RangeInclusive<u64>,
    limit: f64,
    /// Weight whose work is done but whose response is still being read. It is no load on the
    /// service, so it comes on top of the limit.
    draining: u64,
    phase: Phase,
    window: Window,
    baseline: Estimate,
    /// The variance of latency over its squared mean, which says how many samples are enough.
    spread: f64,
    /// Smoothed over the windows since it last changed for real.
    capacity: f64,
    /// The capacity seen after the last probe. A change makes the next probe due at once.
    probed_capacity: Option<f64>,
    next_probe: Time,
    /// Grows by up to 1 for each window in a row in which the limit held requests back. A probe
    /// waits for 2, because a healthy service has bursts too, and a probe would throttle it.
    pressed: f64,
}

#[derive(Clone, Copy)]
enum Phase {
    /// Multiplies the limit for as long as latency stays flat.
    Start,
    Steady,
    Probe {
        since: Time,
    },
}

/// A mean latency, and the number of samples behind it.
#[derive(Clone, Copy, Default)]
struct Estimate {
    mean: f64,
    samples: f64,
}

#[derive(Default)]
struct Window {
    /// Work that ends earlier mostly ran under the previous limit.
    opens: Time,
    samples: f64,
    weight: f64,
    sum: f64,
    last: Option<f64>,
    /// Squared steps from each latency to the next. Unlike a variance, a shift barely moves them.
    steps: f64,
    successes: f64,
    failures: f64,
    overloads: f64,
    blocked: f64,
}

impl Estimate {
    /// Old samples count for at most `memory` times the new ones.
    fn absorb(&mut self, new: Self, memory: f64) {
        let old = self.samples.min(memory * new.samples);
        self.samples = old + new.samples;
        self.mean = (self.mean * old + new.mean * new.samples) / self.samples;
    }
}

impl Window {
    fn latency(&self) -> Estimate {
        Estimate { mean: self.sum / self.weight.max(1.0), samples: self.samples }
    }

    fn spread(&self) -> f64 {
        self.steps / (2.0 * self.samples * self.latency().mean.powi(2))
    }

    fn ended(&self) -> f64 {
        self.successes + self.failures + self.overloads
    }
}

impl Controller {
    pub(crate) fn new(range: RangeInclusive<u64>) -> Self {
        let mut controller = Self {
            range: range.clone(),
            limit: FIRST_LIMIT,
            draining: 0,
            phase: Phase::Start,
            window: Window::default(),
            baseline: Estimate::default(),
            spread: 0.0,
            capacity: 0.0,
            probed_capacity: None,
            next_probe: 0,
            pressed: 0.0,
        };
        controller.set_range(range);
        controller
    }

    /// Starts no lower than a limit that is known to work.
    pub(crate) fn starting_from(mut self, limit: u64) -> Self {
        self.limit = self.within_range(self.limit.max(limit as f64));
        self
    }

    pub(crate) fn range(&self) -> RangeInclusive<u64> {
        self.range.clone()
    }

    pub(crate) fn set_range(&mut self, range: RangeInclusive<u64>) {
        self.range = range;
        self.limit = self.within_range(self.limit);
    }

    fn within_range(&self, limit: f64) -> f64 {
        limit.clamp(*self.range.start() as f64, *self.range.end() as f64)
    }

    pub(crate) fn limit(&self) -> u64 {
        let limit = (self.limit.round() as u64).saturating_add(self.draining);
        limit.clamp(*self.range.start(), *self.range.end())
    }

    pub(crate) fn on_draining(&mut self, weight: u64) {
        self.draining = self.draining.saturating_add(weight);
    }

    pub(crate) fn on_drained(&mut self, weight: u64) {
        self.draining = self.draining.saturating_sub(weight);
    }

    /// A request found no room.
    pub(crate) fn on_blocked(&mut self) {
        self.window.blocked += 1.0;
    }

    pub(crate) fn on_done(&mut self, now: Time, started: Time, weight: u64, outcome: Outcome) {
        let window = &mut self.window;
        if now < window.opens {
            window.blocked = 0.0;
            return;
        }
        let latency = now.saturating_sub(started).max(1) as f64;
        match outcome {
            Outcome::Success => window.successes += 1.0,
            Outcome::Failure => window.failures += 1.0,
            Outcome::Overload => window.overloads += 1.0,
        }
        // A slow failure is usually a caller who gave up, and is evidence of a queue.
        let slow = self.baseline.samples > 0.0 && latency > 2.0 * self.baseline.mean;
        if outcome == Outcome::Success || slow {
            window.samples += 1.0;
            window.weight += weight as f64;
            window.sum += weight as f64 * latency;
            window.steps +=
                window.last.replace(latency).map_or(0.0, |last| (latency - last).powi(2));
        }
        if self.has_enough(now) {
            self.close_window(now);
        }
    }

    fn has_enough(&self, now: Time) -> bool {
        let window = &self.window;
        let needed = match self.phase {
            // Being throttled costs more than overshooting, which the first probe mends.
            Phase::Start => *SAMPLES.start(),
            _ => (self.spread / PRECISION.powi(2)).clamp(*SAMPLES.start(), *SAMPLES.end()),
        };
        let span = window.latency().mean.max(self.baseline.mean) as Time;
        let (seen, open_for) = (window.samples + window.overloads, now - window.opens);
        // A low limit gathers samples slowly, and may be the very thing that needs correcting.
        let overdue = seen >= *SAMPLES.start() && open_for / LONGEST_WINDOW >= span;
        (seen >= needed || overdue) && open_for >= span.max(SHORTEST_WINDOW)
    }

    fn close_window(&mut self, now: Time) {
        let window = std::mem::take(&mut self.window);
        let (latency, blocked, before) =
            (window.latency(), window.blocked / window.ended(), self.limit);
        let next = if window.overloads > window.ended() / 10.0 {
            self.phase = Phase::Steady;
            before * 0.9
        } else if self.mostly_failed(&window) {
            // Failures may lower the limit, but say nothing of what is normal.
            match self.phase {
                Phase::Probe { .. } => {
                    self.phase = Phase::Steady;
                    self.with_headroom(self.capacity)
                }
                _ if blocked > 0.0 => before.min(self.with_headroom(self.carried(latency))),
                _ => before,
            }
        } else {
            // A rare slow request is missing from most windows, so the spread is slow to fall.
            let spread = window.spread();
            self.spread += (spread - self.spread) * if spread > self.spread { 0.5 } else { 0.1 };
            self.pressed =
                if blocked > 0.05 { self.pressed + (0.2 + blocked).min(1.0) } else { 0.0 };
            match self.phase {
                Phase::Start => self.start(now, latency, blocked),
                Phase::Steady => self.steady(now, latency, blocked),
                Phase::Probe { since } => self.end_probe(now, since, latency),
            }
        };
        self.limit = self.within_range(next);
        // After a step the quick requests end first. The wider the spread, the longer that
        // misleads.
        let stepped = !(0.8..1.25).contains(&(self.limit / before));
        let patience = if matches!(self.phase, Phase::Start) { 0.75 } else { 4.0 };
        let settling = if stepped { 1.5 + 1.5 * self.spread.min(patience) } else { 0.0 };
        self.window.opens = now.saturating_add((settling * latency.mean) as Time);
    }

    /// Some healthy services mostly answer 401 or 404, and those must get through start-up too.
    fn mostly_failed(&self, window: &Window) -> bool {
        let starting = matches!(self.phase, Phase::Start) || self.baseline.samples == 0.0;
        window.successes < if starting { window.samples / 2.0 } else { window.ended() / 3.0 }
    }

    /// How much of the limit was being served, and not queued.
    fn carried(&self, latency: Estimate) -> f64 {
        self.limit * (self.baseline.mean / latency.mean).min(1.0)
    }

    /// The factor by which chance alone could part `latency` from the baseline.
    fn noise(&self, latency: Estimate) -> f64 {
        1.1 + 2.0 * (self.spread * (1.0 / latency.samples + 1.0 / self.baseline.samples)).sqrt()
    }

    /// Small services need more for the randomness of arrivals, and varied work for its own.
    fn with_headroom(&self, capacity: f64) -> f64 {
        (HEADROOM + 0.2 * self.spread.sqrt().min(2.0)) * capacity + 0.5 * capacity.sqrt()
    }

    fn start(&mut self, now: Time, latency: Estimate, blocked: f64) -> f64 {
        // Windows are short here, and each follows a step, so varied work gets extra leeway.
        let leeway = self.noise(latency) + 0.5 * self.spread.min(1.0);
        if self.baseline.samples == 0.0 || latency.mean <= self.baseline.mean * leeway {
            self.baseline.absorb(
                latency,
                if latency.mean * leeway < self.baseline.mean { 1.0 } else { 100.0 },
            );
            return if blocked > 0.0 { self.limit * (1.5 + blocked).min(3.0) } else { self.limit };
        }
        if self.pressed < 2.0 {
            return self.limit;
        }
        // Even the first window may have queued, so the first probe is a deep one.
        (self.phase, self.capacity) = (Phase::Probe { since: now }, self.carried(latency));
        (self.capacity / 2.0).round()
    }

    fn steady(&mut self, now: Time, latency: Estimate, blocked: f64) -> f64 {
        let noise = self.noise(latency);
        if self.baseline.samples == 0.0 || latency.mean * noise < self.baseline.mean {
            // A queue only adds time, so a clearly faster service needs no probe to be believed.
            self.baseline.absorb(latency, 3.0);
        }
        if blocked == 0.0 {
            return self.limit;
        }
        let queueing = latency.mean > self.baseline.mean * noise;
        let carried = self.carried(latency);
        let changed = !(0.7..1.4).contains(&(carried / self.capacity));
        self.capacity += (carried - self.capacity)
            * if !queueing || self.capacity == 0.0 {
                1.0
            } else if changed {
                0.7
            } else {
                0.25
            };
        if queueing && self.pressed >= 2.0 {
            let drift = self.capacity / *self.probed_capacity.get_or_insert(self.capacity);
            if now >= self.next_probe || !(0.55..1.8).contains(&drift) {
                self.phase = Phase::Probe { since: now };
                return (self.capacity * DIP).round();
            }
        }
        self.with_headroom(self.capacity)
    }

    fn end_probe(&mut self, now: Time, since: Time, latency: Estimate) -> f64 {
        let before = self.baseline.mean;
        let surprise = (latency.mean / before).max(before / latency.mean);
        let noise = self.noise(latency);
        let (memory, spacing) = match surprise {
            _ if surprise > noise.powf(1.6) => (0.0, 0),
            // What start-up measured may hold a queue, so it needs a second opinion too.
            _ if surprise > noise || self.next_probe == 0 => (0.5, PROBE_SPACING / 5),
            _ => (3.0, PROBE_SPACING),
        };
        self.baseline.absorb(latency, memory);
        self.capacity *= self.baseline.mean / before;
        if spacing == 0 && self.limit > *self.range.start() as f64 {
            // A new baseline may hold a queue. It does not, if half the load shows the same.
            // Half of three would round to two, which proves too little after a rise.
            let to_one = self.limit < 4.0 && latency.mean > before;
            return if to_one { 1.0 } else { (self.limit / 2.0).round() };
        }
        (self.phase, self.pressed, self.probed_capacity) = (Phase::Steady, 0.0, None);
        self.next_probe = now.saturating_add((now - since).saturating_mul(spacing));
        self.with_headroom(self.capacity)
    }
}
