//! What code has told a layer, and how that becomes the policy in force.

use std::sync::Arc;

use super::conflicts::{Conflict, Setting};
use crate::http::address::ClientAddress;
use crate::layer::marker::Responses;
use crate::layer::policy::{Policy, PolicyRef};
use crate::layer::protocol::Protocol;
use crate::layer::rule::{Gate, Rule};

#[cfg(feature = "config")]
use std::sync::Weak;

#[cfg(feature = "config")]
use crate::layer::policy::{Follower, LivePolicy};

/// The section of a limits file that a rule comes from.
pub(crate) trait Origin: Send + Sync {
    /// The rule as the file has it now.
    fn rule(&self) -> Rule<Responses>;

    /// Records what code sets, so that no reload can bring a field that clashes with it.
    fn accept(&self, setting: Setting) -> Result<(), Conflict>;

    /// Records the settings of code's own key by address, so that an operator can name such a key.
    fn note_address(&self, settings: &ClientAddress);

    /// Returns whether the conflict will be reported as an error, so that no panic is needed.
    fn defers(&self, conflict: Conflict) -> bool;

    #[cfg(feature = "config")]
    fn after_each_reload(&self, follower: Weak<Follower>);
}

/// A rule that is made in code has no origin.
type RuleAndOrigin<P> = (Rule<P>, Option<Arc<dyn Origin>>);

pub(crate) struct Blueprint<P: Protocol> {
    pub(super) rules: Vec<RuleAndOrigin<P>>,
    pub(super) wording: P::Wording,
}

impl<P: Protocol + 'static> Blueprint<P> {
    pub(crate) fn new(gate: Gate, origin: Option<Arc<dyn Origin>>, wording: P::Wording) -> Self {
        Self {
            rules: vec![(gate.into(), origin)],
            wording,
        }
    }

    pub(super) fn origins(&self) -> impl Iterator<Item = &Arc<dyn Origin>> {
        self.rules.iter().filter_map(|(_, origin)| origin.as_ref())
    }

    /// Panics if `setting` contradicts an earlier one, unless the limits file takes the error.
    #[track_caller]
    pub(super) fn check(&self, setting: Setting) {
        for (rule, origin) in &self.rules {
            let mut result = rule.gate.settings.with(setting).check();
            if let Some(origin) = origin {
                result = result.and_then(|()| origin.accept(setting));
            }
            if let Err(conflict) = result
                && !origin
                    .as_ref()
                    .is_some_and(|origin| origin.defers(conflict))
            {
                panic!("{conflict}");
            }
        }
    }

    /// The same limits for another kind of service, without the hooks.
    pub(super) fn for_protocol<P2: Protocol>(&self, wording: P2::Wording) -> Blueprint<P2> {
        let rules = self
            .rules
            .iter()
            .map(|(rule, origin)| (rule.gate.clone().into(), origin.clone()));
        Blueprint {
            rules: rules.collect(),
            wording,
        }
    }

    fn policy(&self) -> Arc<Policy<P>> {
        for (Rule { gate, .. }, _) in &self.rules {
            if gate.settings.has(Setting::Plan) {
                gate.observer().note_plans();
            }
        }
        let in_force = self.rules.iter().map(|(rule, origin)| match origin {
            Some(origin) => rule.over(&origin.rule()),
            None => rule.clone(),
        });
        let mut rules: Vec<_> = in_force.collect();
        rules.sort_by_key(|rule| rule.gate.order());
        Policy::new(rules, None, self.wording.clone())
    }

    pub(super) fn build(self: &Arc<Self>) -> PolicyRef<P> {
        #[cfg(feature = "config")]
        if self.origins().next().is_some() {
            return self.follow_reloads();
        }
        PolicyRef::Fixed(self.policy())
    }

    #[cfg(feature = "config")]
    fn follow_reloads(self: &Arc<Self>) -> PolicyRef<P> {
        let live = Arc::new_cyclic(|live: &Weak<LivePolicy<P>>| {
            let live = live.clone();
            let blueprint = self.clone();
            let follower: Arc<Follower> = Arc::new(move || {
                if let Some(live) = live.upgrade() {
                    live.replace(|| blueprint.policy());
                }
            });
            for origin in self.origins() {
                origin.after_each_reload(Arc::downgrade(&follower));
            }
            LivePolicy {
                current: self.policy().into(),
                _follower: Some(follower),
            }
        });
        // A reload during the lines above could not reach it yet.
        live.replace(|| self.policy());
        PolicyRef::Live(live)
    }
}

impl<P: Protocol> Clone for Blueprint<P> {
    fn clone(&self) -> Self {
        Self {
            rules: self.rules.clone(),
            wording: self.wording.clone(),
        }
    }
}
