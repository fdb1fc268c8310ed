//! A pattern of paths, and what it means for one reading of a path to fit it.

use super::path::{self, MAX_SEGMENTS, Segments};
use crate::error::excerpt;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    /// A doubled or a final slash makes an empty literal.
    pub(crate) segments: Vec<Segment>,
    pub(crate) tail: Tail,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Segment {
    Literal(Vec<u8>),
    /// A parameter with the text around it, as in `v{version}`.
    #[cfg_attr(not(feature = "config"), expect(dead_code))]
    Param {
        before: Vec<u8>,
        after: Vec<u8>,
    },
}

/// What follows a pattern's segments in the paths that fit it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "config"), expect(dead_code))]
pub(crate) enum Tail {
    Nothing,
    /// As in axum, `{*rest}` does not match nothing.
    Something,
    Anything,
}

impl Tail {
    /// Whether it fits what comes after the first `len` segments.
    pub(super) fn fits(self, path: &Segments, len: usize) -> bool {
        match self {
            Self::Nothing => path.len() == len,
            Self::Something => !path.rest(len).is_empty(),
            Self::Anything => true,
        }
    }
}

impl Segment {
    pub(crate) const EMPTY: Self = Self::Literal(Vec::new());

    /// What this takes of the path's segment at `index`, if it fits there.
    pub(crate) fn capture<'a>(&self, path: &'a Segments, index: usize) -> Option<&'a [u8]> {
        let actual = (index < path.len()).then(|| &path[index])?;
        match self {
            Self::Literal(text) => (text == actual).then_some(actual),
            Self::Param { before, after } => {
                let value = actual.strip_prefix(&**before)?.strip_suffix(&**after)?;
                has_param_after(path, index, before.len()).then_some(value)
            }
        }
    }
}

/// axum lets a parameter be empty, unless the path would end where it begins. So `//login` fits
/// `/{lang}/login`, and `/users/` does not fit `/users/{id}`.
pub(super) fn has_param_after(path: &Segments, index: usize, offset: usize) -> bool {
    path.rest(index).len() > offset
}

impl Pattern {
    /// A plain path and all below it.
    pub(crate) fn of_prefix(prefix: &str) -> Self {
        let segments = path::cleaned(prefix.as_bytes());
        let literal = |text: &[u8]| Segment::Literal(text.into());
        Self {
            segments: segments.iter().take(MAX_SEGMENTS).map(literal).collect(),
            tail: Tail::Anything,
        }
    }

    /// The same without doubled and final slashes.
    pub(crate) fn tidied(&self) -> Self {
        let mut tidied = self.clone();
        tidied.segments.retain(|segment| *segment != Segment::EMPTY);
        tidied
    }

    pub(crate) fn ends_in_slash(&self) -> bool {
        let is_empty = |segment: &Segment| *segment == Segment::EMPTY;
        self.tail == Tail::Nothing
            && self.segments.last().is_some_and(is_empty)
            && !self.segments.iter().all(is_empty)
    }

    pub(crate) fn fits(&self, path: &Segments) -> bool {
        let mut segments = self.segments.iter().enumerate();
        segments.all(|(index, segment)| segment.capture(path, index).is_some())
            && self.tail.fits(path, self.segments.len())
    }
}

/// Refuses a prefix that could never match, because it would silently limit nothing.
pub(crate) fn check_prefix(prefix: &str) -> Result<(), String> {
    if prefix.starts_with('/') && !prefix.contains(['*', '{', '?', ' ']) {
        return Ok(());
    }
    Err(format!(
        "{} is not a plain path such as \"/search\" or \"/shop.Cart/Add\"; \
         a path covers all below it, with no wildcard",
        excerpt(prefix)
    ))
}

/// Says why a prefix that is allowed is probably a mistake.
pub(crate) fn doubt_prefix(prefix: &str) -> Option<String> {
    let cause = if prefix.contains("/:") {
        "a plain path has no parameters, so this matches only a literal colon"
    } else if prefix.contains('#') {
        "clients do not send the part from `#` on, so this will not match"
    } else {
        return None;
    };
    Some(format!("{}: {cause}", excerpt(prefix)))
}
