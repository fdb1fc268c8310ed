//! The arithmetic and the queues of a bulkhead. Nothing here reads a clock or takes a lock.

pub(crate) mod adaptive;
pub(crate) mod claim;
pub(crate) mod fair_queue;
#[cfg(feature = "redis")]
mod gated;
pub(crate) mod pool;
pub(crate) mod retry_hint;
pub(crate) mod shares;
pub(crate) mod slots;
pub(crate) mod traffic;
