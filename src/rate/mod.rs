//! How often work may start.

pub(crate) mod atomic;
mod changes;
pub(crate) mod decide;
pub(crate) mod limiter;
pub(crate) mod reservation;
#[cfg(feature = "state")]
mod saving;
pub(crate) mod scope;
pub(crate) mod shard;
pub(crate) mod shards;
pub(crate) mod state;
pub(crate) mod waiter;
