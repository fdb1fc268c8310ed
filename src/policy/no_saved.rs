//! Stands in for `saved.rs` when the `state` feature is off. No file with a [state] table loads.

use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::file::schema::Section;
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
        _: &LimitsConfig,
        _: (&str, &Section),
        quota: Quota,
    ) -> Result<RateLimiter, Fault> {
        Ok(RateLimiter::new(quota))
    }

    pub(super) fn rekey(&self, _: &RateLimiter, _: &str, _: &Section) {}
}
