//! Counts what a limiter decides, and passes it on to `metrics` and `tracing`.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

#[cfg(feature = "metrics")]
use super::meters::Meters;
use crate::value::{ConfigError, Reason, Rejection};

/// A limiter's state and counts at one moment, over all its keys.
///
/// The counts run from when the limiter was made. A Redis limiter reports this process's part.
///
/// ```
/// let db = tower_weir::Bulkhead::new(1);
/// let _permit = db.try_acquire(1)?;
/// assert!(db.try_acquire(1).is_err());
///
/// let now = db.snapshot();
/// assert_eq!((now.admitted(), now.refused(), now.in_flight()), (1, 1, 1));
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub(super) admitted: u64,
    pub(super) refused: u64,
    pub(super) would_refuse: u64,
    pub(super) store_failures: u64,
    pub(super) limit: u64,
    pub(super) in_flight: u64,
    pub(super) queued: usize,
    pub(super) keys: usize,
}

impl Snapshot {
    /// Grants, including any given back unused. Requests of cost 0 are not counted.
    pub fn admitted(&self) -> u64 {
        self.admitted
    }

    /// Refusals.
    pub fn refused(&self) -> u64 {
        self.refused
    }

    /// Requests that passed only because their layer was in shadow mode.
    pub fn would_refuse(&self) -> u64 {
        self.would_refuse
    }

    /// Decisions that Redis should have made, and did not.
    pub fn store_failures(&self) -> u64 {
        self.store_failures
    }

    /// A bulkhead's limit, or a rate limit's smallest burst.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The weight that a bulkhead has in flight.
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// Waiters.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// Keys held in memory.
    pub fn keys(&self) -> usize {
        self.keys
    }
}

/// Names go into headers, labels and Redis keys, where printable ASCII is all that is safe.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    if (1..=64).contains(&name.len()) && name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Ok(());
    }
    let name: String = name.chars().take(80).collect();
    Err(ConfigError(format!(
        r#"the name {name:?} is not 1 to 64 printable ASCII characters, such as "api""#
    )))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Rate,
    Bulkhead,
}

#[cfg(any(feature = "metrics", feature = "redis", feature = "tracing"))]
impl Kind {
    /// Redis keys hold this too, so it can never change.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Bulkhead => "bulkhead",
        }
    }
}

/// A number that a limiter publishes as it changes.
#[derive(Clone, Copy)]
pub(super) enum Gauge {
    Limit,
    InFlight,
    Queued,
    Keys,
}

#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct Observer {
    kind: Kind,
    name: OnceLock<Arc<str>>,
    refused: AtomicU64,
    would_refuse: AtomicU64,
    store_failures: AtomicU64,
    /// The limit, kept until there are meters to show it on.
    limit: AtomicU64,
    #[cfg(feature = "metrics")]
    meters: OnceLock<Meters>,
    #[cfg(feature = "tracing")]
    last_warning: parking_lot::Mutex<Option<tokio::time::Instant>>,
}

#[cfg_attr(not(all(feature = "metrics", feature = "tracing")), allow(unused_variables))]
impl Observer {
    pub(super) fn new(kind: Kind, limit: u64) -> Self {
        Self {
            kind,
            name: OnceLock::new(),
            refused: AtomicU64::new(0),
            would_refuse: AtomicU64::new(0),
            store_failures: AtomicU64::new(0),
            limit: AtomicU64::new(limit),
            #[cfg(feature = "metrics")]
            meters: OnceLock::new(),
            #[cfg(feature = "tracing")]
            last_warning: parking_lot::Mutex::new(None),
        }
    }

    #[track_caller]
    pub(super) fn set_name(&self, name: &str) {
        if let Err(error) = check_name(name) {
            panic!("{error}");
        }
        let first = self.name.get_or_init(|| name.into());
        assert!(**first == *name, "the limiter named {first:?} cannot also be named {name:?}");
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.name.get().map(|name| &**name)
    }

    /// Registered on first use, so that a recorder installed after the layer was built is seen.
    #[cfg(feature = "metrics")]
    #[inline]
    fn meters(&self) -> Option<&Meters> {
        let name = self.name.get()?;
        Some(self.meters.get_or_init(|| Meters::new(self.kind, name, self.limit.load(Relaxed))))
    }

