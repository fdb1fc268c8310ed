//! Whose turn it is at a bulkhead.
//!
//! The highest class goes first. Within a class, the tenant that holds the least weight goes
//! first, and tenants that hold the same take turns. A tenant's own waiters stay in order.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::list::List;
use crate::value::{Fingerprint, Priority};

const CLASSES: [Priority; 3] = [Priority::Essential, Priority::Normal, Priority::Optional];

/// `None` stands for all the requests that name no tenant.
type TenantId = Option<Fingerprint>;

/// Class, weight held, turn, tenant. The least goes next.
type Rank = (Reverse<Priority>, u64, u64, TenantId);

#[derive(Default)]
pub(super) struct Turns {
    named: HashMap<Fingerprint, Tenant>,
    /// Its `held` is not kept up: the bulkhead's fast lane admits such requests unseen.
    unnamed: Tenant,
    held_by_named: u64,
    ranks: BTreeSet<Rank>,
    last_turn: u64,
}

#[derive(Default)]
struct Tenant {
    lines: [List; CLASSES.len()],
    held: u64,
    rank: Option<Rank>,
}

impl Turns {
    /// The next waiter, and its class.
    #[inline]
    pub(super) fn next(&self) -> Option<(usize, Priority)> {
        let &(Reverse(class), _, _, id) = self.ranks.first()?;
        let tenant = id.map_or(&self.unnamed, |id| &self.named[&id]);
        Some((tenant.lines[class as usize].front()?, class))
    }

    /// Call [`rerank`](Self::rerank) after changing the line.
    pub(super) fn line(&mut self, id: TenantId, class: Priority) -> &mut List {
        let tenant = id.map_or(&mut self.unnamed, |id| self.named.entry(id).or_default());
        &mut tenant.lines[class as usize]
    }

    /// Records a grant or a release. `total` is the weight in flight after it.
    #[inline]
    pub(super) fn hold(&mut self, id: TenantId, weight: u64, granted: bool, total: u64) {
        if let Some(id) = id {
            for held in [&mut self.named.entry(id).or_default().held, &mut self.held_by_named] {
                *held = if granted { *held + weight } else { *held - weight };
            }
        } else if self.ranks.is_empty() {
            return;
        }
        self.rerank(id, granted, total);
    }

    /// Files a tenant under its present state, at the back of its equals if it was just `served`.
    pub(super) fn rerank(&mut self, id: TenantId, served: bool, total: u64) {
        self.unnamed.held = total - self.held_by_named;
        let tenant = id.map_or(&mut self.unnamed, |id| self.named.entry(id).or_default());
        let old = tenant.rank.take().inspect(|rank| _ = self.ranks.remove(rank));
        if let Some(class) =
            CLASSES.into_iter().find(|&class| tenant.lines[class as usize].len() > 0)
        {
            self.last_turn += 1;
            let turn = old.filter(|_| !served).map_or(self.last_turn, |rank| rank.2);
            self.ranks.insert(*tenant.rank.insert((Reverse(class), tenant.held, turn, id)));
        } else if let Some(id) = id.filter(|_| tenant.held == 0) {
            self.named.remove(&id);
        }
    }
}
