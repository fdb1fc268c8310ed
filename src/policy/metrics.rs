//! Counts the requests that the policy layer refuses before they meet any limit.

use crate::rejection::Reason;

pub(super) fn count(reason: Reason, amount: u64) {
    let labels = [
        ("limit", "requests"),
        ("kind", "policy"),
        ("reason", reason.as_str()),
    ];
    metrics::counter!(target: "tower_weir", "weir_refused_total", &labels).increment(amount);
}

pub(super) fn register() {
    metrics::describe_counter!("weir_refused_total", "Requests refused");
    count(Reason::Blocked, 0);
    count(Reason::NoAddress, 0);
    count(Reason::UnlistedProxy, 0);
}
