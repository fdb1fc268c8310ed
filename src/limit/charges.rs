//! What one request has been charged by one rate limit, through all its settlements.

use smallvec::{SmallVec, smallvec};

use super::decision::Demand;
use super::grant::ChargedAt;
use super::interface::{RateLimit, Refund};

/// A stream may settle after each of its chunks.
const MAX_CHARGES: usize = 64;

pub(crate) struct Charges {
    first: ChargedAt,
    /// When tokens were taken and how many of them are still owed, oldest first.
    each: SmallVec<[(ChargedAt, u64); 1]>,
    /// What the request was last said to cost.
    cost: u64,
}

impl Charges {
    pub(crate) fn new(at: ChargedAt, cost: u64) -> Self {
        Self {
            first: at,
            each: smallvec![(at, cost)],
            cost,
        }
    }

    pub(crate) fn cost(&self) -> u64 {
        self.cost
    }

    /// A further charge counts from now. A refund undoes the newest charges first, each in the period
    /// in which it was made.
    pub(crate) fn settle(&mut self, rate: &dyn RateLimit, demand: &Demand, actual: u64) {
        self.cost = actual;
        let actual = actual.min(rate.max_charge(demand).max(demand.cost));
        let mut total: u64 = self.each.iter().map(|&(_, tokens)| tokens).sum();
        rate.common().observer.settled(total, actual);
        if actual > total {
            let at = rate.charge_more(demand, Some(self.first), actual - total);
            return self.push(at, actual - total);
        }
        let mut refunds = SmallVec::<[_; 1]>::new();
        while total > actual
            && let Some((at, charged)) = self.each.pop()
        {
            let tokens = charged.min(total - actual);
            refunds.push(Refund {
                at: Some(at),
                charged,
                tokens,
            });
            total -= tokens;
            if tokens < charged {
                self.each.push((at, charged - tokens));
            }
        }
        rate.refund(demand, &refunds);
    }

    /// Merges the two further charges that are closest in time if it must. Dating tokens too early can
    /// make a refund smaller, but never larger.
    fn push(&mut self, at: ChargedAt, tokens: u64) {
        self.each.push((at, tokens));
        if self.each.len() > MAX_CHARGES {
            let gap = |&index: &usize| self.each[index].0.local - self.each[index - 1].0.local;
            let index = (2..self.each.len()).min_by_key(gap).unwrap_or(MAX_CHARGES);
            let (_, merged) = self.each.remove(index);
            self.each[index - 1].1 += merged;
        }
    }
}
