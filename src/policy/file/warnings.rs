//! What a file may say, but probably does not mean.

use std::collections::HashSet;

use super::fault::Fault;
use super::matches::{Matches, clauses};
use super::overlaps::Overlaps;
use super::schema::{File, Section};
use crate::error::excerpt;
use crate::http::pattern::{Pattern, Tail, doubt_prefix};
use crate::limit::decision::Plan;
use crate::limit::labels::Kind;
use crate::policy::matching::clause::Test;
use crate::policy::matching::source::Source;
use crate::quota::duration::parse_duration;
use crate::quota::value::{Part, Quota};
use crate::time::Nanos;

const NO_PATTERNS: &str =
    "looks like a pattern, but only a whole value that is equal to it matches";

pub(super) fn of(file: &File) -> Vec<Fault> {
    let mut warnings = Vec::new();
    let requests = &file.requests;
    for (field, matches) in [("block", &requests.block), ("exempt", &requests.exempt)] {
        of_match(matches, |cause| {
            warnings.push(Fault::at(&["requests"], field, cause))
        });
    }
    let mut overlaps = Overlaps::new(file);
    for (kind, name, section) in file.sections() {
        let mut warn = |field: &[&str], cause: &str| {
            let path = [&[kind.label(), name], field].concat();
            warnings.push(Fault::new(&path, cause));
        };
        for (field, matches) in section.all_matches() {
            of_match(matches, |cause| warn(&[field], &cause));
        }
        overlaps.check(kind, section, &mut warn);
        of_plans(kind, section, &mut warn);
        of_section(file, section, &mut warn);
    }
    warnings
}

fn of_match(matches: &Option<Matches>, mut warn: impl FnMut(String)) {
    let routes = || clauses(matches).flat_map(|clause| &clause.paths);
    let patterns: HashSet<_> = routes().map(|route| &route.pattern).collect();
    for route in routes().filter(|route| route.pattern.ends_in_slash()) {
        let bare = route.pattern.tidied();
        let below = Pattern {
            tail: Tail::Something,
            ..bare.clone()
        };
        if !patterns.contains(&bare) && !patterns.contains(&below) {
            let text = &route.text;
            warn(format!(
                "{} is one path, and does not cover those below it; add {} for them, or {} if you mean just the one",
                excerpt(text),
                excerpt(&format!("{text}{{*rest}}")),
                excerpt(text.trim_end_matches('/')),
            ));
        }
    }
    for (field, values) in clauses(matches).flat_map(|clause| &clause.texts) {
        let header = match field {
            (Source::Header(name), _) => name.as_str(),
            _ => "",
        };
        let values = values.iter().map(|value| String::from_utf8_lossy(value));
        for value in values.filter(|value| looks_like_pattern(header, value)) {
            let shown = match header {
                "authorization" => "a credential".into(),
                _ => excerpt(&value),
            };
            warn(match field.1 {
                Test::Contains => format!(
                    "{shown} looks like a pattern, but `contains` looks for it as it is written"
                ),
                _ => format!(
                    r#"{shown} {NO_PATTERNS}; look for a word as in contains = {{ "header:user-agent" = "spider" }}"#
                ),
            });
        }
    }
}

/// Whether it looks like a glob or a regular expression. `header` is empty for other values.
fn looks_like_pattern(header: &str, value: &str) -> bool {
    let mut rest = value.replace("*/*", "");
    // HTTP itself has wildcards in these.
    if header.starts_with("accept") || header.starts_with("if-") {
        let is_wildcard = |item: &&str| *item == "*" || item.ends_with("/*");
        let items = rest.split([',', ';']).map(str::trim);
        rest = items.filter(|item| !is_wildcard(item)).collect();
    }
    rest.contains('*') || rest.starts_with(['~', '^'])
}

fn of_plans(kind: Kind, section: &Section, warn: &mut impl FnMut(&[&str], &str)) {
    if section.plan.is_some() && section.plans.is_empty() && section.tenant_weights.is_empty() {
        warn(&["plan"], "this has no effect without `plans`");
    }
    // Code can add a key to a limit that it attaches by name, but one with a tenant hardly wants it.
    let has_no_key =
        section.key.is_none() && (section.matches.is_some() || section.tenant.is_some());
    if has_no_key && !section.plans.is_empty() {
        let cause = "without a `key`, all requests of a plan share one limit, on top of those of the other plans; \
            give each client its own with `key`";
        let for_slots = match kind {
            Kind::Rate => "",
            Kind::Bulkhead => ", or divide one `limit` with `tenant` and `tenant_weights`",
        };
        warn(&["plans"], &format!("{cause}{for_slots}"));
    }
    if let Some(cause) = section.quota().and_then(doubt_quota) {
        warn(&["quota"], &cause);
    }
    for (field, name, plan) in section.all_plans() {
        if let Plan::Quota(quota) = plan
            && let Some(cause) = doubt_quota(quota)
        {
            warn(&[field, name], &cause);
        }
        if looks_like_pattern("", name) {
            warn(
                &[field, name],
                &format!(
                    "this {NO_PATTERNS}; list the whole values, or let the application choose the plan"
                ),
            );
        }
    }
}

/// `per month` has a length that nobody writes in days, so that is how a bucket of that kind is known.
fn doubt_quota(quota: Quota) -> Option<String> {
    let has_period =
        |bucket: Quota, unit: &str| bucket.period() == parse_duration(&format!("1{unit}"));
    let mut buckets = quota
        .iter()
        .filter(|one| matches!(one.parts(), [Part::Bucket(_)]));
    buckets.find_map(|bucket| {
        let mut units = [("month", 30), ("year", 365)].into_iter();
        let (unit, days) = units.find(|(unit, _)| has_period(bucket, unit))?;
        let count = bucket.count()?;
        Some(format!(
            "this is a bucket that refills all through the {unit}, and does not start afresh on the first; \
             write \"{count} per calendar {unit}\" for that, or \"{count}/{days}d\" for a bucket"
        ))
    })
}

fn of_section(file: &File, section: &Section, warn: &mut impl FnMut(&[&str], &str)) {
    for prefix in section.only.iter().flat_map(|list| &list.0) {
        if let Some(doubt) = doubt_prefix(&prefix.0.0) {
            warn(&["only"], &doubt);
        }
    }
    if section.fast_clock {
        warn(&["fast_clock"], "this has no effect");
    }
    if let Some(period) = section.longest_calendar().filter(|_| !section.shared) {
        match (&file.state, &file.redis) {
            (None, None) if period >= Nanos::SECOND * 86_400 => warn(
                &[],
                "a restart forgets this calendar quota, and every client starts its period afresh; \
                add a [state] table with a `path`, or share the limit in Redis",
            ),
            (None, Some(_)) => warn(
                &["shared"],
                "without `shared = true` or a [state] table, a restart forgets this calendar quota, and each replica counts alone",
            ),
            (Some(_), Some(_)) => warn(
                &["shared"],
                "without `shared = true`, each replica counts this calendar quota alone",
            ),
            _ => {}
        }
    }
    // Code can add a wait to a limit that it attaches by name.
    let never_waits = section.matches.is_some() && section.wait.is_none_or(|w| w.0.is_zero());
    if section.essential.is_some() && never_waits && section.reserved == 0 {
        warn(
            &["essential"],
            "without `wait` or `reserved`, a full bulkhead refuses these requests like any others",
        );
    }
    if section.matches.is_some() && section.lock.is_some() && section.count.is_none() {
        warn(
            &["lock"],
            "without `count`, successful requests lead to a lock-out too",
        );
    }
}
