//! What the lanes and their locks are made of. `tests/loom.rs` swaps in loom's versions.

pub(crate) use std::sync::atomic::AtomicU64;

pub(crate) use parking_lot::Mutex;
