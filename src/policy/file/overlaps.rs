//! Finds the limits that other parts of the file make pointless.

use super::matches::{Matches, clauses};
use super::schema::{File, Section};
use crate::limit::labels::Kind;
use crate::policy::matching::clause::Clause;

/// Comparing every match with every other is quadratic, so it stops after this many steps.
const MAX_STEPS: usize = 5_000_000;

pub(super) struct Overlaps<'a> {
    file: &'a File,
    steps_left: usize,
}

impl<'a> Overlaps<'a> {
    pub(super) fn new(file: &'a File) -> Self {
        Self {
            file,
            steps_left: MAX_STEPS,
        }
    }

    pub(super) fn check(
        &mut self,
        kind: Kind,
        limit: &Section,
        warn: &mut impl FnMut(&[&str], &str),
    ) {
        if limit.matches.is_none() {
            return;
        }
        let requests = &self.file.requests;
        if self.covers(
            &[&limit.except, &requests.exempt, &requests.block],
            &limit.matches,
        ) {
            warn(
                &["match"],
                "this limit can never apply, because all that it matches is exempt, blocked or excepted",
            );
        } else if let Some(name) = self.smaller_limit_above(limit) {
            let field = if kind == Kind::Rate { "quota" } else { "limit" };
            let cause = format!(
                "this can never be reached, because the smaller {}.{name} applies to these requests too; \
                 to give them more, add them to its `except`",
                kind.label()
            );
            warn(&[field], &cause);
        }
    }

    /// Unlike a router, the layer applies the limit for a route and the one for all routes.
    fn smaller_limit_above(&mut self, limit: &Section) -> Option<&'a str> {
        for (_, name, other) in self.file.sections() {
            self.steps_left = self.steps_left.checked_sub(1)?;
            if is_smaller(other, limit)
                && self.covers(&[&other.matches], &limit.matches)
                && !self.covers(&[&limit.matches], &other.matches)
                && !clauses(&limit.matches).any(|clause| self.excepts_some(other, clause))
            {
                return (self.steps_left > 0).then_some(name);
            }
        }
        None
    }

    fn excepts_some(&mut self, limit: &Section, clause: &Clause) -> bool {
        clauses(&limit.except)
            .any(|except| self.compare(except, clause) || self.compare(clause, except))
    }

    /// Whether each clause of `narrow` is covered by one of `wide`.
    fn covers(&mut self, wide: &[&Option<Matches>], narrow: &Option<Matches>) -> bool {
        clauses(narrow).all(|narrow| {
            let mut wide = wide.iter().flat_map(|matches| clauses(matches));
            wide.any(|wide| self.compare(wide, narrow) || self.steps_left == 0)
                && self.steps_left > 0
        })
    }

    fn compare(&mut self, wide: &Clause, narrow: &Clause) -> bool {
        let steps = 1 + wide.entries() * narrow.entries();
        self.steps_left = self.steps_left.saturating_sub(steps);
        self.steps_left > 0 && wide.covers(narrow)
    }
}

/// Whether `small` counts what `large` counts, and always refuses first. A calendar quota may be there to count.
fn is_smaller(small: &Section, large: &Section) -> bool {
    let is_plain = |limit: &Section| limit.all_plans().next().is_none();
    (small.key.is_none() || small.key == large.key)
        && small.cost == large.cost
        && (small.shared || !large.shared)
        && small.count.is_none()
        && !small.shadow
        && is_plain(small)
        && is_plain(large)
        && small.default_plan().is_within(&large.default_plan())
        && !large.default_plan().is_within(&small.default_plan())
        && (small.longest_calendar().is_some() || large.longest_calendar().is_none())
}
