//! Checks a request against one clause.

use smallvec::SmallVec;

use super::addresses;
use super::clause::{Clause, Test};
use super::source::{AppValues, Facts, Source};
use super::texts::{Found, Text, Texts};
use super::vocabulary::EMPTY;
use crate::http::address::Unidentified;
use crate::http::path::Strictness;
use crate::http::pattern_set::PatternSet;
use crate::http::ranges::Ranges;

/// It compares only numbers, and never reads the request again.
pub(super) struct Check {
    /// The numbers of its patterns, in ascending order.
    pub(super) patterns: Vec<usize>,
    ranges: Ranges,
    /// For each field, the texts that it wants, in ascending order. There is at least one.
    pub(super) texts: Vec<Vec<Text>>,
    /// The numbers of fields.
    pub(super) has: Vec<usize>,
    lacks: Vec<usize>,
}

/// What a request has of all that the clauses of a set name.
pub(super) struct Findings<'a> {
    pub(super) facts: &'a Facts<'a>,
    pub(super) strictness: Strictness,
    /// The numbers of the patterns that cover its path, in ascending order.
    pub(super) patterns: SmallVec<[usize; 8]>,
    pub(super) fields: Found,
    pub(super) known: &'a Texts,
}

impl Check {
    pub(super) fn new(
        clause: &Clause,
        patterns: &mut PatternSet,
        texts: &mut Texts,
        app_values: &AppValues,
    ) -> Result<Self, String> {
        let paths = clause.paths.iter();
        let mut patterns: Vec<_> = paths.map(|path| patterns.insert(&path.pattern)).collect();
        patterns.sort_unstable();
        patterns.dedup();
        let mut wanted = Vec::new();
        for (field, values) in &clause.texts {
            let field = texts.number_of(field, app_values)?;
            wanted.push(texts.insert(field, values));
        }
        let mut presence_of = |sources: &[Source]| {
            let field =
                |source: &Source| texts.number_of(&(source.clone(), Test::IsPresent), app_values);
            sources.iter().map(field).collect::<Result<_, _>>()
        };
        Ok(Self {
            patterns,
            ranges: clause.addresses.iter().copied().collect(),
            texts: wanted,
            has: presence_of(&clause.has)?,
            lacks: presence_of(&clause.lacks)?,
        })
    }

    /// The address is needed only if all else holds.
    pub(super) fn holds(&self, findings: &Findings<'_>) -> Result<bool, Unidentified> {
        if !self.patterns.is_empty() && !overlap(&self.patterns, &findings.patterns) {
            return Ok(false);
        }
        // An empty value is present to one server and absent to another, so it counts against the client.
        let restricts = findings.strictness == Strictness::AnyReading;
        let has = (!self.has.is_empty()).then(|| findings.has_one_of(&self.has, restricts));
        let lacks = findings.has_one_of(&self.lacks, !restricts).map(|has| !has);
        let texts = self.texts.iter().map(|wanted| findings.fit(wanted));
        let failures = texts.chain(has).chain([lacks]).map(|holds| Ok(!holds?));
        if any(failures)? {
            return Ok(false);
        }
        if self.ranges.is_empty() {
            return Ok(true);
        }
        Ok(findings.facts.address()?.is_some_and(|address| {
            addresses::readings(address, findings.strictness).any(|one| self.ranges.contains(one))
        }))
    }
}

impl Findings<'_> {
    fn fit(&self, wanted: &[Text]) -> Result<bool, Unidentified> {
        let (field, _) = wanted[0];
        let readings = self.fields.readings_of(field)?;
        if self.strictness == Strictness::AnyReading || self.known.has_parts(field) {
            return Ok(overlap(readings, wanted));
        }
        let is_wanted = |text| wanted.binary_search(text).is_ok();
        Ok(!readings.is_empty() && readings.iter().all(is_wanted))
    }

    fn has_one_of(&self, fields: &[usize], even_if_empty: bool) -> Result<bool, Unidentified> {
        any(fields.iter().map(|&field| {
            Ok(match self.fields.readings_of(field)? {
                [] => false,
                [(_, EMPTY), ..] => even_if_empty,
                _ => true,
            })
        }))
    }
}

/// Whether any answer is yes. One that is unknown matters only if none is.
#[inline]
pub(super) fn any(
    answers: impl Iterator<Item = Result<bool, Unidentified>>,
) -> Result<bool, Unidentified> {
    let mut otherwise = Ok(false);
    for answer in answers {
        match answer {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(cause) => otherwise = Err(cause),
        }
    }
    otherwise
}

/// Both are in ascending order. It takes one search for each item of the shorter.
fn overlap<T: Ord>(a: &[T], b: &[T]) -> bool {
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    short.iter().any(|item| long.binary_search(item).is_ok())
}
