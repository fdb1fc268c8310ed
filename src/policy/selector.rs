//! Finds the limits of a file that cover a request.

use std::sync::Arc;

use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::file::matches::clauses;
use super::matching::set::MatchSet;
use super::matching::source::{AppValues, Facts};
#[cfg(feature = "metrics")]
use super::metrics;
use super::reading::Reading;
use crate::http::address::{ClientAddress, Unidentified};
use crate::http::head::Head;
use crate::http::path::Strictness;
use crate::layer::policy::Selection;
use crate::limit::labels::Kind;
use crate::rejection::Reason;

pub(crate) struct Matcher {
    pub(crate) client: Arc<ClientAddress>,
    block: MatchSet,
    exempt: MatchSet,
    /// Each clause is tagged with its limit's index.
    matches: MatchSet,
    /// In the order of the policy's rules.
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    pub(crate) limits: Vec<MatchedLimit>,
    /// As a limit's counters do, these start at 0 with the first request.
    #[cfg(feature = "metrics")]
    counters: std::sync::Once,
    #[cfg(feature = "tracing")]
    unidentified: crate::warning::Warning,
}

pub(crate) struct MatchedLimit {
    pub(crate) kind: Kind,
    pub(crate) name: String,
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    pub(crate) reading: Arc<Reading>,
}

pub(crate) enum Judgement {
    Blocked,
    Exempt,
    Limited,
}

impl Matcher {
    pub(super) fn new(
        config: &LimitsConfig,
        limits: Vec<MatchedLimit>,
        values: &AppValues,
    ) -> Result<Self, Fault> {
        let file = &config.file;
        let list = |field, strictness, matches| {
            let set = MatchSet::new(strictness, clauses(matches).zip(0..), values);
            set.map_err(|(cause, _)| Fault::at(&["requests"], field, cause))
        };
        let tagged = limits.iter().enumerate().flat_map(|(index, limit)| {
            let section = file.section(limit.kind, &limit.name);
            let own = section
                .into_iter()
                .flat_map(|section| clauses(&section.matches));
            own.map(move |clause| (clause, index))
        });
        let blame = |(cause, index): (String, usize)| {
            let MatchedLimit { kind, name, .. } = &limits[index];
            Fault::at(&[kind.label(), name], "match", cause)
        };
        let matches = MatchSet::new(Strictness::AnyReading, tagged, values).map_err(blame)?;
        Ok(Self {
            client: config.client.clone(),
            block: list("block", Strictness::AnyReading, &file.requests.block)?,
            exempt: list("exempt", Strictness::EveryReading, &file.requests.exempt)?,
            matches,
            limits,
            #[cfg(feature = "metrics")]
            counters: std::sync::Once::new(),
            #[cfg(feature = "tracing")]
            unidentified: crate::warning::Warning::new(),
        })
    }

    /// Adds the limits whose `match` holds to `selection`.
    #[inline]
    pub(crate) fn judge(
        &self,
        facts: &Facts<'_>,
        selection: &mut Selection,
    ) -> Result<Judgement, Unidentified> {
        if self.block.holds(facts)? {
            return Ok(Judgement::Blocked);
        }
        if self.exempt.holds(facts)? {
            return Ok(Judgement::Exempt);
        }
        self.matches.tags(facts, selection)?;
        Ok(Judgement::Limited)
    }

    pub(super) fn select(&self, head: &Head, selection: &mut Selection) -> Result<(), Reason> {
        #[cfg(feature = "metrics")]
        self.counters.call_once_force(|_| metrics::register());
        let reason = match self.judge(&Facts::new(head, &self.client), selection) {
            Ok(Judgement::Limited | Judgement::Exempt) => return Ok(()),
            Ok(Judgement::Blocked) => Reason::Blocked,
            Err(Unidentified(reason)) => reason,
        };
        #[cfg(feature = "tracing")]
        if reason != Reason::Blocked && self.unidentified.is_due() {
            let reason = reason.message();
            tracing::warn!(target: "tower_weir", limit = "requests", kind = "policy", reason, "refusing requests");
        }
        #[cfg(feature = "metrics")]
        metrics::count(reason, 1);
        Err(reason)
    }
}
