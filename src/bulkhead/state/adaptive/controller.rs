//! Finds a bulkhead's limit from how long its work takes.
//!
//! Work takes the *baseline* time until the service is full, and longer in proportion after that.
//! So while the limit holds requests back, `limit × baseline / latency` is the service's capacity,
//! and the next limit is that plus some headroom.
//!
//! A loaded service cannot show its baseline, and learning it from one makes baseline and limit
//! climb together. So only a *probe* can raise it much: a short dip of the limit to below the
//! capacity, where nothing queues.

use std::ops::RangeInclusive;

use super::samples::{Estimate, Round, Sample};
use crate::limit::class::Outcome;
use crate::time::{Nanos, Time};

/// Low enough that few services queue, high enough to gather samples quickly.
const FIRST_LIMIT: f64 = 8.0;
/// The limit over the capacity. Enough to keep the service busy when the estimate is off.
const HEADROOM: f64 = 1.4;
/// The most by which one step multiplies or divides the limit.
const LARGEST_STEP: f64 = 4.0;
/// The standard error of a round's mean latency, as a share of it.
const PRECISION: f64 = 0.08;
/// How many latencies a round may last if it has not reached that precision.
const LONGEST_ROUND: f64 = 15.0;
/// Outlasts a timer tick or a short stall of the runtime.
const SHORTEST_ROUND: Nanos = Nanos::from_millis(20);

/// A probe's limit over the capacity.
const DIP: f64 = 0.75;
/// The same, when the baseline may include a queue and the capacity would then be too high.
const DEEP_DIP: f64 = 0.5;
/// Time between probes over the time that one takes, which sets what they cost in goodput.
pub(super) const PROBE_SPACING: u64 = 25;
/// How many latencies a probe's round may last.
const ROUTINE_PROBE: f64 = 30.0;
/// The same after a change, when the service may be healthy and is being throttled meanwhile.
pub(super) const QUICK_PROBE: f64 = 10.0;

pub(crate) struct Controller {
    pub(super) range: RangeInclusive<u64>,
    pub(super) limit: f64,
    /// Cost whose work is done but whose response is still being read. It is no load on the
    /// service, so it comes on top of the limit.
    streaming: u64,
    pub(super) phase: Phase,
    round: Round,
    pub(super) baseline: Estimate,
    /// Whether a probe has confirmed the baseline. Until then it may include a queue.
    pub(super) confirmed: bool,
    pub(super) previous: Load,
    /// [`Round::spread`], smoothed. It says how many samples are enough.
    spread: f64,
    /// Smoothed over the rounds since it last changed for real.
    pub(super) capacity: f64,
    /// The capacity after the last probe. A large change makes the next probe due at once.
    pub(super) probed_capacity: f64,
    pub(super) next_probe: Time,
    /// Grows by up to 1 for each round in a row in which the limit held requests back. A probe
    /// waits for 2, because a healthy service has bursts too, and a probe would throttle it.
    pub(super) pressure: f64,
}

#[derive(Clone, Copy)]
pub(super) enum Phase {
    /// Multiplies the limit for as long as latency stays flat.
    Search,
    /// Keeps the limit a little above the capacity.
    Steady,
    Probe(Probe),
}

#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub(super) since: Time,
    /// The limit before the dip.
    pub(super) from: f64,
    /// The most latencies that one of its rounds may last.
    pub(super) longest: f64,
}

/// The limit during a round, and the mean latency that it led to.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) limit: f64,
    pub(super) latency: f64,
}

