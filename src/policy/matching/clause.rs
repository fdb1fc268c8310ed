//! One table of a match, whose fields must all hold.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::route::Route;
use super::source::Source;

/// A list that is empty is not set. Otherwise one of its entries must hold.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Clause {
    pub(crate) paths: Vec<Route>,
    pub(crate) addresses: Vec<IpNet>,
    /// Only the fields that are set.
    pub(crate) texts: Vec<(Field, Values)>,
    pub(crate) has: Vec<Source>,
    /// None of these may be present.
    pub(crate) lacks: Vec<Source>,
}

/// A part of a request, and what is asked about it.
pub(crate) type Field = (Source, Test);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Test {
    /// A host also equals the wildcards that cover it.
    Equals,
    /// Its values are words in lower case.
    Contains,
    IsPresent,
}

pub(crate) type Values = BTreeSet<Vec<u8>>;

/// It stands for the star of `*.example.com`. Hosts are in lower case, so none can pass for a wildcard.
pub(crate) const WILDCARD: &[u8] = b"ANY";

/// `*.example.com` and `*.com`, for `api.example.com`.
pub(super) fn wildcards_of(host: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let dots = (host.len().saturating_sub(MAX_HOST)..host.len()).filter(|&at| host[at] == b'.');
    dots.map(|at| [WILDCARD, &host[at..]].concat())
}

/// No name in the DNS is longer.
pub(crate) const MAX_HOST: usize = 253;

impl Clause {
    pub(crate) fn entries(&self) -> usize {
        let texts: usize = self.texts.iter().map(|(_, values)| values.len()).sum();
        self.paths.len() + self.addresses.len() + texts + self.has.len() + self.lacks.len()
    }

    /// Whether this holds for every request that `other` holds for.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        fn list<T>(ours: &[T], theirs: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            let is_covered = |theirs| ours.iter().any(|ours| covers(ours, theirs));
            ours.is_empty() || (!theirs.is_empty() && theirs.iter().all(is_covered))
        }
        let text = |(field, ours): &(Field, Values)| {
            let is_host = *field == (Source::Host, Test::Equals);
            let is_covered = |value: &Vec<u8>| {
                ours.contains(value) || (is_host && wildcards_of(value).any(|w| ours.contains(&w)))
            };
            let mut theirs = other.texts.iter();
            theirs.any(|theirs| theirs.0 == *field && theirs.1.iter().all(is_covered))
        };
        list(&self.paths, &other.paths, Route::covers)
            && list(&self.addresses, &other.addresses, |ours, theirs| {
                ours.contains(theirs)
            })
            && self.texts.iter().all(text)
            && list(&self.has, &other.has, Source::eq)
            && self.lacks.iter().all(|source| other.lacks.contains(source))
    }
}
