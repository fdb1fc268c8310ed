//! The names and labels of one limit's metrics.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, Unit};
use tokio::time::Instant;

use super::labels::{Enforcement, Gauge, Kind};
use crate::rejection::Reason;

static METADATA: Metadata<'_> = Metadata::new("tower_weir", Level::INFO, Some("tower_weir"));

/// In the order of `Reason`, each with the kinds of limit for which it starts at 0.
const REASONS: [(Reason, &[Kind]); Reason::AmbiguousCookie as usize + 1] = [
    (Reason::RateLimited, &[Kind::Rate]),
    (Reason::Full, &[Kind::Bulkhead]),
    (Reason::QueueFull, &[Kind::Rate, Kind::Bulkhead]),
    (Reason::TimedOut, &[Kind::Bulkhead]),
    (Reason::TooCostly, &[Kind::Rate, Kind::Bulkhead]),
    (Reason::TooManyKeys, &[Kind::Bulkhead]),
    (Reason::StoreDown, &[Kind::Rate, Kind::Bulkhead]),
    (Reason::NoAddress, &[Kind::Rate, Kind::Bulkhead]),
    (Reason::Draining, &[Kind::Rate, Kind::Bulkhead]),
    (Reason::LockedOut, &[Kind::Rate]),
    (Reason::Blocked, &[]),
    (Reason::TooLarge, &[Kind::Bulkhead]),
    (Reason::LengthRequired, &[Kind::Bulkhead]),
    (Reason::Stalled, &[]),
    (Reason::UnlistedProxy, &[Kind::Rate, Kind::Bulkhead]),
    (Reason::AmbiguousCookie, &[]),
];

/// In the order of `Gauge`.
const GAUGES: [(&str, &str); Gauge::Keys as usize + 1] = [
    ("weir_in_flight", "Cost in flight"),
    ("weir_queued", "Requests waiting"),
    ("weir_keys", "Keys held in memory"),
];

/// An exporter may forget a series that has been idle, and a handle to it is then dead for good. So
/// counters and histograms are looked up by key each time. A gauge cannot be, because it would lose
/// the value that has been added up.
pub(super) struct Metrics {
    admitted: Key,
    admitted_cost: Key,
    /// Only a rate limit has it.
    refunded_cost: Option<Key>,
    /// Only a bulkhead has it.
    held: Option<Arc<Key>>,
    reclaimed: Key,
    store_failures: Key,
    wait: Key,
    /// By `Enforcement`, then by `Reason`.
    refused: [[Key; REASONS.len()]; 2],
    gauges: [metrics::Gauge; GAUGES.len()],
    labels: Vec<Label>,
    /// It is registered once there is a limit to show.
    limit: OnceLock<metrics::Gauge>,
    /// What this limiter has added to `limit`.
    shown_limit: AtomicU64,
}

fn count(key: &Key, amount: u64) {
    metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(amount);
}

fn record(key: &Key, time: Duration) {
    metrics::with_recorder(|recorder| recorder.register_histogram(key, &METADATA)).record(time);
}

/// Records its own lifetime.
pub(super) struct HoldTimer(Arc<Key>, Instant);

impl Drop for HoldTimer {
    fn drop(&mut self) {
        record(&self.0, self.1.elapsed());
    }
}

#[cfg(feature = "redis")]
pub(crate) fn store_is_up(hosts: &str, is_up: bool) {
    const NAME: &str = "weir_store_up";
    metrics::describe_gauge!(NAME, "1 while Redis decides for every key, and otherwise 0");
    metrics::gauge!(target: "tower_weir", NAME, "host" => hosts.to_owned()).set(u8::from(is_up));
}

#[cfg(feature = "redis")]
pub(crate) fn store_called(host: &str, time: Duration) {
    const NAME: &str = "weir_store_call_seconds";
    metrics::describe_histogram!(
        NAME,
        Unit::Seconds,
        "Time that calls to a Redis server took"
    );
    record(
        &Key::from_parts(NAME, vec![Label::new("host", host.to_owned())]),
        time,
    );
}

/// Redis says only how many keys it has evicted, and not whose they were.
#[cfg(feature = "redis")]
pub(crate) fn evicted(host: &str, keys: u64) {
    const NAME: &str = "weir_store_evictions_total";
    metrics::describe_counter!(NAME, "Keys that a Redis server has evicted");
    count(
        &Key::from_parts(NAME, vec![Label::new("host", host.to_owned())]),
        keys,
    );
}

#[cfg(feature = "state")]
pub(crate) fn saved(has_succeeded: bool) {
    const NAME: &str = "weir_state_failures_total";
    metrics::describe_counter!(NAME, "Attempts to save the state file that have failed");
    count(&Key::from_name(NAME), u64::from(!has_succeeded));
}