impl Controller {
    pub(crate) fn new(range: RangeInclusive<u64>) -> Self {
        let mut controller = Self {
            range: range.clone(),
            limit: FIRST_LIMIT,
            streaming: 0,
            phase: Phase::Search,
            round: Round::default(),
            baseline: Estimate::default(),
            confirmed: false,
            previous: Load {
                limit: FIRST_LIMIT,
                latency: 0.0,
            },
            spread: 0.0,
            capacity: 0.0,
            probed_capacity: 0.0,
            next_probe: Time::EPOCH,
            pressure: 0.0,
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
        let limit = (self.limit.round() as u64).saturating_add(self.streaming);
        limit.clamp(*self.range.start(), *self.range.end())
    }

    pub(crate) fn on_stream_start(&mut self, cost: u64) {
        self.streaming = self.streaming.saturating_add(cost);
    }

    pub(crate) fn on_stream_end(&mut self, cost: u64) {
        self.streaming = self.streaming.saturating_sub(cost);
    }

    /// A request found no room.
    pub(crate) fn on_blocked(&mut self) {
        self.round.blocked += 1.0;
    }

    pub(crate) fn on_done(&mut self, now: Time, sample: Sample) {
        let latency = (now - sample.started).as_f64().max(1.0);
        // A slow failure is usually a caller who gave up, and is evidence of a queue.
        let slow = self.has_baseline() && latency > 2.0 * self.baseline.mean;
        let measured = (sample.outcome == Outcome::Success || slow).then_some(latency);
        if self.round.record(now, sample, measured) && self.has_enough(now) {
            self.close_round(now);
            debug_assert!(self.is_finite());
        }
    }

    pub(crate) fn is_finite(&self) -> bool {
        [
            self.limit,
            self.baseline.mean,
            self.previous.latency,
            self.spread,
            self.capacity,
            self.pressure,
        ]
        .into_iter()
        .all(f64::is_finite)
    }

    fn has_baseline(&self) -> bool {
        self.baseline.samples > 0.0
    }

    fn has_enough(&self, now: Time) -> bool {
        let round = &self.round;
        let latency = round.latency();
        let seen = round.samples + round.overloads;
        let length = round.length(
            now,
            self.limit,
            self.baseline.mean.max(self.previous.latency),
        );
        // A low limit gathers samples slowly, and may be the very thing that needs correcting.
        if seen < (4.0 * self.limit).clamp(11.0, 32.0) || length < self.longest_work(latency) {
            return false;
        }
        let (expected, longest) = match self.phase {
            // Being throttled costs more than overshooting, which the next round mends.
            Phase::Search if round.blocked > 0.0 => return true,
            Phase::Probe(probe) => (self.baseline.mean, probe.longest),
            _ => (self.previous.latency, LONGEST_ROUND),
        };
        let precise = seen >= (self.spread / PRECISION.powi(2)).clamp(32.0, 1000.0);
        let changed =
            seen >= 24.0 * self.spread && latency.ratio_to(expected) > self.noise(latency).powi(2);
        (precise || changed || length >= longest) && round.age(now) >= SHORTEST_ROUND
    }

    /// About how many mean latencies a slow request takes. Slow requests that started together end
    /// together, so a shorter round could miss them all.
    fn longest_work(&self, latency: Estimate) -> f64 {
        let unless_queued = (6.0 * self.baseline.mean / latency.mean.max(1.0)).min(1.0);
        f64::max(1.0, 2.0 * (self.spread - 1.5) * unless_queued)
    }

    fn close_round(&mut self, now: Time) {
        let round = std::mem::take(&mut self.round);
        let latency = round.latency();
        let blocked = round.blocked_share();
        let before = self.limit;
        let next = if round.overloads > round.ended() / 10.0 {
            self.phase = Phase::Steady;
            self.capacity = self.capacity.min(before);
            self.probed_capacity = self.probed_capacity.min(before / 2.0);
            before * 0.9
        } else if self.mostly_failed(&round) {
            self.after_failures(latency, blocked)
        } else if let Some(baseline) = round.latency_without_queue() {
            self.follow_cpu(now, baseline, latency, blocked)
        } else {
            self.track_spread(&round);
            self.pressure = match blocked {
                0.05.. => self.pressure + (0.2 + blocked).min(1.0),
                _ if self.confirmed => self.pressure / 2.0,
                // Fades slowly, so that only a steady share of over 3% leads to a probe.
                _ => 0.985 * self.pressure + blocked,
            };
            match self.phase {
                _ if !self.has_baseline() => self.restart(latency, blocked),
                // One request at a time cannot queue behind another.
                _ if before < 1.5 && self.is_surprising(latency) => self.restart(latency, blocked),
                Phase::Probe(probe) => self.end_probe(now, probe, latency, blocked),
                _ if self.confirmed => self.follow(now, latency, blocked),
                _ => self.explore(now, latency, blocked),
            }
        };
        self.previous = Load {
            limit: before,
            latency: latency.mean,
        };
        // One round, such as the one after a hang, must leave enough to gather samples with.
        self.limit = self.within_range(next.max((before / LARGEST_STEP).floor().min(FIRST_LIMIT)));
        // After a step the quick requests end first. The wider the spread, the longer that
        // misleads.
        let stepped = !(0.8..1.25).contains(&(self.limit / before));
        let settling = match self.phase {
            _ if !stepped => 0.0,
            Phase::Search => 1.0 + self.longest_work(latency),
            _ => 1.5 + 1.5 * self.spread.min(5.0),
        };
        let expected = latency.mean.max(self.baseline.mean);
        self.round = Round::after(now, settling, expected, self.limit, before);
    }

    /// A rare slow request is missing from most rounds, so the spread is slow to fall.
    fn track_spread(&mut self, round: &Round) {
        // A queue adds to the mean more than to the variance, and so hides some of the spread.
        let queueing = (round.latency().mean / self.baseline.mean.max(1.0)).max(1.0);
        // A change of speed inside a round looks like spread too, so each rise is bounded.
        let spread = (round.spread() * queueing.min(1.5))
            .min(2.0 * self.spread + 2.0)
            .min(8.0);
        let trust = if spread > self.spread {
            0.5
        } else {
            0.2 / queueing.powi(2)
        };
        self.spread += (spread - self.spread) * trust;
    }

    /// Some healthy services mostly answer 401 or 404, and those must get through start-up too.
    fn mostly_failed(&self, round: &Round) -> bool {
        let starting =
            matches!(self.phase, Phase::Search) && !self.confirmed || !self.has_baseline();
        let least = if starting {
            round.samples / 2.0
        } else {
            round.ended() / 3.0
        };
        round.successes < least.max(1.0)
    }

    /// Failures may lower the limit, but say nothing of what is normal.
    fn after_failures(&mut self, latency: Estimate, blocked: f64) -> f64 {
        if let Phase::Probe(_) = self.phase {
            self.phase = Phase::Steady;
            self.with_headroom(self.capacity)
        } else if blocked > 0.0 {
            self.limit.min(self.with_headroom(self.carried(latency)))
        } else {
            self.limit
        }
    }

    /// How much of the limit was being served, and not queued.
    pub(super) fn carried(&self, latency: Estimate) -> f64 {
        self.limit * (self.baseline.mean / latency.mean).min(1.0)
    }

    /// The factor by which chance alone could part `latency` from the baseline.
    pub(super) fn noise(&self, latency: Estimate) -> f64 {
        let share = 1.0 / latency.samples.max(1.0) + 1.0 / self.baseline.samples.max(1.0);
        1.1 + 2.0 * (self.spread * share).sqrt()
    }

    /// Small services need more for the randomness of arrivals, and varied work for its own.
    pub(super) fn with_headroom(&self, capacity: f64) -> f64 {
        (HEADROOM + 0.3 * self.spread.sqrt().min(3.0)) * capacity + 0.5 * capacity.sqrt()
    }

    pub(super) fn is_surprising(&self, latency: Estimate) -> bool {
        latency.ratio_to(self.baseline.mean) > self.noise(latency).powf(1.6)
    }

    /// Takes `latency` for the baseline, and searches upwards.
    fn restart(&mut self, latency: Estimate, blocked: f64) -> f64 {
        self.phase = Phase::Search;
        self.confirmed = false;
        // The quick requests of a first round end first, so it counts for little.
        self.baseline = Estimate {
            samples: latency.samples.min(12.0),
            ..latency
        };
        self.grow(blocked)
    }

    /// Aims at half again what was asked for.
    fn grow(&mut self, blocked: f64) -> f64 {
        self.pressure = 0.0;
        if blocked == 0.0 {
            self.limit
        } else {
            self.limit * (1.5 * (1.0 + blocked)).min(LARGEST_STEP)
        }
    }

    /// Without a confirmed baseline, only a large rise in latency shows that there is a queue.
    fn explore(&mut self, now: Time, latency: Estimate, blocked: f64) -> f64 {
        // Rounds are short here, and each follows a step, so varied work gets extra leeway.
        let leeway = self.noise(latency) + 0.75 * self.spread.min(1.0);
        self.phase = Phase::Search;
        if latency.mean <= self.baseline.mean * leeway {
            let memory = if latency.mean * leeway.powi(3) < self.baseline.mean {
                0.0
            } else if latency.mean * leeway < self.baseline.mean {
                1.0
            } else {
                100.0
            };
            self.baseline.absorb(latency, memory);
            self.grow(blocked)
        } else if self.pressure < 2.0 {
            // A load that nearly fits is cheaper to make room for than to probe.
            let growth = if blocked < 0.35 { 1.5 * blocked } else { 0.0 };
            self.limit * (1.0 + growth)
        } else {
            // Even the first round may have queued, so the first probe is a deep one.
            self.capacity = self.carried(latency);
            self.start_probe(now, DEEP_DIP, QUICK_PROBE)
        }
    }

    /// With a confirmed baseline, latency says how far the limit is from the capacity.
    fn follow(&mut self, now: Time, latency: Estimate, blocked: f64) -> f64 {
        let noise = self.noise(latency);
        if latency.mean * noise.powi(2) < self.baseline.mean {
            // A queue only adds time, so a clearly faster service needs no probe to be believed.
            return self.restart(latency, blocked);
        } else if blocked == 0.0 {
            return self.limit;
        }
        let carried = self.carried(latency);
        let slowdown = latency.mean / self.baseline.mean;
        let intended = self.with_headroom(carried) / carried;
        if slowdown <= noise.min(intended.sqrt()) {
            // One round without a queue can be chance. From the second on, the steps are large.
            let sure = matches!(self.phase, Phase::Search) && slowdown < 1.3;
            let least = if sure { self.grow(blocked) } else { 0.0 };
            self.phase = Phase::Search;
            self.capacity = carried;
            return self.with_headroom(carried).max(least);
        }
        self.phase = Phase::Steady;
        if blocked > 0.05 && carried * noise < 0.7 * self.probed_capacity {
            // Either the capacity has fallen or the service has slowed down.
            self.capacity = carried;
            return self.start_probe(now, DIP, QUICK_PROBE);
        }
        // Only whole slots were in use. Counting the fraction would let a small limit creep up.
        let carried = carried * self.limit.round() / self.limit;
        let changed = !(0.7..1.4).contains(&(carried / self.capacity));
        self.capacity += (carried - self.capacity) * if changed { 0.7 } else { 0.25 };
        if self.pressure < 2.0 || slowdown <= noise {
            self.with_headroom(self.capacity)
        } else if self.capacity > 1.8 * self.probed_capacity {
            // A service that has become faster, and has a queue, looks just the same.
            self.start_probe(now, DEEP_DIP, QUICK_PROBE)
        } else if now >= self.next_probe {
            self.start_probe(now, DIP, ROUTINE_PROBE)
        } else {
            self.with_headroom(self.capacity)
        }
    }

    /// When the queue is for the CPU, the time in it is known, and the baseline needs no probe.
    fn follow_cpu(
        &mut self,
        now: Time,
        baseline: Estimate,
        latency: Estimate,
        blocked: f64,
    ) -> f64 {
        self.phase = Phase::Steady;
        self.baseline = baseline;
        self.confirmed = true;
        if blocked == 0.0 {
            return self.limit;
        }
        self.capacity = self.carried(latency);
        self.probed_capacity = self.capacity;
        self.pressure = 0.0;
        self.next_probe = now + Nanos((ROUTINE_PROBE * PROBE_SPACING as f64 * latency.mean) as u64);
        // A slot is refilled only after the scheduler has read the sockets, which takes a turn.
        self.with_headroom(self.capacity) + 2.0
    }
}
