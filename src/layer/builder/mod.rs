//! What a layer can be told.

pub(crate) mod bulkhead;
pub(crate) mod common;
pub(crate) mod conflicts;
pub(crate) mod joined;
pub(crate) mod rate;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub(crate) mod typed;
