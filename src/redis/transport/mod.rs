//! Gets operations to Redis in batches, on a thread of its own.

mod batch;
mod call;
pub(crate) mod channel;
mod cluster;
mod connection;
pub(crate) mod connector;
mod delivery;
mod node;
mod probe;
mod roll_call;
mod sender;
pub(crate) mod sentinel;
mod supervisor;
pub(crate) mod target;
mod thread;
