//! What an admitted request has: first a grant, and once it runs a hold.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Permit;
use super::rate::Tokens;
use crate::value::Outcome;

/// Leave to start. Dropping it gives everything back.
#[derive(Default)]
pub(crate) enum Grant {
    /// Nothing to give back.
    #[default]
    Spent,
    Tokens(Tokens),
    Permit(Permit),
    /// Anything else that must live as long as the work, such as a lease.
    #[cfg(feature = "redis")]
    Guard(Box<dyn Send + Sync>),
}

impl Grant {
    /// The work starts. It counts as failed unless it gets as far as a report.
    pub(crate) fn begin(self) -> Hold {
        match self {
            Self::Spent => Hold::default(),
            Self::Tokens(mut tokens) => {
                tokens.spend();
                Hold::default()
            }
            Self::Permit(permit) => {
                permit.start(Outcome::Failure);
                Hold::Permit(permit)
            }
            #[cfg(feature = "redis")]
            Self::Guard(guard) => Hold::Other(Some(Box::new(Rare::Guard { _guard: guard }))),
        }
    }
}

impl From<Permit> for Grant {
    fn from(permit: Permit) -> Self {
        Self::Permit(permit)
    }
}

impl From<Option<Tokens>> for Grant {
    fn from(tokens: Option<Tokens>) -> Self {
        tokens.map_or(Self::Spent, Self::Tokens)
    }
}

/// What running work keeps until it ends. It rides in every future and body, so it is two words.
pub(crate) enum Hold {
    Permit(Permit),
    Other(Option<Box<Rare>>),
}

pub(crate) enum Rare {
    Shared(Arc<Mutex<Hold>>),
    #[cfg(feature = "redis")]
    Guard {
        _guard: Box<dyn Send + Sync>,
    },
}

impl Default for Hold {
    #[inline]
    fn default() -> Self {
        Self::Other(None)
    }
}

impl Hold {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Other(None))
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        drop(std::mem::take(self));
    }

    /// Makes a second owner.
    pub(crate) fn share(&mut self) -> Arc<Mutex<Self>> {
        let shared = Arc::new(Mutex::new(std::mem::take(self)));
        *self = Self::Other(Some(Box::new(Rare::Shared(shared.clone()))));
        shared
    }

    #[inline]
    pub(crate) fn wants_report(&self) -> bool {
        match self {
            Self::Permit(permit) => permit.is_timed(),
            Self::Other(rare) => rare.is_some(),
        }
    }

    /// The inner service has answered.
    pub(crate) fn report(&mut self, outcome: Outcome, queued: u64) {
        match self {
            Self::Permit(permit) => permit.report_queued(outcome, queued),
            Self::Other(rare) => {
                if let Some(Rare::Shared(shared)) = rare.as_deref() {
                    shared.lock().report(outcome, queued);
                }
            }
        }
    }
}
