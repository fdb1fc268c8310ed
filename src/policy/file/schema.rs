//! The fields of the limits file. Their comments become the descriptions in its JSON Schema.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;

use super::address_fields::AddressFields;
use super::forms::{AnyForm, List, Text, optional, plain};
use super::matches::Matches;
use super::values::{Cost, Fallback, Path, Proxies, Url};
use crate::bulkhead::limiter::Size;
use crate::http::address::ClientAddress;
use crate::http::counted::Counted;
use crate::layer::builder::conflicts::{Setting, Settings};
use crate::limit::decision::Plan;
use crate::limit::labels::Kind;
use crate::policy::matching::key_text::{Part, check_count};
use crate::policy::matching::source::Source;
use crate::quota::value::Quota;
use crate::time::Nanos;

/// The limits of a service that uses tower-weir.
#[derive(Clone, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct File {
    pub(crate) requests: Requests,
    pub(crate) redis: Option<Redis>,
    pub(crate) state: Option<State>,
    /// Limits on how often requests start, by name.
    pub(super) rate: BTreeMap<String, Section>,
    /// Limits on how many requests run at once, by name.
    pub(super) bulkhead: BTreeMap<String, Section>,
}

/// What holds for every request that goes through `limits.layer()`.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Requests {
    /// The proxies whose forwarding header is believed: ranges, addresses, or "unix". An empty list says that there is no proxy.
    pub(super) trusted_proxies: Option<List<Text<Proxies>>>,
    /// How many proxies every request passes. The client is that many entries from the right of the forwarding header.
    #[serde(deserialize_with = "optional")]
    pub(super) proxy_hops: Option<usize>,
    /// The header that those proxies write. The default is X-Forwarded-For.
    pub(super) forwarded_header: Option<Text<HeaderName>>,
    /// IPv6 addresses that share this many bits are one client. The default is 56.
    #[serde(deserialize_with = "optional")]
    pub(super) ipv6_prefix: Option<u8>,
    /// These requests get a 403. This is checked first.
    pub(crate) block: Option<Matches>,
    /// No limit applies to these requests.
    pub(crate) exempt: Option<Matches>,
}

