//! The adaptive controller against simulated services, over a grid of conditions.
//!
//! `cargo test` runs the part of the grid that is quick to simulate. A long run has all of it, with several seeds.

mod histories;
mod model;
mod outcomes;

use self::model::{Report, Service, Shape};
use crate::effort::{quick_or_long, sample};

const SHAPES: [Shape; 3] = [Shape::Narrow, Shape::Exponential, Shape::LogNormal];

#[derive(Clone, Copy, Debug)]
struct Cell {
    workers: usize,
    mean: f64,
    shape: Shape,
    load: f64,
    seed: u64,
}

impl Cell {
    fn service(&self) -> Service {
        let seed = self.seed
            ^ (self.workers as u64) << 8
            ^ self.mean.to_bits()
            ^ self.load.to_bits() >> 20;
        Service::new(
            self.workers,
            self.mean,
            self.shape,
            self.load,
            1..=2000,
            seed,
        )
    }

    /// The time allowed for following a change.
    fn grace(&self) -> f64 {
        f64::max(15.0, 200.0 * self.mean)
    }

    /// Long enough to hold several probes, and enough requests for a p99.
    fn span(&self) -> f64 {
        (self.mean * f64::max(400.0, 20_000.0 / self.workers as f64)).max(3.0)
    }
}

/// The cells that need at most `budget` arrivals.
fn grid(shapes: &[Shape], loads: &[f64], seeds: u64, budget: f64) -> Vec<Cell> {
    let mut cells = Vec::new();
    for workers in [4, 20, 100, 500] {
        for mean in [0.002, 0.05, 2.0] {
            for (&shape, &load) in shapes
                .iter()
                .flat_map(|shape| loads.iter().map(move |load| (shape, load)))
            {
                cells.extend((0..seeds).map(|seed| Cell {
                    workers,
                    mean,
                    shape,
                    load,
                    seed,
                }));
            }
        }
    }
    cells.retain(|cell| {
        (cell.grace() + cell.span()) * cell.load * cell.workers as f64 / cell.mean <= budget
    });
    cells
}

/// Prints the worst figures, and returns the runs that miss the targets for overload.
fn misses(title: &str, runs: Vec<(Cell, Report)>) -> Vec<String> {
    misses_of(0.95, title, runs)
}

fn misses_of(least_goodput: f64, title: &str, runs: Vec<(Cell, Report)>) -> Vec<String> {
    let goodput = runs.iter().map(|run| run.1.goodput).fold(1.0, f64::min);
    let p99 = runs.iter().map(|run| run.1.p99).fold(0.0, f64::max);
    println!(
        "{title}: {} runs, worst goodput {:.1}%, worst p99 {p99:.2}x",
        runs.len(),
        goodput * 100.0
    );
    assert!(!runs.is_empty());
    let missed = runs
        .iter()
        .filter(|(_, report)| report.goodput < least_goodput || report.p99 > 2.5);
    missed
        .map(|(cell, report)| format!("{title}: {cell:?} {report:.3?}"))
        .collect()
}

#[test]
fn overload_keeps_goodput_and_latency_through_a_cold_start_and_changes_of_capacity() {
    let (seeds, budget) = quick_or_long((1, 8e4), (3, f64::MAX));
    let (mut cold, mut dropped, mut back) = (Vec::new(), Vec::new(), Vec::new());
    for cell in grid(&SHAPES, &[2.0, 10.0], seeds, budget) {
        let mut service = cell.service();
        for (workers, runs) in [
            (cell.workers, &mut cold),
            (cell.workers.div_ceil(5), &mut dropped),
            (cell.workers, &mut back),
        ] {
            service.workers = workers;
            service.run(cell.grace());
            runs.push((cell, service.run(cell.span())));
        }
    }
    let missed = [
        misses("cold start", cold),
        misses("capacity at a fifth", dropped),
        misses("capacity back", back),
    ];
    assert!(
        missed.iter().all(Vec::is_empty),
        "{}",
        missed.concat().join("\n")
    );
}

#[test]
fn a_healthy_service_is_soon_left_alone() {
    let (seeds, budget) = quick_or_long((1, 3e4), (5, f64::MAX));
    let (mut worst, mut starts) = (1.0f64, std::collections::BTreeMap::<_, Vec<_>>::new());
    let cells = grid(&SHAPES, &[0.5, 0.8], seeds, budget);
    for cell in cells
        .into_iter()
        .filter(|cell| cell.load < 0.8 || cell.workers >= 20)
    {
        let mut service = cell.service();
        let step = cell.mean * 2.5;
        let steps = (0..1000)
            .find(|_| service.run(step).admitted >= 0.985)
            .unwrap_or(1000);
        let throttled = f64::from(steps) * 2.5;
        starts
            .entry((cell.workers, (cell.mean * 1e3) as u64))
            .or_default()
            .push(throttled);
        let report = service.run(cell.grace() + cell.span());
        assert!(
            report.admitted >= 0.985 && throttled <= 20.0,
            "{cell:?} {throttled} {report:?}"
        );
        worst = worst.min(report.admitted);
    }
    println!(
        "healthy: {} runs, worst admitted {:.2}%",
        starts.values().flatten().count(),
        worst * 100.0
    );
    for ((workers, millis), mut times) in starts {
        times.sort_by(f64::total_cmp);
        let (median, most) = (times[times.len() / 2], times[times.len() - 1]);
        println!(
            "  capacity {workers}, {millis} ms: throttled for {median} service times, at worst {most}"
        );
    }
}

