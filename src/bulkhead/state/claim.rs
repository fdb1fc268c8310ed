//! What a request asks of a bulkhead, and the limit that it is held against.

use crate::key::Fingerprint;
use crate::limit::class::Priority;
use crate::limit::decision::Order;
use crate::rejection::Reason;
use crate::time::Nanos;

/// A request for slots, and later the record of holding them.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) cost: u64,
    pub(crate) counts_bytes: bool,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) tenant: Option<Fingerprint>,
    pub(crate) weight: u32,
    pub(crate) priority: Priority,
    /// The limit that applies to this claim, in place of the bulkhead's own.
    pub(crate) plan: Option<u64>,
    pub(crate) max_wait: Nanos,
    pub(crate) order: Order,
}

/// Whom slots are shared between. Requests that name no tenant count as one.
///
/// A tenant's essential work counts apart, so that a flood of its other work does not hold that up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TenantId {
    name: Option<Fingerprint>,
    is_essential: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Cap {
    pub(crate) limit: u64,
    /// The most that an adaptive limit can become. A fixed one is at its most.
    pub(crate) max: u64,
    pub(crate) reserved: u64,
}

impl Claim {
    pub(crate) fn plain(cost: u64) -> Self {
        Self {
            cost,
            counts_bytes: false,
            key: None,
            tenant: None,
            weight: 1,
            priority: Priority::Normal,
            plan: None,
            max_wait: Nanos::ZERO,
            order: Order::Kept,
        }
    }

    /// Whether its cost is all that needs to be known once it is granted.
    pub(crate) fn is_plain(&self) -> bool {
        self.key.is_none() && self.tenant.is_none() && !self.is_essential() && !self.counts_bytes
    }

    pub(super) fn is_essential(&self) -> bool {
        self.priority == Priority::Essential
    }

    pub(super) fn tenant_id(&self) -> TenantId {
        TenantId {
            name: self.tenant,
            is_essential: self.is_essential(),
        }
    }
}

impl Cap {
    pub(super) fn of(self, claim: &Claim) -> Self {
        claim.plan.map_or(self, |limit| Self {
            limit,
            max: limit,
            ..self
        })
    }

    /// The limit under which `claim` would fit, if nothing else ran.
    pub(super) fn needed_for(self, claim: &Claim) -> u128 {
        let reserved = if claim.is_essential() {
            0
        } else {
            self.reserved
        };
        u128::from(claim.cost) + u128::from(reserved)
    }

    /// Refuses a claim that can never fit. A reserve that takes the whole limit is a passing state, so
    /// a later retry makes sense.
    pub(crate) fn check(self, claim: &Claim) -> Result<(), Reason> {
        let cap = self.of(claim);
        if cap.needed_for(claim) <= cap.max.into() {
            Ok(())
        } else if cap.reserved >= cap.max && claim.cost <= cap.max {
            Err(Reason::Full)
        } else if claim.counts_bytes {
            Err(Reason::TooLarge)
        } else {
            Err(Reason::TooCostly)
        }
    }
}
