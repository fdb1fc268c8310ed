//! The Lua scripts, each beside what it is sent and what it answers.

pub(crate) mod lease;
pub(crate) mod rate;
pub(crate) mod rate_units;
pub(crate) mod script;
