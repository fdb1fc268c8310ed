//! Limits that a fleet shares.

pub(crate) mod bulkhead;
pub(crate) mod link;
pub(crate) mod queue;
pub(crate) mod rate;
pub(crate) mod scripts;
pub(crate) mod store;
pub(crate) mod transport;
