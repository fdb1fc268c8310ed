//! A rate limit whose state is in a store.

pub(crate) mod backlog;
pub(crate) mod claim;
pub(crate) mod corrections;
pub(crate) mod debt;
pub(crate) mod decide;
pub(crate) mod journal;
pub(crate) mod known;
pub(crate) mod limiter;
pub(crate) mod ops;
pub(crate) mod outage;
pub(crate) mod pause;
pub(crate) mod prefetch;
pub(crate) mod queue;
pub(crate) mod recovery;
pub(crate) mod shared;
pub(crate) mod stock;
pub(crate) mod tokens;
pub(crate) mod waiting;
