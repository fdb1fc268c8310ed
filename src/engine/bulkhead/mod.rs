//! The arithmetic and the queues of a bulkhead.

pub(crate) mod adaptive;
mod fair_queue;
pub(crate) mod retry_hint;
pub(crate) mod samples;
pub(crate) mod saturation;
pub(crate) mod slots;

use super::Time;
