//! Many clauses, and which of them hold for a request.

use smallvec::SmallVec;

use super::check::{Check, Findings, any};
use super::clause::Clause;
use super::index::Index;
use super::source::{AppValues, Facts};
use super::texts::Texts;
use crate::http::address::Unidentified;
use crate::http::path::Strictness;
use crate::http::pattern_set::PatternSet;
use crate::layer::policy::Selection;

pub(crate) struct MatchSet {
    strictness: Strictness,
    /// `None` if no clause has a path.
    patterns: Option<PatternSet>,
    texts: Texts,
    checks: Vec<Check>,
    /// In step with `checks`.
    tags: Vec<usize>,
    index: Index,
}

impl MatchSet {
    /// Each clause comes with a tag, and the tags must be in ascending order. An error has the tag of its clause.
    pub(crate) fn new<'a>(
        strictness: Strictness,
        clauses: impl IntoIterator<Item = (&'a Clause, usize)>,
        values: &AppValues,
    ) -> Result<Self, (String, usize)> {
        let (clauses, tags): (Vec<_>, Vec<_>) = clauses.into_iter().unzip();
        debug_assert!(tags.is_sorted());
        let mut patterns = PatternSet::new(strictness);
        let mut texts = Texts::default();
        let mut checks = Vec::new();
        for (clause, &tag) in clauses.iter().zip(&tags) {
            let check = Check::new(clause, &mut patterns, &mut texts, values);
            checks.push(check.map_err(|cause| (cause, tag))?);
        }
        texts.prepare();
        let has_paths = clauses.iter().any(|clause| !clause.paths.is_empty());
        Ok(Self {
            strictness,
            patterns: has_paths.then_some(patterns),
            index: Index::new(&clauses, &checks, &texts),
            texts,
            checks,
            tags,
        })
    }

    /// Whether any clause holds. The address is needed only if none holds without it.
    #[inline]
    pub(crate) fn holds(&self, facts: &Facts<'_>) -> Result<bool, Unidentified> {
        if self.checks.is_empty() {
            return Ok(false);
        }
        let findings = self.find(facts);
        let candidates = self.index.candidates(&findings);
        any(candidates
            .iter()
            .map(|&position| self.checks[position].holds(&findings)))
    }

    /// The tags of the clauses that hold, in ascending order and each once.
    pub(crate) fn tags(&self, facts: &Facts<'_>, tags: &mut Selection) -> Result<(), Unidentified> {
        let findings = self.find(facts);
        for position in self.index.candidates(&findings) {
            let tag = self.tags[position];
            if tags.last() != Some(&tag) && self.checks[position].holds(&findings)? {
                tags.push(tag);
            }
        }
        Ok(())
    }

    #[inline]
    fn find<'a>(&'a self, facts: &'a Facts<'a>) -> Findings<'a> {
        let mut covering = SmallVec::new();
        if let Some(patterns) = &self.patterns {
            patterns.find(facts.head.path(), |id| covering.push(id));
            covering.sort_unstable();
            covering.dedup();
        }
        Findings {
            facts,
            strictness: self.strictness,
            patterns: covering,
            fields: self.texts.find(facts, self.strictness),
            known: &self.texts,
        }
    }
}
