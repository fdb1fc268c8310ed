//! The question that every limiter answers, and the answer.

use std::pin::Pin;
use std::time::Duration;

use super::class::Priority;
use super::grant::Grant;
use super::queue::Bound;
use super::usage::Levels;
use crate::key::Key;
use crate::quota::value::Quota;
use crate::rejection::{Reason, Rejection};

/// What a request wants of one limit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Demand {
    pub(crate) cost: u64,
    pub(crate) unit: Unit,
    pub(crate) key: Option<Key>,
    pub(crate) plan: Option<Plan>,
    pub(crate) tenant: Option<Key>,
    /// The tenant's weight, which is never 0.
    pub(crate) weight: u32,
    pub(crate) priority: Priority,
    /// Why it is unknown who is asking, if reading the request needed to know.
    pub(crate) unidentified: Option<Reason>,
}

/// What a cost counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    /// Whatever the user has in mind.
    Any,
    /// The bytes of the request's body.
    Bytes,
    /// The same, for a body that declares no length and cannot be counted as it arrives.
    UnknownBytes,
}

/// What applies to a request in place of the limit's default.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Plan {
    Quota(Quota),
    Slots(u64),
}

#[cfg(feature = "config")]
impl Plan {
    /// Whether it allows no more than `other`.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Quota(ours), Self::Quota(theirs)) => ours.is_within(theirs),
            (Self::Slots(ours), Self::Slots(theirs)) => ours <= theirs,
            _ => false,
        }
    }

    /// What allows no more than either. If that would take too many quotas, it is this one.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            _ if other.is_within(&self) => other,
            (Self::Quota(ours), Self::Quota(theirs)) if !ours.is_within(&theirs) => {
                Self::Quota(ours.checked_and(theirs).unwrap_or(ours))
            }
            _ => self,
        }
    }
}

impl Demand {
    #[inline]
    pub(crate) fn one() -> Self {
        Self {
            cost: 1,
            unit: Unit::Any,
            key: None,
            plan: None,
            tenant: None,
            weight: 1,
            priority: Priority::Normal,
            unidentified: None,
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
            Plan::Slots(limit) => Some(Key::of_plan(&[limit])),
        })
    }
}

/// How a request may wait, and what its caller wants to know.
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) max_wait: Duration,
    pub(crate) queue: Bound<'a>,
    pub(crate) order: Order,
    pub(crate) reclaim: Reclaim,
    /// The wait is that of `poll_ready`, and so may never be polled again.
    pub(crate) is_unattended: bool,
    /// If there is no room, the request will ask again with a wait. So it must not pass a waiter.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(crate) is_first_try: bool,
    pub(crate) wants_levels: bool,
}

/// Whether newer waiters may pass this one in a bulkhead whose queue is standing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Kept,
    /// They may. If this one times out, the queue is standing.
    Loose,
    /// They may, but its caller has cut its wait short, so its timing out proves nothing.
    LooseAndHurried,
}

/// Whether a request that finds a bulkhead full takes slots back from a stalled one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reclaim {
    Never,
    /// It does, but is refused if they are not free at once and it may not wait.
    AtOnce,
    /// It does, and waits for the stalled request to let go even if it may not wait otherwise.
    WithHandover,
}

impl Terms<'_> {
    #[inline]
    pub(crate) fn now() -> Self {
        Self {
            max_wait: Duration::ZERO,
            queue: None,
            order: Order::Kept,
            reclaim: Reclaim::AtOnce,
            is_unattended: false,
            is_first_try: false,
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
