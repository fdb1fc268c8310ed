//! Keeps local rate limits through a restart.

mod disk;
pub(crate) mod handle;
mod log;
mod store;
