//! What running work keeps until it ends.

use std::mem::{ManuallyDrop, take};
use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;

use super::class::Outcome;
use crate::bulkhead::permit::Permit;
use crate::time::Time;

/// Frees a request's slots when it is dropped. Every future and body has one, so it is two words.
pub(crate) enum InFlightGuard {
    Permit(Permit),
    Other(MaybeOther),
}

/// `Other` contains guards, and the compiler never inlines the drop of a recursive type. Dropping
/// the box by hand makes an empty guard free to drop.
pub(crate) struct MaybeOther(ManuallyDrop<Option<Box<Other>>>);

impl Drop for MaybeOther {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_other(_: Box<Other>) {}

        if let Some(other) = self.0.take() {
            drop_other(other);
        }
    }
}

pub(crate) enum Other {
    Shared(Arc<SharedGuard>),
    Pair([InFlightGuard; 2]),
    /// It is shown the trailers of the response, which is where a gRPC status can be.
    AwaitingTrailers(Box<dyn Fn(&HeaderMap) + Send + Sync>),
    /// Anything else that must live as long as the work, such as a lease.
    Opaque {
        _kept: Box<dyn Send + Sync>,
    },
}

/// A guard with several owners. The slots are freed when the last one lets go.
pub(crate) struct SharedGuard(Mutex<InFlightGuard>);

impl Default for InFlightGuard {
    #[inline]
    fn default() -> Self {
        Self::Other(MaybeOther(ManuallyDrop::new(None)))
    }
}

impl From<Other> for InFlightGuard {
    fn from(other: Other) -> Self {
        Self::Other(MaybeOther(ManuallyDrop::new(Some(Box::new(other)))))
    }
}

impl InFlightGuard {
    pub(crate) fn keeping(value: impl Send + Sync + 'static) -> Self {
        Other::Opaque {
            _kept: Box::new(value),
        }
        .into()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Other(other) if other.0.is_none())
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        drop(take(self));
    }

    /// Makes this guard cover `other` too. A permit can carry a guard that needs no report, and that
    /// saves an allocation.
    pub(crate) fn add(&mut self, other: Self) {
        *self = match (take(self), other) {
            (one, other) if other.is_empty() => one,
            (one, other) if one.is_empty() => other,
            (Self::Permit(permit), other) if !other.wants_report() => {
                Self::Permit(permit.carrying(other))
            }
            (one, Self::Permit(permit)) if !one.wants_report() => {
                Self::Permit(permit.carrying(one))
            }
            (one, other) => Other::Pair([one, other]).into(),
        };
    }

    pub(crate) fn awaiting_trailers(f: impl Fn(&HeaderMap) + Send + Sync + 'static) -> Self {
        Other::AwaitingTrailers(Box::new(f)).into()
    }

    pub(crate) fn on_trailers(&self, trailers: &HeaderMap) {
        let Self::Other(other) = self else { return };
        match other.0.as_deref() {
            Some(Other::AwaitingTrailers(f)) => f(trailers),
            Some(Other::Pair(pair)) => pair.iter().for_each(|guard| guard.on_trailers(trailers)),
            _ => {}
        }
    }

    /// Makes a second owner.
    pub(crate) fn share(&mut self) -> Arc<SharedGuard> {
        let shared = Arc::new(SharedGuard(Mutex::new(take(self))));
        *self = Other::Shared(shared.clone()).into();
        shared
    }

    /// Whether an adaptive limit may be waiting to hear how the work ended.
    #[inline]
    pub(crate) fn wants_report(&self) -> bool {
        match self {
            Self::Permit(permit) => permit.is_timed(),
            Self::Other(other) => other.0.is_some(),
        }
    }

    /// The inner service has answered. It spent `queued` of its time waiting for the CPU.
    pub(crate) fn report(&mut self, outcome: Outcome, queued: Time) {
        match self {
            Self::Permit(permit) => permit.report_queued(outcome, queued),
            Self::Other(other) => match other.0.as_deref_mut() {
                Some(Other::Shared(shared)) => {
                    // A report wakes waiters, so it is made outside the lock. Only this owner ever
                    // looks inside.
                    let mut guard = take(&mut *shared.0.lock());
                    guard.report(outcome, queued);
                    *shared.0.lock() = guard;
                }
                Some(Other::Pair(pair)) => {
                    pair.iter_mut()
                        .for_each(|guard| guard.report(outcome, queued));
                }
                _ => {}
            },
        }
    }
}
