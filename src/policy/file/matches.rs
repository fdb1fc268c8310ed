//! A match as the file writes it.

use std::collections::BTreeMap;

use http::header::HOST;
use http::{HeaderName, Method};
use ipnet::IpNet;
use serde::Deserialize;

use super::forms::{AnyForm, Flexible, FromText, List, Text};
use super::values::Word;
use crate::error::excerpt;
use crate::http::host;
use crate::http::ranges::parse_range;
use crate::policy::matching::clause::{Clause, Field, MAX_HOST, Test, Values, WILDCARD};
use crate::policy::matching::route::Route;
use crate::policy::matching::source::Source;
use crate::policy::matching::vocabulary::fold_case;

const MAX_WORD: usize = 256;

/// It holds if one of its clauses does.
pub(crate) type Matches = List<AnyForm<Clause>>;

pub(crate) fn clauses(matches: &Option<Matches>) -> impl Iterator<Item = &Clause> + Clone {
    matches
        .iter()
        .flat_map(|list| &list.0)
        .map(|clause| &clause.0)
}

/// Covers the requests for which all these fields hold. Where a field is a list, one entry must hold.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct MatchTable {
    /// Such as "POST". In a limit or a block, "GET" covers HEAD too.
    method: Option<List<Text<Method>>>,
    /// Written as axum writes routes: "/login", "/users/{id}" or "/v1/{*rest}".
    path: Option<List<Text<Route>>>,
    /// Case and the port are ignored. "*.example.com" covers the names at any depth below example.com.
    host: Option<List<Text<HostPattern>>>,
    /// The client's address, or a range such as "10.0.0.0/8".
    address: Option<List<Text<IpNet>>>,
    /// Header names and their values. Any client can send any header.
    header: Option<BTreeMap<String, List<AnyForm<Word>>>>,
    /// Values that the application has registered, by name.
    app: Option<BTreeMap<String, List<AnyForm<Word>>>>,
    /// Sources such as "header:authorization", of which one must be present.
    has: Option<List<Text<Source>>>,
    /// Sources of which none may be present.
    lacks: Option<List<Text<Source>>>,
    /// For each source, such as "header:user-agent", words of which its value must contain one, in any case.
    contains: Option<BTreeMap<String, List<AnyForm<Word>>>>,
}

impl FromText for Method {
    fn from_text(text: &str) -> Result<Self, String> {
        let is_a_word = text
            .bytes()
            .all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
        let method = text.to_uppercase().parse().ok().filter(|_| is_a_word);
        method.ok_or_else(|| {
            format!(
                "{} is not one HTTP method; several go in a list",
                excerpt(text)
            )
        })
    }
}

impl FromText for Route {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::parse(text).map_err(|cause| format!("the path {} {cause}", excerpt(text)))
    }
}

impl FromText for IpNet {
    fn from_text(text: &str) -> Result<Self, String> {
        parse_range(text).map_err(|error| error.0)
    }
}

pub(crate) struct HostPattern(Vec<u8>);

impl FromText for HostPattern {
    fn from_text(text: &str) -> Result<Self, String> {
        let host = host::normalize(text.as_bytes());
        let below = text.strip_prefix("*.");
        let name = below.unwrap_or(text);
        let is_bad_wildcard = below.is_some() && !(3..=MAX_HOST).contains(&host.len());
        if host.is_empty()
            || is_bad_wildcard
            || !name.is_ascii()
            || name.contains(['/', '*', ' ', ',', '@'])
        {
            let cause = r#"is not one host such as "example.com" or a wildcard such as "*.example.com", in ASCII"#;
            return Err(format!("{} {cause}", excerpt(text)));
        }
        Ok(Self(match below {
            Some(_) => [WILDCARD, &host[1..]].concat(),
            None => host.to_vec(),
        }))
    }
}

/// An empty list would hold for no request, or be mistaken for a field that is not set.
fn filled<T, U, C: FromIterator<U>>(
    field: &str,
    list: Option<List<T>>,
    f: impl Fn(T) -> U,
) -> Result<C, String> {
    match list {
        Some(List(values)) if values.is_empty() => Err(format!("`{field}` is an empty list")),
        list => Ok(list.into_iter().flat_map(|list| list.0).map(f).collect()),
    }
}

