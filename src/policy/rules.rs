//! Turns a section of the file into a rule, with the hooks that code would give it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::file::forms::{AnyForm, List, Text};
use super::file::matches::{Matches, clauses};
use super::file::schema::{File, Section};
use super::file::values::Cost;
use super::matching::param::Param;
use super::matching::set::MatchSet;
use super::matching::source::{AppValue, AppValues, Source};
use super::overrides::Overrides;
use super::reading::{Reading, Value};
use super::top_keys::TopKeys;
use crate::http::counted::Counted;
use crate::http::path::Strictness;
use crate::http::pattern_set::PatternSet;
use crate::http::remaining::remaining;
use crate::http::response::pushback;
use crate::http::text::digits;
use crate::layer::builder::conflicts::Setting;
use crate::layer::hooks::{capped, capped_count};
use crate::layer::protocol::HttpHooks;
use crate::layer::rule::Gate;
use crate::limit::class::Priority;
use crate::limit::decision::{Plan, Unit};
use crate::limit::guard::Millis;
use crate::limit::labels::Kind;
use crate::limit::stalls::DEFAULT_STALL_TIMEOUT;

pub(super) struct Compiler<'a> {
    pub(super) config: &'a LimitsConfig,
    kind: Kind,
    pub(super) name: &'a str,
    pub(super) section: &'a Section,
    values: &'a AppValues,
}

impl<'a> Compiler<'a> {
    pub(super) fn new(
        config: &'a LimitsConfig,
        values: &'a AppValues,
        kind: Kind,
        name: &'a str,
    ) -> Result<Self, Fault> {
        let section = config.file.section(kind, name);
        let section = section.ok_or_else(|| unknown(&config.file, kind, name))?;
        Ok(Self {
            config,
            kind,
            name,
            section,
            values,
        })
    }

    fn fault(&self, field: &str, cause: String) -> Fault {
        Fault::at(&[self.kind.label(), self.name], field, cause)
    }

    fn value(&self, field: &str, source: &Source) -> Result<Value, Fault> {
        let paths = || clauses(&self.section.matches).flat_map(|clause| &clause.paths);
        Ok(match source.clone() {
            Source::Address => Value::Address,
            Source::Host => Value::Host,
            Source::Method => Value::Method,
            Source::Path => Value::Path,
            Source::Cookie(name) => Value::Cookie(name),
            Source::Header(name) => Value::Header(name),
            Source::Query(name) => Value::Query(name),
            Source::Param(name) => Value::Param(Arc::new(Param::new(&name, paths()))),
            Source::App(name) => Value::App(self.app_value(field, &name)?),
        })
    }

    fn optional_value(
        &self,
        field: &str,
        source: &Option<Text<Source>>,
    ) -> Result<Option<Value>, Fault> {
        source
            .as_ref()
            .map(|source| self.value(field, &source.0))
            .transpose()
    }

    fn app_value(&self, field: &str, name: &str) -> Result<AppValue, Fault> {
        self.values
            .get(name)
            .map_err(|cause| self.fault(field, cause))
    }

    fn match_set(
        &self,
        field: &str,
        strictness: Strictness,
        matches: &Option<Matches>,
    ) -> Result<MatchSet, Fault> {
        MatchSet::new(strictness, clauses(matches).zip(0..), self.values)
            .map_err(|(cause, _)| self.fault(field, cause))
    }

    pub(super) fn reading(&self) -> Result<Arc<Reading>, Fault> {
        let section = self.section;
        let own_client = section.client(&self.config.file.requests);
        let client = own_client.map_or_else(|| self.config.client.clone(), Arc::new);
        let plan_of = |plan: &AnyForm<Plan>| match (self.kind, plan.0) {
            (Kind::Bulkhead, Plan::Quota(_unlimited)) => Plan::Slots(u64::MAX),
            (_, plan) => plan,
        };
        let mut overrides = Overrides::default();
        for (text, plan) in &section.overrides {
            let parts = section
                .parts_of_override(text)
                .map_err(|cause| self.fault("overrides", cause))?;
            overrides.insert(&parts, plan_of(plan), &client);
        }
        let key = section
            .key_sources()
            .map(|source| self.value("key", source));
        Ok(Arc::new(Reading {
            client,
            key: key.collect::<Result<_, _>>()?,
            #[cfg(feature = "admin")]
            key_sources: section.key_sources().cloned().collect(),
            except: self.match_set("except", Strictness::EveryReading, &section.except)?,
            plans: self.by_plan(&section.plans, plan_of),
            overrides,
            default: section.default_plan(),
        }))
    }