// One type serves both kinds, so that a field under the wrong kind gets a helpful error.
/// One limit.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a named table such as [rate.api] or [bulkhead.search]"
)]
pub(crate) struct Section {
    /// The requests to which `limits.layer()` applies this limit. Without it, code attaches the limit by name.
    #[serde(rename = "match")]
    pub(crate) matches: Option<Matches>,
    /// The requests that this limit leaves out.
    pub(crate) except: Option<Matches>,
    /// A rate limit's quota, such as "100/s burst 10", "5 in any 10min" or "1000 per calendar day".
    pub(crate) quota: Option<List<Text<Quota>>>,
    /// A bulkhead's number of slots, or the range within which it finds its own.
    pub(super) limit: Option<AnyForm<Size>>,
    /// How many slots only essential requests may use.
    #[serde(deserialize_with = "plain")]
    pub(crate) reserved: u64,
    /// How long a request may wait, such as "50ms" or "forever". By default it is refused at once.
    pub(crate) wait: Option<Text<Duration>>,
    /// How many requests may wait. The default is 1024.
    #[serde(deserialize_with = "optional")]
    pub(crate) max_queue: Option<u64>,
    /// Gives each value of these sources a limit of its own.
    pub(crate) key: Option<List<Text<Source>>>,
    /// How many tokens or slots a request takes: a number, "app:NAME", or in a bulkhead "body" for its size in bytes. The default is 1.
    pub(crate) cost: Option<AnyForm<Cost>>,
    /// Where the name of a request's plan comes from.
    pub(crate) plan: Option<Text<Source>>,
    /// The quota or the limit of each plan.
    pub(crate) plans: BTreeMap<String, AnyForm<Plan>>,
    /// The quota or the limit of single keys, or of each client in a range of addresses. It wins over their plan.
    pub(crate) overrides: BTreeMap<String, AnyForm<Plan>>,
    /// Where the day comes from on which a key's calendar month starts.
    pub(crate) billing_day: Option<Text<Source>>,
    /// The HTTP statuses and gRPC codes that keep their charge. Other responses give it back.
    pub(crate) count: Option<List<AnyForm<Counted>>>,
    /// How long a key is locked out once it has used up its quota.
    pub(crate) lock: Option<Text<Duration>>,
    /// The requests that a bulkhead serves first.
    pub(crate) essential: Option<Matches>,
    /// The requests that a bulkhead serves last.
    pub(crate) optional: Option<Matches>,
    /// Shares a bulkhead's slots fairly between the values of this source.
    pub(crate) tenant: Option<Text<Source>>,
    /// The weight of a tenant on each plan. Any other has 1.
    pub(crate) tenant_weights: BTreeMap<String, AnyForm<u32>>,
    /// How long a client may stall before it can lose its slots, or "forever". The default is "10s".
    pub(crate) stall_timeout: Option<Text<Duration>>,
    /// For a limit without `match`: the proxies whose forwarding header is believed, in place of those in `requests`.
    pub(super) trusted_proxies: Option<List<Text<Proxies>>>,
    /// For a limit without `match`: how many proxies every request passes.
    #[serde(deserialize_with = "optional")]
    pub(super) proxy_hops: Option<usize>,
    /// For a limit without `match`: the header that those proxies write.
    pub(super) forwarded_header: Option<Text<HeaderName>>,
    /// For a limit without `match`: IPv6 addresses that share this many bits are one client.
    #[serde(deserialize_with = "optional")]
    pub(super) ipv6_prefix: Option<u8>,
    /// How many keys are held in memory. The default is 100000.
    #[serde(deserialize_with = "optional")]
    pub(crate) max_keys: Option<usize>,
    /// For a limit without `match`: it applies only to these paths and all below them.
    pub(crate) only: Option<List<Text<Path>>>,
    /// Sends the RateLimit and RateLimit-Policy headers.
    #[serde(deserialize_with = "plain")]
    pub(crate) headers: bool,
    /// Sends the X-RateLimit headers.
    #[serde(deserialize_with = "plain")]
    pub(crate) x_headers: bool,
    /// For clients: pauses for up to this long when the far side sends Retry-After.
    pub(crate) obey_retry_after: Option<Text<Duration>>,
    /// For clients: spends no more than the far side says is left, and pauses for up to this long.
    pub(crate) obey_remaining: Option<Text<Duration>>,
    /// Gives handlers a `Charge` or a `Slot`.
    #[serde(deserialize_with = "plain")]
    pub(crate) handle: bool,
    /// This has no effect.
    #[serde(deserialize_with = "plain")]
    pub(crate) fast_clock: bool,
    /// Keeps the limit in Redis, so that all replicas share it.
    #[serde(deserialize_with = "plain")]
    pub(crate) shared: bool,
    /// What this shared limit does while Redis is down: "local", "allow" or "refuse".
    pub(crate) on_failure: Option<Text<Fallback>>,
    /// Each replica buys up to this much of its demand from Redis ahead of time, such as "50ms".
    pub(crate) prefetch: Option<Text<Duration>>,
    /// Counts what would be refused, but refuses and delays nothing.
    #[serde(deserialize_with = "plain")]
    pub(crate) shadow: bool,
    /// Lets the admin routes name the keys that are refused most.
    #[serde(deserialize_with = "plain")]
    pub(crate) show_keys: bool,
}

/// Where shared limits are kept.
#[derive(Clone, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Redis {
    /// The server, or several nodes of a cluster, or several sentinels.
    pub(crate) url: List<AnyForm<Url>>,
    /// The URLs are nodes of a Redis Cluster.
    #[serde(default, deserialize_with = "plain")]
    pub(crate) cluster: bool,
    /// The URLs are sentinels, and this is their name for the primary.
    pub(crate) sentinel: Option<String>,
    /// How long Redis may be silent before it counts as down. By default it follows the round trip.
    pub(crate) timeout: Option<Text<Duration>>,
    /// What limits do while Redis is down: "local", "allow" or "refuse".
    pub(crate) on_failure: Option<Text<Fallback>>,
    /// The least number of replicas to assume during an outage. They also count themselves.
    #[serde(default, deserialize_with = "optional")]
    pub(crate) replicas: Option<u32>,
    /// The start of every Redis key. The default is "weir".
    pub(crate) prefix: Option<String>,
    /// How long a dead replica keeps its slots. The default is "10s".
    pub(crate) lease: Option<Text<Duration>>,
}

/// Where local rate limits are saved, so that they survive a restart.
#[derive(Clone, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct State {
    /// The state file, relative to this file. It is created if it is missing.
    pub(crate) path: Text<PathBuf>,
}

