//! Whatever has happened to a service, the limit lets it work again once it is healthy.

use fastrand::Rng;

use super::SHAPES;
use super::model::Service;
use super::outcomes::mix;
use crate::effort::quick_or_long;
use crate::limit::class::Outcome;

/// A random incident, of 5 to 1,500 service times. Returns its name.
fn incident(service: &mut Service, rng: &mut Rng) -> &'static str {
    let (workers, mean) = (service.workers, service.mean);
    let span = mean * 5.0 * 300f64.powf(rng.f64());
    let name = match rng.u8(..7) {
        0 => {
            service.stall(span);
            service.outcomes = mix(rng.usize(..2), 1, rng.usize(..2));
            service.run(mean);
            "stall"
        }
        1 => {
            (service.mean, service.outcomes) = (mean / 50.0, mix(0, rng.usize(..20), 1));
            service.run(span);
            "outage"
        }
        2 => {
            service.outcomes = mix(rng.usize(1..10), rng.usize(..10), rng.usize(..5));
            service.run(span);
            "mixed failures"
        }
        3 => {
            service.mean = mean * 10f64.powf(rng.f64());
            service.run(span);
            "slower"
        }
        4 => {
            service.mean = mean / 10f64.powf(rng.f64());
            service.run(span);
            "faster"
        }
        5 => {
            service.workers = workers.div_ceil(rng.usize(2..20));
            service.run(span);
            "fewer workers"
        }
        _ => {
            let usual = service.arrivals_per_second;
            service.arrivals_per_second *= rng.f64() * 10.0;
            service.run(span);
            service.arrivals_per_second = usual;
            "other load"
        }
    };
    (service.workers, service.mean, service.outcomes) = (workers, mean, [Outcome::Success].into());
    name
}

/// The share of a healthy load that is admitted once 10 s or `service_times` have passed.
fn admitted_after_history(seed: u64, service_times: f64) -> (f64, String) {
    let mut rng = Rng::with_seed(seed);
    let (workers, mean) = (
        [4, 20, 100][rng.usize(..3)],
        [0.01, 0.05, 0.2, 2.0][rng.usize(..4)],
    );
    let shape = SHAPES[rng.usize(..3)];
    let mut service = Service::new(workers, mean, shape, 0.5, 1..=2000, seed);
    let mut story = format!("seed {seed}: {workers} workers, {mean} s, {shape:?}");
    for _ in 0..rng.usize(1..6) {
        service.run(mean * rng.f64() * 100.0 * f64::from(rng.u8(..2)));
        story = format!("{story}, {}", incident(&mut service, &mut rng));
        assert!(service.controller.is_finite(), "{story}");
    }
    service.run(f64::max(10.0, service_times * mean));
    (
        service
            .run(mean * f64::max(50.0, 2000.0 / workers as f64))
            .admitted,
        story,
    )
}

/// A service that is slow, small and uneven gives so few samples that chance can hold it back. So
/// one history in a hundred may need longer than 50 service times.
#[test]
fn the_limit_comes_back_from_any_history() {
    let seeds = quick_or_long(30, 3000);
    for (service_times, allowed) in [(50.0, seeds / 100), (200.0, 0)] {
        let runs = (0..seeds).map(|seed| admitted_after_history(seed, service_times));
        let slow: Vec<_> = runs
            .filter(|run| run.0 < 0.95)
            .map(|run| format!("{run:.3?}"))
            .collect();
        println!(
            "{} of {seeds} need over 10 s and {service_times} service times",
            slow.len()
        );
        assert!(slow.len() as u64 <= allowed, "{}", slow.join("\n"));
    }
}
