//! The limits file, and the running limits that follow it.
//!
//! Only the operator chooses what the `FxHashMap`s in this folder store, so their quick hash is safe.

#[cfg(feature = "admin")]
pub(crate) mod admin;
pub(crate) mod by_name;
pub(crate) mod entry;
pub(crate) mod file;
pub(crate) mod layer;
pub(crate) mod limiter;
pub(crate) mod limits;
pub(crate) mod matching;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod overrides;
pub(crate) mod reading;
pub(crate) mod registry;
pub(crate) mod reload;
mod replan;
pub(crate) mod rules;
#[cfg_attr(not(feature = "state"), path = "no_saved.rs")]
mod saved;
pub(crate) mod selector;
#[cfg_attr(not(feature = "redis"), path = "no_shared.rs")]
pub(crate) mod shared;
pub(crate) mod top_keys;
pub(crate) mod watch;
