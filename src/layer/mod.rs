//! The layers, and the one admission path that serves all of them.

mod admission;
mod attempt;
mod bid;
mod bill;
pub(crate) mod builder;
mod cpu;
mod decide;
mod exchange;
mod follow_up;
pub(crate) mod future;
pub(crate) mod handle;
#[cfg(feature = "tracing")]
mod handle_names;
mod held;
pub(crate) mod hooks;
pub(crate) mod limiter;
pub mod marker;
mod open_attempt;
mod pair;
pub(crate) mod policy;
pub(crate) mod protocol;
pub(crate) mod readiness;
pub(crate) mod rule;
pub(crate) mod service;
mod stand_by;
pub(crate) mod typed_service;
mod upload;
mod waiting;
pub(crate) mod wrap_bodies;
