//! Finds the few clauses that a request could fit.
//!
//! A clause is filed under the entries of one of its fields: the field that it shares with the fewest other
//! clauses. So of 10,000 clauses with one path and an address each, a request is checked against one.

use ipnet::IpNet;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::addresses::{self, ByRange};
use super::check::{Check, Findings};
use super::clause::Clause;
use super::texts::{Text, Texts};
use super::vocabulary::{EMPTY, UNNAMED};

/// Its lists hold the positions of clauses.
#[derive(Default)]
pub(super) struct Index {
    by_pattern: FxHashMap<usize, Vec<usize>>,
    by_range: ByRange<Vec<usize>>,
    by_text: FxHashMap<Text, Vec<usize>>,
    /// All that are filed under a range or under a value from the application.
    may_need_address: Vec<usize>,
    without_fields: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entry {
    Pattern(usize),
    Range(IpNet),
    Text(Text),
}

/// The entries of each field that is set.
fn fields(clause: &Clause, check: &Check) -> Vec<Vec<Entry>> {
    let patterns = check.patterns.iter().copied().map(Entry::Pattern);
    let ranges = clause.addresses.iter().map(|r| Entry::Range(r.trunc()));
    let mut fields = vec![patterns.collect(), ranges.collect()];
    for texts in &check.texts {
        fields.push(texts.iter().copied().map(Entry::Text).collect());
    }
    let is_present = |&field| [(field, EMPTY), (field, UNNAMED)].map(Entry::Text);
    fields.push(check.has.iter().flat_map(is_present).collect());
    fields.retain(|entries: &Vec<_>| !entries.is_empty());
    fields
}

impl Index {
    pub(super) fn new(clauses: &[&Clause], checks: &[Check], texts: &Texts) -> Self {
        let both = clauses.iter().zip(checks);
        let clauses: Vec<_> = both.map(|(clause, check)| fields(clause, check)).collect();
        let mut shared_by = FxHashMap::<_, usize>::default();
        for &entry in clauses.iter().flatten().flatten() {
            *shared_by.entry(entry).or_default() += 1;
        }
        let crowd = |entries: &Vec<_>| entries.iter().map(|entry| shared_by[entry]).max();
        let mut index = Self::default();
        for (position, fields) in clauses.into_iter().enumerate() {
            let entries = fields.into_iter().min_by_key(crowd).unwrap_or_default();
            let may_need_address = |entry: &Entry| match *entry {
                Entry::Pattern(_) => false,
                Entry::Range(_) => true,
                Entry::Text((field, _)) => texts.is_from_the_application(field),
            };
            if entries.is_empty() {
                index.without_fields.push(position);
            } else if entries.iter().any(may_need_address) {
                index.may_need_address.push(position);
            }
            for entry in entries {
                let list = index.list_of(entry);
                // A clause may repeat an entry.
                if list.last() != Some(&position) {
                    list.push(position);
                }
            }
        }
        index
    }

    fn list_of(&mut self, entry: Entry) -> &mut Vec<usize> {
        match entry {
            Entry::Pattern(pattern) => self.by_pattern.entry(pattern).or_default(),
            Entry::Range(range) => self.by_range.entry(range).or_default(),
            Entry::Text(text) => self.by_text.entry(text).or_default(),
        }
    }

    /// The clauses that the request could fit, in ascending order and each once.
    #[inline]
    pub(super) fn candidates(&self, findings: &Findings<'_>) -> SmallVec<[usize; 8]> {
        let mut candidates = SmallVec::from_slice(&self.without_fields);
        let mut add = |list: &Vec<usize>| candidates.extend(list.iter().copied());
        let patterns = findings.patterns.iter();
        patterns
            .filter_map(|pattern| self.by_pattern.get(pattern))
            .for_each(&mut add);
        let texts = findings.fields.texts.iter();
        texts
            .filter_map(|text| self.by_text.get(text))
            .for_each(&mut add);
        let address = match self.by_range.is_empty() {
            true => Ok(None),
            false => findings.facts.address(),
        };
        if let Ok(Some(address)) = address {
            for reading in addresses::readings(address, findings.strictness) {
                let ranges = self.by_range.cover(&reading.into());
                ranges.for_each(|(_, list)| add(list));
            }
        }
        if address.is_err() || !findings.fields.unknown.is_empty() {
            add(&self.may_need_address);
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }
}
