//! Level 3: Redis as the store of shared limits.
//!
//! Each limit has a `Batcher`, which gathers its operations into calls of a Lua script. A `Connector`
//! runs those calls on a thread of its own, and keeps track of which servers are up.

mod batch;
mod bulkhead;
mod call;
mod cluster;
mod connector;
mod lease_script;
mod node;
mod rate;
mod rate_script;
mod rate_units;
mod script;
mod sender;
mod sentinel;
mod store;
mod target;

pub use bulkhead::{RedisBulkhead, RedisBulkheadScope};
pub use rate::{RedisRateLimiter, RedisRateScope};
pub use store::RedisStore;