#[test]
fn an_hour_of_overload_does_not_raise_the_limit() {
    let mut runs = Vec::new();
    let services = SHAPES.map(|shape| [(100, 2.0, shape), (4, 0.05, shape), (20, 0.2, shape)]);
    for (workers, mean, shape) in sample(1, services.concat()) {
        let cell = Cell {
            workers,
            mean,
            shape,
            load: 2.0,
            seed: 1,
        };
        let mut service = cell.service();
        service.run(cell.grace());
        let (first, last) = (service.run(1800.0), service.run(1800.0));
        assert!(
            last.mean_limit < first.mean_limit * 1.1,
            "{cell:?} drifted from {first:?} to {last:?}"
        );
        runs.push((cell, last));
    }
    assert_eq!(misses("after an hour", runs), [""; 0]);
}

/// The probe then measures a queue, and must not keep that as the baseline.
#[test]
fn capacity_that_drops_during_a_probe_is_followed() {
    let during_a_probe = |cell: Cell| {
        let mut service = cell.service();
        service.run(cell.grace());
        while service.controller.limit() >= cell.workers as u64 {
            service.run(cell.mean);
        }
        service.workers = cell.workers.div_ceil(5);
        service.run(cell.grace());
        (cell, service.run(cell.span()))
    };
    let runs = grid(&SHAPES, &[2.0], quick_or_long(1, 2), 1e5)
        .into_iter()
        .map(during_a_probe)
        .collect();
    assert_eq!(misses("a fifth, during a probe", runs), [""; 0]);
}

#[test]
fn a_service_that_gets_slower_or_faster_for_good_is_followed() {
    for (title, factor, load) in [
        ("three times slower", 3.0, 2.0),
        ("three times faster", 1.0 / 3.0, 10.0),
    ] {
        let changed = |cell: Cell| {
            let mut service = cell.service();
            service.run(cell.grace());
            let cell = Cell {
                mean: cell.mean * factor,
                ..cell
            };
            service.mean = cell.mean;
            service.run(cell.grace());
            (cell, service.run(cell.span()))
        };
        let runs = sample(3, grid(&SHAPES, &[load], 1, load * 1e5))
            .map(changed)
            .collect();
        assert_eq!(misses(title, runs), [""; 0]);
    }
}

/// A mean over so uneven a mix is too noisy for the usual 95%, so the docs promise less.
#[test]
fn mixed_fast_and_slow_requests_keep_most_of_their_goodput() {
    let run = |cell: Cell| {
        let mut service = cell.service();
        service.run(cell.grace());
        (cell, service.run(cell.span()))
    };
    let runs: Vec<_> = sample(6, grid(&[Shape::Mixed], &[2.0, 10.0], 2, 1e6))
        .map(run)
        .collect();
    assert_eq!(misses_of(0.92, "mixed", runs), [""; 0]);
}

#[test]
fn an_unused_limit_does_not_grow() {
    let mut service = Service::new(500, 0.01, Shape::Exponential, 0.001, 1..=2000, 1);
    let before = service.controller.limit();
    assert_eq!(service.run(600.0).highest_limit, before);
}

#[test]
fn the_limit_stays_in_range_while_latency_keeps_rising() {
    let mut service = Service::new(20, 0.01, Shape::Narrow, 5.0, 4..=64, 1);
    let mut lowest = u64::MAX;
    for _ in 0..60 {
        let report = service.run(service.mean * 20.0);
        assert!(report.highest_limit <= 64);
        lowest = lowest.min(report.lowest_limit);
        service.workers = service.workers.saturating_sub(1).max(1);
        service.mean *= 1.1;
    }
    assert_eq!(lowest, 4);
}

#[test]
fn a_limit_at_its_maximum_stays_there_if_the_service_could_take_more() {
    for shape in SHAPES {
        let mut service = Service::new(500, 0.1, shape, 0.5, 4..=64, 1);
        service.run(20.0);
        let report = service.run(120.0);
        assert!(report.lowest_limit >= 58, "{shape:?} {report:?}");
    }
}
