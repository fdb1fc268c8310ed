//! Shared limits against real `redis-server` processes, which each test starts for itself.

#![cfg(unix)]

mod bulkhead;
mod cluster;
mod credentials;
mod deployments;
mod exactness;
mod faults;
mod fleet;
mod histories;
#[cfg(feature = "test-util")]
mod in_memory;
mod joined;
#[cfg(feature = "test-util")]
mod journal;
mod outages;
mod owed;
mod pauses;
mod prefetch;
mod proxy;
mod rate;
mod reach;
mod replicas;
mod server;
mod settlements;
mod stand_ins;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "test-util")]
mod tenants;
mod tls;
mod usage;
mod windows;
