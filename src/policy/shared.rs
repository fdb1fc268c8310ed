//! The limits of a file that are kept in Redis.

use std::time::Duration;

use super::file::fault::{Fault, enforce};
use super::file::forms::Text;
use super::file::schema::{File, Redis, Section};
use super::file::values::Fallback;
use crate::error::ConfigError;
use crate::layer::limiter::AnyLimiter;
use crate::limit::decision::Plan;
use crate::redis::backend::OnFailure;
use crate::redis::bulkhead::limiter::RedisBulkhead;
use crate::redis::rate::limiter::RedisRateLimiter;
use crate::redis::store::RedisStore;

/// It is opened when the first shared limit is made.
#[derive(Clone, Default)]
pub(super) struct StoreSlot(pub(super) Option<RedisStore>);

fn open(redis: &Redis) -> Result<RedisStore, Fault> {
    let urls: Vec<_> = redis.url.0.iter().map(|url| &url.0.0).collect();
    let store = match (&redis.sentinel, &urls[..]) {
        (Some(primary), _) => RedisStore::sentinel(urls, primary),
        (None, [url]) if !redis.cluster => RedisStore::new(url),
        (None, _) => RedisStore::cluster(urls),
    };
    let mut store = store.map_err(|error| Fault::new(&["redis", "url"], error))?;
    if let Some(timeout) = redis.timeout {
        store = store.timeout(timeout.0);
    }
    if let Some(lease) = redis.lease {
        store = store.lease(lease.0);
    }
    if let Some(prefix) = &redis.prefix {
        store = store.prefix(prefix);
    }
    Ok(store
        .on_failure(on_failure(redis, None))
        .replicas(redis.replicas.unwrap_or(1)))
}

fn on_failure(redis: &Redis, of_section: Option<Text<Fallback>>) -> OnFailure {
    match of_section.or(redis.on_failure).map(|choice| choice.0) {
        None | Some(Fallback::Local) => OnFailure::Local,
        Some(Fallback::Allow) => OnFailure::Allow,
        Some(Fallback::Refuse) => OnFailure::Refuse,
    }
}

fn prefetch(section: &Section) -> Duration {
    section.prefetch.map_or(Duration::ZERO, |horizon| horizon.0)
}

pub(super) fn check_table(redis: &Redis) -> Result<(), Fault> {
    let bad_timeout = redis
        .timeout
        .is_some_and(|time| !RedisStore::TIMEOUTS.contains(&time.0));
    let bad_lease = redis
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
    open(redis).map(drop)
}

pub(super) fn check_limit(path: &[&str], section: &Section) -> Result<(), Fault> {
    let check = |field, plan| {
        let at = |field| move |error: ConfigError| Fault::at(path, field, error);
        match plan {
            Plan::Slots(limit) => RedisBulkhead::check(limit).map_err(at(field)),
            Plan::Quota(quota) => {
                RedisRateLimiter::check(&quota, Duration::ZERO).map_err(at(field))?;
                RedisRateLimiter::check(&quota, prefetch(section)).map_err(at("prefetch"))
            }
        }
    };
    let field = if section.quota.is_some() {
        "quota"
    } else {
        "limit"
    };
    check(field, section.default_plan())?;
    section
        .all_plans()
        .try_for_each(|(field, _, plan)| check(field, plan))
}

impl StoreSlot {
    pub(super) fn is_open(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn limiter(
        &mut self,
        redis: &Redis,
        name: &str,
        section: &Section,
    ) -> Result<AnyLimiter, Fault> {
        let store = self.0.take().map_or_else(|| open(redis), Ok)?;
        let store = self.0.insert(store);
        let limit = match section.default_plan() {
            Plan::Quota(quota) => {
                RedisRateLimiter::new(store, name, quota).map(AnyLimiter::RedisRate)
            }
            Plan::Slots(limit) => {
                RedisBulkhead::new(store, name, limit).map(AnyLimiter::RedisBulkhead)
            }
        };
        limit.map_err(|error| Fault::new(&["redis"], error))
    }
}

pub(super) fn tune(limiter: &AnyLimiter, file: &File, section: &Section) {
    let Some(redis) = &file.redis else { return };
    let on_failure = on_failure(redis, section.on_failure);
    match (limiter, section.default_plan()) {
        (AnyLimiter::RedisRate(RedisRateLimiter(rate)), Plan::Quota(quota)) => {
            rate.set_quota(quota);
            rate.set_prefetch_horizon(prefetch(section));
            rate.replica.set_on_failure(on_failure);
        }
        (AnyLimiter::RedisBulkhead(RedisBulkhead(bulkhead)), Plan::Slots(size)) => {
            bulkhead.set_limit(size);
            bulkhead.replica.set_on_failure(on_failure);
        }
        _ => unreachable!("the file was checked when it was read"),
    }
}
