//! What all limiters have in common.

pub(crate) mod admit;
pub(crate) mod charges;
pub(crate) mod class;
pub(crate) mod common;
pub(crate) mod decision;
pub(crate) mod drain;
pub(crate) mod grant;
pub(crate) mod guard;
pub(crate) mod interface;
pub(crate) mod labels;
pub(crate) mod line;
pub(crate) mod list;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
pub(crate) mod observe;
pub(crate) mod queue;
pub(crate) mod sampler;
pub(crate) mod shadow;
pub(crate) mod shared_slots;
pub(crate) mod snapshot;
pub(crate) mod stalls;
pub(crate) mod switch;
pub(crate) mod usage;
