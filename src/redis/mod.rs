//! Limits that a fleet shares.

pub(crate) mod backend;
pub(crate) mod bulkhead;
pub(crate) mod clock;
pub(crate) mod fleet;
pub(crate) mod link;
#[cfg(feature = "test-util")]
pub(crate) mod memory;
pub(crate) mod rate;
pub(crate) mod replica;
pub(crate) mod scripts;
pub(crate) mod store;
pub(crate) mod transport;
pub(crate) mod unfinished;
pub(crate) mod waiter;
