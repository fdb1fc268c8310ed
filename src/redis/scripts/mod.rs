//! The Lua scripts, each beside what it is sent and what it answers.

mod instruction;
pub(crate) mod lease;
#[cfg(feature = "test-util")]
pub(crate) mod memory;
pub(crate) mod rate;
pub(crate) mod rate_units;
pub(crate) mod script;
