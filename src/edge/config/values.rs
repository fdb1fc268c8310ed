//! Single values, as people type them.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use http::HeaderName;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::protocol::{ClientAddress, path};
use crate::value::Quota;

/// A value that is written as a string.
pub(super) trait FromText: Sized {
    fn from_text(text: &str) -> Result<Self, String>;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Text<T>(pub(super) T);

impl<'de, T: FromText> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::from_text(String::deserialize(deserializer)?.trim()).map(Self).map_err(Error::custom)
    }
}

impl FromText for Quota {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error: crate::value::ConfigError| error.0)
    }
}

impl FromText for Duration {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "forever" => Ok(Self::MAX),
            _ if text.ends_with('M') => {
                Err(format!(r#"{text:?} is ambiguous: write "min" or "ms""#))
            }
            lower => humantime::parse_duration(lower)
                .map_err(|_| format!("{text:?} is not a time with a unit")),
        }
    }
}

impl FromText for HeaderName {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("{text:?} is not a header's name"))
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum KeySource {
    Address,
    Header(HeaderName),
}

impl FromText for KeySource {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            None if text.eq_ignore_ascii_case("ip") => Ok(Self::Address),
            Some((kind, name)) if kind.trim().eq_ignore_ascii_case("header") => {
                HeaderName::from_text(name.trim()).map(Self::Header)
            }
            _ => Err(format!(r#"{text:?} is neither "ip" nor "header:NAME""#)),
        }
    }
}

/// One or more address ranges, with commas between them.
#[derive(Clone, PartialEq)]
pub(super) struct Proxies(pub(super) Vec<String>);

impl FromText for Proxies {
    fn from_text(text: &str) -> Result<Self, String> {
        let ranges: Vec<_> = text.split(',').map(|range| range.trim().to_owned()).collect();
        ClientAddress::new().trusted_proxies(&ranges).map(|_| Self(ranges)).map_err(|error| error.0)
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Path(pub(super) String);

impl FromText for Path {
    fn from_text(text: &str) -> Result<Self, String> {
        path::check(text).map(|()| Self(text.into()))
    }
}

#[cfg(feature = "redis")]
impl FromText for crate::limiter::redis::OnFailure {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "local" => Ok(Self::Local),
            "allow" => Ok(Self::Allow),
            "refuse" => Ok(Self::Refuse),
            _ => Err(format!(r#"{text:?} is not "local", "allow" or "refuse""#)),
        }
    }
}

/// A list, or one string in place of a list of one.
#[derive(Clone, PartialEq)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or a list of strings")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(StrDeserializer::new(text)).map(|one| vec![one])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list))
            }
        }

        deserializer.deserialize_any(OneOrMany(PhantomData)).map(Self)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Size {
    Fixed(u64),
    Adaptive(Range),
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Range {
    pub(super) min: u64,
    pub(super) max: u64,
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NumberOrRange;

        impl<'de> Visitor<'de> for NumberOrRange {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a whole number, or a table with `min` and `max`")
            }

            fn visit_u64<E: Error>(self, limit: u64) -> Result<Size, E> {
                Ok(Size::Fixed(limit))
            }

            fn visit_i64<E: Error>(self, limit: i64) -> Result<Size, E> {
                limit
                    .try_into()
                    .map(Size::Fixed)
                    .map_err(|_| E::custom(format!("{limit} is negative")))
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Size, A::Error> {
                Range::deserialize(MapAccessDeserializer::new(table)).map(Size::Adaptive)
            }
        }

        deserializer.deserialize_any(NumberOrRange)
    }
}