    #[inline]
    pub(super) fn is_metered(&self) -> bool {
        cfg!(feature = "metrics") && self.name.get().is_some()
    }

    /// The limiters keep the count itself, where they can do it for free.
    #[inline]
    pub(crate) fn admitted(&self) {
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters() {
            meters.admitted.increment(1);
        }
    }

    #[inline]
    pub(super) fn refusals(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    /// Counts a refusal, and signs it.
    #[inline(always)]
    pub(crate) fn refused(&self, mut rejection: Rejection) -> Rejection {
        self.report(rejection.reason, false);
        rejection.name = self.name.get().cloned();
        rejection
    }

    #[inline]
    pub(super) fn decided<T>(&self, result: Result<T, Rejection>) -> Result<T, Rejection> {
        result.inspect(|_| self.admitted()).map_err(|rejection| self.refused(rejection))
    }

    pub(crate) fn shadowed<T>(&self, result: Result<T, Rejection>) -> Option<T> {
        result
            .inspect(|_| self.admitted())
            .inspect_err(|rejection| self.report(rejection.reason, true))
            .ok()
    }

    #[inline]
    fn report(&self, reason: Reason, shadow: bool) {
        let total =
            if shadow { &self.would_refuse } else { &self.refused }.fetch_add(1, Relaxed) + 1;
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters() {
            meters.refused(reason, shadow).increment(1);
        }
        #[cfg(feature = "tracing")]
        if tracing::enabled!(target: "tower_weir", tracing::Level::WARN) {
            self.log(reason, shadow, total);
        }
    }

    #[cfg(feature = "tracing")]
    fn log(&self, reason: Reason, shadow: bool, total: u64) {
        const QUIET: Duration = Duration::from_secs(10);
        let (limit, kind, reason) = (self.name(), self.kind.label(), reason.message());
        tracing::debug!(target: "tower_weir", limit, kind, reason, shadow, "request refused");
        let now = tokio::time::Instant::now();
        let due = self.last_warning.try_lock().is_some_and(|mut last| {
            let due = last.is_none_or(|last| now - last >= QUIET);
            *last = if due { Some(now) } else { *last };
            due
        });
        if due {
            tracing::warn!(
                target: "tower_weir",
                limit, kind, reason, shadow, total, "refusing requests"
            );
        }
    }

    pub(super) fn waited(&self, wait: Duration) {
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters() {
            meters.wait.record(wait);
        }
    }

    #[cfg(feature = "redis")]
    pub(super) fn store_failed(&self) {
        self.store_failures.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters() {
            meters.store_failures.increment(1);
        }
    }

    /// For a change that a request caused. Callers serialise their updates of one gauge.
    #[inline]
    pub(super) fn gauge(&self, gauge: Gauge, value: u64) {
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters() {
            meters.gauge(gauge).set(value as f64);
        }
    }

    /// Like [`gauge`](Self::gauge), for callers that race each other.
    #[inline]
    pub(super) fn nudge(&self, gauge: Gauge, by: f64) {
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters() {
            meters.gauge(gauge).increment(by);
        }
    }

    /// The user has set a limit. This may precede the recorder, so it registers nothing.
    pub(super) fn configured(&self, limit: u64, setting: impl Display) {
        self.limit.store(limit, Relaxed);
        #[cfg(feature = "metrics")]
        if let Some(meters) = self.meters.get() {
            meters.gauge(Gauge::Limit).set(limit as f64);
        }
        #[cfg(feature = "tracing")]
        tracing::info!(
            target: "tower_weir",
            limit = self.name(), kind = self.kind.label(), to = %setting, "limit changed"
        );
    }

    pub(super) fn adapted(&self, to: u64) {
        self.gauge(Gauge::Limit, to);
        #[cfg(feature = "tracing")]
        tracing::trace!(target: "tower_weir", limit = self.name(), to, "limit adapted");
    }

    /// The counts that are kept here. A limiter fills in the rest.
    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot {
            refused: self.refused.load(Relaxed),
            would_refuse: self.would_refuse.load(Relaxed),
            store_failures: self.store_failures.load(Relaxed),
            admitted: 0,
            limit: 0,
            in_flight: 0,
            queued: 0,
            keys: 0,
        }
    }
}
