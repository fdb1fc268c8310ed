//! Reads what a request wants of one limit, as its section of the file says.

use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::file::matches::{Matches, clauses};
use super::file::schema::Section;
use super::file::values::{Allowance, Cost};
use super::matching::clause::Strictness;
use super::matching::pattern::Pattern;
use super::matching::set::{MatchSet, UnknownAddress};
use super::matching::source::{AppValue, AppValues, Facts, Source};
use crate::http::address::{ClientAddress, parse_range};
use crate::http::host;
use crate::http::text::digits;
use crate::key::Key;
use crate::limit::class::Priority;
use crate::limit::decision::Demand;
use crate::limit::observe::Kind;
use crate::quota::value::Quota;

pub(crate) struct Reader {
    pub(crate) client: Arc<ClientAddress>,
    key: Vec<Value>,
    fixed_cost: u64,
    /// If a request lacks it, the fixed cost applies.
    app_cost: Option<AppValue>,
    plan: Option<Value>,
    /// Only the operator chooses what is stored in these, so a quick hash is safe.
    plans: FxHashMap<Vec<u8>, Allowance>,
    overrides: FxHashMap<Key, Allowance>,
    /// `None` for a bulkhead.
    pub(crate) default_quota: Option<Quota>,
    billing_day: Option<Value>,
    tenant: Option<Value>,
    essential: MatchSet,
    optional: MatchSet,
    pub(super) except: MatchSet,
}

/// A [`Source`] that is ready to be read.
enum Value {
    Address,
    Host,
    Header(HeaderName),
    Query(String),
    Param(String, Vec<Pattern>),
    App(AppValue),
}

impl Value {
    fn with_text<T>(&self, facts: &Facts<'_>, f: impl FnOnce(&[u8]) -> T) -> Option<T> {
        match self {
            Self::Address => facts
                .address()
                .map(|address| f(address.to_string().as_bytes())),
            Self::Host => facts.with_host(f),
            Self::Header(name) => facts.req.headers.get(name).map(|value| f(value.as_bytes())),
            Self::Query(name) => facts.query(name).map(|value| f(value.as_bytes())),
            Self::Param(name, paths) => paths
                .iter()
                .find_map(|path| path.param(name, facts.path))
                .map(|value| f(&value)),
            Self::App(value) => facts.with_app(value, f),
        }
    }

    fn key(&self, facts: &Facts<'_>) -> Result<Option<Key>, UnknownAddress> {
        Ok(match self {
            Self::Address => Some(facts.client.key_of(facts.address().ok_or(UnknownAddress)?)),
            _ => self.with_text(facts, |text| Key::new(text)),
        })
    }
}

/// Requests that lack every part have no key. Those that lack some share a value for each of those.
fn join(parts: &[Option<Key>]) -> Option<Key> {
    match parts {
        [only] => *only,
        _ if parts.iter().all(Option::is_none) => None,
        _ => Some(Key::join(
            parts
                .iter()
                .map(|part| part.unwrap_or_else(|| Key::join([]))),
        )),
    }
}

/// The key of a request whose sources have these values.
pub(crate) fn key_of_texts<'a>(
    sources: impl Iterator<Item = &'a Source> + Clone,
    texts: &[&str],
    client: &ClientAddress,
) -> Result<Option<Key>, String> {
    let wanted = sources.clone().count();
    if texts.len() != wanted {
        return Err(format!(
            "the limit's key has {wanted} part(s), and this has {}",
            texts.len()
        ));
    }
    let key = |(source, text): (&Source, &&str)| {
        Ok(Some(match source {
            Source::Address => client.key_of(one_client(text, client)?),
            Source::Host => Key::new(host::normalize(text.as_bytes())),
            _ => Key::new(text),
        }))
    };
    Ok(join(
        &sources
            .zip(texts)
            .map(key)
            .collect::<Result<Vec<_>, String>>()?,
    ))
}

/// An address, or a range that is one client, as an IPv6 prefix can be.
fn one_client(text: &str, client: &ClientAddress) -> Result<IpAddr, String> {
    let range = parse_range(text).map_err(|error| error.0)?;
    match range.addr().is_ipv6()
        || client.key_of(range.network()) == client.key_of(range.broadcast())
    {
        true => Ok(range.addr()),
        false => Err(format!("{range} is many clients, and a key is one")),
    }
}