/// A right value for each field, to show beside a wrong one.
pub(super) fn example(field: &str) -> Option<&'static str> {
    Some(match field {
        "quota" => r#""100/s burst 10""#,
        "limit" => "8, or limit = { min = 4, max = 256 }",
        "min" | "max" | "replicas" | "cost" => "4",
        "proxy_hops" => "2",
        "reserved" => "2, with limit = 8 or limit = { min = 4, max = 256 }",
        "wait" | "timeout" | "prefetch" => r#""50ms""#,
        "lease" | "obey_retry_after" | "obey_remaining" | "lock" | "stall_timeout" => r#""10s""#,
        "max_queue" | "max_keys" => "1000",
        "key" => r#""ip", or key = "header:x-api-key""#,
        "tenant" => r#""host""#,
        "tenant_weights" => "{ pro = 4, enterprise = 16 }",
        "plan" | "billing_day" => r#""app:NAME""#,
        "match" | "except" | "block" | "exempt" | "essential" | "optional" => {
            r#"{ path = "/login" }"#
        }
        "has" | "lacks" => r#""header:authorization""#,
        "contains" => r#"{ "header:user-agent" = ["bot", "spider"] }"#,
        "state" => r#"{ path = "weir.state" }"#,
        "path" => r#""/users/{id}""#,
        "count" => r#"[401, "UNAUTHENTICATED"]"#,
        "trusted_proxies" | "address" => r#"["10.0.0.0/8"]"#,
        "forwarded_header" => r#""forwarded""#,
        "ipv6_prefix" => "56",
        "only" => r#"["/search"]"#,
        "headers" | "x_headers" | "handle" | "fast_clock" | "shared" | "shadow" | "cluster"
        | "show_keys" => "false",
        "url" => r#""redis://127.0.0.1:6379""#,
        "sentinel" => r#""mymaster""#,
        "on_failure" => r#""local""#,
        "prefix" => r#""weir""#,
        _ => return None,
    })
}

impl File {
    pub(crate) fn sections(&self) -> impl Iterator<Item = (Kind, &str, &Section)> {
        let kinds = [(Kind::Rate, &self.rate), (Kind::Bulkhead, &self.bulkhead)].into_iter();
        kinds.flat_map(|(kind, sections)| {
            sections
                .iter()
                .map(move |(name, section)| (kind, &**name, section))
        })
    }

    pub(crate) fn section(&self, kind: Kind, name: &str) -> Option<&Section> {
        match kind {
            Kind::Rate => self.rate.get(name),
            Kind::Bulkhead => self.bulkhead.get(name),
        }
    }
}

impl Requests {
    pub(super) fn address_fields(&self) -> AddressFields<'_> {
        AddressFields {
            proxies: self.trusted_proxies.as_ref(),
            hops: self.proxy_hops,
            header: self.forwarded_header.as_ref(),
            ipv6_prefix: self.ipv6_prefix,
        }
    }
}

