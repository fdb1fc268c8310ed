//! Keeps local rate limits through a restart.

mod disk;
pub(crate) mod handle;
pub(crate) mod log;
mod store;
