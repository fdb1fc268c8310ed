//! Keeps a bulkhead's waiting tenants in order.
//!
//! Light and heavy tenants each have an order of their own. In both, the highest class goes first.
//! Within a class the tenant with the least load goes first, and equal tenants take turns.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::claim::{Claim, TenantId};
use super::shares::Standing;
use crate::limit::class::Priority;
use crate::limit::list::List;

/// The class, the load, the turn and the tenant. The least goes next.
type Rank = (Reverse<Priority>, u64, u64, TenantId);

#[derive(Default)]
pub(super) struct FairQueue {
    /// Only tenants that wait.
    tenants: FxHashMap<TenantId, Tenant>,
    /// The light tenants, and then the heavy ones.
    ranks: [BTreeSet<Rank>; 2],
    last_turn: u64,
}

#[derive(Default)]
struct Tenant {
    /// For each class, in order of arrival.
    waiters: [List; Priority::LOWEST_FIRST.len()],
    filed: Option<(bool, Rank)>,
}

/// What becomes of a tenant's place among its equals.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Kept,
    Used,
}

impl FairQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }

    /// The waiters of the first light or heavy tenant, in its highest class.
    pub(super) fn first(&self, is_heavy: bool) -> Option<&List> {
        let &(Reverse(class), _, _, id) = self.ranks[usize::from(is_heavy)].first()?;
        Some(&self.tenants[&id].waiters[class as usize])
    }

    /// The waiters of the same tenant and class as `claim`.
    pub(super) fn peers(&self, claim: &Claim) -> Option<&List> {
        Some(&self.tenants.get(&claim.tenant_id())?.waiters[claim.priority as usize])
    }

    /// Call [`file`](Self::file) after changing the list.
    pub(super) fn peers_mut(&mut self, claim: &Claim) -> &mut List {
        &mut self.tenants.entry(claim.tenant_id()).or_default().waiters[claim.priority as usize]
    }

    /// Ranks a tenant by its present state, if it waits.
    pub(super) fn file(&mut self, id: TenantId, standing: Standing, turn: Turn) {
        let Some(tenant) = self.tenants.get_mut(&id) else {
            return;
        };
        let old = tenant.filed.take();
        if let Some((was_heavy, rank)) = &old {
            self.ranks[usize::from(*was_heavy)].remove(rank);
        }
        let has_waiters = |class: &Priority| tenant.waiters[*class as usize].len() > 0;
        let Some(class) = Priority::LOWEST_FIRST.into_iter().rfind(has_waiters) else {
            self.tenants.remove(&id);
            return;
        };
        self.last_turn += 1;
        let kept = old.filter(|_| turn == Turn::Kept);
        let turn = kept.map_or(self.last_turn, |(_, rank)| rank.2);
        let rank = (Reverse(class), standing.load, turn, id);
        tenant.filed = Some((standing.is_heavy, rank));
        self.ranks[usize::from(standing.is_heavy)].insert(rank);
    }
}
