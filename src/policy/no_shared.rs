//! Stands in for `shared.rs` when the `redis` feature is off. No file with a [redis] table loads.

use super::file::fault::Fault;
use super::file::schema::{File, Redis, Section};
use crate::layer::limiter::AnyLimiter;

#[derive(Clone, Default)]
pub(super) struct StoreSlot(());

fn missing() -> Fault {
    Fault::new(&["redis"], "this needs tower-weir's `redis` feature")
}

pub(crate) fn check_table(_: &Redis) -> Result<(), Fault> {
    Err(missing())
}

pub(crate) fn check_limit(_: &[&str], _: &Section) -> Result<(), Fault> {
    Err(missing())
}

impl StoreSlot {
    pub(super) fn is_open(&self) -> bool {
        false
    }

    pub(super) fn limiter(&mut self, _: &Redis, _: &str, _: &Section) -> Result<AnyLimiter, Fault> {
        Err(missing())
    }
}

pub(super) fn tune(_: &AnyLimiter, _: &File, _: &Section) {}
