//! What running work keeps until it ends.

use std::mem::take;
use std::sync::Arc;

use http::HeaderMap;

use super::class::Outcome;
use crate::time::Nanos;

/// Frees what a request holds when it is dropped. Every response future and body has one.
#[derive(Default)]
pub(crate) struct Guard {
    issuer: Option<Arc<dyn Issuer>>,
    ticket: u64,
}

/// Whoever has lent something to running work. The ticket tells its loans apart.
pub(crate) trait Issuer: Send + Sync {
    /// It is called only for a ticket that has [`Guard::LISTENS`].
    fn on_event(&self, ticket: u64, event: Event<'_>);

    fn release(&self, ticket: u64);
}

#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    Started {
        unless_told: Outcome,
    },
    /// The work is done, and spent `queued` of its time waiting for the CPU.
    Answered {
        outcome: Outcome,
        queued: Nanos,
    },
    Trailers(&'a HeaderMap),
}

// Issuers run no foreign code under a lock, so a panic cannot leave one half changed.
impl std::panic::UnwindSafe for Guard {}
impl std::panic::RefUnwindSafe for Guard {}

impl Guard {
    /// The bit of a ticket that asks for events. The others are the issuer's own.
    pub(crate) const LISTENS: u64 = 1 << 63;

    #[inline]
    pub(crate) fn new(issuer: Arc<dyn Issuer>, ticket: u64) -> Self {
        Self {
            issuer: Some(issuer),
            ticket,
        }
    }

    /// A guard that only keeps `value` alive.
    pub(crate) fn keeping(value: impl Send + Sync + 'static) -> Self {
        Self::new(Arc::new(Kept(value)), 0)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.issuer.is_none()
    }

    #[inline]
    pub(crate) fn listens(&self) -> bool {
        self.ticket & Self::LISTENS != 0
    }

    #[inline]
    pub(crate) fn notify(&self, event: Event<'_>) {
        if self.listens()
            && let Some(issuer) = &self.issuer
        {
            issuer.on_event(self.ticket, event);
        }
    }

    /// Makes this guard cover what `other` did.
    #[inline]
    pub(crate) fn take_over(&mut self, other: &mut Self) {
        if self.is_empty() {
            std::mem::swap(self, other);
        } else if !other.is_empty() {
            self.regroup(take(other));
        }
    }

    /// Makes a second owner. What the guard holds is freed when the last one lets go.
    pub(crate) fn share(&mut self) -> Arc<dyn Issuer> {
        self.regroup(Self::default())
    }

    fn regroup(&mut self, other: Self) -> Arc<dyn Issuer> {
        let ticket = (self.ticket | other.ticket) & Self::LISTENS;
        let pair = Arc::new([take(self), other]);
        *self = Self::new(pair.clone(), ticket);
        pair
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if let Some(issuer) = &self.issuer {
            issuer.release(self.ticket);
        }
    }
}

impl Issuer for [Guard; 2] {
    fn on_event(&self, _: u64, event: Event<'_>) {
        for guard in self {
            guard.notify(event);
        }
    }

    fn release(&self, _: u64) {}
}

struct Kept<T>(T);

impl<T: Send + Sync> Issuer for Kept<T> {
    fn on_event(&self, _: u64, _: Event<'_>) {}

    fn release(&self, _: u64) {}
}
