//! The texts that clauses name for one field, and which of them a value has.

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::clause::{Field, Test, WILDCARD, wildcards_of};
use super::source::Source;

/// The number of any value that no clause names.
pub(super) const UNNAMED: usize = usize::MAX;
/// The number of an empty value, where only its presence is asked about.
pub(super) const EMPTY: usize = 0;

#[derive(Default)]
pub(super) struct Vocabulary {
    numbers: FxHashMap<Vec<u8>, usize>,
    search: Search,
}

#[derive(Default)]
enum Search {
    #[default]
    Whole,
    WithWildcards,
    /// One pass over a value finds all the words, however many there are.
    Words(AhoCorasick),
    Presence,
}

/// ASCII text stays as it is, because the search ignores its case.
pub(crate) fn fold_case(text: &[u8]) -> Cow<'_, [u8]> {
    if text.is_ascii() {
        return text.into();
    }
    let text = String::from_utf8_lossy(text);
    text.to_lowercase().replace('ς', "σ").into_bytes().into()
}

impl Vocabulary {
    pub(super) fn insert(&mut self, text: &[u8]) -> usize {
        let next = self.numbers.len();
        *self.numbers.entry(text.into()).or_insert(next)
    }

    pub(super) fn prepare(&mut self, field: &Field) {
        let has_wildcards = || self.numbers.keys().any(|host| host.starts_with(WILDCARD));
        self.search = match field {
            (Source::Host, Test::Equals) if has_wildcards() => Search::WithWildcards,
            (_, Test::Equals) => Search::Whole,
            (_, Test::IsPresent) => Search::Presence,
            (_, Test::Contains) => {
                let mut words: Vec<_> = self.numbers.drain().collect();
                words.sort_unstable_by_key(|&(_, number)| number);
                // Unlike a DFA, this kind takes memory in proportion to the words.
                let search = AhoCorasick::builder()
                    .kind(Some(AhoCorasickKind::ContiguousNFA))
                    .ascii_case_insensitive(true)
                    .build(words.iter().map(|(word, _)| word));
                Search::Words(search.expect("the size of a file's words was checked"))
            }
        };
    }

    /// Whether one value can have several of the texts.
    pub(super) fn has_parts(&self) -> bool {
        matches!(self.search, Search::WithWildcards | Search::Words(_))
    }

    /// Tells `found` the number of each text that `value` has.
    #[inline]
    pub(super) fn find(&self, value: &[u8], mut found: impl FnMut(usize)) {
        let number_of = |text: &[u8]| self.numbers.get(text).copied();
        match &self.search {
            Search::Whole => found(number_of(value).unwrap_or(UNNAMED)),
            Search::WithWildcards => {
                let wildcards = wildcards_of(value).filter_map(|wildcard| number_of(&wildcard));
                wildcards.chain(number_of(value)).for_each(found);
            }
            Search::Words(words) => {
                let value = fold_case(value);
                let matches = words.find_overlapping_iter(&*value);
                // A client can repeat a word thousands of times.
                let mut seen = FxHashSet::default();
                let numbers = matches.map(|word| word.pattern().as_usize());
                numbers
                    .filter(|&number| seen.insert(number))
                    .for_each(found);
            }
            Search::Presence if value.trim_ascii().is_empty() => found(EMPTY),
            Search::Presence => found(UNNAMED),
        }
    }
}
