//! The limits file: reading it, checking it, and applying it to running layers.
//!
//! `schema`, `values` and `matches` say what a file may hold, and `check` what must hold between its
//! fields. `registry` keeps an `entry` for each section, `reader` turns a request into its demand, and
//! `policy` finds the limits that cover a request.

mod check;
pub(super) mod entry;
mod fault;
mod file;
mod forms;
#[cfg(test)]
mod json_schema;
mod limits;
mod matches;
#[cfg(feature = "metrics")]
mod metrics;
pub(super) mod policy;
pub(super) mod reader;
pub(super) mod registry;
pub(super) mod schema;
mod service;
#[cfg_attr(not(feature = "redis"), path = "no_shared.rs")]
mod shared;
pub(super) mod top_keys;
mod values;
mod warnings;
mod watch;

use fault::Fault;
pub use file::LimitsConfig;
pub use limits::Limits;
pub use service::{PolicyLayer, PolicyService};
