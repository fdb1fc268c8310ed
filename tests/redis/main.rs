//! Shared limits against real `redis-server` processes, which each test starts for itself.

#![cfg(unix)]

mod bulkhead;
mod deployments;
mod faults;
mod fleet;
mod rate;
mod server;
#[path = "../support/mod.rs"]
mod support;