impl Metrics {
    pub(super) fn new(kind: Kind, name: &Arc<str>, limit: Option<u64>) -> Self {
        let labels = || {
            vec![
                Label::new("limit", name.clone()),
                Label::new("kind", kind.label()),
            ]
        };
        // A counter starts at 0, so that Prometheus's `rate()` sees its first increase.
        let counter = |name: &'static str, help: &'static str| {
            metrics::describe_counter!(name, help);
            let key = Key::from_parts(name, labels());
            count(&key, 0);
            key
        };
        let by_reason = |(name, help): (&'static str, &'static str)| {
            metrics::describe_counter!(name, help);
            REASONS.map(|(reason, kinds)| {
                let mut labels = labels();
                labels.push(Label::new("reason", reason.as_str()));
                let key = Key::from_parts(name, labels);
                if kinds.contains(&kind) {
                    count(&key, 0);
                }
                key
            })
        };
        let gauge = |(name, help): (&'static str, &'static str)| {
            metrics::describe_gauge!(name, help);
            metrics::gauge!(name, labels())
        };
        let histogram = |name: &'static str, help: &'static str| {
            metrics::describe_histogram!(name, Unit::Seconds, help);
            _ = metrics::histogram!(name, labels());
            Key::from_parts(name, labels())
        };
        let metrics = Self {
            admitted: counter("weir_admitted_total", "Requests admitted"),
            admitted_cost: counter(
                "weir_admitted_cost_total",
                "Cost admitted, with further charges",
            ),
            refunded_cost: (kind == Kind::Rate).then(|| {
                counter(
                    "weir_refunded_cost_total",
                    "Cost that settlements took back",
                )
            }),
            held: (kind == Kind::Bulkhead)
                .then(|| histogram("weir_held_seconds", "Time for which slots were held").into()),
            reclaimed: counter(
                "weir_reclaimed_total",
                "Stalled requests that lost their slots",
            ),
            store_failures: counter("weir_store_failures_total", "Decisions made without Redis"),
            wait: histogram(
                "weir_wait_seconds",
                "Time spent waiting, by those who waited",
            ),
            refused: [
                ("weir_refused_total", "Requests refused"),
                (
                    "weir_would_refuse_total",
                    "Requests that passed only in shadow mode",
                ),
            ]
            .map(by_reason),
            gauges: GAUGES.map(gauge),
            labels: labels(),
            limit: OnceLock::new(),
            shown_limit: AtomicU64::new(0),
        };
        metrics.set_limit(limit);
        metrics
    }

    pub(super) fn admitted(&self, cost: u64) {
        count(&self.admitted, 1);
        count(&self.admitted_cost, cost);
    }

    pub(super) fn settled(&self, charged: u64, actual: u64) {
        match (charged.checked_sub(actual), &self.refunded_cost) {
            (Some(refund), Some(refunded_cost)) => count(refunded_cost, refund),
            _ => count(&self.admitted_cost, actual.saturating_sub(charged)),
        }
    }

    pub(super) fn time_slots(&self) -> Option<HoldTimer> {
        Some(HoldTimer(self.held.clone()?, Instant::now()))
    }

    pub(super) fn refused(&self, reason: Reason, enforcement: Enforcement) {
        count(&self.refused[enforcement as usize][reason as usize], 1);
    }

    pub(super) fn reclaimed(&self) {
        count(&self.reclaimed, 1);
    }

    pub(super) fn store_failed(&self) {
        count(&self.store_failures, 1);
    }

    pub(super) fn waited(&self, wait: Duration) {
        record(&self.wait, wait);
    }

    pub(super) fn add(&self, gauge: Gauge, amount: f64) {
        self.gauges[gauge as usize].increment(amount);
    }

    /// Two steps, because the difference between a small limit and an unlimited one would round.
    pub(super) fn set_limit(&self, limit: Option<u64>) {
        const NAME: &str = "weir_limit";
        if limit.is_none() && self.limit.get().is_none() {
            return;
        }
        let gauge = self.limit.get_or_init(|| {
            metrics::describe_gauge!(NAME, "A bulkhead's limit, or a rate limit's smallest burst");
            metrics::gauge!(NAME, self.labels.clone())
        });
        let limit = limit.unwrap_or(0);
        gauge.decrement(self.shown_limit.swap(limit, Relaxed) as f64);
        gauge.increment(limit as f64);
    }
}

impl Drop for Metrics {
    fn drop(&mut self) {
        self.set_limit(None);
    }
}
