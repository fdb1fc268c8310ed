//! Permission to run one request.

use tokio::sync::mpsc::UnboundedSender;

use super::class::Outcome;
use super::decision::Demand;
use super::guard::InFlightGuard;
use super::interface::{Adjustment, Limit};
use super::observe::Observer;
use crate::bulkhead::permit::Permit;
use crate::rate::tokens::Tokens;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

/// Permission to run one request. Dropping it gives everything back, except for `Charged`.
pub(crate) enum Grant {
    /// The request costs nothing.
    Free,
    /// Tokens were taken at this time. Only [`withdraw`](Self::withdraw) gives them back, which
    /// spares the common case a receipt and a reference count.
    Charged(Time),
    Tokens(Tokens),
    Permit(Permit),
    /// The request passes only because of shadow mode.
    WouldRefuse(Reason),
    Other(Box<dyn BoxedGrant>),
}

/// A grant of a kind that this level does not know.
pub(crate) trait BoxedGrant: Send + Sync {
    fn start(self: Box<Self>, observer: &Observer) -> Started;
}

/// What a request that has started keeps.
#[derive(Default)]
pub(crate) struct Started {
    pub(crate) guard: InFlightGuard,
    /// `None` if no tokens were charged.
    pub(crate) charge: Option<ChargeRecord>,
}

/// Lets a charge be adjusted later.
pub(crate) enum ChargeRecord {
    At(Time),
    /// In shadow mode the request does not wait for the decision. The task that does wait is sent
    /// each adjustment, with the cost at that point.
    Undecided(UnboundedSender<(u64, Adjustment)>),
}

impl Grant {
    /// Counts the request. Its work counts as `unless_told` if nobody reports how it ended.
    pub(crate) fn start(self, observer: &Observer, unless_told: Outcome) -> Started {
        let started = match self {
            Self::Free => return Started::default(),
            Self::WouldRefuse(reason) => {
                observer.would_refuse(reason);
                return Started::default();
            }
            Self::Other(grant) => return grant.start(observer),
            Self::Charged(at) => Started::charged(at),
            Self::Tokens(tokens) => Started::charged(tokens.spend()),
            Self::Permit(permit) => {
                permit.start(unless_told);
                Started {
                    guard: InFlightGuard::Permit(permit),
                    charge: None,
                }
            }
        };
        observer.admitted();
        started
    }

    /// Gives the grant back, because another limit has refused the request or its caller has left.
    pub(crate) fn withdraw(self, limit: &(impl Limit + ?Sized), demand: &Demand) {
        if let Self::Charged(at) = self {
            limit.adjust(demand, Some(at), Adjustment::Undo);
        }
        if let Self::Charged(_) | Self::Tokens(_) | Self::Permit(_) = self {
            limit.common().observer.withdrawn();
        }
    }

    /// [`withdraw`](Self::withdraw), for a grant that ends a wait. Such a grant knows its limiter.
    pub(super) fn discard(self) {
        match &self {
            Self::Tokens(tokens) => tokens.observer().into_iter().for_each(Observer::withdrawn),
            Self::Permit(permit) => permit.observer().withdrawn(),
            _ => {}
        }
    }

    /// Notes that `poll_ready` has only now told its caller about this grant.
    pub(crate) fn offer(&mut self) {
        if let Self::Tokens(tokens) = self {
            tokens.offer();
        }
    }

    /// Checks that a grant from `poll_ready` still holds, now that `call` has come.
    pub(crate) fn confirm(&mut self) -> Result<(), Rejection> {
        if let Self::Tokens(tokens) = self {
            tokens.confirm()
        } else {
            Ok(())
        }
    }
}

impl Started {
    pub(crate) fn charged(at: Time) -> Self {
        Self {
            guard: InFlightGuard::default(),
            charge: Some(ChargeRecord::At(at)),
        }
    }
}

impl ChargeRecord {
    pub(crate) fn adjust(&self, limit: &dyn Limit, demand: &Demand, adjustment: Adjustment) {
        match self {
            Self::At(at) => limit.adjust(demand, Some(*at), adjustment),
            Self::Undecided(task) => _ = task.send((demand.cost, adjustment)),
        }
    }
}
