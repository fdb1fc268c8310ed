//! One section of the file, as a running limit.

use std::sync::Arc;

use parking_lot::Mutex;

use super::by_name::NamedRule;
use super::file::fault::Fault;
use super::file::schema::{File, Section};
use super::reading::Reading;
use super::rules::{Compiler, count_refusals, gate};
use super::saved::StateSlot;
use super::top_keys::TopKeys;
use super::{replan, shared};
use crate::bulkhead::limiter::{Bulkhead, Size};
use crate::layer::builder::conflicts::Settings;
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::Responses;
use crate::layer::protocol::HttpHooks;
use crate::layer::rule::{Gate, Rule};
use crate::limit::common::DEFAULT_MAX_KEYS;
use crate::limit::interface::Limit;

/// Clones share the limiter, its queue and its shadow switch.
#[derive(Clone)]
pub(crate) struct RunningLimit {
    /// It has none of the file's settings.
    pub(crate) base: Gate,
    pub(super) rule: Rule<Responses>,
    pub(crate) reading: Arc<Reading>,
    pub(crate) top_keys: Option<Arc<Mutex<TopKeys>>>,
    /// It is set once code has asked for the limit by name.
    pub(crate) named: Option<Arc<NamedRule>>,
}

impl RunningLimit {
    pub(super) fn new(
        compiler: &Compiler<'_>,
        store: &mut shared::StoreSlot,
        state: &mut StateSlot,
    ) -> Result<Self, Fault> {
        let Compiler {
            config,
            name,
            section,
            ..
        } = *compiler;
        // A limiter changes its saved counts as it takes them up, so all that can fail comes first.
        let reading = compiler.reading()?;
        let hooks = compiler.hooks(&reading)?;
        let limiter = match (&config.file.redis, section.size()) {
            (Some(redis), _) if section.shared => store.limiter(redis, name, section)?,
            (_, Some(Size::Fixed(limit))) => AnyLimiter::Bulkhead(Bulkhead::new(limit).named(name)),
            (_, Some(Size::Adaptive(range))) => {
                AnyLimiter::Bulkhead(Bulkhead::adaptive(range).named(name))
            }
            (_, None) => {
                let quota = section
                    .quota()
                    .expect("the file was checked when it was read");
                AnyLimiter::Rate(state.limiter(compiler, &reading, quota)?.named(name))
            }
        };
        let base = Gate::new(limiter, Settings::default());
        let mut running = Self {
            rule: base.clone().into(),
            base,
            reading,
            top_keys: None,
            named: None,
        };
        running.compile(compiler, hooks);
        running.tune(&config.file, &Section::default(), &running.reading, section);
        Ok(running)
    }

    /// The same limit under another file. Nothing that is running changes before [`tune`](Self::tune).
    pub(super) fn under(&self, compiler: &Compiler<'_>, old: &Section) -> Result<Self, Fault> {
        let mut next = self.clone();
        next.reading = compiler.reading()?;
        next.top_keys.take_if(|_| old.key != compiler.section.key);
        next.compile(compiler, compiler.hooks(&next.reading)?);
        Ok(next)
    }

    fn compile(&mut self, compiler: &Compiler<'_>, mut hooks: HttpHooks) {
        if compiler.section.show_keys {
            let top_keys = self
                .top_keys
                .get_or_insert_with(|| Arc::new(TopKeys::new().into()));
            count_refusals(&mut hooks, self.reading.clone(), top_keys.clone());
        } else {
            self.top_keys = None;
        }
        self.rule = Rule {
            gate: gate(&self.base, compiler.section),
            hooks,
        };
    }

    /// Notes that code uses the limit, so that no reload takes it away.
    pub(super) fn attach(&mut self) -> Arc<NamedRule> {
        self.named
            .get_or_insert_with(|| NamedRule::new(self.rule.clone()))
            .clone()
    }

    /// Applies the section under running requests. Setting what is already set does nothing.
    pub(super) fn tune(&self, file: &File, old: &Section, old_reading: &Reading, new: &Section) {
        // Shadow mode starts first and ends last, so that a limit which is switched off refuses nobody more.
        // Code can set this and `max_keys` too, and keeps its say until the file's value changes.
        if new.shadow && !old.shadow {
            self.base.shadow.set(true);
        }
        match (&*self.base.limit, new.quota(), new.size()) {
            (AnyLimiter::Rate(rate), Some(quota), _) => {
                replan::apply(rate, quota, old_reading, &self.reading)
            }
            (AnyLimiter::Bulkhead(bulkhead), _, Some(size)) => {
                bulkhead.resize(size, Some(new.reserved))
            }
            (shared, ..) => shared::tune(shared, file, new),
        }
        let observer = &self.base.limit.common().observer;
        observer.set_plans_in_file(!new.plans.is_empty());
        if old.max_keys != new.max_keys {
            self.base
                .limit
                .set_max_keys(new.max_keys.unwrap_or(DEFAULT_MAX_KEYS));
        }
        self.rule.gate.prepare_limit();
        if let Some(named) = &self.named {
            named.update(self.rule.clone());
        }
        if old.shadow && !new.shadow {
            self.base.shadow.set(false);
        }
    }
}
