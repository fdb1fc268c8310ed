//! What must hold between the fields of a file, and between a file and the one before it.

use super::fault::Fault;
use super::matches::{Matches, clauses};
use super::schema::{File, Redis, Requests, Section};
use super::values::Allowance;
use crate::bulkhead::limiter::Size;
use crate::error::excerpt;
use crate::http::address::ClientAddress;
use crate::layer::builder::conflicts::{Conflict, Setting, Settings};
use crate::limit::observe::Kind;
use crate::name::check_name;
use crate::policy::matching::clause::Clause;
use crate::policy::matching::source::Source;
use crate::policy::reader::key_of_texts;
use crate::policy::shared;
use crate::quota::value::{Part, Quota, Span, WindowRule};

const MAX_LIMITS: usize = 10_000;
const MAX_ENTRIES: usize = 200_000;

/// Whether it is broken, the field to blame, and why.
type Rule<'a> = (bool, &'a str, &'a str);

pub(crate) fn enforce(path: &[&str], rules: &[Rule<'_>]) -> Result<(), Fault> {
    let broken = rules.iter().find(|rule| rule.0);
    broken.map_or(Ok(()), |&(_, field, cause)| {
        Err(Fault::at(path, field, cause))
    })
}

pub(super) fn file(file: &File) -> Result<(), Fault> {
    size(file)?;
    requests(&file.requests)?;
    file.redis.as_ref().map_or(Ok(()), redis)?;
    for (kind, name, section) in file.sections() {
        let path = [kind.label(), name];
        check_name(name).map_err(|error| Fault::new(&path, error))?;
        if kind == Kind::Rate {
            rate(&path, section)
        } else {
            bulkhead(&path, section)
        }?;
        if section.matches.is_some() {
            matched(&path, section)
        } else {
            named(&path, section)
        }?;
        section
            .settings()
            .and(Settings::default())
            .map_err(|conflict| contradiction(&path, conflict))?;
        either(&path, section, file.redis.is_some())?;
        plans(&path, kind, section)?;
        if section.shared {
            shared::check_limit(&path, section)?;
        }
    }
    Ok(())
}

fn size(file: &File) -> Result<(), Fault> {
    let entries = |matches: &Option<Matches>| clauses(matches).map(Clause::entries).sum::<usize>();
    let in_limits = file.sections().map(|(.., s)| {
        let matches = [&s.matches, &s.except, &s.essential, &s.optional];
        matches.map(entries).iter().sum::<usize>() + s.allowances().count()
    });
    let all =
        in_limits.sum::<usize>() + entries(&file.requests.block) + entries(&file.requests.exempt);
    if file.sections().count() > MAX_LIMITS {
        Err(Fault::new(
            &[],
            format_args!("a file can have at most {MAX_LIMITS} limits"),
        ))
    } else if all > MAX_ENTRIES {
        Err(Fault::new(
            &[],
            format_args!("a file's lists can have at most {MAX_ENTRIES} entries"),
        ))
    } else {
        Ok(())
    }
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

const LONG_PREFIX: &str = "an address has only 128 bits";
const NEEDS_PROXIES: &str = "this has no effect without `trusted_proxies`";

fn requests(r: &Requests) -> Result<(), Fault> {
    let trusts = r
        .trusted_proxies
        .as_ref()
        .is_some_and(|list| !list.0.is_empty());
    enforce(
        &["requests"],
        &[
            (r.ipv6_prefix > Some(128), "ipv6_prefix", LONG_PREFIX),
            (
                r.forwarded_header.is_some() && !trusts,
                "forwarded_header",
                NEEDS_PROXIES,
            ),
        ],
    )
}

fn rate(path: &[&str], s: &Section) -> Result<(), Fault> {
    const MISPLACED: &str = "this belongs to a [bulkhead.*], not to a rate limit";
    let is_monthly = |part: &Part| match part {
        Part::Window(WindowRule {
            span: Span::Calendar(calendar),
            ..
        }) => calendar.is_monthly(),
        _ => false,
    };
    let has_month = || s.quotas().any(|quota| quota.parts().iter().any(is_monthly));
    let lacks_quanta = s.fast_clock && !cfg!(feature = "quanta");
    enforce(
        path,
        &[
            (s.limit.is_some(), "limit", MISPLACED),
            (s.reserved > 0, "reserved", MISPLACED),
            (s.essential.is_some(), "essential", MISPLACED),
            (s.optional.is_some(), "optional", MISPLACED),
            (s.tenant.is_some(), "tenant", MISPLACED),
            (
                s.quota().is_none(),
                "quota",
                "a rate limit needs one to four quotas",
            ),
            (
                lacks_quanta,
                "fast_clock",
                "this needs tower-weir's `quanta` feature",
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
        ],
    )
}

fn either(path: &[&str], s: &Section, has_redis: bool) -> Result<(), Fault> {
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
    )?;
    for (field, source) in s.sources() {
        let Source::Param(name) = source else {
            continue;
        };
        let has_it = |clause: &Clause| {
            !clause.paths.is_empty() && clause.paths.iter().all(|path| path.has_param(name))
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
            (s.forwarded_header.is_some(), "forwarded_header", MOVED),
            (s.ipv6_prefix.is_some(), "ipv6_prefix", MOVED),
        ],
    )
}

fn named(path: &[&str], s: &Section) -> Result<(), Fault> {
    const NEEDS_IP: &str = r#"this has no effect without key = "ip""#;
    let mut classes = clauses(&s.essential).chain(clauses(&s.optional));
    let by_address = s.sources().any(|(_, source)| *source == Source::Address)
        || classes.any(|clause| !clause.addresses.is_empty());
    let trusts = s
        .trusted_proxies
        .as_ref()
        .is_some_and(|list| !list.0.is_empty());
    enforce(
        path,
        &[
            (s.except.is_some(), "except", "this needs a `match`"),
            (trusts && !by_address, "trusted_proxies", NEEDS_IP),
            (
                s.ipv6_prefix.is_some() && !by_address,
                "ipv6_prefix",
                NEEDS_IP,
            ),
            (s.ipv6_prefix > Some(128), "ipv6_prefix", LONG_PREFIX),
            (
                s.forwarded_header.is_some() && !trusts,
                "forwarded_header",
                NEEDS_PROXIES,
            ),
            (
                s.only.as_ref().is_some_and(|list| list.0.is_empty()),
                "only",
                "an empty list would limit nothing",
            ),
        ],
    )
}

fn plans(path: &[&str], kind: Kind, s: &Section) -> Result<(), Fault> {
    let client = ClientAddress::new();
    for (field, name, allowance) in s.allowances() {
        let fault = |cause: &str| Fault::new(&[path, &[field, name]].concat(), cause);
        match (kind, allowance) {
            (Kind::Rate, Allowance::Slots(_)) => {
                return Err(fault(r#"this must be a quota, such as "100/min""#));
            }
            (Kind::Bulkhead, Allowance::Quota(quota)) if quota != Quota::UNLIMITED => {
                return Err(fault(r#"this must be a number of slots, or "unlimited""#));
            }
            _ if field == "overrides" => {
                let parts: Vec<_> = name
                    .splitn(s.key_sources().count(), ',')
                    .map(str::trim)
                    .collect();
                key_of_texts(s.key_sources(), &parts, &client).map_err(|cause| fault(&cause))?;
            }
            _ => {}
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

pub(crate) const NOT_LIVE: &str = "this cannot be changed while running; it needs a restart";

/// Whether layers that code has built from `old`, with these settings of its own, can follow `new`.
pub(crate) fn change(
    path: &[&str],
    (old, new): (&Section, Option<&Section>),
    in_code: &[Setting],
) -> Result<(), Fault> {
    let new = new.ok_or_else(|| {
        Fault::new(
            path,
            "a limit in use cannot be removed without a restart; shadow = true stops it refusing",
        )
    })?;
    enforce(
        path,
        &[(
            new.matches.is_some(),
            "match",
            "code attaches this limit by name, so it cannot have one",
        )],
    )?;
    let gains_or_loses = |setting| old.settings().has(setting) != new.settings().has(setting);
    let differences = [
        (old.key != new.key, "key"),
        (
            old.forwarded_header != new.forwarded_header,
            "forwarded_header",
        ),
        (old.ipv6_prefix != new.ipv6_prefix, "ipv6_prefix"),
        (old.client() != new.client(), "trusted_proxies"),
        (old.only != new.only, "only"),
        (old.headers != new.headers, "headers"),
        (old.x_headers != new.x_headers, "x_headers"),
        (
            old.obey_retry_after != new.obey_retry_after,
            "obey_retry_after",
        ),
        (old.handle != new.handle, "handle"),
        (old.fast_clock != new.fast_clock, "fast_clock"),
        (old.shared != new.shared, "shared"),
        (old.cost != new.cost, "cost"),
        (old.count != new.count, "count"),
        (old.lock != new.lock, "lock"),
        (old.show_keys != new.show_keys, "show_keys"),
        (gains_or_loses(Setting::Plan), "plans"),
        (gains_or_loses(Setting::Priority), "essential"),
        (gains_or_loses(Setting::Tenant), "tenant"),
    ];
    enforce(
        path,
        &differences.map(|(differs, field)| (differs, field, NOT_LIVE)),
    )?;
    for &setting in in_code {
        new.settings()
            .and(Settings::default().with(setting))
            .map_err(|c| clash_with_code(path, new, c))?;
    }
    Ok(())
}

pub(crate) fn clash_with_code(path: &[&str], section: &Section, conflict: Conflict) -> Fault {
    let cause = format!("this clashes with what the code sets: {conflict}");
    match conflict
        .between
        .into_iter()
        .find(|&setting| section.settings().has(setting))
    {
        Some(setting) => Fault::at(path, setting.field(), cause),
        None => Fault::new(path, conflict),
    }
}
