//! Gets operations to Redis in batches, on a thread of its own.

pub(crate) mod batch;
pub(crate) mod call;
pub(crate) mod channel;
pub(crate) mod cluster;
pub(crate) mod connector;
pub(crate) mod node;
pub(crate) mod sender;
pub(crate) mod sentinel;
pub(crate) mod supervisor;
pub(crate) mod target;
pub(crate) mod thread;
