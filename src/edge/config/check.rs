//! What must hold between the fields of a file, and between a file and the one before it.

use super::Fault;
use super::schema::{File, Redis, Section};
use super::values::{KeySource, Range, Size};
use crate::limiter::check_name;
#[cfg(feature = "redis")]
use crate::limiter::redis::{RedisBulkhead, RedisRateLimiter, RedisStore};

/// Whether it is broken, the field to blame, and why.
type Rule<'a> = (bool, &'a str, &'a str);

fn enforce(path: &[&str], rules: &[Rule<'_>]) -> Result<(), Fault> {
    let broken = rules.iter().find(|rule| rule.0);
    broken.map_or(Ok(()), |&(_, field, cause)| Err(Fault::new(&[path, &[field]].concat(), cause)))
}

pub(super) fn file(file: &File) -> Result<(), Fault> {
    file.redis.as_ref().map_or(Ok(()), redis)?;
    for (kind, name, section) in file.sections() {
        let path = [kind, name];
        check_name(name).map_err(|error| Fault::new(&path, error))?;
        if kind == "rate" { rate(&path, section) } else { bulkhead(&path, section) }?;
        either(&path, section, file.redis.is_some())?;
    }
    Ok(())
}

fn rate(path: &[&str], s: &Section) -> Result<(), Fault> {
    const MISPLACED: &str = "this belongs to a [bulkhead.*], not to a rate limit";
    enforce(
        path,
        &[
            (s.limit.is_some(), "limit", MISPLACED),
            (s.reserved > 0, "reserved", MISPLACED),
            (s.quota().is_none(), "quota", "a rate limit needs one to four quotas"),
            (
                s.fast_clock && !cfg!(feature = "quanta"),
                "fast_clock",
                "this needs tower-weir's `quanta` feature",
            ),
            (
                s.fast_clock && s.shared,
                "fast_clock",
                "this contradicts `shared`, which uses Redis's clock",
            ),
            (
                s.obey_retry_after.is_some() && s.shared,
                "obey_retry_after",
                "this contradicts `shared`: a pause is not shared",
            ),
        ],
    )?;
    #[cfg(feature = "redis")]
    if let Some(quota) = s.quota().filter(|_| s.shared) {
        RedisRateLimiter::check(quota)
            .map_err(|error| Fault::new(&[path, &["quota"]].concat(), error))?;
    }
    Ok(())
}

fn bulkhead(path: &[&str], s: &Section) -> Result<(), Fault> {
    const MISPLACED: &str = "this belongs to a [rate.*], not to a bulkhead";
    let (adaptive, min, max) = match s.limit {
        Some(Size::Adaptive(Range { min, max })) => (true, min, max),
        Some(Size::Fixed(limit)) => (false, limit, limit),
        None => (false, 0, 0),
    };
    enforce(
        path,
        &[
            (s.quota.is_some(), "quota", MISPLACED),
            (s.headers, "headers", MISPLACED),
            (s.x_headers, "x_headers", MISPLACED),
            (s.obey_retry_after.is_some(), "obey_retry_after", MISPLACED),
            (s.fast_clock, "fast_clock", MISPLACED),
            (s.limit.is_none(), "limit", "a bulkhead needs a limit"),
            (
                adaptive && !(1..=max).contains(&min),
                "limit",
                "`min` must be at least 1, and at most `max`",
            ),
            (
                adaptive && s.key.is_some(),
                "key",
                "this contradicts an adaptive `limit`, which is for a whole service",
            ),
            (
                adaptive && s.shared,
                "shared",
                "this contradicts an adaptive `limit`, which each replica finds alone",
            ),
            (adaptive && s.reserved >= min, "reserved", "this must be below the `min` of `limit`"),
            (s.reserved > min, "reserved", "this is more than `limit`"),
            (
                s.reserved > 0 && s.shared,
                "reserved",
                "this contradicts `shared`: replicas have no common queue",
            ),
        ],
    )?;
    #[cfg(feature = "redis")]
    if s.shared {
        RedisBulkhead::check(max)
            .map_err(|error| Fault::new(&[path, &["limit"]].concat(), error))?;
    }
    Ok(())
}

fn either(path: &[&str], s: &Section, has_redis: bool) -> Result<(), Fault> {
    const NEEDS_IP: &str = r#"this has no effect without key = "ip""#;
    let by_address = s.key.as_ref().is_some_and(|key| key.0 == KeySource::Address);
    let trusts = s.trusted_proxies.as_ref().is_some_and(|list| !list.0.is_empty());
    enforce(
        path,
        &[
            (trusts && !by_address, "trusted_proxies", NEEDS_IP),
            (s.ipv6_prefix.is_some() && !by_address, "ipv6_prefix", NEEDS_IP),
            (s.ipv6_prefix > Some(128), "ipv6_prefix", "an address has only 128 bits"),
            (
                s.forwarded_header.is_some() && !trusts,
                "forwarded_header",
                "this has no effect without `trusted_proxies`",
            ),
            (
                s.only.as_ref().is_some_and(|list| list.0.is_empty()),
                "only",
                "an empty list would limit nothing",
            ),
            (s.max_keys == Some(0), "max_keys", "this must be at least 1"),
            (s.shared && !has_redis, "shared", "this needs a [redis] table with a `url`"),
        ],
    )
}

#[cfg(feature = "redis")]
fn redis(r: &Redis) -> Result<(), Fault> {
    enforce(
        &["redis"],
        &[
            (r.url.0.is_empty(), "url", "the list is empty"),
            (r.cluster && r.sentinel.is_some(), "sentinel", "this contradicts `cluster`"),
            (
                r.url.0.len() > 1 && !r.cluster && r.sentinel.is_none(),
                "url",
                "several need `cluster` or `sentinel`",
            ),
            (
                r.timeout.is_some_and(|t| !RedisStore::TIMEOUTS.contains(&t.0)),
                "timeout",
                "this must be above zero, and at most a minute",
            ),
            (
                r.lease.is_some_and(|t| !RedisStore::LEASES.contains(&t.0)),
                "lease",
                "this must be from 100 ms to a day",
            ),
            (r.replicas == Some(0), "replicas", "this must be at least 1"),
        ],
    )?;
    r.store().map(drop).map_err(|error| Fault::new(&["redis", "url"], error))
}

#[cfg(not(feature = "redis"))]
fn redis(_: &Redis) -> Result<(), Fault> {
    Err(Fault::new(&["redis"], "this needs tower-weir's `redis` feature"))
}

pub(super) const NOT_LIVE: &str = "this cannot be changed while running; it needs a restart";

/// Whether layers that were built from `old` can follow `new`.
pub(super) fn change(path: &[&str], old: &Section, new: Option<&Section>) -> Result<(), Fault> {
    let new = new.ok_or_else(|| {
        Fault::new(
            path,
            "a limit in use cannot be removed without a restart; shadow = true stops it refusing",
        )
    })?;
    let differences = [
        (old.key != new.key, "key"),
        (old.forwarded_header != new.forwarded_header, "forwarded_header"),
        (old.ipv6_prefix != new.ipv6_prefix, "ipv6_prefix"),
        (old.address() != new.address(), "trusted_proxies"),
        (old.only != new.only, "only"),
        (old.headers != new.headers, "headers"),
        (old.x_headers != new.x_headers, "x_headers"),
        (old.obey_retry_after != new.obey_retry_after, "obey_retry_after"),
        (old.handle != new.handle, "handle"),
        (old.fast_clock != new.fast_clock, "fast_clock"),
        (old.shared != new.shared, "shared"),
    ];
    enforce(path, &differences.map(|(differs, field)| (differs, field, NOT_LIVE)))
}
