//! What a layer can be told.

pub(crate) mod blueprint;
pub(crate) mod bulkhead;
pub(crate) mod common;
pub(crate) mod conflicts;
mod http;
pub(crate) mod joined;
pub(crate) mod rate;
pub(crate) mod typed;
