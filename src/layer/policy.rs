//! Everything that a layer was told: its rules, and how it words a refusal.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::attempt::Attempt;
use super::builder::conflicts::Setting;
use super::rule::Rule;
use crate::limit::interface::{Limit as _, drain};
use crate::rejection::Rejection;

pub(crate) type OnRefusal = Arc<dyn Fn(&Rejection, &Parts) -> Response<Bytes> + Send + Sync>;

/// Chooses which rules apply to a request, and reads their demands. The limits file has one.
pub(crate) trait Selector: Send + Sync {
    /// Adds the rules in ascending order. An error refuses the request without asking any limit.
    fn select(&self, req: &Parts, attempt: &mut Attempt) -> Result<(), Rejection>;
}

#[derive(Clone)]
pub(crate) struct Policy {
    /// In the order in which they are asked.
    pub(crate) rules: Vec<Rule>,
    /// Without one, every rule applies and reads the request with its own hooks.
    selector: Option<Arc<dyn Selector>>,
    pub(crate) on_refusal: Option<OnRefusal>,
    /// There is one rule, and it has no hooks. So the fast path can decide a request alone.
    pub(super) is_plain: bool,
    pub(super) reads_request: bool,
}

impl Policy {
    pub(crate) fn of(rule: Rule) -> Arc<Self> {
        Arc::new(Self::new(vec![rule], None))
    }

    /// `rules` must be sorted by [`order`](Self::order).
    pub(crate) fn new(rules: Vec<Rule>, selector: Option<Arc<dyn Selector>>) -> Self {
        let mut policy = Self {
            rules,
            selector,
            on_refusal: None,
            is_plain: false,
            reads_request: false,
        };
        policy.summarize();
        policy
    }

    /// Where a rule comes among others.
    ///
    /// Tokens come before slots, so that nobody holds a slot while waiting for tokens. Local tokens
    /// come before shared ones, and one client's limit before everyone's, so that a flood is refused
    /// where that is cheapest. Bulkheads have one order in all layers, so they cannot deadlock.
    pub(crate) fn order(rule: &Rule) -> impl Ord + use<> {
        let is_for_all = !rule.is_keyed();
        match rule.capabilities {
            slots if slots.holds_slots => (2, is_for_all, rule.limit.common().serial),
            tokens => (u8::from(tokens.shared), is_for_all, 0),
        }
    }

    fn summarize(&mut self) {
        let is_plain = |rule: &Rule| !rule.request.any() && !rule.response.has_more_than_headers();
        self.is_plain =
            self.selector.is_none() && matches!(&self.rules[..], [one] if is_plain(one));
        self.reads_request = self.selector.is_some()
            || self
                .rules
                .iter()
                .any(|rule| rule.request.any() || rule.request.address.is_some());
    }

    /// Applies a builder call to every rule. Clones that were made earlier are left alone.
    #[track_caller]
    pub(super) fn set(
        mut self: Arc<Self>,
        setting: impl Into<Option<Setting>>,
        mut change: impl FnMut(&mut Rule),
    ) -> Arc<Self> {
        let (policy, setting) = (Arc::make_mut(&mut self), setting.into());
        for rule in &mut policy.rules {
            if let Some(setting) = setting {
                rule.check(setting);
                rule.settings = rule.settings.with(setting);
            }
            change(rule);
        }
        policy.summarize();
        self
    }

    #[track_caller]
    pub(super) fn set_on_refusal(self: Arc<Self>, hook: OnRefusal) -> Arc<Self> {
        let mut policy = self.set(Setting::OnRefusal, |_| {});
        Arc::make_mut(&mut policy).on_refusal = Some(hook);
        policy
    }

    pub(super) fn join(&self, other: &Self) -> Arc<Self> {
        let mut rules = [&self.rules[..], &other.rules].concat();
        rules.sort_by_key(Self::order);
        let on_refusal = self.on_refusal.clone().or_else(|| other.on_refusal.clone());
        Arc::new(Self {
            on_refusal,
            ..Self::new(rules, None)
        })
    }

    /// Adds to `attempt` what `req` wants of each rule that applies to it.
    #[inline]
    pub(super) fn read(&self, req: &dyn Any, attempt: &mut Attempt) -> Result<(), Rejection> {
        if let Some(selector) = &self.selector
            && let Some(req) = req.downcast_ref()
        {
            return selector.select(req, attempt);
        }
        for (index, rule) in self.rules.iter().enumerate() {
            rule.request.read(req, attempt.add(index));
        }
        Ok(())
    }

    pub(super) fn drain(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        drain(
            self.rules
                .iter()
                .map(|rule| rule.limit.inner.clone())
                .collect(),
        )
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rules[..] {
            [one] => one.limit.inner.fmt(f),
            rules => f
                .debug_list()
                .entries(rules.iter().map(|rule| &rule.limit.inner))
                .finish(),
        }
    }
}
