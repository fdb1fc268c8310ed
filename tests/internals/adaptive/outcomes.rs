//! What failures and signs of overload do to the limit.

use std::collections::VecDeque;

use super::model::{Service, Shape};
use crate::limit::class::Outcome::{self, Failure, Overload, Success};

/// A service that has been overloaded for long enough to have found its limit.
fn settled(workers: usize, load: f64) -> Service {
    let mut service = Service::new(workers, 0.1, Shape::Narrow, load, 1..=2000, 1);
    service.run(20.0);
    while service.controller.limit() < workers as u64 {
        service.run(0.1);
    }
    service
}

pub fn mix(successes: usize, failures: usize, overloads: usize) -> VecDeque<Outcome> {
    [
        vec![Success; successes],
        vec![Failure; failures],
        vec![Overload; overloads],
    ]
    .concat()
    .into()
}

#[test]
fn fast_failures_neither_raise_the_limit_nor_become_normal() {
    for outcome in [Failure, Overload] {
        let mut service = settled(20, 200.0);
        let before = service.controller.limit();
        (service.mean, service.outcomes) = (0.001, [outcome].into());
        assert!(service.run(10.0).highest_limit <= before, "{outcome:?}");

        (service.mean, service.outcomes) = (0.1, [Success].into());
        service.run(10.0);
        let report = service.run(20.0);
        assert!(
            report.goodput > 0.95 && report.p99 < 2.5,
            "{outcome:?} {report:?}"
        );
    }
}

#[test]
fn slow_failures_are_a_sign_of_queueing() {
    let mut service = settled(100, 2.0);
    (service.workers, service.outcomes) = (20, [Failure].into());
    service.run(10.0);
    let report = service.run(20.0);
    assert!(report.goodput > 0.95 && report.p99 < 2.5, "{report:?}");
}

#[test]
fn slow_failures_leave_a_limit_alone_that_is_not_reached() {
    let mut service = settled(100, 2.0);
    service.arrivals_per_second = 50.0;
    service.run(10.0);
    let before = service.controller.limit();
    (service.mean, service.outcomes) = (0.5, [Failure].into());
    assert_eq!(service.run(30.0).lowest_limit, before);
}

#[test]
fn the_limit_cannot_rise_while_two_thirds_fail() {
    for (outcomes, rises) in [(mix(1, 3, 0), false), (mix(2, 3, 0), true)] {
        let mut service = settled(20, 10.0);
        let before = service.controller.limit();
        (service.workers, service.outcomes) = (100, outcomes);
        service.run(20.0);
        let after = service.run(5.0).highest_limit;
        assert_eq!(after > 2 * before, rises, "from {before} to {after}");
    }
}

#[test]
fn a_probe_that_meets_failures_is_given_up() {
    let mut service = settled(20, 2.0);
    while service.controller.limit() >= 20 {
        service.run(0.01);
    }
    service.outcomes = mix(1, 3, 0);
    service.run(5.0);
    assert!(service.run(10.0).lowest_limit >= 20);
}

#[test]
fn only_more_than_a_tenth_of_overloads_lowers_the_limit() {
    for (outcomes, falls) in [
        (mix(19, 0, 1), false),
        (mix(10, 9, 1), false),
        (mix(3, 2, 1), true),
    ] {
        let mut service = settled(20, 2.0);
        service.outcomes = outcomes;
        service.run(60.0);
        let report = service.run(30.0);
        let as_expected = if falls {
            report.highest_limit < 5
        } else {
            report.goodput > 0.95
        };
        assert!(as_expected, "{:?} {report:?}", service.outcomes);
    }
}

/// With no success at all so far, there is no baseline to call a failure slow by.
#[test]
fn a_service_that_starts_out_failing_is_learned_once_it_recovers() {
    for outcome in [Failure, Overload] {
        let mut service = Service::new(100, 0.1, Shape::Narrow, 2.0, 1..=2000, 1);
        service.outcomes = [outcome].into();
        assert!(service.run(20.0).highest_limit <= 8, "{outcome:?}");
        service.outcomes = mix(1, 3, 0);
        service.run(120.0);
        service.outcomes = [Success].into();
        service.run(30.0);
        let report = service.run(30.0);
        assert!(
            report.goodput > 0.95 && report.p99 < 2.5,
            "{outcome:?} {report:?}"
        );
    }
}

#[test]
fn windows_without_a_single_latency_leave_the_state_finite() {
    let mut service = Service::new(500, 0.001, Shape::Narrow, 0.004, 2..=1000, 1);
    service.outcomes = mix(0, 19, 1);
    service.run(0.4);
    assert!(service.controller.is_finite());
    (service.mean, service.outcomes) = (0.02, [Success].into());
    service.run(1.0);
    assert!(service.run(5.0).admitted > 0.99);
}

#[test]
fn a_hang_of_a_minute_is_over_a_second_after_it_ends() {
    let mut service = Service::new(500, 0.04, Shape::Narrow, 0.08, 4..=1000, 1);
    service.run(10.0);
    service.stall(60.0);
    service.outcomes = [Failure].into();
    service.run(0.04);
    service.outcomes = [Success].into();
    service.run(1.0);
    assert!(service.run(5.0).admitted > 0.99);
}
