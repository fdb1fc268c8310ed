//! The limiters and layers through the public API, in virtual time where time matters.

mod address;
mod bulkhead;
mod bulkhead_model;
mod chains;
mod go_traces;
mod headers;
mod keys;
mod layers;
mod overload;
mod pairs;
mod plans;
mod pushback;
mod quota;
mod rate;
mod rate_line;
mod rate_model;
mod rate_runs;
mod readiness;
mod refusals;
mod retry_hints;
mod shadow;
#[path = "../support/mod.rs"]
mod support;
