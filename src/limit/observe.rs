//! Counts what a limiter decides, and passes it on to `metrics` and `tracing`.
//!
//! Recorders and subscribers are foreign code, so nothing here may be called under a lock.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::labels::{Enforcement, Gauge, Kind};
#[cfg(feature = "metrics")]
use super::metrics::{HoldTimer, Metrics};
use super::snapshot::Snapshot;
use crate::error::assert_name;
use crate::rejection::{Reason, Rejection};
use crate::sync::assert_unlocked;

pub(crate) struct Observer {
    pub(crate) kind: Kind,
    name: OnceLock<Arc<str>>,
    refused: AtomicU64,
    would_refuse: AtomicU64,
    withdrawn: AtomicU64,
    reclaimed: AtomicU64,
    store_failures: AtomicU64,
    limit: AtomicU64,
    has_plans_in_code: AtomicBool,
    has_plans_in_file: AtomicBool,
    #[cfg(feature = "metrics")]
    metrics: OnceLock<Box<Metrics>>,
    #[cfg(feature = "tracing")]
    refusing: crate::warning::Warning,
}

#[cfg_attr(
    not(all(feature = "metrics", feature = "tracing")),
    allow(unused_variables)
)]
impl Observer {
    pub(super) fn new(kind: Kind, limit: u64) -> Self {
        Self {
            kind,
            name: OnceLock::new(),
            refused: AtomicU64::new(0),
            would_refuse: AtomicU64::new(0),
            withdrawn: AtomicU64::new(0),
            reclaimed: AtomicU64::new(0),
            store_failures: AtomicU64::new(0),
            limit: AtomicU64::new(limit),
            has_plans_in_code: AtomicBool::new(false),
            has_plans_in_file: AtomicBool::new(false),
            #[cfg(feature = "metrics")]
            metrics: OnceLock::new(),
            #[cfg(feature = "tracing")]
            refusing: crate::warning::Warning::new(),
        }
    }

