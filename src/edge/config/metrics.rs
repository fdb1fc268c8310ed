//! Counts the requests that the policy layer refuses before they meet any limit.

use std::sync::Once;

use crate::value::Reason;

pub(super) struct EarlyRefusals {
    registered: Once,
}

fn count(reason: &'static str, amount: u64) {
    let labels = [("limit", "requests"), ("kind", "policy"), ("reason", reason)];
    metrics::counter!(target: "tower_weir", "weir_refused_total", &labels).increment(amount);
}

impl EarlyRefusals {
    pub(super) fn new() -> Self {
        Self { registered: Once::new() }
    }

    /// As a limit's counters do, these start at 0 with the first request.
    #[inline]
    pub(super) fn on_request(&self) {
        self.registered.call_once_force(|_| {
            metrics::describe_counter!("weir_refused_total", "Requests refused");
            count("blocked", 0);
            count("no_address", 0);
        });
    }

    pub(super) fn on_refusal(&self, reason: Reason) {
        count(if reason == Reason::Blocked { "blocked" } else { "no_address" }, 1);
    }
}
