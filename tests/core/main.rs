//! The limiters and layers through the public API, in virtual time where time matters.

mod address;
mod body_costs;
mod bulkhead;
mod bulkhead_model;
#[cfg(feature = "calendar")]
mod calendar;
mod chains;
mod clients;
mod drains;
mod go_traces;
mod headers;
mod joined;
mod joined_waits;
mod keys;
mod layers;
mod lock_outs;
mod overload;
mod pairs;
mod plans;
mod provider_counts;
mod provider_shares;
mod pushback;
mod queues;
mod quota;
mod rate;
mod rate_line;
mod rate_model;
mod rate_runs;
mod readiness;
mod refunds;
mod refusals;
mod requests;
mod resizing;
mod retry_hints;
mod runtimes;
mod settlements;
mod shadow;
mod stalls;
mod standing_queues;
mod stress;
#[path = "../support/mod.rs"]
mod support;
mod tenants;
mod typed;
mod usage;
mod windows;
