//! The parts that the public API cannot drive.
//!
//! This program compiles the lower levels of the crate again, over loom's lock and atomics.

#![allow(dead_code, unused_imports, missing_docs)]

#[path = "../../src/bulkhead/mod.rs"]
mod bulkhead;
#[path = "../../src/clock.rs"]
mod clock;
#[cfg(feature = "quanta")]
#[path = "../../src/cycles.rs"]
mod cycles;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/key.rs"]
mod key;
#[path = "../../src/limit/mod.rs"]
mod limit;
#[path = "../../src/quota/mod.rs"]
mod quota;
#[path = "../../src/rate/mod.rs"]
mod rate;
#[path = "../../src/rejection.rs"]
mod rejection;
#[path = "../../src/time.rs"]
mod time;
#[cfg(feature = "tracing")]
#[path = "../../src/warning.rs"]
mod warning;

mod adaptive;
#[path = "../support/effort.rs"]
mod effort;
mod interleavings;
mod sync;