impl Reader {
    pub(super) fn new(
        config: &LimitsConfig,
        kind: Kind,
        name: &str,
        values: &AppValues,
    ) -> Result<Self, Fault> {
        let (section, client) = match config.file.section(kind, name) {
            Some(section) if section.matches.is_some() => (section, config.client.clone()),
            Some(section) => (section, Arc::new(section.client())),
            None => return Err(Fault::new(&[kind.label(), name], "there is no such limit")),
        };
        let fault = |field: &str, cause: String| Fault::at(&[kind.label(), name], field, cause);
        let value = |field, source: &Source| {
            Self::value(section, source, values).map_err(|e| fault(field, e))
        };
        let single = |field| {
            let mut sources = section.sources().filter(|&(of, _)| of == field);
            sources
                .next()
                .map(|(_, source)| value(field, source))
                .transpose()
        };
        let set = |field, strictness, matches: &Option<Matches>| {
            MatchSet::new(strictness, clauses(matches).zip(0..), values)
                .map_err(|e| fault(field, e.0))
        };
        let mut overrides = FxHashMap::default();
        for (text, allowance) in &section.overrides {
            let parts: Vec<_> = text
                .splitn(section.key_sources().count(), ',')
                .map(str::trim)
                .collect();
            let key = key_of_texts(section.key_sources(), &parts, &client)
                .map_err(|e| fault("overrides", e))?;
            overrides.extend(key.map(|key| (key, allowance.0)));
        }
        let (fixed_cost, app_cost) = match section.cost.as_ref().map(|cost| &cost.0) {
            None => (1, None),
            Some(Cost::Fixed(cost)) => (*cost, None),
            Some(Cost::App(name)) => (
                1,
                Some(values.get(name).map_err(|cause| fault("cost", cause))?),
            ),
        };
        Ok(Self {
            key: section
                .key_sources()
                .map(|source| value("key", source))
                .collect::<Result<_, _>>()?,
            fixed_cost,
            app_cost,
            plan: single("plan")?,
            plans: section
                .plans
                .iter()
                .map(|(name, plan)| (name.trim().into(), plan.0))
                .collect(),
            overrides,
            default_quota: section.quota(),
            billing_day: single("billing_day")?,
            tenant: single("tenant")?,
            essential: set("essential", Strictness::EveryReading, &section.essential)?,
            optional: set("optional", Strictness::AnyReading, &section.optional)?,
            except: set("except", Strictness::EveryReading, &section.except)?,
            client,
        })
    }

    fn value(section: &Section, source: &Source, values: &AppValues) -> Result<Value, String> {
        Ok(match source.clone() {
            Source::Address => Value::Address,
            Source::Host => Value::Host,
            Source::Header(name) => Value::Header(name),
            Source::Query(name) => Value::Query(name),
            Source::Param(name) => Value::Param(
                name,
                clauses(&section.matches)
                    .flat_map(|c| c.paths.clone())
                    .collect(),
            ),
            Source::App(name) => Value::App(values.get(&name)?),
        })
    }

    pub(super) fn read(&self, facts: &Facts<'_>, demand: &mut Demand) {
        demand.lacks_address = self.try_read(facts, demand).is_err();
    }

    fn try_read(&self, facts: &Facts<'_>, demand: &mut Demand) -> Result<(), UnknownAddress> {
        demand.cost = self
            .app_cost
            .as_ref()
            .and_then(|cost| facts.app_number(cost))
            .unwrap_or(self.fixed_cost);
        demand.key = self.key(facts)?;
        let plan = self
            .plan
            .as_ref()
            .and_then(|plan| plan.with_text(facts, |name| self.plans.get(name))?);
        let day = self
            .billing_day
            .as_ref()
            .and_then(|day| day.with_text(facts, |day| digits(day.trim_ascii()))?);
        self.apply_plan(plan, day, demand);
        if let Some(tenant) = &self.tenant {
            demand.tenant = tenant.key(facts)?;
        }
        if self.essential.holds(facts)? {
            demand.priority = Priority::Essential;
        } else if self.optional.holds(facts)? {
            demand.priority = Priority::Optional;
        }
        Ok(())
    }

    pub(super) fn key(&self, facts: &Facts<'_>) -> Result<Option<Key>, UnknownAddress> {
        match &self.key[..] {
            [] => Ok(None),
            [only] => only.key(facts),
            parts => Ok(join(
                &parts
                    .iter()
                    .map(|part| part.key(facts))
                    .collect::<Result<SmallVec<[_; 8]>, _>>()?,
            )),
        }
    }

    /// The parts of the key as an operator would write them, each cut to `max_len` bytes.
    pub(super) fn key_texts(&self, facts: &Facts<'_>, max_len: usize) -> Vec<String> {
        let text = |part: &Value| match part {
            Value::Address => facts
                .address()
                .map(|address| facts.client.describe(address)),
            _ => part.with_text(facts, |text| {
                let mut text =
                    String::from_utf8_lossy(&text[..text.len().min(max_len + 3)]).into_owned();
                while text.len() > max_len {
                    text.pop();
                }
                text
            }),
        };
        self.key
            .iter()
            .map(|part| text(part).unwrap_or_default())
            .collect()
    }

    #[cfg(feature = "admin")]
    pub(crate) fn plan_named(&self, name: &str) -> Option<&Allowance> {
        self.plans.get(name.as_bytes())
    }

    /// Sets the quota or the limit of a demand that has its key. An override wins over the plan.
    pub(crate) fn apply_plan(
        &self,
        plan: Option<&Allowance>,
        day: Option<u64>,
        demand: &mut Demand,
    ) {
        let of_key = demand
            .key
            .filter(|_| !self.overrides.is_empty())
            .and_then(|key| self.overrides.get(&key));
        match (of_key.or(plan), self.default_quota.is_some()) {
            (None, _) => {}
            (Some(Allowance::Slots(limit)), _) => demand.limit = Some(*limit),
            (Some(Allowance::Quota(quota)), true) => demand.quota = Some(*quota),
            (Some(Allowance::Quota(_unlimited)), false) => demand.limit = Some(u64::MAX),
        }
        if let Some(day @ 1..=31) = day {
            demand.quota = demand
                .quota
                .or(self.default_quota)
                .map(|quota| quota.with_billing_day(day as u8));
        }
    }
}
