//! Shared limits against real `redis-server` processes, which each test starts for itself.

#![cfg(unix)]

mod bulkhead;
mod cluster;
mod deployments;
mod exactness;
mod faults;
mod fleet;
mod histories;
#[cfg(feature = "test-util")]
mod in_memory;
mod outages;
mod prefetch;
mod proxy;
mod rate;
mod server;
mod settlements;
#[path = "../support/mod.rs"]
mod support;
mod windows;