    #[track_caller]
    pub(crate) fn set_name(&self, name: &str) {
        assert_name(name);
        let first = self.name.get_or_init(|| name.into());
        assert!(
            **first == *name,
            "the limiter named {first:?} cannot also be named {name:?}"
        );
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// Notes that requests bring their own limits, so that the default may be only a placeholder.
    #[inline]
    pub(crate) fn note_plans(&self) {
        if !self.has_plans_in_code.load(Relaxed) {
            self.has_plans_in_code.store(true, Relaxed);
            self.show_limit();
        }
    }

    #[cfg(feature = "config")]
    pub(crate) fn set_plans_in_file(&self, has_plans: bool) {
        self.has_plans_in_file.store(has_plans, Relaxed);
        self.show_limit();
    }

    /// The limit, if it holds for everyone.
    #[cfg_attr(not(any(feature = "metrics", feature = "admin")), expect(dead_code))]
    pub(crate) fn common_limit(&self) -> Option<u64> {
        let has_plans =
            self.has_plans_in_code.load(Relaxed) || self.has_plans_in_file.load(Relaxed);
        (!has_plans).then(|| self.limit())
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.name.get().map(|name| &**name)
    }

    /// They are registered on first use, so the recorder may be installed after the layer is built.
    #[cfg(feature = "metrics")]
    #[inline]
    fn metrics(&self) -> Option<&Metrics> {
        let name = self.name.get()?;
        let new = || Box::new(Metrics::new(self.kind, name, self.common_limit()));
        Some(self.metrics.get_or_init(new))
    }

    pub(crate) fn has_metrics(&self) -> bool {
        cfg!(feature = "metrics") && self.name.get().is_some()
    }

    /// The count for [`Snapshot`] is kept by each limiter, where it costs nothing.
    #[inline]
    pub(crate) fn admitted(&self, cost: u64) {
        assert_unlocked();
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics() {
            metrics.admitted(cost);
        }
    }

    pub(super) fn settled(&self, charged: u64, actual: u64) {
        assert_unlocked();
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics() {
            metrics.settled(charged, actual);
        }
    }

    #[cfg(feature = "metrics")]
    #[inline]
    pub(super) fn time_slots(&self) -> Option<HoldTimer> {
        self.metrics()?.time_slots()
    }

    /// Takes back a grant that the limiter has counted.
    pub(crate) fn withdrawn(&self) {
        self.withdrawn.fetch_add(1, Relaxed);
    }

    pub(crate) fn refusals(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    /// Counts a refusal, and puts the limit's name into it.
    #[inline]
    pub(crate) fn refused(&self, rejection: Rejection) -> Rejection {
        self.enforce(rejection, Enforcement::Refused)
    }

    #[inline]
    pub(crate) fn enforce(&self, rejection: Rejection, enforcement: Enforcement) -> Rejection {
        self.report(rejection.reason, enforcement);
        Rejection {
            name: self.name.get().cloned(),
            ..rejection
        }
    }

    pub(crate) fn would_refuse(&self, reason: Reason) {
        self.report(reason, Enforcement::Shadowed);
    }

    #[inline]
    fn report(&self, reason: Reason, enforcement: Enforcement) {
        assert_unlocked();
        let shadow = enforcement == Enforcement::Shadowed;
        let counter = if shadow {
            &self.would_refuse
        } else {
            &self.refused
        };
        let total = counter.fetch_add(1, Relaxed) + 1;
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics() {
            metrics.refused(reason, enforcement);
        }
        #[cfg(feature = "tracing")]
        if tracing::enabled!(target: "tower_weir", tracing::Level::WARN) {
            self.log(reason, shadow, total);
        }
    }

    #[cfg(feature = "tracing")]
    fn log(&self, reason: Reason, shadow: bool, total: u64) {
        let limit = self.name();
        let kind = self.kind.label();
        let reason = reason.message();
        tracing::debug!(target: "tower_weir", limit, kind, reason, shadow, "request refused");
        if self.refusing.is_due() {
            tracing::warn!(
                target: "tower_weir",
                limit, kind, reason, shadow, total, "refusing requests"
            );
        }
    }

    pub(super) fn reclaimed(&self) {
        assert_unlocked();
        self.reclaimed.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics() {
            metrics.reclaimed();
        }
        #[cfg(feature = "tracing")]
        tracing::debug!(target: "tower_weir", limit = self.name(), "stalled request cut");
    }

    pub(crate) fn warn(&self, message: impl Display) {
        assert_unlocked();
        #[cfg(feature = "tracing")]
        tracing::warn!(target: "tower_weir", limit = self.name(), "{message}");
    }

    pub(crate) fn waited(&self, wait: Duration) {
        assert_unlocked();
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics() {
            metrics.waited(wait);
        }
    }

    #[allow(dead_code, reason = "only a shared store needs it")]
    pub(crate) fn store_failed(&self) {
        assert_unlocked();
        self.store_failures.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics() {
            metrics.store_failed();
        }
    }

    /// Gauges are only ever added to, so racing callers and limiters that share a name add up.
    #[inline]
    pub(crate) fn add(&self, gauge: Gauge, amount: f64) {
        assert_unlocked();
        #[cfg(feature = "metrics")]
        if amount != 0.0
            && let Some(metrics) = self.metrics()
        {
            metrics.add(gauge, amount);
        }
    }

    /// The user has set a limit.
    pub(crate) fn configured(&self, limit: u64, setting: impl Display) {
        self.set_limit(limit);
        #[cfg(feature = "tracing")]
        tracing::info!(
            target: "tower_weir",
            limit = self.name(), kind = self.kind.label(), to = %setting, "limit changed"
        );
    }

    pub(crate) fn adapted(&self, to: u64) {
        self.set_limit(to);
        #[cfg(feature = "tracing")]
        tracing::trace!(target: "tower_weir", limit = self.name(), to, "limit adapted");
    }

    fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
        self.show_limit();
    }

    /// This can happen before the recorder is installed, so it registers nothing.
    fn show_limit(&self) {
        assert_unlocked();
        #[cfg(feature = "metrics")]
        if let Some(metrics) = self.metrics.get() {
            metrics.set_limit(self.common_limit());
        }
    }

    /// The limiter fills in the fields that are 0 here.
    pub(crate) fn snapshot(&self, granted: u64) -> Snapshot {
        Snapshot {
            admitted: granted.saturating_sub(self.withdrawn.load(Relaxed)),
            refused: self.refused.load(Relaxed),
            would_refuse: self.would_refuse.load(Relaxed),
            reclaimed: self.reclaimed.load(Relaxed),
            store_failures: self.store_failures.load(Relaxed),
            limit: 0,
            in_flight: 0,
            queued: 0,
            keys: 0,
        }
    }
}
