//! What an admitted request has: first a grant, and once it runs a hold.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Permit;
use super::tokens::Tokens;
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
                Some(permit).into()
            }
            #[cfg(feature = "redis")]
            Self::Guard(guard) => {
                Hold { permit: None, rare: Some(Box::new(Rare::Guard { _guard: guard })) }
            }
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

/// What running work keeps until it ends. It rides in every future and body, so it is small.
#[derive(Default)]
pub(crate) struct Hold {
    permit: Option<Permit>,
    rare: Option<Box<Rare>>,
}

enum Rare {
    Shared(Arc<Mutex<Hold>>),
    #[cfg(feature = "redis")]
    Guard {
        _guard: Box<dyn Send + Sync>,
    },
}

impl From<Option<Permit>> for Hold {
    #[inline]
    fn from(permit: Option<Permit>) -> Self {
        Self { permit, rare: None }
    }
}

impl Hold {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.permit.is_none() && self.rare.is_none()
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        self.permit = None;
        self.rare = None;
    }

    /// Makes a second owner.
    pub(crate) fn share(&mut self) -> Arc<Mutex<Self>> {
        let shared = Arc::new(Mutex::new(std::mem::take(self)));
        self.rare = Some(Box::new(Rare::Shared(shared.clone())));
        shared
    }

    #[inline]
    pub(crate) fn wants_report(&self) -> bool {
        self.permit.as_ref().is_some_and(Permit::is_timed) || self.rare.is_some()
    }

    /// The inner service has answered.
    pub(crate) fn report(&mut self, outcome: Outcome) {
        match (&mut self.permit, self.rare.as_deref()) {
            (Some(permit), _) => permit.report(outcome),
            (None, Some(Rare::Shared(shared))) => shared.lock().report(outcome),
            _ => {}
        }
    }
}
