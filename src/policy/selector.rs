//! Finds the limits of a file that cover a request.

use std::sync::Arc;

use http::request::Parts;
use smallvec::SmallVec;

use super::file::fault::Fault;
use super::file::matches::clauses;
use super::file::schema::File;
use super::matching::clause::Strictness;
use super::matching::set::{MatchSet, UnknownAddress};
use super::matching::source::{AppValues, Facts};
#[cfg(feature = "metrics")]
use super::metrics::EarlyRefusals;
use super::reader::Reader;
use crate::http::address::ClientAddress;
use crate::layer::attempt::Attempt;
use crate::layer::policy::Selector;
use crate::limit::observe::Kind;
use crate::rejection::{Reason, Rejection};

pub(crate) struct Matcher {
    pub(crate) client: ClientAddress,
    block: MatchSet,
    exempt: MatchSet,
    /// Each clause is tagged with its limit's index.
    matches: MatchSet,
    /// In the order of the policy's rules.
    pub(crate) limits: Vec<MatchedLimit>,
    #[cfg(feature = "metrics")]
    refusals: EarlyRefusals,
}

pub(crate) struct MatchedLimit {
    pub(crate) kind: Kind,
    pub(crate) name: String,
    pub(super) reader: Arc<Reader>,
}

pub(crate) enum Verdict {
    Blocked,
    Exempt,
    /// The indexes of the limits that apply, in ascending order.
    Limited(SmallVec<[usize; 8]>),
}

impl Matcher {
    pub(super) fn new(
        file: &File,
        limits: Vec<MatchedLimit>,
        values: &AppValues,
    ) -> Result<Self, Fault> {
        let list = |field, strictness, matches| {
            let set = MatchSet::new(strictness, clauses(matches).zip(0..), values);
            set.map_err(|(cause, _)| Fault::at(&["requests"], field, cause))
        };
        let tagged = limits.iter().enumerate().flat_map(|(index, limit)| {
            let section = file.section(limit.kind, &limit.name);
            section
                .into_iter()
                .flat_map(|section| clauses(&section.matches))
                .map(move |c| (c, index))
        });
        let matches =
            MatchSet::new(Strictness::AnyReading, tagged, values).map_err(|(cause, index)| {
                Fault::at(
                    &[limits[index].kind.label(), &limits[index].name],
                    "match",
                    cause,
                )
            })?;
        Ok(Self {
            client: file.requests.client(),
            block: list("block", Strictness::AnyReading, &file.requests.block)?,
            exempt: list("exempt", Strictness::EveryReading, &file.requests.exempt)?,
            matches,
            limits,
            #[cfg(feature = "metrics")]
            refusals: EarlyRefusals::new(),
        })
    }

    #[inline]
    pub(crate) fn judge(&self, facts: &Facts<'_>) -> Result<Verdict, UnknownAddress> {
        if self.block.holds(facts)? {
            return Ok(Verdict::Blocked);
        } else if self.exempt.holds(facts)? {
            return Ok(Verdict::Exempt);
        }
        let (mut limits, mut outcome) = (self.matches.tags(facts)?, Ok(()));
        limits.retain(
            |&mut index| match self.limits[index].reader.except.holds(facts) {
                Ok(is_excepted) => !is_excepted,
                Err(unknown) => {
                    outcome = Err(unknown);
                    false
                }
            },
        );
        outcome.map(|()| Verdict::Limited(limits))
    }
}

impl Selector for Matcher {
    fn select(&self, req: &Parts, attempt: &mut Attempt) -> Result<(), Rejection> {
        #[cfg(feature = "metrics")]
        self.refusals.on_request();
        let facts = Facts::new(req, &self.client);
        let reason = match self.judge(&facts) {
            Ok(Verdict::Limited(limits)) => {
                for &index in &limits {
                    self.limits[index].reader.read(&facts, attempt.add(index));
                }
                return Ok(());
            }
            Ok(Verdict::Exempt) => return Ok(()),
            Ok(Verdict::Blocked) => Reason::Blocked,
            Err(UnknownAddress) => Reason::NoAddress,
        };
        #[cfg(feature = "metrics")]
        self.refusals.on_refusal(reason);
        Err(Rejection::by_capacity(reason, false))
    }
}
