//! Numbers the texts that clauses name, so that a request's fields are read once however many clauses there are.

use std::borrow::Cow;

use http::HeaderName;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::clause::{Field, Values};
use super::source::{AppValue, AppValues, Facts, Source, rooted};
use super::vocabulary::Vocabulary;
use crate::http::address::Unidentified;
use crate::http::path::Strictness;
use crate::http::{cookies, credentials, host};

/// The numbers of a field and of one of its texts.
pub(super) type Text = (usize, usize);

/// The numbers of the fields that have one source.
type Fields = SmallVec<[usize; 2]>;

#[derive(Default)]
pub(super) struct Texts {
    numbers: FxHashMap<Field, usize>,
    /// By the numbers of their fields.
    vocabularies: Vec<Vocabulary>,
    /// A file can name any number of these three, so a request looks up those that it has.
    headers: FxHashMap<HeaderName, Fields>,
    query: FxHashMap<Vec<u8>, Fields>,
    cookies: FxHashMap<Vec<u8>, Fields>,
    others: Vec<(usize, Reader)>,
}

/// A source that is read for every request.
enum Reader {
    App(AppValue),
    Host,
    Method,
    Path,
}

/// What one request has in the fields that clauses name.
#[derive(Default)]
pub(super) struct Found {
    /// In ascending order, and each once.
    pub(super) texts: SmallVec<[Text; 4]>,
    /// The application's values that are unknown for lack of an address.
    pub(super) unknown: Vec<(usize, Unidentified)>,
}

impl Texts {
    /// Returns the numbers of `values`, in ascending order.
    pub(super) fn insert(&mut self, field: usize, values: &Values) -> Vec<Text> {
        let number = |value: &Vec<u8>| (field, self.vocabularies[field].insert(value));
        let mut texts: Vec<_> = values.iter().map(number).collect();
        texts.sort_unstable();
        texts
    }

    pub(super) fn number_of(&mut self, field: &Field, values: &AppValues) -> Result<usize, String> {
        if let Some(&number) = self.numbers.get(field) {
            return Ok(number);
        }
        let number = self.vocabularies.len();
        match field.0.clone() {
            Source::Header(name) => self.headers.entry(name).or_default().push(number),
            Source::Query(name) => self.query.entry(name.into()).or_default().push(number),
            Source::Cookie(name) => self.cookies.entry(name.into()).or_default().push(number),
            Source::App(name) => self.others.push((number, Reader::App(values.get(&name)?))),
            Source::Host => self.others.push((number, Reader::Host)),
            Source::Method => self.others.push((number, Reader::Method)),
            Source::Path => self.others.push((number, Reader::Path)),
            Source::Address | Source::Param(_) => unreachable!("no match can name these"),
        }
        self.numbers.insert(field.clone(), number);
        self.vocabularies.push(Vocabulary::default());
        Ok(number)
    }

    /// Call it once all texts are inserted.
    pub(super) fn prepare(&mut self) {
        for (field, &number) in &self.numbers {
            self.vocabularies[number].prepare(field);
        }
    }

    pub(super) fn is_from_the_application(&self, field: usize) -> bool {
        let mut others = self.others.iter();
        others.any(|other| matches!(other, &(number, Reader::App(_)) if number == field))
    }

    pub(super) fn has_parts(&self, field: usize) -> bool {
        self.vocabularies[field].has_parts()
    }

    #[inline]
    pub(super) fn find(&self, facts: &Facts<'_>, strictness: Strictness) -> Found {
        let mut found = Found::default();
        let mut readings = Readings {
            vocabularies: &self.vocabularies,
            strictness,
            texts: &mut found.texts,
            current: None,
        };
        let headers = &facts.req().headers;
        if !self.headers.is_empty() {
            for name in headers.keys() {
                for &field in self.headers.get(name).into_iter().flatten() {
                    for line in headers.get_all(name) {
                        let line = credentials::normalize(name, line.as_bytes().trim_ascii());
                        readings.add(field, &line);
                    }
                }
            }
        }
        if !self.query.is_empty() {
            let pairs = facts
                .query()
                .map(|(name, value)| (bytes(name), bytes(value)));
            readings.add_named(&self.query, pairs);
        }
        if !self.cookies.is_empty() {
            readings.add_named(&self.cookies, cookies::all(headers));
        }
        for (field, reader) in &self.others {
            let result =
                reader.for_each_reading(facts, strictness, |text| readings.add(*field, text));
            found
                .unknown
                .extend(result.err().map(|cause| (*field, cause)));
        }
        found.texts.sort_unstable();
        found.texts.dedup();
        found
    }
}

fn bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

/// Collects the texts of a request's readings. Those of one field must come one after another.
struct Readings<'a> {
    vocabularies: &'a [Vocabulary],
    strictness: Strictness,
    texts: &'a mut SmallVec<[Text; 4]>,
    /// The field of the last reading, and where its texts start.
    current: Option<(usize, usize)>,
}

impl Readings<'_> {
    /// Where every reading must fit, a word or a wildcard counts only if all the readings have it.
    #[inline]
    fn add(&mut self, field: usize, reading: &[u8]) {
        let vocabulary = &self.vocabularies[field];
        let end = self.texts.len();
        vocabulary.find(reading, |number| self.texts.push((field, number)));
        if self.strictness == Strictness::AnyReading || !vocabulary.has_parts() {
            return;
        }
        match self.current {
            Some((current, start)) if current == field => {
                let mut new: Vec<_> = self.texts.drain(end..).collect();
                new.sort_unstable();
                let earlier: Vec<_> = self.texts.drain(start..).collect();
                let is_in_both = |text: &Text| new.binary_search(text).is_ok();
                self.texts.extend(earlier.into_iter().filter(is_in_both));
            }
            _ => self.current = Some((field, end)),
        }
    }

    fn add_named<'a>(
        &mut self,
        known: &FxHashMap<Vec<u8>, Fields>,
        pairs: impl Iterator<Item = (Cow<'a, [u8]>, Cow<'a, [u8]>)>,
    ) {
        let mut values = SmallVec::<[_; 4]>::new();
        for (name, value) in pairs {
            let fields = known.get(&*name).into_iter().flatten();
            values.extend(fields.map(|&field| (field, value.clone())));
        }
        values.sort_unstable_by_key(|&(field, _)| field);
        for (field, value) in values {
            self.add(field, &value);
        }
    }
}

impl Found {
    pub(super) fn readings_of(&self, field: usize) -> Result<&[Text], Unidentified> {
        if let Some(&(_, cause)) = self.unknown.iter().find(|unknown| unknown.0 == field) {
            return Err(cause);
        }
        let start = self.texts.partition_point(|text| text.0 < field);
        let end = self.texts.partition_point(|text| text.0 <= field);
        Ok(&self.texts[start..end])
    }
}

impl Reader {
    fn for_each_reading(
        &self,
        facts: &Facts<'_>,
        strictness: Strictness,
        mut f: impl FnMut(&[u8]),
    ) -> Result<(), Unidentified> {
        match self {
            Self::App(value) => _ = facts.with_app(value, f)?,
            Self::Host => host::hosts(facts.req()).for_each(|host| f(&host)),
            Self::Path => facts
                .head
                .path()
                .readings()
                .for_each(|path| f(&rooted(path))),
            Self::Method => {
                let sent = facts.req().method.as_str().as_bytes();
                f(sent);
                if strictness == Strictness::AnyReading && facts.method() != sent {
                    f(&sent.to_ascii_uppercase());
                    f(&facts.method());
                }
            }
        }
        Ok(())
    }
}
