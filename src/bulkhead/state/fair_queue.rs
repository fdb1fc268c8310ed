//! Chooses which of a bulkhead's waiters goes next.
//!
//! The highest class goes first. Within a class, the tenant that holds the least cost goes
//! first, and tenants that hold the same take turns. A tenant's own waiters stay in order.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use crate::key::Fingerprint;
use crate::limit::class::Priority;
use crate::limit::list::List;

const CLASSES: [Priority; 3] = [Priority::Essential, Priority::Normal, Priority::Optional];

/// `None` stands for all the requests that name no tenant.
type TenantId = Option<Fingerprint>;

/// The class, the cost held, the turn and the tenant. The least goes next.
type Rank = (Reverse<Priority>, u64, u64, TenantId);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SlotChange {
    Grant,
    Release,
}

impl SlotChange {
    pub(super) fn apply(self, held: u64, cost: u64) -> u64 {
        match self {
            Self::Grant => held + cost,
            Self::Release => held - cost,
        }
    }
}

#[derive(Default)]
pub(super) struct FairQueue {
    named: HashMap<Fingerprint, Tenant>,
    /// Its `held` is not kept up: the bulkhead's atomic word admits such requests unseen.
    unnamed: Tenant,
    held_by_named: u64,
    ranks: BTreeSet<Rank>,
    last_turn: u64,
}

#[derive(Default)]
struct Tenant {
    queues: [List; CLASSES.len()],
    held: u64,
    rank: Option<Rank>,
}

impl FairQueue {
    /// The next waiter, and its class.
    pub(super) fn next(&self) -> Option<(usize, Priority)> {
        let &(Reverse(class), _, _, id) = self.ranks.first()?;
        let tenant = id.map_or(&self.unnamed, |id| &self.named[&id]);
        Some((tenant.queues[class as usize].front()?, class))
    }

    /// Call [`rerank`](Self::rerank) after changing the queue.
    pub(super) fn queue(&mut self, id: TenantId, class: Priority) -> &mut List {
        let tenant = id.map_or(&mut self.unnamed, |id| self.named.entry(id).or_default());
        &mut tenant.queues[class as usize]
    }

    /// Records a grant or a release. `total` is the cost in flight after it.
    pub(super) fn record(&mut self, id: TenantId, cost: u64, change: SlotChange, total: u64) {
        if let Some(id) = id {
            for held in [
                &mut self.named.entry(id).or_default().held,
                &mut self.held_by_named,
            ] {
                *held = change.apply(*held, cost);
            }
        } else if self.ranks.is_empty() {
            return;
        }
        self.file(id, change == SlotChange::Grant, total);
    }

    /// Follows a change to a tenant's queue. The tenant keeps its turn.
    pub(super) fn rerank(&mut self, id: TenantId, total: u64) {
        self.file(id, false, total);
    }

    /// Ranks a tenant by its present state, behind its equals if it was just `served`.
    fn file(&mut self, id: TenantId, served: bool, total: u64) {
        self.unnamed.held = total - self.held_by_named;
        let tenant = id.map_or(&mut self.unnamed, |id| self.named.entry(id).or_default());
        let old = tenant.rank.take();
        if let Some(rank) = &old {
            self.ranks.remove(rank);
        }
        if let Some(class) = CLASSES
            .into_iter()
            .find(|&class| tenant.queues[class as usize].len() > 0)
        {
            self.last_turn += 1;
            let turn = old
                .filter(|_| !served)
                .map_or(self.last_turn, |rank| rank.2);
            self.ranks
                .insert(*tenant.rank.insert((Reverse(class), tenant.held, turn, id)));
        } else if let Some(id) = id.filter(|_| tenant.held == 0) {
            self.named.remove(&id);
        }
    }
}
