//! The question that every limiter answers, and the answer.

use std::pin::Pin;
use std::time::Duration;

use super::class::Priority;
use super::grant::Grant;
use super::queue::Bound;
use crate::key::Key;
use crate::quota::value::Quota;
use crate::rejection::{Reason, Rejection};
use crate::time::Time;

/// What a request wants. Each kind of limiter reads the fields that apply to it.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) cost: u64,
    pub(crate) key: Option<Key>,
    /// A rate limit's quota for this request, in place of its default.
    pub(crate) quota: Option<Quota>,
    /// A bulkhead's limit for this request, in place of its default.
    pub(crate) limit: Option<u64>,
    pub(crate) tenant: Option<Key>,
    pub(crate) priority: Priority,
    /// The key should have come from the client's address, and the server supplied none.
    pub(crate) lacks_address: bool,
}

impl Demand {
    pub(crate) const ONE: Self = Self {
        cost: 1,
        key: None,
        quota: None,
        limit: None,
        tenant: None,
        priority: Priority::Normal,
        lacks_address: false,
    };

    pub(crate) fn is_free(&self) -> bool {
        self.cost == 0 || self.quota.as_ref().is_some_and(Quota::is_unlimited)
    }

    /// Whether its cost and key are all that a limiter needs to know.
    pub(crate) fn is_plain(&self) -> bool {
        self.cost > 0
            && self.quota.is_none()
            && self.limit.is_none()
            && self.tenant.is_none()
            && self.priority != Priority::Essential
            && !self.lacks_address
    }

    /// The key that is charged. Requests without a key share one for each plan.
    pub(crate) fn charged_key(&self) -> Option<Key> {
        self.key
            .or_else(|| self.quota.as_ref().map(|quota| Key::of_plan(quota.parts())))
            .or_else(|| self.limit.map(Key::of_plan))
    }
}

/// How the request may get it.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) max_wait: Duration,
    pub(crate) queue: Bound<'a>,
    pub(crate) intent: Intent,
}

impl Terms<'_> {
    pub(crate) const NOW: Self = Self {
        max_wait: Duration::ZERO,
        queue: None,
        intent: Intent::Use,
    };
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    /// The work starts as soon as it is admitted, or the grant is undone at once.
    Use,
    /// Other limits have yet to agree, so the grant may be given back after some time.
    Join,
    /// The grant is for `poll_ready`. It may never be used, and the wait may never be polled again.
    Readiness,
}

pub(crate) enum Decision {
    Admit(Grant),
    Refuse(Rejection),
    Wait(Pending),
}

/// A decision that takes time. Dropping it withdraws the request.
pub(crate) type Pending = Pin<Box<dyn Future<Output = Result<Grant, Rejection>> + Send + Sync>>;

impl From<Result<Grant, Rejection>> for Decision {
    fn from(result: Result<Grant, Rejection>) -> Self {
        result.map_or_else(Self::Refuse, Self::Admit)
    }
}

/// Why a fast path did not admit a request. Unlike a [`Rejection`], it fits in two registers.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// The tokens come after this long.
    Short(Time),
    /// The slots may be free after this long, or 0 if nothing is known.
    Full(Time),
    /// The fast path cannot tell. It has changed nothing.
    Undecided,
}

impl Miss {
    /// The refusal of a request that will not wait.
    #[inline]
    pub(crate) fn rejection(self) -> Option<Rejection> {
        match self {
            Self::Short(wait) => Some(Rejection::by_rate(
                Reason::RateLimited,
                Some(Duration::from_nanos(wait)),
            )),
            Self::Full(wait) => {
                let estimate = (wait > 0).then(|| Duration::from_nanos(wait));
                Some(Rejection::by_capacity(Reason::Full, false).with_estimate(estimate))
            }
            Self::Undecided => None,
        }
    }
}
