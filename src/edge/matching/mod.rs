//! Finds the entries of the limits file that cover a request.

mod addresses;
mod clause;
mod pattern;
mod set;
mod source;

pub(crate) use clause::{Clause, Strictness};
pub(crate) use pattern::Pattern;
pub(crate) use set::{MatchSet, UnknownAddress};
pub(crate) use source::{AppValue, AppValues, Facts, Source};
