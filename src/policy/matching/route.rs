//! Paths as axum writes routes.

use crate::http::path::{self, MAX_SEGMENTS, decode};
use crate::http::pattern::{Pattern, Segment, Tail};

/// A path such as `/users/{id}/export` or `/v1/{*rest}`.
#[derive(Clone, PartialEq)]
pub(crate) struct Route {
    pub(crate) text: String,
    pub(crate) pattern: Pattern,
    /// The names of its parameters, in order.
    names: Vec<String>,
}

impl Route {
    /// An error completes a sentence that starts with the path.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        if !text.starts_with('/') {
            return Err("does not start with `/`");
        } else if text.contains(['?', '#']) {
            return Err("has a query or a fragment, which are not part of a path");
        }
        let mut route = Self {
            text: text.into(),
            pattern: Pattern {
                segments: Vec::new(),
                tail: Tail::Nothing,
            },
            names: Vec::new(),
        };
        // Doubled braces are literal ones.
        let escaped = text.replace("{{", "%7B").replace("}}", "%7D");
        let segments = || path::split(escaped.as_bytes());
        let mut len = 0;
        for segment in segments().map(String::from_utf8_lossy) {
            let has_ended = route.pattern.tail != Tail::Nothing;
            len += usize::from(!segment.is_empty());
            if has_ended && !segment.is_empty() {
                return Err("goes on after `{*rest}`, which must come last");
            } else if len > MAX_SEGMENTS {
                return Err("has more than 64 segments");
            } else if !has_ended {
                route.push(&segment)?;
            }
        }
        // Empty segments do not count towards the limit, but a search would recurse for each.
        if route.pattern.segments.len() > 2 * MAX_SEGMENTS {
            route.pattern = route.pattern.tidied();
        }
        Ok(route)
    }

    fn push(&mut self, segment: &str) -> Result<(), &'static str> {
        let bytes = |text: &str| decode(text.as_bytes()).into_owned();
        let Some((before, rest)) = segment.split_once('{') else {
            return match segment {
                "." | ".." => Err("has a dot segment"),
                _ if segment.starts_with(':') => {
                    Err("needs `{name}` for a parameter, and not `:name`")
                }
                _ if segment.contains('*') => Err("needs `{*rest}` at its end for a wildcard"),
                _ if segment.contains('}') => Err("has a `}` without a `{`"),
                _ => {
                    self.pattern.segments.push(Segment::Literal(bytes(segment)));
                    Ok(())
                }
            };
        };
        let (name, after) = rest.split_once('}').ok_or("has a `{` without a `}`")?;
        let bare_name = name.strip_prefix('*').unwrap_or(name).trim();
        if bare_name.is_empty() || bare_name.contains(['{', '*', ':']) || before.contains('}') {
            return Err("has a parameter whose name is missing or malformed");
        } else if after.contains(['{', '}']) {
            return Err("has two parameters in one segment");
        } else if self.position_of(bare_name).is_some() {
            return Err("has two parameters of one name");
        } else if !name.starts_with('*') {
            self.pattern.segments.push(Segment::Param {
                before: bytes(before),
                after: bytes(after),
            });
        } else if before.is_empty() && after.is_empty() {
            self.pattern.tail = Tail::Something;
        } else {
            return Err("needs a whole segment for `{*rest}`");
        }
        self.names.push(bare_name.into());
        Ok(())
    }

    /// Which of the parameters has this name.
    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|known| known == name)
    }

    /// Whether every path that `other` matches is matched by this too.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let covers = |pair: (&Segment, &Segment)| match pair {
            (Segment::Param { before, after }, _) if before.is_empty() && after.is_empty() => true,
            (Segment::Param { before, after }, Segment::Literal(text)) => {
                text.len() > before.len() + after.len()
                    && text.starts_with(before)
                    && text.ends_with(after)
            }
            (ours, theirs) => ours == theirs,
        };
        let ours = self.filled_segments().count();
        let theirs = other.filled_segments().count();
        let has_rest = other.pattern.tail != Tail::Nothing;
        let is_long_enough = match self.pattern.tail {
            Tail::Nothing => theirs == ours && !has_rest,
            _ => theirs + usize::from(has_rest) > ours,
        };
        is_long_enough
            && self
                .filled_segments()
                .zip(other.filled_segments())
                .all(covers)
    }

    fn filled_segments(&self) -> impl Iterator<Item = &Segment> {
        let segments = self.pattern.segments.iter();
        segments.filter(|&segment| *segment != Segment::EMPTY)
    }
}
