//! The question that every limiter answers, and the answer.

use std::pin::Pin;
use std::time::Duration;

use super::class::Priority;
use super::grant::Grant;
use super::queue::Bound;
use super::usage::Levels;
use crate::key::Key;
use crate::quota::value::Quota;
use crate::rejection::Rejection;

/// What a request wants of one limit.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) cost: u64,
    pub(crate) key: Option<Key>,
    pub(crate) plan: Option<Plan>,
    pub(crate) tenant: Option<Key>,
    pub(crate) priority: Priority,
    /// Reading it needed the client's address, and the server supplied none.
    pub(crate) lacks_address: bool,
}

/// What applies to a request in place of the limit's default.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Plan {
    Quota(Quota),
    Slots(u64),
}

impl Demand {
    #[inline]
    pub(crate) fn one() -> Self {
        Self {
            cost: 1,
            key: None,
            plan: None,
            tenant: None,
            priority: Priority::Normal,
            lacks_address: false,
        }
    }

    #[inline]
    pub(crate) fn for_rate(cost: u64, key: Option<Key>, plan: Option<&Quota>) -> Self {
        let mut demand = Self::one();
        demand.cost = cost;
        demand.key = key;
        if let Some(quota) = plan {
            demand.plan = Some(Plan::Quota(*quota));
        }
        demand
    }

    #[inline]
    pub(crate) fn quota(&self) -> Option<&Quota> {
        match &self.plan {
            Some(Plan::Quota(quota)) => Some(quota),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn slots(&self) -> Option<u64> {
        match self.plan {
            Some(Plan::Slots(limit)) => Some(limit),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_free(&self) -> bool {
        self.cost == 0 || self.quota().is_some_and(Quota::is_unlimited)
    }

    /// The key that is charged. Requests without a key share one for each plan.
    #[inline]
    pub(crate) fn charged_key(&self) -> Option<Key> {
        self.key.or_else(|| match self.plan.as_ref()? {
            Plan::Quota(quota) => Some(Key::of_plan(quota.parts())),
            Plan::Slots(limit) => Some(Key::of_plan(limit)),
        })
    }
}

/// How a request may wait, and what its caller wants to know.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) max_wait: Duration,
    pub(crate) queue: Bound<'a>,
    /// The wait is that of `poll_ready`, and so may never be polled again.
    pub(crate) is_unattended: bool,
    pub(crate) wants_levels: bool,
}

impl Terms<'_> {
    #[inline]
    pub(crate) fn now() -> Self {
        Self {
            max_wait: Duration::ZERO,
            queue: None,
            is_unattended: false,
            wants_levels: false,
        }
    }
}

/// What a limiter fills in. It is large, and copying it from one caller to the next would take
/// longer than deciding.
#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) grant: Grant,
    /// A rate limit that answers at once may fill these in, if the terms ask for them.
    pub(crate) levels: Levels,
}

#[must_use]
pub(crate) enum Decision {
    /// The grant is in the [`Reply`].
    Admit,
    Refuse(Rejection),
    Wait(Pending),
}

/// A decision that takes time. Dropping it withdraws the request.
pub(crate) type Pending = Pin<Box<dyn Future<Output = Result<Grant, Rejection>> + Send + Sync>>;
