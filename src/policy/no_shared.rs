//! Stands in for `shared.rs` when the `redis` feature is off. No file with a [redis] table loads.

use std::sync::Arc;

use super::file::fault::Fault;
use super::file::schema::{Redis, Section};
use crate::limit::interface::Limit;

#[derive(Clone, Default)]
pub(super) struct Store;

fn missing() -> Fault {
    Fault::new(&["redis"], "this needs tower-weir's `redis` feature")
}

pub(crate) fn check_table(_: &Redis) -> Result<(), Fault> {
    Err(missing())
}

pub(crate) fn check_limit(_: &[&str], _: &Section) -> Result<(), Fault> {
    Err(missing())
}

impl Store {
    pub(super) fn is_open(&self) -> bool {
        false
    }

    pub(super) fn limit(
        &mut self,
        _: &Redis,
        _: &str,
        _: &Section,
    ) -> Result<Arc<dyn Limit>, Fault> {
        Err(missing())
    }
}

pub(super) fn tune(_: &dyn Limit, _: &Redis, _: &Section) {}
