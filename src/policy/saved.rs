//! The limits of a file that are kept in its state file.

use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::reading::Reading;
use super::replan::counted;
use super::rules::Compiler;
use crate::limit::common::DEFAULT_MAX_KEYS;
use crate::quota::value::Quota;
use crate::rate::limiter::RateLimiter;
use crate::state_file::handle::StateFile;
use crate::state_file::log::{Applicant, Identity};

/// It is opened when the first local rate limit is made.
#[derive(Clone, Default)]
pub(super) struct StateSlot {
    file: Option<StateFile>,
    pub(super) is_off: bool,
}

fn fault(cause: impl ToString) -> Fault {
    Fault::new(&["state", "path"], cause)
}

impl StateSlot {
    pub(super) fn is_open(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn file(&mut self, config: &LimitsConfig) -> Result<Option<&StateFile>, Fault> {
        if let Some(state) = &config.file.state
            && !self.is_open()
            && !self.is_off
        {
            let path = config.source.directory.join(&state.path.0);
            self.file = Some(StateFile::open(path).map_err(fault)?);
        }
        Ok(self.file.as_ref())
    }

    pub(super) fn limiter(
        &mut self,
        compiler: &Compiler<'_>,
        reading: &Reading,
        quota: Quota,
    ) -> Result<RateLimiter, Fault> {
        let Compiler {
            config,
            name,
            section,
            ..
        } = *compiler;
        let Some(file) = self.file(config)? else {
            return Ok(RateLimiter::new(quota));
        };
        let overrides = reading.overrides.by_key.iter();
        let applicant = Applicant {
            identity: Identity {
                name: name.into(),
                key: Some(section.key_sources().map(ToString::to_string).collect()),
            },
            takes_any_key: section.matches.is_none(),
            quota,
            overrides: overrides
                .filter_map(|(&key, plan)| Some((key, counted(plan)?)))
                .collect(),
        };
        let limiter = file.attach(applicant).map_err(fault)?;
        limiter.set_max_keys(section.max_keys.unwrap_or(DEFAULT_MAX_KEYS));
        Ok(limiter)
    }
}
