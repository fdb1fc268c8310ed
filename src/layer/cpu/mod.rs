//! Makes a bulkhead see the queue for the CPU.

pub(crate) mod saturation;
mod scheduler;
pub(crate) mod yielding;
