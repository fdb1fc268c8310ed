//! A bulkhead whose slots are in a store.

pub(crate) mod decide;
pub(crate) mod lease;
pub(crate) mod limiter;
pub(crate) mod ops;
pub(crate) mod shared;
