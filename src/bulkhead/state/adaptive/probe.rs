//! Measures the baseline, by dipping the limit to where nothing queues.

use super::controller::{Controller, PROBE_SPACING, Phase, Probe, QUICK_PROBE};
use super::samples::Estimate;
use crate::time::Time;

impl Controller {
    pub(super) fn start_probe(&mut self, now: Time, dip: f64, longest: f64) -> f64 {
        self.phase = Phase::Probe(Probe {
            since: now,
            from: self.limit,
            longest,
        });
        // Rounding up could leave a queue in front of a service with very few workers.
        (self.capacity * dip + 0.2).floor()
    }

    pub(super) fn end_probe(
        &mut self,
        now: Time,
        probe: Probe,
        latency: Estimate,
        blocked: f64,
    ) -> f64 {
        let before = self.baseline.mean;
        let noise = self.noise(latency);
        let surprising = self.is_surprising(latency);
        let doubtful = !self.confirmed || latency.ratio_to(before) > noise;
        let memory = match (surprising, doubtful) {
            (true, _) => 0.0,
            (false, true) => 0.5,
            (false, false) => 3.0,
        };
        self.baseline.absorb(latency, memory);
        self.capacity = (self.capacity * self.baseline.mean / before).min(probe.from);
        if surprising {
            let loaded = self.previous;
            let slower = latency.mean > before;
            let speedup = loaded.latency / latency.mean;
            if slower
                && loaded.latency > before * noise
                && (1.0 / noise..noise.min(1.4)).contains(&speedup)
            {
                // Less load made it no faster, so the service itself has slowed down.
                self.phase = Phase::Search;
                self.confirmed = false;
                self.pressure = 0.0;
                return probe.from;
            }
            let as_busy = speedup * self.limit / loaded.limit > 0.7;
            if (slower || as_busy) && blocked > 0.05 && self.limit > *self.range.start() as f64 {
                // The new baseline may hold a queue. It does not, if half the load shows the same.
                self.phase = Phase::Probe(Probe {
                    longest: QUICK_PROBE,
                    ..probe
                });
                return (self.limit / 2.0).floor();
            }
        }
        // A doubtful baseline gets a second opinion soon.
        let spacing = if doubtful {
            PROBE_SPACING / 5
        } else {
            PROBE_SPACING
        };
        self.next_probe = now + (now - probe.since) * spacing;
        self.capacity = self.capacity.max(self.carried(latency));
        self.phase = if surprising {
            Phase::Search
        } else {
            Phase::Steady
        };
        self.confirmed = true;
        self.pressure = 0.0;
        self.probed_capacity = self.capacity;
        self.with_headroom(self.capacity)
    }
}
