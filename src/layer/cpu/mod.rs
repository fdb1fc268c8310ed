//! Makes a bulkhead see the queue for the CPU.

mod saturation;
mod scheduler;
pub(crate) mod yielding;