    pub(super) fn hooks(&self, reading: &Arc<Reading>) -> Result<HttpHooks, Fault> {
        let section = self.section;
        let settings = section.settings();
        let key_hook = |value: Value| value.into_key_hook(&reading.client);
        let mut hooks = HttpHooks {
            key: reading.key.iter().cloned().map(key_hook).collect(),
            tenant: self
                .optional_value("tenant", &section.tenant)?
                .map(key_hook),
            pause: section.obey_retry_after.map(|cap| capped(cap.0, pushback)),
            remaining: section
                .obey_remaining
                .map(|cap| capped_count(cap.0, remaining)),
            ..HttpHooks::default()
        };
        if let Some(List(paths)) = &section.only {
            let paths = paths.iter().map(|path| &path.0.0);
            let paths = PatternSet::of_prefixes(Strictness::AnyReading, paths);
            hooks.only = Some(Arc::new(move |head| Ok(paths.covers(head))));
        }
        if settings.has(Setting::Except) {
            let reading = reading.clone();
            hooks.except = Some(Arc::new(move |head| {
                reading.except.holds(&reading.facts(head))
            }));
        }
        hooks.cost = match &section.cost {
            None => None,
            Some(AnyForm(Cost::Body)) => Some(Arc::new(|head| Ok(head.cost_of_body()))),
            Some(AnyForm(Cost::Fixed(cost))) => {
                let cost = *cost;
                Some(Arc::new(move |_| Ok((cost, Unit::Any))))
            }
            Some(AnyForm(Cost::App(name))) => {
                let value = self.app_value("cost", name)?;
                Some(Arc::new(move |head| {
                    Ok((value.number(&head.parts)?.unwrap_or(1), Unit::Any))
                }))
            }
        };
        let plan = self.optional_value("plan", &section.plan)?;
        let day = self.optional_value("billing_day", &section.billing_day)?;
        if settings.has(Setting::TenantWeight)
            && let Some(plan) = plan.clone()
        {
            let reading = reading.clone();
            let weights = self.by_plan(&section.tenant_weights, |weight| weight.0);
            hooks.tenant_weight = Some(Arc::new(move |head| {
                let weight = plan.with_text(&reading.facts(head), |name| weights.get(name))?;
                Ok(*weight.flatten().unwrap_or(&1))
            }));
        }
        if settings.has(Setting::Plan) {
            let reading = reading.clone();
            hooks.plan = Some(Arc::new(move |head, key| {
                let facts = reading.facts(head);
                let named = match &plan {
                    Some(plan) => plan.with_text(&facts, |name| reading.plan_named(name))?,
                    None => None,
                };
                let day = match &day {
                    Some(day) => day.with_text(&facts, |day| digits(day.trim_ascii()))?,
                    None => None,
                };
                let client = reading.client_of(&facts, key);
                Ok(reading.plan_of(&client, named.flatten(), day.flatten()))
            }));
        }
        if settings.has(Setting::Priority) {
            let reading = reading.clone();
            let essential =
                self.match_set("essential", Strictness::EveryReading, &section.essential)?;
            let optional = self.match_set("optional", Strictness::AnyReading, &section.optional)?;
            hooks.priority = Some(Arc::new(move |head| {
                let facts = reading.facts(head);
                if essential.holds(&facts)? {
                    Ok(Priority::Essential)
                } else if optional.holds(&facts)? {
                    Ok(Priority::Optional)
                } else {
                    Ok(Priority::Normal)
                }
            }));
        }
        Ok(hooks)
    }

    /// The table, with its names spelt as requests are read.
    fn by_plan<T, U>(
        &self,
        table: &BTreeMap<String, T>,
        value: impl Fn(&T) -> U,
    ) -> FxHashMap<Vec<u8>, U> {
        let spell = |name: &str| {
            let source = self.section.plan.as_ref();
            let spelt = source.and_then(|source| source.0.spell(name).ok());
            spelt.unwrap_or_else(|| name.into())
        };
        let entries = table.iter();
        entries
            .map(|(name, entry)| (spell(name.trim()), value(entry)))
            .collect()
    }
}

fn unknown(file: &File, kind: Kind, name: &str) -> Fault {
    let header = |kind: Kind, name: &str| format!("[{}.{name}]", kind.label());
    let sections = file.sections().take(20);
    let known: Vec<_> = sections.map(|(kind, name, _)| header(kind, name)).collect();
    let known = if known.is_empty() {
        "none".into()
    } else {
        known.join(", ")
    };
    let name: String = name.escape_debug().take(80).collect();
    let cause = format!(
        "there is no {}; the known limits are: {known}",
        header(kind, &name)
    );
    Fault::new(&[], cause)
}

/// `base` with the fields of `section` that need no request.
pub(super) fn gate(base: &Gate, section: &Section) -> Gate {
    let counted =
        |List(statuses): &List<AnyForm<Counted>>| statuses.iter().map(|one| one.0).collect();
    let mut gate = base.clone();
    gate.settings = section.settings();
    gate.max_wait = section.wait.map(|wait| wait.0);
    gate.max_queue = section
        .max_queue
        .map(|max| max.try_into().unwrap_or(usize::MAX));
    gate.lock_out = section.lock.map(|length| length.0);
    gate.stall_timeout = Millis::new(
        section
            .stall_timeout
            .map_or(DEFAULT_STALL_TIMEOUT, |timeout| timeout.0),
    );
    gate.headers.standard = section.headers;
    gate.headers.x = section.x_headers;
    gate.counted = section.count.as_ref().map(counted).map(Arc::new);
    gate
}

/// The application's closures are foreign code, so a key's text is read outside the lock.
pub(super) fn count_refusals(
    hooks: &mut HttpHooks,
    reading: Arc<Reading>,
    top_keys: Arc<Mutex<TopKeys>>,
) {
    hooks.on_refused = Some(Arc::new(move |head, key| {
        let is_counted = top_keys.lock().count(key, None);
        if !is_counted {
            let text = reading.key_texts(head);
            top_keys.lock().count(key, Some(text));
        }
    }));
}
