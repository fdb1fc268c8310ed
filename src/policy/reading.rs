//! Reads from a request what one section of the file asks for.

use std::sync::Arc;

use http::HeaderName;
use rustc_hash::FxHashMap;

use super::matching::key_text::Client;
use super::matching::param::Param;
use super::matching::set::MatchSet;
use super::matching::source::{AppValue, Facts, rooted};
use super::overrides::Overrides;
use super::top_keys::MAX_TEXT;
use crate::http::address::{ClientAddress, Unidentified};
use crate::http::head::Head;
use crate::http::{cookies, credentials, host};
use crate::key::Key;
use crate::layer::hooks::RequestHook;
use crate::limit::decision::Plan;

/// What a section says about requests.
pub(crate) struct Reading {
    pub(crate) client: Arc<ClientAddress>,
    pub(super) key: Vec<Value>,
    #[cfg(feature = "admin")]
    pub(crate) key_sources: Vec<super::matching::source::Source>,
    pub(crate) except: MatchSet,
    pub(super) plans: FxHashMap<Vec<u8>, Plan>,
    pub(super) overrides: Overrides,
    /// What a request gets without a plan or an override.
    pub(super) default: Plan,
}

/// A `Source` that is ready to be read.
#[derive(Clone)]
pub(super) enum Value {
    Address,
    Host,
    Method,
    Path,
    Header(HeaderName),
    Query(String),
    Cookie(String),
    Param(Arc<Param>),
    App(AppValue),
}

impl Value {
    pub(super) fn with_text<T>(
        &self,
        facts: &Facts<'_>,
        f: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Unidentified> {
        Ok(match self {
            Self::Address => facts
                .address()?
                .map(|address| f(address.to_string().as_bytes())),
            Self::Host => host::hosts(facts.req()).next().map(|host| f(&host)),
            Self::Header(name) => {
                let line = facts.req().headers.get(name);
                line.map(|line| f(&credentials::normalize(name, line.as_bytes())))
            }
            Self::Method => Some(f(&facts.method())),
            Self::Path => Some(f(&rooted(facts.head.path().cleaned()))),
            Self::Query(name) => {
                let pair = facts.query().find(|pair| pair.0 == **name);
                pair.map(|(_, value)| f(value.as_bytes()))
            }
            Self::Cookie(name) => {
                cookies::value(&facts.req().headers, name)?.map(|value| f(&value))
            }
            Self::Param(param) => param.with_value(facts.head.path(), f),
            Self::App(value) => facts.with_app(value, f)?,
        })
    }

    pub(super) fn into_key_hook(
        self,
        client: &Arc<ClientAddress>,
    ) -> RequestHook<Head, Option<Key>> {
        let client = client.clone();
        match self {
            Self::Address => Arc::new(move |head| head.address_key(&client)),
            _ => Arc::new(move |head| self.key(&Facts::new(head, &client))),
        }
    }

    fn key(&self, facts: &Facts<'_>) -> Result<Option<Key>, Unidentified> {
        self.with_text(facts, |text| Key::new(text))
    }
}

impl Reading {
    pub(super) fn facts<'a>(&'a self, head: &'a Head) -> Facts<'a> {
        Facts::new(head, &self.client)
    }

    pub(crate) fn plan_named(&self, name: &[u8]) -> Option<&Plan> {
        self.plans.get(name)
    }

    /// Reads only as much as the overrides need. Reading `key` has already reported a missing address.
    pub(super) fn client_of(&self, facts: &Facts<'_>, key: Option<Key>) -> Client {
        let mut client = Client {
            key,
            ..Client::default()
        };
        let is_address = |part| matches!(part, &Value::Address);
        if !self.overrides.is_empty() && self.key.iter().any(is_address) {
            client.address = facts.address().ok().flatten();
        }
        if self.overrides.has_ranges() {
            let other = |part: &Value| match part {
                Value::Address => None,
                _ => part.key(facts).ok().flatten(),
            };
            client.others = Key::of_parts(self.key.iter().map(other));
        }
        client
    }

    /// An override wins over the plan that a request names.
    pub(crate) fn plan_of(
        &self,
        client: &Client,
        named: Option<&Plan>,
        billing_day: Option<u64>,
    ) -> Option<Plan> {
        let usual = named.unwrap_or(&self.default);
        let plan = self.overrides.find(client, usual).or(named.copied());
        match (plan.unwrap_or(self.default), billing_day) {
            (Plan::Quota(quota), Some(day @ 1..=31)) => {
                Some(Plan::Quota(quota.with_billing_day(day as u8)))
            }
            _ => plan,
        }
    }

    /// The parts of the key as an operator would write them, cut to [`MAX_TEXT`] bytes in all.
    pub(super) fn key_texts(&self, head: &Head) -> Vec<String> {
        let facts = self.facts(head);
        let max_len = MAX_TEXT / self.key.len();
        let cut = |text: &[u8]| {
            let mut text =
                String::from_utf8_lossy(&text[..text.len().min(max_len + 3)]).into_owned();
            while text.len() > max_len {
                text.pop();
            }
            text
        };
        let text = |part: &Value| match part {
            Value::Address => facts
                .address()
                .ok()?
                .map(|address| self.client.describe(address)),
            _ => part.with_text(&facts, cut).ok()?,
        };
        self.key
            .iter()
            .map(|part| text(part).unwrap_or_default())
            .collect()
    }
}
