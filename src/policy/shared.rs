//! The limits of a file that are kept in Redis.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::file::check::enforce;
use super::file::fault::Fault;
use super::file::schema::{Redis, Section};
use super::file::values::Allowance;
use super::limits::{Limiter, Limits};
use crate::bulkhead::limiter::Size;
use crate::error::ConfigError;
use crate::limit::interface::Limit;
use crate::redis::bulkhead::limiter::RedisBulkhead;
use crate::redis::bulkhead::shared::SharedBulkhead;
use crate::redis::link::OnFailure;
use crate::redis::rate::limiter::RedisRateLimiter;
use crate::redis::rate::shared::SharedRate;
use crate::redis::store::RedisStore;

/// It is opened when the first shared limit is made.
#[derive(Clone, Default)]
pub(super) struct Store(Option<RedisStore>);

impl Limits {
    /// The store of the `[redis]` table, once a shared limit is in use.
    pub fn store(&self) -> Option<RedisStore> {
        self.registry().store.0.clone()
    }
}

impl Limiter for RedisRateLimiter {
    const IS_RATE: bool = true;

    fn from_any(limit: &dyn Any) -> Option<Self> {
        limit.downcast_ref().cloned().map(Self)
    }
}

impl Limiter for RedisBulkhead {
    const IS_RATE: bool = false;

    fn from_any(limit: &dyn Any) -> Option<Self> {
        limit.downcast_ref().cloned().map(Self)
    }
}

fn open(r: &Redis) -> Result<RedisStore, Fault> {
    let urls: Vec<_> = r.url.0.iter().map(|url| &url.0.0).collect();
    let store = match (&r.sentinel, &urls[..]) {
        (Some(primary), _) => RedisStore::sentinel(urls, primary),
        (None, [url]) if !r.cluster => RedisStore::new(url),
        (None, _) => RedisStore::cluster(urls),
    };
    let mut store = store.map_err(|error| Fault::new(&["redis", "url"], error))?;
    store = r
        .timeout
        .iter()
        .fold(store, |store, timeout| store.timeout(timeout.0));
    store = r
        .lease
        .iter()
        .fold(store, |store, lease| store.lease(lease.0));
    store = r
        .prefix
        .iter()
        .fold(store, |store, prefix| store.prefix(prefix));
    Ok(store
        .on_failure(on_failure(r, None))
        .replicas(r.replicas.unwrap_or(1)))
}

fn on_failure(r: &Redis, section: Option<&Section>) -> OnFailure {
    match section
        .and_then(|section| section.on_failure)
        .or(r.on_failure)
        .map(|choice| choice.0)
    {
        None | Some(super::file::values::OnFailure::Local) => OnFailure::Local,
        Some(super::file::values::OnFailure::Allow) => OnFailure::Allow,
        Some(super::file::values::OnFailure::Refuse) => OnFailure::Refuse,
    }
}

fn prefetch(section: &Section) -> Duration {
    section.prefetch.map_or(Duration::ZERO, |horizon| horizon.0)
}

pub(super) fn check_table(r: &Redis) -> Result<(), Fault> {
    let bad_timeout = r
        .timeout
        .is_some_and(|time| !RedisStore::TIMEOUTS.contains(&time.0));
    let bad_lease = r
        .lease
        .is_some_and(|time| !RedisStore::LEASES.contains(&time.0));
    enforce(
        &["redis"],
        &[
            (
                bad_timeout,
                "timeout",
                "this must be above zero, and at most a minute",
            ),
            (bad_lease, "lease", "this must be from 100 ms to a day"),
        ],
    )?;
    open(r).map(drop)
}

pub(super) fn check_limit(path: &[&str], section: &Section) -> Result<(), Fault> {
    let check = |field, allowance| {
        let at = |field| move |error: ConfigError| Fault::at(path, field, error);
        match allowance {
            Allowance::Slots(limit) => RedisBulkhead::check(limit).map_err(at(field)),
            Allowance::Quota(quota) => {
                RedisRateLimiter::check(&quota, Duration::ZERO).map_err(at(field))?;
                RedisRateLimiter::check(&quota, prefetch(section)).map_err(at("prefetch"))
            }
        }
    };
    match (section.quota(), section.size()) {
        (Some(quota), _) => check("quota", Allowance::Quota(quota))?,
        (_, Some(Size::Fixed(limit))) => check("limit", Allowance::Slots(limit))?,
        _ => {}
    }
    section
        .allowances()
        .try_for_each(|(field, _, allowance)| check(field, allowance))
}

impl Store {
    pub(super) fn is_open(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn limit(
        &mut self,
        r: &Redis,
        name: &str,
        section: &Section,
    ) -> Result<Arc<dyn Limit>, Fault> {
        let store = self.0.take().map_or_else(|| open(r), Ok)?;
        let store = self.0.insert(store);
        let limit = match (section.quota(), section.size()) {
            (Some(quota), _) => {
                RedisRateLimiter::new(store, name, quota).map(|rate| Arc::new(rate.0) as _)
            }
            (_, Some(Size::Fixed(limit))) => {
                RedisBulkhead::new(store, name, limit).map(|b| Arc::new(b.0) as _)
            }
            _ => unreachable!("the file was checked when it was read"),
        };
        limit.map_err(|error| Fault::new(&["redis"], error))
    }
}

pub(super) fn tune(limit: &dyn Limit, r: &Redis, section: &Section) {
    let (limit, on_failure) = (limit as &dyn Any, on_failure(r, Some(section)));
    if let (Some(rate), Some(quota)) = (limit.downcast_ref::<Arc<SharedRate>>(), section.quota()) {
        rate.set_quota(quota);
        rate.set_prefetch_horizon(prefetch(section));
        rate.replica.set_on_failure(on_failure);
    } else if let (Some(bulkhead), Some(Size::Fixed(size))) =
        (limit.downcast_ref::<Arc<SharedBulkhead>>(), section.size())
    {
        bulkhead.set_limit(size);
        bulkhead.replica.set_on_failure(on_failure);
    }
}
