//! How much work may run at once.

#[cfg(feature = "redis")]
pub(crate) mod candidate;
pub(crate) mod core;
pub(crate) mod decide;
pub(crate) mod limiter;
pub(crate) mod loans;
pub(crate) mod permit;
pub(crate) mod scope;
pub(crate) mod state;
pub(crate) mod waiter;
