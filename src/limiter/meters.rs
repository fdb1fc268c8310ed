//! The names, labels and handles of one limit's metrics.

use std::sync::Arc;

use metrics::{Counter, Histogram, Label, Unit};

use super::observe::{Gauge, Kind};
use crate::value::Reason;

/// In the order of `Reason`, with the kind of limit that gives it, if only one does.
const REASONS: [(&str, Option<Kind>); Reason::NoAddress as usize + 1] = [
    ("rate_limited", Some(Kind::Rate)),
    ("full", Some(Kind::Bulkhead)),
    ("queue_full", None),
    ("timed_out", Some(Kind::Bulkhead)),
    ("too_costly", None),
    ("too_many_keys", Some(Kind::Bulkhead)),
    ("store_down", None),
    ("no_address", None),
];

/// In the order of `Gauge`.
const GAUGES: [(&str, &str); Gauge::Keys as usize + 1] = [
    ("weir_limit", "A bulkhead's limit, or a rate limit's smallest burst"),
    ("weir_in_flight", "Weight in flight"),
    ("weir_queued", "Requests waiting"),
    ("weir_keys", "Keys held in memory"),
];

pub(super) struct Meters {
    pub(super) admitted: Counter,
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) store_failures: Counter,
    pub(super) wait: Histogram,
    /// Enforced, then shadowed. All start at 0, so that `rate()` sees the first refusal.
    refused: [[Counter; REASONS.len()]; 2],
    gauges: [metrics::Gauge; GAUGES.len()],
}

impl Meters {
    pub(super) fn new(kind: Kind, name: &Arc<str>, limit: u64) -> Self {
        let labels = || vec![Label::new("limit", name.clone()), Label::new("kind", kind.label())];
        let counter = |name: &'static str, help: &'static str, reason: Option<&'static str>| {
            let mut labels = labels();
            labels.extend(reason.map(|reason| Label::new("reason", reason)));
            metrics::describe_counter!(name, help);
            metrics::counter!(name, labels)
        };
        metrics::describe_histogram!(
            "weir_wait_seconds",
            Unit::Seconds,
            "Time spent waiting, by those who waited"
        );
        let meters = Self {
            admitted: counter("weir_admitted_total", "Requests admitted", None),
            store_failures: counter(
                "weir_store_failures_total",
                "Decisions made without Redis",
                None,
            ),
            wait: metrics::histogram!("weir_wait_seconds", labels()),
            refused: [
                ("weir_refused_total", "Requests refused"),
                ("weir_would_refuse_total", "Requests that passed only in shadow mode"),
            ]
            .map(|(name, help)| {
                REASONS.map(|(reason, only)| match only.is_none_or(|only| only == kind) {
                    true => counter(name, help, Some(reason)),
                    false => Counter::noop(),
                })
            }),
            gauges: GAUGES.map(|(name, help)| {
                metrics::describe_gauge!(name, help);
                metrics::gauge!(name, labels())
            }),
        };
        meters.gauge(Gauge::Limit).set(limit as f64);
        meters
    }

    pub(super) fn refused(&self, reason: Reason, shadow: bool) -> &Counter {
        &self.refused[usize::from(shadow)][reason as usize]
    }

    pub(super) fn gauge(&self, gauge: Gauge) -> &metrics::Gauge {
        &self.gauges[gauge as usize]
    }
}