impl Section {
    pub(super) fn address_fields(&self) -> AddressFields<'_> {
        AddressFields {
            proxies: self.trusted_proxies.as_ref(),
            hops: self.proxy_hops,
            header: self.forwarded_header.as_ref(),
            ipv6_prefix: self.ipv6_prefix,
        }
    }

    /// Its own address settings, if it has any, and those of `requests` for the rest.
    pub(crate) fn client(&self, requests: &Requests) -> Option<ClientAddress> {
        let own = self.address_fields();
        (own != AddressFields::default()).then(|| own.or(requests.address_fields()).client())
    }

    pub(super) fn counts_bytes(&self) -> bool {
        matches!(self.cost, Some(AnyForm(Cost::Body)))
    }

    /// The key that an entry of `overrides` names.
    pub(crate) fn parts_of_override(&self, text: &str) -> Result<Vec<Part>, String> {
        let len = self.key_sources().count();
        let texts = text.splitn(len, ',');
        check_count(len, texts.clone().count())?;
        let part = |(source, text): (&Source, &str)| {
            Part::parse(source, text.trim()).map_err(|cause| match source {
                // The parts may be in the wrong order, and the cause would then quote a secret.
                Source::Address if len > 1 => {
                    "the part for `ip` is neither an address nor a range".into()
                }
                _ => cause,
            })
        };
        self.key_sources().zip(texts).map(part).collect()
    }

    /// What a request gets without a plan or an override. An adaptive limit has its largest size here.
    pub(crate) fn default_plan(&self) -> Plan {
        match self.size() {
            Some(Size::Fixed(limit)) => Plan::Slots(limit),
            Some(Size::Adaptive(range)) => Plan::Slots(*range.end()),
            None => Plan::Quota(self.quota().unwrap_or(Quota::UNLIMITED)),
        }
    }

    /// `None` if there is none, or there are too many.
    pub(crate) fn quota(&self) -> Option<Quota> {
        let List(quotas) = self.quota.as_ref().filter(|list| !list.0.is_empty())?;
        quotas
            .iter()
            .try_fold(Quota::UNLIMITED, |all, &Text(one)| all.checked_and(one))
    }

    pub(crate) fn size(&self) -> Option<Size> {
        self.limit.as_ref().map(|size| size.0.clone())
    }

    pub(crate) fn key_sources(&self) -> impl Iterator<Item = &Source> + Clone {
        self.key
            .iter()
            .flat_map(|list| &list.0)
            .map(|source| &source.0)
    }

    /// Every match, with the field that has it.
    pub(super) fn all_matches(&self) -> [(&'static str, &Option<Matches>); 4] {
        [
            ("match", &self.matches),
            ("except", &self.except),
            ("essential", &self.essential),
            ("optional", &self.optional),
        ]
    }

    /// Every source, with the field that has it.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (&'static str, &Source)> {
        let single = [
            ("plan", &self.plan),
            ("tenant", &self.tenant),
            ("billing_day", &self.billing_day),
        ];
        let single = single
            .into_iter()
            .filter_map(|(field, source)| Some((field, &source.as_ref()?.0)));
        self.key_sources()
            .map(|source| ("key", source))
            .chain(single)
    }

    /// Every plan and override, with its field and its name.
    pub(crate) fn all_plans(&self) -> impl Iterator<Item = (&'static str, &str, Plan)> {
        let tables = [("plans", &self.plans), ("overrides", &self.overrides)].into_iter();
        tables.flat_map(|(field, table)| {
            table
                .iter()
                .map(move |(name, value)| (field, &**name, value.0))
        })
    }

    /// The default quota, and those of the plans and overrides.
    pub(super) fn quotas(&self) -> impl Iterator<Item = Quota> {
        self.quota()
            .into_iter()
            .chain(self.all_plans().filter_map(|(.., plan)| match plan {
                Plan::Quota(quota) => Some(quota),
                Plan::Slots(_) => None,
            }))
    }

    /// The length of its longest calendar period.
    pub(super) fn longest_calendar(&self) -> Option<Nanos> {
        let parts = self.quotas().flat_map(|quota| quota.parts().to_vec());
        let calendars = parts.filter(|part| part.is_calendar());
        calendars.map(|part| part.usual_period()).max()
    }

    pub(crate) fn settings(&self) -> Settings {
        let by_address_alone = self.key_sources().eq([&Source::Address]);
        let has_plans = self.all_plans().next().is_some();
        let has_priorities = self.essential.is_some() || self.optional.is_some();
        let is_adaptive = matches!(self.size(), Some(Size::Adaptive(_)));
        let has_app_cost = matches!(self.cost, Some(AnyForm(Cost::App(_))));
        let gives_handle = self.handle || (has_app_cost && self.quota.is_some());
        Settings::from_iter([
            (by_address_alone, Setting::KeyByAddress),
            (self.key.is_some() && !by_address_alone, Setting::Key),
            (self.only.is_some(), Setting::Only),
            (self.cost.is_some(), Setting::Cost),
            (self.counts_bytes(), Setting::CostByBody),
            (!self.tenant_weights.is_empty(), Setting::TenantWeight),
            (self.stall_timeout.is_some(), Setting::StallTimeout),
            (has_plans || self.billing_day.is_some(), Setting::Plan),
            (has_priorities, Setting::Priority),
            (self.tenant.is_some(), Setting::Tenant),
            (self.headers, Setting::Headers),
            (self.x_headers, Setting::XHeaders),
            (self.count.is_some(), Setting::Count),
            (self.obey_retry_after.is_some(), Setting::ObeyRetryAfter),
            (self.obey_remaining.is_some(), Setting::ObeyRemaining),
            (self.lock.is_some(), Setting::LockOut),
            (is_adaptive, Setting::Adaptive),
            (self.shared, Setting::Shared),
            (self.reserved > 0, Setting::Reserved),
            (self.except.is_some(), Setting::Except),
            (gives_handle, Setting::Handle),
            (self.prefetch.is_some(), Setting::Prefetch),
        ])
    }
}
