//! The rules that are in force in a layer.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

use super::bid::Bid;
use super::builder::conflicts::READ_REQUESTS;
use super::protocol::Protocol;
use super::rule::{Gate, Rule};
use crate::limit::switch::Switch;
use crate::rejection::Reason;

/// The indexes of some rules, in ascending order.
pub(crate) type Selection = SmallVec<[usize; 8]>;

/// Chooses which rules apply to a request. An error refuses it without asking any limit.
type Selector<Q> = Arc<dyn Fn(&Q, &mut Selection) -> Result<(), Reason> + Send + Sync>;

pub struct Policy<P: Protocol> {
    /// They are asked in turn, and must be sorted by [`Gate::order`].
    pub(crate) rules: Vec<Rule<P>>,
    /// Without one, every rule applies.
    pub(super) selector: Option<Selector<P::Head>>,
    pub(super) wording: P::Wording,
    /// Whether a rule has hooks, or may wait and so needs the caller's deadline.
    pub(super) reads_request: bool,
    pub(super) has_bulkhead: bool,
    /// Whether two of its rules may wait.
    pub(super) has_pairs: bool,
    /// A reload turns it on, so that waiters move to the new policy.
    pub(super) replaced: Arc<Switch>,
}

impl<P: Protocol> Policy<P> {
    pub(crate) fn new(
        rules: Vec<Rule<P>>,
        selector: Option<Selector<P::Head>>,
        wording: P::Wording,
    ) -> Arc<Self> {
        #[cfg(feature = "tracing")]
        for rule in &rules {
            super::handle_names::add(&rule.gate);
        }
        let reads_request = selector.is_some()
            || rules
                .iter()
                .any(|rule| rule.gate.settings.has_any(READ_REQUESTS) || rule.gate.may_wait());
        Arc::new(Self {
            has_bulkhead: rules.iter().any(|rule| rule.gate.holds_slots),
            has_pairs: rules.iter().filter(|rule| rule.gate.may_wait()).count() > 1,
            replaced: Arc::default(),
            rules,
            selector,
            wording,
            reads_request,
        })
    }

    #[inline(always)]
    pub(super) fn gate(&self, bid: &Bid) -> &Gate {
        &self.rules[bid.rule].gate
    }
}

pub(crate) enum PolicyRef<P: Protocol> {
    Fixed(Arc<Policy<P>>),
    /// A reload replaces it. A request finishes under the policy that admitted it.
    #[cfg(feature = "config")]
    Live(Arc<LivePolicy<P>>),
}

#[cfg(feature = "config")]
pub(crate) struct LivePolicy<P: Protocol> {
    pub(crate) current: arc_swap::ArcSwap<Policy<P>>,
    /// What keeps it up to date, if the limits file does not store a whole policy itself.
    pub(crate) _follower: Option<Arc<Follower>>,
}

#[cfg(feature = "config")]
impl<P: Protocol> LivePolicy<P> {
    /// It calls `policy` again if two reloads race, so the last policy that is stored has seen both.
    pub(crate) fn replace(&self, policy: impl Fn() -> Arc<Policy<P>>) {
        self.current.rcu(|_| policy()).replaced.set(true);
    }
}

/// It is called after each reload.
#[cfg(feature = "config")]
pub(crate) type Follower = dyn Fn() + Send + Sync;

/// A policy that is in force for one call.
pub(super) enum InForce<'a, P: Protocol> {
    Fixed(&'a Arc<Policy<P>>),
    #[cfg(feature = "config")]
    Live(arc_swap::Guard<Arc<Policy<P>>>),
}

impl<P: Protocol> PolicyRef<P> {
    pub(super) fn is_live(&self) -> bool {
        !matches!(self, Self::Fixed(_))
    }

    #[inline]
    pub(super) fn load(&self) -> InForce<'_, P> {
        match self {
            Self::Fixed(policy) => InForce::Fixed(policy),
            #[cfg(feature = "config")]
            Self::Live(policy) => InForce::Live(policy.current.load()),
        }
    }
}

impl<P: Protocol> Deref for InForce<'_, P> {
    type Target = Arc<Policy<P>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Fixed(policy) => policy,
            #[cfg(feature = "config")]
            Self::Live(policy) => policy,
        }
    }
}

impl<P: Protocol> Clone for PolicyRef<P> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::Fixed(policy) => Self::Fixed(policy.clone()),
            #[cfg(feature = "config")]
            Self::Live(policy) => Self::Live(policy.clone()),
        }
    }
}

impl<P: Protocol> fmt::Debug for PolicyRef<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.load().rules.iter().map(|rule| &rule.gate.limit))
            .finish()
    }
}