fn may_be_absent(field: &str, list: Option<List<Text<Source>>>) -> Result<Vec<Source>, String> {
    let sources: Vec<_> = filled(field, list, |source| source.0)?;
    let is_always_there = |source: &Source| {
        matches!(
            source,
            Source::Address | Source::Method | Source::Path | Source::Param(_)
        )
    };
    if sources.iter().any(is_always_there) {
        return Err(format!(
            r#"`{field}` takes "header:NAME", "query:NAME", "cookie:NAME", "app:NAME" or "host""#
        ));
    }
    Ok(sources)
}

fn equal_to(
    source: Source,
    name: &str,
    values: List<AnyForm<Word>>,
) -> Result<(Field, Values), String> {
    let spelt: Result<_, _> = filled(name, Some(values), |word| source.spell(&word.0.0))?;
    Ok(((source, Test::Equals), spelt?))
}

fn containing(source: &str, words: List<AnyForm<Word>>) -> Result<(Field, Values), String> {
    let source = Source::from_text(source)?;
    let folded = |word: AnyForm<Word>| fold_case(word.0.0.as_bytes()).to_ascii_lowercase();
    let words: Values = filled("contains", Some(words), folded)?;
    if matches!(source, Source::Address | Source::Param(_)) {
        Err("`contains` cannot look into an address or a parameter; use `address` or `path`".into())
    } else if words
        .iter()
        .any(|word| !(1..=MAX_WORD).contains(&word.len()))
    {
        Err(format!("a word in `contains` has 1 to {MAX_WORD} bytes"))
    } else {
        Ok(((source, Test::Contains), words))
    }
}

impl MatchTable {
    fn into_clause(self) -> Result<Clause, String> {
        if [&self.header, &self.app, &self.contains]
            .iter()
            .any(|table| table.as_ref().is_some_and(BTreeMap::is_empty))
        {
            return Err("`header`, `app` and `contains` cannot be empty tables".into());
        }
        let mut clause = Clause {
            paths: filled("path", self.path, |path| path.0)?,
            addresses: filled("address", self.address, |range| range.0)?,
            texts: Vec::new(),
            has: may_be_absent("has", self.has)?,
            lacks: may_be_absent("lacks", self.lacks)?,
        };
        let methods = filled("method", self.method, |method| method.0.as_str().into())?;
        let mut hosts: Values = filled("host", self.host, |host| host.0.0)?;

        for (name, values) in self.header.into_iter().flatten() {
            let header = HeaderName::from_text(name.trim())?;
            if header != HOST {
                clause
                    .texts
                    .push(equal_to(Source::Header(header), &name, values)?);
            } else if hosts.is_empty() {
                // HTTP/2 has no such header.
                (_, hosts) = equal_to(Source::Host, &name, values)?;
            } else {
                return Err("the host is given twice".into());
            }
        }
        for (name, values) in self.app.into_iter().flatten() {
            let source = Source::App(name.trim().into());
            clause.texts.push(equal_to(source, &name, values)?);
        }
        for (source, words) in self.contains.into_iter().flatten() {
            clause.texts.push(containing(&source, words)?);
        }
        clause.texts.push(((Source::Method, Test::Equals), methods));
        clause.texts.push(((Source::Host, Test::Equals), hosts));
        clause.texts.retain(|(_, values)| !values.is_empty());
        if clause == Clause::default() {
            return Err(r#"the match is empty; write "all" to cover every request"#.into());
        }
        Ok(clause)
    }
}

impl Flexible for Clause {
    const EXPECTED: &'static str = r#""all", or a table such as { path = "/login" }"#;
    type Table = MatchTable;

    fn from_text(text: &str) -> Option<Result<Self, String>> {
        text.eq_ignore_ascii_case("all")
            .then(|| Ok(Self::default()))
    }

    fn from_table(table: MatchTable) -> Option<Result<Self, String>> {
        Some(table.into_clause())
    }
}
