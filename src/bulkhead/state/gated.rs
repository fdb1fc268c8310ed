//! What a bulkhead does differently when a store grants its slots. Its first waiter is only told to ask.

use super::claim::Claim;
use super::slots::Slots;
use crate::rejection::Reason;

impl Slots {
    /// Counts a request towards its tenant's demand.
    pub(crate) fn announce(&mut self, claim: &Claim) {
        if self.needs_time() {
            self.pools.open_for(claim).on_request(claim, self.cap);
            self.serve(claim.key);
        }
    }

    /// If the newcomer or the waiter with this `id` comes first, returns how many slots it must leave free.
    pub(crate) fn turn(&self, claim: &Claim, id: Option<usize>) -> Option<f64> {
        let Some(pool) = self.pools.get(claim.key) else {
            return Some(0.0);
        };
        let is_first = match id {
            Some(_) => pool.front(&self.waiters, self.cap) == id,
            None => pool.is_first(claim, &self.waiters, self.cap),
        };
        is_first.then(|| pool.margin_for(claim, self.cap))
    }

    /// Whether `claim` fits beside the running work, whoever waits.
    pub(crate) fn check_room(&self, claim: &Claim) -> Result<(), Reason> {
        self.check(claim)?;
        let pool = self.pools.get(claim.key);
        let fits = pool.is_none_or(|pool| pool.fits(claim, claim.cost, self.cap));
        fits.then_some(()).ok_or(Reason::Full)
    }

    /// Takes slots whether or not they are free.
    pub(crate) fn force(&mut self, claim: &Claim) {
        self.pools.open_for(claim);
        self.record(claim, 0, claim.cost);
    }
}
