//! x

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod edge;
mod engine;
mod layer;
mod limiter;
mod protocol;
mod sync;
mod value;

#[cfg(feature = "config")]
pub use edge::config::{Limits, LimitsConfig};
pub use layer::{
    BulkheadLayer, Charge, ErrorFuture, Limit, LimitLayer, RateLayer, ResponseFuture, Slot, marker,
};
#[cfg(feature = "redis")]
pub use limiter::redis::{
    Lease, OnFailure, RedisBulkhead, RedisBulkheadScope, RedisRateLimiter, RedisRateScope,
    RedisStore, StoreStatus,
};
pub use limiter::{Bulkhead, BulkheadScope, Permit, RateLimiter, RateScope, Reservation, Snapshot};
pub use protocol::{ClientAddress, ResponseBody};
pub use value::{ConfigError, Key, Outcome, Priority, Quota, Reason, Rejection};
