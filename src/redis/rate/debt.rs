//! The tokens that one key has been granted without the store.

use super::claim::Claim;
use super::ops::{RateOp, RateVerb};
use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::Refund;
use crate::quota::value::Quota;
use crate::rate::state::meter::Meter;
use crate::rate::state::meters::Meters;
use crate::rate::state::window::Window;
use crate::time::Time;

/// One for each quota, the last to be used at the end.
#[derive(Clone, Default)]
pub(super) struct Debts(Vec<Debt>);

impl Debts {
    pub(super) fn as_slice(&self) -> &[Debt] {
        &self.0
    }

    pub(super) fn has_one_under(&self, quota: &Quota) -> bool {
        self.0.iter().any(|debt| debt.quota == *quota)
    }

    /// The debt that a grant under `quota` goes to. A new one starts from `share`.
    pub(super) fn under(&mut self, quota: &Quota, share: &Meters) -> &mut Debt {
        let index = self.0.iter().position(|debt| debt.quota == *quota);
        let debt = index.map_or_else(|| Debt::new(quota, share), |index| self.0.remove(index));
        let last = self.0.len();
        self.0.reserve_exact(1);
        self.0.push(debt);
        &mut self.0[last]
    }

    /// Takes a refund off the debt that its charge went to. Returns how much it took.
    pub(super) fn put_back(&mut self, now: Time, claim: &Claim, refund: &Refund) -> Option<Refund> {
        let under_quota = self.0.iter().position(|debt| debt.quota == claim.quota);
        let last = self.0.len().checked_sub(1);
        let index = match (claim.is_plan, refund.at) {
            (true, _) => under_quota,
            // A request without a plan was charged under the default, unless that has changed since.
            (false, Some(_)) => under_quota.or(last),
            (false, None) => last,
        };
        Some(self.0[index?].put_back(now, refund))
    }
}

/// It is the difference between two sets of meters, so it shrinks just as the charges would have in the
/// store: when a bucket would have overflowed, or a window has moved on.
#[derive(Clone)]
pub(super) struct Debt {
    pub(super) quota: Quota,
    with_grants: Meters,
    without_grants: Meters,
    /// The tokens in those grants, after settling.
    granted: u64,
    /// The user chose to lift the limit, so a bucket is left empty at worst and not deep in debt.
    pub(super) is_lifted: bool,
}

impl Debt {
    /// `share` is what the replica may grant of `quota`, before the first of these grants.
    fn new(quota: &Quota, share: &Meters) -> Self {
        let start = |meter: &Meter| match meter {
            Meter::Window(window) => Meter::Window(Window::new(window.rule)),
            bucket => bucket.clone(),
        };
        let without_grants: Meters = share.iter().map(start).collect();
        Self {
            quota: *quota,
            with_grants: without_grants.clone(),
            without_grants,
            granted: 0,
            is_lifted: false,
        }
    }

    pub(super) fn add(&mut self, now: Time, due: Time, tokens: u64) {
        self.granted = self.granted.saturating_add(tokens);
        self.with_grants.expire(now);
        self.with_grants.take(due, tokens);
    }

    /// Takes back as much of a refund as it has granted, and returns that part.
    fn put_back(&mut self, now: Time, refund: &Refund) -> Refund {
        let own = Refund {
            at: refund
                .at
                .map(|at| ChargedAt::new(at.local.min(now), 0, Kinds::ALL)),
            charged: refund.charged.min(self.granted),
            tokens: refund.tokens.min(self.granted),
        };
        self.granted -= own.tokens;
        self.with_grants.refund(now, Kinds::ALL, &own);
        own
    }

    /// The tokens that each part of the quota is owed.
    pub(super) fn tokens(&self, now: Time) -> [f64; Quota::MAX_PARTS] {
        let mut owed = [0.0; Quota::MAX_PARTS];
        let meters = self.with_grants.iter().zip(self.without_grants.iter());
        for ((owed, meters), part) in owed.iter_mut().zip(meters).zip(self.quota.parts()) {
            *owed = match meters {
                // Subtracting before dividing keeps whole tokens whole. The store rounds a charge up.
                (Meter::Bucket(with), Meter::Bucket(without)) => {
                    let units = with.owed(now).saturating_sub(without.owed(now));
                    let most = if self.is_lifted {
                        part.capacity()
                    } else {
                        u64::MAX
                    };
                    (units as f64 / with.rate.period.as_f64()).min(most as f64)
                }
                (Meter::Window(with), _) => with.used(now) as f64,
                _ => 0.0,
            };
        }
        owed
    }

    pub(super) fn payment(&self, now: Time) -> Option<RateOp> {
        let tokens = self.tokens(now);
        let is_owed = tokens.iter().any(|&tokens| tokens > 0.0);
        is_owed.then(|| RateOp::new(&self.quota, RateVerb::Charge(tokens)))
    }
}
