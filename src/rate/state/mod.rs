//! The arithmetic and the queues of a rate limit. Nothing here reads a clock or takes a lock.

pub(crate) mod access;
pub(crate) mod bucket;
pub(crate) mod key;
pub(crate) mod meters;
pub(crate) mod pace;
pub(crate) mod refunds;
pub(crate) mod shortage;
pub(crate) mod table;
pub(crate) mod wait_queue;
pub(crate) mod waiting;
pub(crate) mod window;
