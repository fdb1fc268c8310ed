//! The arithmetic and the queues of a rate limit. Nothing here reads a clock or takes a lock.

pub(crate) mod access;
pub(crate) mod bucket;
pub(crate) mod key;
mod lock_out;
pub(crate) mod meter;
pub(crate) mod meters;
pub(crate) mod pace;
mod plans;
pub(crate) mod provider;
#[cfg(feature = "state")]
pub(crate) mod record;
pub(crate) mod refunds;
mod remaining;
pub(crate) mod shortage;
pub(super) mod stored;
pub(crate) mod table;
mod traces;
pub(crate) mod wait_queue;
pub(crate) mod waiting;
pub(crate) mod window;
