//! Single values, as people type them.

use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;

use super::forms::{Flexible, FromText, plain};
use crate::bulkhead::limiter::Size;
use crate::error::{ConfigError, excerpt};
use crate::http::address::ClientAddress;
use crate::http::counted::Counted;
use crate::http::pattern::check_prefix;
use crate::limit::decision::Plan;
use crate::policy::matching::source::Source;
use crate::quota::count::parse_number;
use crate::quota::duration::parse_duration;
use crate::quota::value::Quota;

impl FromText for Quota {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error: ConfigError| error.0)
    }
}

impl FromText for Duration {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "forever" => Ok(Self::MAX),
            _ if text.ends_with('M') => Err(format!(
                r#"{} is ambiguous: write "min" or "ms""#,
                excerpt(text)
            )),
            lower => parse_duration(lower)
                .ok_or_else(|| format!("{} is not a time with a unit", excerpt(text))),
        }
    }
}

impl FromText for PathBuf {
    fn from_text(text: &str) -> Result<Self, String> {
        let path = Self::from(text);
        if path.file_name().is_none() || text.ends_with('/') {
            return Err(format!("{} is not the name of a file", excerpt(text)));
        }
        Ok(path)
    }
}

impl FromText for HeaderName {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse()
            .map_err(|_| format!("{} is not a header's name", excerpt(text)))
    }
}

impl FromText for Source {
    fn from_text(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        Ok(match (kind.trim().to_lowercase().as_str(), name.trim()) {
            ("ip", "") => Self::Address,
            ("host", "") => Self::Host,
            ("method", "") => Self::Method,
            ("path", "") => Self::Path,
            ("header", name) if name.eq_ignore_ascii_case("host") => Self::Host,
            ("header", name) => Self::Header(HeaderName::from_text(name)?),
            ("query", name) if !name.is_empty() => Self::Query(name.into()),
            ("cookie", name) if !name.is_empty() => Self::Cookie(name.into()),
            ("param", name) if !name.is_empty() => Self::Param(name.into()),
            ("app", name) if !name.is_empty() => Self::App(name.into()),
            _ => {
                let kinds = r#""ip", "host", "method", "path", "header:NAME", "query:NAME", "cookie:NAME", "param:NAME" or "app:NAME""#;
                return Err(format!("{} is not {kinds}", excerpt(text)));
            }
        })
    }
}

/// One or more address ranges, with commas between them.
#[derive(Clone, PartialEq)]
pub(crate) struct Proxies(pub(crate) Vec<String>);

impl FromText for Proxies {
    fn from_text(text: &str) -> Result<Self, String> {
        let ranges: Vec<_> = text
            .split(',')
            .map(|range| range.trim().to_owned())
            .collect();
        ClientAddress::new()
            .trusted_proxies(&ranges)
            .map(|_| Self(ranges))
            .map_err(|error| error.0)
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Path(pub(crate) String);

impl FromText for Path {
    fn from_text(text: &str) -> Result<Self, String> {
        check_prefix(text).map(|()| Self(text.into()))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fallback {
    Local,
    Allow,
    Refuse,
}

impl FromText for Fallback {
    fn from_text(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "local" => Ok(Self::Local),
            "allow" => Ok(Self::Allow),
            "refuse" => Ok(Self::Refuse),
            _ => Err(format!(
                r#"{} is not "local", "allow" or "refuse""#,
                excerpt(text)
            )),
        }
    }
}

type NoTable = serde::de::IgnoredAny;

/// Reads a number that is in quotes.
fn quoted_number<T: Flexible>(text: &str) -> Option<Result<T, String>> {
    match parse_number("value", text) {
        Ok(number) => T::from_number(number),
        Err(cause) => Some(Err(cause)),
    }
}

macro_rules! whole_numbers {
    ($($type:ty),*) => {$(
        impl Flexible for $type {
            const EXPECTED: &'static str = "a whole number";
            type Table = NoTable;

            fn from_text(text: &str) -> Option<Result<Self, String>> {
                quoted_number(text)
            }

            fn from_number(number: u64) -> Option<Result<Self, String>> {
                Some(number.try_into().map_err(|_| format!("{number} is too large")))
            }
        }
    )*};
}

whole_numbers!(u8, u32, u64, usize);

impl Flexible for bool {
    const EXPECTED: &'static str = "true or false";
    type Table = NoTable;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        text.to_lowercase().parse().ok().map(Ok)
    }

    fn from_switch(is_on: bool) -> Option<Result<Self, String>> {
        Some(Ok(is_on))
    }
}

/// The range within which a bulkhead finds its own limit.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct Range {
    #[serde(deserialize_with = "plain")]
    min: u64,
    #[serde(deserialize_with = "plain")]
    max: u64,
}

impl Flexible for Size {
    const EXPECTED: &'static str = "a whole number, or a table with `min` and `max`";
    type Table = Range;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        quoted_number(text)
    }

    fn from_number(limit: u64) -> Option<Result<Self, String>> {
        Some(Ok(Self::Fixed(limit)))
    }

    fn from_table(Range { min, max }: Range) -> Option<Result<Self, String>> {
        Some(Ok(Self::Adaptive(min..=max)))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Cost {
    Fixed(u64),
    App(String),
    Body,
}

impl Flexible for Cost {
    const EXPECTED: &'static str = r#"a whole number, "body" or "app:NAME""#;
    type Table = NoTable;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        match Source::from_text(text) {
            Ok(Source::App(name)) => Some(Ok(Self::App(name))),
            _ if text.eq_ignore_ascii_case("body") => Some(Ok(Self::Body)),
            _ => quoted_number(text).filter(Result::is_ok),
        }
    }

    fn from_number(cost: u64) -> Option<Result<Self, String>> {
        Some(Ok(Self::Fixed(cost)))
    }
}

/// Which kind a plan must be depends on its section.
impl Flexible for Plan {
    const EXPECTED: &'static str = r#"a quota, a number of slots or "unlimited""#;
    type Table = NoTable;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        let slots = quoted_number(text).filter(Result::is_ok);
        slots.or_else(|| Some(Quota::from_text(text).map(Self::Quota)))
    }

    fn from_number(slots: u64) -> Option<Result<Self, String>> {
        Some(Ok(Self::Slots(slots)))
    }
}

impl Flexible for Counted {
    const EXPECTED: &'static str = Self::EXPECTED;
    type Table = NoTable;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        Some(Self::parse(text))
    }

    fn from_number(status: u64) -> Option<Result<Self, String>> {
        Some(Self::of_number(status))
    }
}

/// A value to compare with, which may be written as a number.
#[derive(Clone, PartialEq)]
pub(crate) struct Word(pub(crate) String);

impl Flexible for Word {
    const EXPECTED: &'static str = "a string or a whole number";
    type Table = NoTable;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        Some(Ok(Self(text.into())))
    }

    fn from_number(number: u64) -> Option<Result<Self, String>> {
        Some(Ok(Self(number.to_string())))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Url(pub(crate) String);

/// Takes the URL from an environment variable, which keeps its password out of the file.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct FromEnv {
    env: String,
}

impl Flexible for Url {
    const EXPECTED: &'static str = "a URL, or a table with `env`";
    type Table = FromEnv;

    fn from_text(url: &str) -> Option<Result<Self, String>> {
        Some(Ok(Self(url.into())))
    }

    fn from_table(FromEnv { env }: FromEnv) -> Option<Result<Self, String>> {
        let unset = |_| format!("the environment variable {} is not set", excerpt(&env));
        Some(std::env::var(env.trim()).map(Self).map_err(unset))
    }
}
