//! A key as an operator writes it, in `overrides` or to the admin routes.

use std::net::IpAddr;

use ipnet::IpNet;

use super::source::Source;
use crate::http::address::ClientAddress;
use crate::http::ranges::parse_range;
use crate::key::Key;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Value(Key),
    /// One client, or many.
    Range(IpNet),
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    Missing,
}

impl Part {
    pub(crate) fn parse(source: &Source, text: &str) -> Result<Self, String> {
        match source {
            Source::Address => parse_range(text).map(Self::Range).map_err(|error| error.0),
            _ => Ok(Self::Value(Key::new(source.spell(text)?))),
        }
    }

    pub(crate) fn range(&self) -> Option<IpNet> {
        match self {
            Self::Range(range) => Some(*range),
            _ => None,
        }
    }
}

/// Whose request it is, as far as an override can depend on that.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Client {
    pub(crate) key: Option<Key>,
    /// The whole address, if that is a part of the key.
    pub(crate) address: Option<IpAddr>,
    /// The key that the other parts would make if the address were missing.
    pub(crate) others: Option<Key>,
}

impl Client {
    /// A range stands for its first client.
    pub(crate) fn of(parts: &[Part], settings: &ClientAddress) -> Self {
        let value = |part: &Part| match part {
            Part::Value(key) => Some(*key),
            _ => None,
        };
        let address = |part: &Part| Some(settings.key_of(part.range()?.addr()));
        Self {
            key: Key::of_parts(parts.iter().map(|part| value(part).or(address(part)))),
            address: parts.iter().find_map(Part::range).map(|range| range.addr()),
            others: Key::of_parts(parts.iter().map(value)),
        }
    }
}

pub(crate) fn is_one_client(range: IpNet, settings: &ClientAddress) -> bool {
    settings.key_of(range.network()) == settings.key_of(range.broadcast())
}

pub(crate) fn check_count(wanted: usize, given: usize) -> Result<(), String> {
    if wanted == given {
        return Ok(());
    }
    Err(format!(
        "the limit's key has {wanted} part(s), and this has {given}"
    ))
}
