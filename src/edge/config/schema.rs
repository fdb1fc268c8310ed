//! The fields of the limits file.

use std::collections::BTreeMap;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;

use super::values::{KeySource, List, Path, Proxies, Size, Text};
#[cfg(feature = "redis")]
use crate::limiter::redis::{OnFailure, RedisStore};
use crate::protocol::ClientAddress;
use crate::value::Quota;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(super) struct File {
    pub(super) redis: Option<Redis>,
    pub(super) rate: BTreeMap<String, Section>,
    pub(super) bulkhead: BTreeMap<String, Section>,
}

/// One limit of either kind, so that a field under the wrong kind gets a helpful error.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a named table such as [rate.api] or [bulkhead.search]"
)]
pub(super) struct Section {
    pub(super) quota: Option<List<Text<Quota>>>,
    pub(super) limit: Option<Size>,
    pub(super) reserved: u64,
    pub(super) wait: Option<Text<Duration>>,
    pub(super) max_queue: Option<u64>,
    pub(super) key: Option<Text<KeySource>>,
    pub(super) trusted_proxies: Option<List<Text<Proxies>>>,
    pub(super) forwarded_header: Option<Text<HeaderName>>,
    pub(super) ipv6_prefix: Option<u8>,
    pub(super) max_keys: Option<usize>,
    pub(super) only: Option<List<Text<Path>>>,
    pub(super) headers: bool,
    pub(super) x_headers: bool,
    pub(super) obey_retry_after: Option<Text<Duration>>,
    pub(super) handle: bool,
    pub(super) fast_clock: bool,
    pub(super) shared: bool,
    pub(super) shadow: bool,
}

#[cfg(feature = "redis")]
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct Redis {
    pub(super) url: List<String>,
    #[serde(default)]
    pub(super) cluster: bool,
    pub(super) sentinel: Option<String>,
    pub(super) timeout: Option<Text<Duration>>,
    on_failure: Option<Text<OnFailure>>,
    pub(super) replicas: Option<u32>,
    prefix: Option<String>,
    pub(super) lease: Option<Text<Duration>>,
}

/// Without the feature, the check refuses whatever the table holds.
#[cfg(not(feature = "redis"))]
#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Redis {}

/// A right value for each field, to show beside a wrong one.
pub(super) fn example(field: &str) -> Option<&'static str> {
    Some(match field {
        "quota" => r#""100/s burst 10""#,
        "limit" => "8, or limit = { min = 4, max = 256 }",
        "min" | "max" | "reserved" | "replicas" => "4",
        "wait" | "timeout" => r#""50ms""#,
        "lease" | "obey_retry_after" => r#""10s""#,
        "max_queue" | "max_keys" => "1000",
        "key" => r#""ip", or key = "header:x-api-key""#,
        "trusted_proxies" => r#"["10.0.0.0/8"]"#,
        "forwarded_header" => r#""forwarded""#,
        "ipv6_prefix" => "56",
        "only" => r#"["/search"]"#,
        "headers" | "x_headers" | "handle" | "fast_clock" | "shared" | "shadow" | "cluster" => {
            "false"
        }
        "url" => r#""redis://127.0.0.1:6379""#,
        "sentinel" => r#""mymaster""#,
        "on_failure" => r#""local""#,
        "prefix" => r#""weir""#,
        _ => return None,
    })
}

impl File {
    pub(super) fn sections(&self) -> impl Iterator<Item = (&'static str, &str, &Section)> {
        let kinds = [("rate", &self.rate), ("bulkhead", &self.bulkhead)].into_iter();
        kinds.flat_map(|(kind, sections)| {
            sections.iter().map(move |(name, section)| (kind, &**name, section))
        })
    }
}

impl Section {
    /// `None` if there is none, or there are too many.
    pub(super) fn quota(&self) -> Option<Quota> {
        let List(quotas) = self.quota.as_ref().filter(|list| !list.0.is_empty())?;
        quotas.iter().try_fold(Quota::UNLIMITED, |all, &Text(one)| all.checked_and(one))
    }

    /// For a section that has been checked.
    pub(super) fn address(&self) -> Option<ClientAddress> {
        self.key.as_ref().filter(|key| key.0 == KeySource::Address)?;
        let proxies =
            self.trusted_proxies.iter().flat_map(|list| &list.0).flat_map(|proxies| &proxies.0.0);
        let mut address = ClientAddress::new()
            .trusted_proxies(proxies)
            .expect("ranges are checked as they are read");
        if let Some(Text(header)) = &self.forwarded_header {
            address = address.forwarded_header(header.clone());
        }
        Some(self.ipv6_prefix.into_iter().fold(address, ClientAddress::ipv6_prefix))
    }
}

#[cfg(feature = "redis")]
impl Redis {
    /// It connects only once a limit uses it.
    pub(super) fn store(&self) -> Result<RedisStore, crate::value::ConfigError> {
        let mut store = match (&self.sentinel, &self.url.0[..]) {
            (Some(primary), urls) => RedisStore::sentinel(urls, primary)?,
            (None, [url]) if !self.cluster => RedisStore::new(url)?,
            (None, urls) => RedisStore::cluster(urls)?,
        };
        store = self.timeout.iter().fold(store, |store, timeout| store.timeout(timeout.0));
        store = self.on_failure.iter().fold(store, |store, choice| store.on_failure(choice.0));
        store = self.lease.iter().fold(store, |store, lease| store.lease(lease.0));
        store = self.prefix.iter().fold(store, |store, prefix| store.prefix(prefix));
        Ok(store.replicas(self.replicas.unwrap_or(1)))
    }
}
