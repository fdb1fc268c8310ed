//! Makes a bulkhead see the queue for the CPU.

pub(crate) mod saturation;
pub(crate) mod yielding;
