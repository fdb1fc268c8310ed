//! Stands in for `saved.rs` when the `state` feature is off. No file with a [state] table loads.

use super::file::fault::Fault;
use super::reading::Reading;
use super::rules::Compiler;
use crate::quota::value::Quota;
use crate::rate::limiter::RateLimiter;

#[derive(Clone, Default)]
pub(super) struct StateSlot(());

impl StateSlot {
    pub(super) fn is_open(&self) -> bool {
        false
    }

    pub(super) fn limiter(
        &mut self,
        _: &Compiler<'_>,
        _: &Reading,
        quota: Quota,
    ) -> Result<RateLimiter, Fault> {
        Ok(RateLimiter::new(quota))
    }
}
