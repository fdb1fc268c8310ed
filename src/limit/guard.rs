//! What running work keeps until it ends.

use std::mem::take;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use smallvec::SmallVec;

use super::class::Outcome;
use super::labels::Enforcement;
use super::stalls::Lister;
use crate::rejection::Rejection;
use crate::time::Nanos;

/// Frees what a request holds when it is dropped. Every response future and body has one.
#[derive(Default)]
pub(crate) struct Guard {
    issuer: Option<Arc<dyn Issuer>>,
    ticket: Ticket,
    /// `None` if the slots are never taken back.
    pub(crate) stall_timeout: Option<Millis>,
}

/// Tells an issuer's loans apart.
pub(crate) type Ticket = u32;

/// A time that is small enough to travel in every guard.
#[derive(Clone, Copy)]
pub(crate) struct Millis(NonZeroU32);

impl Millis {
    /// It rounds up. `None` stands for a time of 49 days or more, which is as good as never.
    pub(crate) fn new(time: Duration) -> Option<Self> {
        let millis = time.as_nanos().div_ceil(1_000_000).max(1);
        NonZeroU32::new(millis.try_into().ok()?).map(Self)
    }
}

/// Whoever has lent something to running work. The defaults suit a loan that is not of slots.
pub(crate) trait Issuer: Send + Sync {
    /// It is called only for a ticket that has [`Guard::LISTENS`].
    fn on_event(&self, ticket: Ticket, event: Event<'_>);

    fn release(&self, ticket: Ticket);

    /// Lists the holder of the loan with each bulkhead that has a part in it.
    fn list(&self, _ticket: Ticket, _stall_timeout: Duration, _lister: &mut Lister) {}

    /// Returns a ticket for the same loan, with which it can be resized.
    fn record(&self, ticket: Ticket) -> Ticket {
        ticket
    }

    /// The guards that this stands for, if it is only a list of them.
    fn as_guards(&mut self) -> Option<&mut Guards> {
        None
    }

    /// Returns the cost before the change. The issuer counts a refusal.
    fn resize(&self, _: Ticket, _: Resize, _: Enforcement) -> Result<u64, Rejection> {
        Ok(0)
    }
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
    /// The layer has ended the work because of its upload, so its time says nothing about the service.
    Interrupted,
    /// The server has asked the response's body for a frame, and the body goes on.
    Polled {
        had_frame: bool,
    },
    /// A piece of the response's body.
    Data(&'a [u8]),
    Trailers(&'a HeaderMap),
}

/// A change to the cost of running work.
#[derive(Clone, Copy)]
pub(crate) enum Resize {
    To(u64),
    AtLeast(u64),
    /// Down to what the other two have last asked for, or to nothing.
    ToUsed,
}

// Issuers run no foreign code under a lock, so a panic cannot leave one half changed.
impl std::panic::UnwindSafe for Guard {}
impl std::panic::RefUnwindSafe for Guard {}

impl Guard {
    /// The bit of a ticket that asks for events. The others are the issuer's own.
    pub(crate) const LISTENS: Ticket = 1 << 31;

    #[inline]
    pub(crate) fn new(issuer: Arc<dyn Issuer>, ticket: Ticket) -> Self {
        Self {
            issuer: Some(issuer),
            ticket,
            stall_timeout: None,
        }
    }

    /// Makes this guard keep `value` alive too.
    pub(crate) fn keep(&mut self, value: impl Send + Sync + 'static) {
        let issuer = self
            .issuer
            .take()
            .unwrap_or_else(|| Arc::new(Guards::new()));
        self.issuer = Some(Arc::new(Keeper {
            issuer,
            _value: value,
        }));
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
    pub(crate) fn can_stall(&self) -> bool {
        self.stall_timeout.is_some()
    }

    #[inline]
    pub(crate) fn notify(&self, event: Event<'_>) {
        if self.listens()
            && let Some(issuer) = &self.issuer
        {
            issuer.on_event(self.ticket, event);
        }
    }

    pub(crate) fn list(&self, lister: &mut Lister) {
        if let Some((issuer, Millis(timeout))) = self.issuer.as_ref().zip(self.stall_timeout) {
            let timeout = Duration::from_millis(timeout.get().into());
            issuer.list(self.ticket, timeout, lister);
        }
    }

    /// Prepares for [`resize`](Self::resize).
    pub(crate) fn record(&mut self) {
        if let Some(issuer) = &self.issuer {
            self.ticket = issuer.record(self.ticket);
        }
    }

    pub(crate) fn resize(&self, to: Resize, enforcement: Enforcement) -> Result<u64, Rejection> {
        let issuer = self.issuer.as_ref();
        issuer.map_or(Ok(0), |issuer| issuer.resize(self.ticket, to, enforcement))
    }

    /// Makes this guard cover what `other` did.
    #[inline]
    pub(crate) fn take_over(&mut self, other: &mut Self) {
        if self.is_empty() {
            std::mem::swap(self, other);
        } else if !other.is_empty() {
            self.add(take(other));
        }
    }

    /// A request can have thousands, so they go into a list. Nested pairs would overflow the stack.
    fn add(&mut self, other: Self) {
        let listens = other.ticket & Self::LISTENS;
        let stall_timeout = other.stall_timeout;
        let issuer = self.issuer.as_mut().and_then(Arc::get_mut);
        match issuer.and_then(|issuer| issuer.as_guards()) {
            Some(guards) => guards.push(other),
            None => _ = self.wrap(|own| Guards::from([own, other])),
        }
        self.ticket |= listens;
        self.stall_timeout = self.stall_timeout.or(stall_timeout);
    }

    /// Moves this guard into an issuer that passes everything on to it, and takes that one's guard.
    pub(crate) fn wrap<I: Issuer + 'static>(&mut self, around: impl FnOnce(Self) -> I) -> Arc<I> {
        let ticket = self.ticket & Self::LISTENS;
        let stall_timeout = self.stall_timeout;
        let issuer = Arc::new(around(take(self)));
        *self = Self {
            issuer: Some(issuer.clone()),
            ticket,
            stall_timeout,
        };
        issuer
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

type Guards = SmallVec<[Guard; 2]>;

impl Issuer for Guards {
    fn as_guards(&mut self) -> Option<&mut Guards> {
        Some(self)
    }

    fn on_event(&self, _: Ticket, event: Event<'_>) {
        for guard in self {
            guard.notify(event);
        }
    }

    fn release(&self, _: Ticket) {}

    fn list(&self, _: Ticket, _: Duration, lister: &mut Lister) {
        for guard in self {
            guard.list(lister);
        }
    }
}

struct Keeper<T> {
    issuer: Arc<dyn Issuer>,
    _value: T,
}

impl<T: Send + Sync> Issuer for Keeper<T> {
    fn on_event(&self, ticket: Ticket, event: Event<'_>) {
        self.issuer.on_event(ticket, event);
    }

    fn release(&self, ticket: Ticket) {
        self.issuer.release(ticket);
    }

    fn list(&self, ticket: Ticket, stall_timeout: Duration, lister: &mut Lister) {
        self.issuer.list(ticket, stall_timeout, lister);
    }

    fn record(&self, ticket: Ticket) -> Ticket {
        self.issuer.record(ticket)
    }

    fn resize(
        &self,
        ticket: Ticket,
        to: Resize,
        enforcement: Enforcement,
    ) -> Result<u64, Rejection> {
        self.issuer.resize(ticket, to, enforcement)
    }
}
