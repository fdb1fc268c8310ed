//! What must hold between the fields of a file.

use super::fault::{Fault, enforce};
use super::matches::{Matches, clauses};
use super::schema::{File, Redis, Requests, Section};
use crate::bulkhead::limiter::Size;
use crate::error::{check_name, excerpt};
use crate::layer::builder::conflicts::{Conflict, Setting};
use crate::limit::decision::Plan;
use crate::limit::labels::Kind;
use crate::policy::matching::clause::Clause;
use crate::policy::matching::source::Source;
use crate::policy::shared;
use crate::quota::value::{Part, Quota};

const MAX_LIMITS: usize = 10_000;
const MAX_ENTRIES: usize = 200_000;

pub(super) fn file(file: &File) -> Result<(), Fault> {
    size(file)?;
    file.requests.address_fields().check(&["requests"])?;
    file.redis.as_ref().map_or(Ok(()), redis)?;
    if file.state.is_some() && !cfg!(feature = "state") {
        return Err(Fault::new(
            &["state"],
            "this needs tower-weir's `state` feature",
        ));
    }
    for (kind, name, section) in file.sections() {
        let path = [kind.label(), name];
        check_name(name).map_err(|error| Fault::new(&path, error))?;
        match kind {
            Kind::Rate => rate(&path, section)?,
            Kind::Bulkhead => bulkhead(&path, section)?,
        }
        match section.matches {
            Some(_) => matched(&path, section)?,
            None => named(&path, section, &file.requests)?,
        }
        section
            .settings()
            .check()
            .map_err(|conflict| contradiction(&path, conflict))?;
        any_limit(&path, section, file.redis.is_some())?;
        params(&path, section)?;
        plans(&path, kind, section)?;
        if section.shared {
            shared::check_limit(&path, section)?;
        }
    }
    Ok(())
}

fn size(file: &File) -> Result<(), Fault> {
    let entries = |matches: &Option<Matches>| clauses(matches).map(Clause::entries).sum::<usize>();
    let mut all = entries(&file.requests.block) + entries(&file.requests.exempt);
    for (.., s) in file.sections() {
        all += s.all_plans().count() + s.tenant_weights.len();
        for (_, matches) in s.all_matches() {
            all += entries(matches);
        }
    }
    let cause = if file.sections().count() > MAX_LIMITS {
        format!("a file can have at most {MAX_LIMITS} limits")
    } else if all > MAX_ENTRIES {
        format!("a file's lists can have at most {MAX_ENTRIES} entries")
    } else {
        return Ok(());
    };
    Err(Fault::new(&[], cause))
}

fn contradiction(path: &[&str], Conflict { between, because }: Conflict) -> Fault {
    let (blamed, other) = match between {
        [Setting::Adaptive, setting] => (setting, "an adaptive `limit`".into()),
        [other, setting] => (setting, format!("`{}`", other.field())),
    };
    Fault::at(
        path,
        blamed.field(),
        format_args!("this contradicts {other}: {because}"),
    )
}

fn rate(path: &[&str], s: &Section) -> Result<(), Fault> {
    const MISPLACED: &str = "this belongs to a [bulkhead.*], not to a rate limit";
    let is_monthly = |part: &Part| {
        part.calendar()
            .is_some_and(|calendar| calendar.is_monthly())
    };
    let has_month = || s.quotas().any(|quota| quota.parts().iter().any(is_monthly));

    enforce(
        path,
        &[
            (s.limit.is_some(), "limit", MISPLACED),
            (s.reserved > 0, "reserved", MISPLACED),
            (s.essential.is_some(), "essential", MISPLACED),
            (s.optional.is_some(), "optional", MISPLACED),
            (s.tenant.is_some(), "tenant", MISPLACED),
            (!s.tenant_weights.is_empty(), "tenant_weights", MISPLACED),
            (s.stall_timeout.is_some(), "stall_timeout", MISPLACED),
            (
                s.counts_bytes(),
                "cost",
                r#""body" belongs to a [bulkhead.*], not to a rate limit"#,
            ),
            (
                s.quota().is_none(),
                "quota",
                "a rate limit needs one to four quotas",
            ),
            (
                s.count.as_ref().is_some_and(|list| list.0.is_empty()),
                "count",
                "nothing would be counted",
            ),
            (
                s.lock.is_some_and(|lock| lock.0.is_zero()),
                "lock",
                "this must be above zero",
            ),
            (
                s.billing_day.is_some() && !has_month(),
                "billing_day",
                "this needs a quota per calendar month",
            ),
            (
                s.prefetch.is_some() && !s.shared,
                "prefetch",
                "this has no effect without `shared`",
            ),
        ],
    )
}

fn bulkhead(path: &[&str], s: &Section) -> Result<(), Fault> {
    const MISPLACED: &str = "this belongs to a [rate.*], not to a bulkhead";
    let has_weights = !s.tenant_weights.is_empty();
    let (adaptive, min, max) = match s.size() {
        Some(Size::Adaptive(range)) => (true, *range.start(), *range.end()),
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
            (s.obey_remaining.is_some(), "obey_remaining", MISPLACED),
            (s.fast_clock, "fast_clock", MISPLACED),
            (s.count.is_some(), "count", MISPLACED),
            (s.lock.is_some(), "lock", MISPLACED),
            (s.billing_day.is_some(), "billing_day", MISPLACED),
            (s.prefetch.is_some(), "prefetch", MISPLACED),
            (s.limit.is_none(), "limit", "a bulkhead needs a limit"),
            (
                adaptive && !(1..=max).contains(&min),
                "limit",
                "`min` must be at least 1, and at most `max`",
            ),
            (
                adaptive && s.reserved >= min,
                "reserved",
                "this must be below the `min` of `limit`",
            ),
            (s.reserved > min, "reserved", "this is more than `limit`"),
            (
                s.stall_timeout.is_some_and(|timeout| timeout.0.is_zero()),
                "stall_timeout",
                r#"this must be above zero; "forever" turns it off"#,
            ),
            (
                has_weights && s.plan.is_none(),
                "tenant_weights",
                "this needs `plan`, to say which one applies",
            ),
            (
                has_weights && s.tenant.is_none() && s.matches.is_some(),
                "tenant_weights",
                "this needs `tenant`",
            ),
            (
                s.tenant_weights.values().any(|weight| weight.0 == 0),
                "tenant_weights",
                "a weight must be at least 1",
            ),
        ],
    )
}

