//! The running limits of a file.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::entry::RunningLimit;
use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::matching::source::AppValues;
use super::rules::Compiler;
use super::saved::StateSlot;
use super::selector::{MatchedLimit, Matcher};
use super::shared;
use crate::http::head::Head;
use crate::http::headers::UsageHook;
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::Responses;
use crate::layer::policy::{LivePolicy, Policy, Selection};
use crate::layer::protocol::HttpWording;
use crate::limit::interface::Limit;
use crate::limit::labels::Kind;

pub(crate) type LimitId = (Kind, String);

#[derive(Clone)]
pub(crate) struct Registry {
    pub(crate) config: Arc<LimitsConfig>,
    /// A limit is made when it is first needed.
    pub(crate) running: BTreeMap<LimitId, RunningLimit>,
    pub(crate) values: AppValues,
    pub(super) wording: HttpWording,
    pub(super) usage_headers: Option<UsageHook>,
    pub(super) store: shared::StoreSlot,
    pub(super) state: StateSlot,
    /// What the layers from `limits.layer()` follow, once there is one.
    pub(super) live_policy: Option<Arc<LivePolicy<Responses>>>,
    pub(super) matcher: Option<Arc<Matcher>>,
    /// Bulkheads that reloads have removed, and whose work a drain may still have to wait for.
    pub(super) retired: Vec<Arc<AnyLimiter>>,
    pub(super) is_draining: bool,
}

impl Registry {
    pub(super) fn new(config: LimitsConfig) -> Self {
        Self {
            config: Arc::new(config),
            running: BTreeMap::new(),
            values: AppValues::default(),
            wording: HttpWording::default(),
            usage_headers: None,
            store: shared::StoreSlot::default(),
            state: StateSlot::default(),
            live_policy: None,
            matcher: None,
            retired: Vec::new(),
            is_draining: false,
        }
    }

    pub(crate) fn limit(&mut self, kind: Kind, name: &str) -> Result<&mut RunningLimit, Fault> {
        let compiler = Compiler::new(&self.config, &self.values, kind, name)?;
        let vacant = match self.running.entry((kind, name.into())) {
            Entry::Occupied(running) => return Ok(running.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let running = RunningLimit::new(&compiler, &mut self.store, &mut self.state)?;
        running.base.limit.common().draining.set(self.is_draining);
        Ok(vacant.insert(running))
    }

    pub(super) fn usage_headers_for(&self, kind: Kind) -> Option<UsageHook> {
        self.usage_headers.clone().filter(|_| kind == Kind::Rate)
    }

    /// Makes every later limit start drained, and returns those that the caller must drain.
    pub(super) fn start_draining(&mut self) -> Vec<Arc<AnyLimiter>> {
        self.is_draining = true;
        let current = self
            .running
            .values()
            .map(|running| running.base.limit.clone());
        current.chain(self.retired.iter().cloned()).collect()
    }

    /// Checks that every value which the file names is registered, and makes no limiter.
    pub(super) fn check_values(&self) -> Result<(), Fault> {
        let sections = self.config.file.sections();
        let limits = sections.map(|(kind, name, _)| self.check_section(kind, name));
        let limits = limits.collect::<Result<_, _>>()?;
        Matcher::new(&self.config, limits, &self.values).map(drop)
    }

    fn check_section(&self, kind: Kind, name: &str) -> Result<MatchedLimit, Fault> {
        let compiler = Compiler::new(&self.config, &self.values, kind, name)?;
        let reading = compiler.reading()?;
        compiler.hooks(&reading)?;
        Ok(MatchedLimit {
            kind,
            name: name.into(),
            reading,
        })
    }

    /// Makes every limit that has a `match`, and the policy that applies them.
    pub(super) fn build_policy(&mut self) -> Result<Arc<Policy<Responses>>, Fault> {
        let config = self.config.clone();
        if config.file.state.is_some() {
            // A file that is refused must not have moved saved counts to its quotas.
            self.check_values()?;
        }
        let mut limits = Vec::new();
        for (kind, name, section) in config.file.sections() {
            if section.matches.is_none() {
                self.check_section(kind, name)?;
                continue;
            }
            let RunningLimit {
                mut rule, reading, ..
            } = self.limit(kind, name)?.clone();
            rule.gate.headers.custom = self.usage_headers_for(kind);
            let name = name.into();
            limits.push((
                rule,
                MatchedLimit {
                    kind,
                    name,
                    reading,
                },
            ));
        }
        limits.sort_by_key(|(rule, _)| rule.gate.order());
        let (rules, limits) = limits.into_iter().unzip();
        let matcher = Arc::new(Matcher::new(&config, limits, &self.values)?);
        self.matcher = Some(matcher.clone());
        let selector =
            Arc::new(move |head: &Head, selection: &mut Selection| matcher.select(head, selection));
        Ok(Policy::new(rules, Some(selector), self.wording.clone()))
    }

    #[cfg(feature = "admin")]
    pub(crate) fn matcher(&mut self) -> Result<Arc<Matcher>, Fault> {
        if self.matcher.is_none() {
            self.build_policy()?;
        }
        Ok(self.matcher.clone().expect("it has just been built"))
    }
}
