//! Many clauses, indexed so that a request is checked against few of them.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::addresses::AddressIndex;
use super::clause::{Check, Clause, Strictness};
use super::pattern::PathTree;
use super::source::{AppValue, AppValues, Facts};
use crate::http::host;

/// Each clause has a tag, and is filed under one of its fields.
pub(crate) struct MatchSet {
    strictness: Strictness,
    checks: Vec<(Check, usize)>,
    by_path: Option<PathTree>,
    by_address: Option<(AddressIndex, Vec<usize>)>,
    by_app: Vec<(String, AppValue, ByValue)>,
    by_host: ByValue,
    others: Vec<usize>,
}

type ByValue = FxHashMap<Vec<u8>, Vec<usize>>;

/// Whether a clause holds depends on the client's address, and the server supplied none.
pub(crate) struct UnknownAddress;

fn file<'a>(index: &mut ByValue, values: impl IntoIterator<Item = &'a Vec<u8>>, id: usize) {
    values
        .into_iter()
        .for_each(|value| index.entry(value.clone()).or_default().push(id));
}

impl MatchSet {
    /// An error comes with the tag of its clause.
    pub(crate) fn new<'a>(
        strictness: Strictness,
        clauses: impl IntoIterator<Item = (&'a Clause, usize)>,
        values: &AppValues,
    ) -> Result<Self, (String, usize)> {
        let (checks, by_path, by_address, by_app, by_host, others) = Default::default();
        let mut set = Self {
            strictness,
            checks,
            by_path,
            by_address,
            by_app,
            by_host,
            others,
        };
        let (mut ranges, mut with_ranges) = (Vec::new(), Vec::new());
        for (id, (clause, tag)) in clauses.into_iter().enumerate() {
            let check = Check::new(clause, values).map_err(|cause| (cause, tag))?;
            if !clause.paths.is_empty() {
                clause
                    .paths
                    .iter()
                    .for_each(|path| set.by_path.get_or_insert_default().insert(path, id));
            } else if !clause.addresses.is_empty() {
                ranges.extend(clause.addresses.iter().map(|&range| (range, id)));
                with_ranges.push(id);
            } else if let Some((name, wanted)) = clause.app.first() {
                let index = set
                    .by_app
                    .iter()
                    .position(|known| known.0 == *name)
                    .unwrap_or_else(|| {
                        set.by_app.push((
                            name.clone(),
                            check.app_values[0].clone(),
                            ByValue::default(),
                        ));
                        set.by_app.len() - 1
                    });
                file(&mut set.by_app[index].2, wanted, id);
            } else if !clause.hosts.is_empty() {
                file(&mut set.by_host, &clause.hosts, id);
            } else {
                set.others.push(id);
            }
            set.checks.push((check, tag));
        }
        set.by_address = (!ranges.is_empty()).then(|| (AddressIndex::new(ranges), with_ranges));
        Ok(set)
    }

    /// Whether any clause holds.
    #[inline]
    pub(crate) fn holds(&self, facts: &Facts<'_>) -> Result<bool, UnknownAddress> {
        if self.checks.is_empty() {
            return Ok(false);
        }
        let mut holds = false;
        let result = self.find(facts, |_| holds = true);
        if holds {
            Ok(true)
        } else {
            result.map(|()| false)
        }
    }

    /// The tags of the clauses that hold, in ascending order and each once.
    pub(crate) fn tags(&self, facts: &Facts<'_>) -> Result<SmallVec<[usize; 8]>, UnknownAddress> {
        let mut tags = SmallVec::new();
        self.find(facts, |tag| tags.push(tag))?;
        tags.sort_unstable();
        tags.dedup();
        Ok(tags)
    }

    fn find(&self, facts: &Facts<'_>, mut found: impl FnMut(usize)) -> Result<(), UnknownAddress> {
        let mut needs_address = false;
        let mut check = |id: usize| {
            let (check, tag) = &self.checks[id];
            if !check.holds_anywhere(facts, self.strictness) {
                return;
            }
            match (check.clause.addresses.is_empty(), &check.addresses) {
                (true, _) => found(*tag),
                (false, ranges) => match (facts.address(), ranges) {
                    (None, _) => needs_address = !facts.is_supposed(),
                    (Some(address), Some(ranges)) => ranges.find(address, &mut |_| found(*tag)),
                    (Some(_), None) => found(*tag),
                },
            }
        };
        if let Some(paths) = &self.by_path {
            paths.find(facts.path, facts.has_ordinary_path(), &mut check);
        }
        if let Some((index, all)) = &self.by_address {
            match facts.address() {
                Some(address) => index.find(address, &mut check),
                None => all.iter().copied().for_each(&mut check),
            }
        }
        for (_, value, index) in &self.by_app {
            let ids = facts.with_app(value, |text| index.get(text)).flatten();
            ids.into_iter().flatten().copied().for_each(&mut check);
        }
        if !self.by_host.is_empty() {
            let ids = host::hosts(facts.req).filter_map(|host| self.by_host.get(&*host));
            ids.flatten().copied().for_each(&mut check);
        }
        self.others.iter().copied().for_each(check);
        if needs_address {
            Err(UnknownAddress)
        } else {
            Ok(())
        }
    }
}