fn any_limit(path: &[&str], s: &Section, has_redis: bool) -> Result<(), Fault> {
    const NEEDS_KEY: &str = "this needs a `key` in the file";
    let key_parts = s.key_sources().count();
    enforce(
        path,
        &[
            (
                s.key.is_some() && !(1..=8).contains(&key_parts),
                "key",
                "a key has one to eight parts",
            ),
            (s.max_keys == Some(0), "max_keys", "this must be at least 1"),
            (
                s.shared && !has_redis,
                "shared",
                "this needs a [redis] table with a `url`",
            ),
            (
                s.on_failure.is_some() && !s.shared,
                "on_failure",
                "this has no effect without `shared`",
            ),
            (
                !s.plans.is_empty() && s.plan.is_none(),
                "plans",
                "this needs `plan`, to say which one applies",
            ),
            (
                !s.overrides.is_empty() && s.key.is_none(),
                "overrides",
                NEEDS_KEY,
            ),
            (s.show_keys && s.key.is_none(), "show_keys", NEEDS_KEY),
        ],
    )
}

fn params(path: &[&str], s: &Section) -> Result<(), Fault> {
    for (field, source) in s.sources() {
        let Source::Param(name) = source else {
            continue;
        };
        let has_it = |clause: &Clause| {
            !clause.paths.is_empty()
                && clause
                    .paths
                    .iter()
                    .all(|path| path.position_of(name).is_some())
        };
        if s.matches.is_none() || !clauses(&s.matches).all(has_it) {
            let cause = format!(
                "every path in `match` must have the parameter {}",
                excerpt(name)
            );
            return Err(Fault::at(path, field, cause));
        }
    }
    Ok(())
}

fn matched(path: &[&str], s: &Section) -> Result<(), Fault> {
    const MOVED: &str = "for a limit with `match`, this belongs in [requests]";
    enforce(
        path,
        &[
            (
                clauses(&s.matches).next().is_none(),
                "match",
                r#"the list is empty; "all" covers every request"#,
            ),
            (
                s.only.is_some(),
                "only",
                "this contradicts `match`; put the paths there",
            ),
            (s.trusted_proxies.is_some(), "trusted_proxies", MOVED),
            (s.proxy_hops.is_some(), "proxy_hops", MOVED),
            (s.forwarded_header.is_some(), "forwarded_header", MOVED),
            (s.ipv6_prefix.is_some(), "ipv6_prefix", MOVED),
        ],
    )
}

fn named(path: &[&str], s: &Section, requests: &Requests) -> Result<(), Fault> {
    const NEEDS_IP: &str = r#"this has no effect without key = "ip""#;
    let mut classes = [&s.essential, &s.optional, &s.except]
        .into_iter()
        .flat_map(clauses);
    let by_address = s.sources().any(|(_, source)| *source == Source::Address)
        || classes.any(|clause| !clause.addresses.is_empty());
    let own = s.address_fields();
    enforce(
        path,
        &[
            (
                own.lists_proxies() && !by_address,
                "trusted_proxies",
                NEEDS_IP,
            ),
            (
                s.ipv6_prefix.is_some() && !by_address,
                "ipv6_prefix",
                NEEDS_IP,
            ),
            (
                s.proxy_hops > Some(0) && !by_address,
                "proxy_hops",
                NEEDS_IP,
            ),
            (
                s.only.as_ref().is_some_and(|list| list.0.is_empty()),
                "only",
                "an empty list would limit nothing",
            ),
        ],
    )?;
    own.or(requests.address_fields()).check(path)
}

fn plans(path: &[&str], kind: Kind, s: &Section) -> Result<(), Fault> {
    for (field, name, plan) in s.all_plans() {
        let fault = |cause: &str| Fault::new(&[path, &[field, name]].concat(), cause);
        match (kind, plan) {
            (Kind::Rate, Plan::Slots(_)) => {
                return Err(fault(r#"this must be a quota, such as "100/min""#));
            }
            (Kind::Bulkhead, Plan::Quota(quota)) if quota != Quota::UNLIMITED => {
                return Err(fault(r#"this must be a number of slots, or "unlimited""#));
            }
            _ if field == "overrides" => {
                s.parts_of_override(name).map_err(|cause| fault(&cause))?;
            }
            _ => {
                let spelt = s.plan.as_ref().map(|source| source.0.spell(name.trim()));
                spelt.transpose().map_err(|cause| fault(&cause))?;
            }
        }
    }
    Ok(())
}

fn redis(r: &Redis) -> Result<(), Fault> {
    let is_one_server = !r.cluster && r.sentinel.is_none();
    enforce(
        &["redis"],
        &[
            (r.url.0.is_empty(), "url", "the list is empty"),
            (
                r.cluster && r.sentinel.is_some(),
                "sentinel",
                "this contradicts `cluster`",
            ),
            (
                r.url.0.len() > 1 && is_one_server,
                "url",
                "several need `cluster` or `sentinel`",
            ),
            (r.replicas == Some(0), "replicas", "this must be at least 1"),
        ],
    )?;
    shared::check_table(r)
}
