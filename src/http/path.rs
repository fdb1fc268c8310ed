//! The ways in which a router might read a path.
//!
//! Routers and proxies differ in what they decode and tidy up, so a client can spell one path in
//! many ways.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// The most segments that a pattern can have.
pub(crate) const MAX_SEGMENTS: usize = 64;

/// Respelling a request must never help a client.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Strictness {
    /// For a match that limits or blocks. It holds if any reading of the request fits.
    AnyReading,
    /// For a match that lets a request off. It holds only if every reading fits.
    EveryReading,
}

/// A path with all its readings. Making it takes time in proportion to its length, and comparing it does not.
pub(crate) struct Path {
    sent: Segments,
    /// Without the empty segments, then without dot segments too, and lastly with `%2F` as a separator.
    /// An ordinary path reads the same in all these ways.
    tidied: Option<Box<[Segments; 3]>>,
    /// A bit for each of the first segments that encodes a character which needs no encoding.
    respelt: u64,
}

impl Path {
    pub(crate) fn new(text: &str) -> Self {
        let text = text.as_bytes();
        let sent = Segments::cut(text);
        let is_odd = |segment: &[u8]| matches!(segment, b"" | b"." | b"..");
        if text.contains(&b'%') || sent.iter().any(is_odd) {
            return Self::with_readings(text, sent);
        }
        Self {
            sent,
            tidied: None,
            respelt: 0,
        }
    }

    #[cold]
    fn with_readings(text: &[u8], undecoded: Segments) -> Self {
        let sent = Segments::from_iter(undecoded.iter().map(decode));
        let without_empty = sent.iter().filter(|segment| !segment.is_empty()).collect();
        let without_dots = Segments::resolve_dots(sent.iter());
        let mut respelt = 0;
        for (index, spelt) in undecoded.iter().take(MAX_SEGMENTS).enumerate() {
            respelt |= u64::from(is_respelt(spelt, &sent[index])) << index;
        }
        Self {
            sent,
            tidied: Some(Box::new([without_empty, without_dots, cleaned(text)])),
            respelt,
        }
    }

    /// The decoded segments as they were sent, which is how axum reads them.
    pub(crate) fn sent(&self) -> &Segments {
        &self.sent
    }

    pub(crate) fn cleaned(&self) -> &Segments {
        self.tidied.as_ref().map_or(&self.sent, |tidied| &tidied[2])
    }

    /// From the path as it was sent to the cleanest.
    pub(crate) fn readings(&self) -> impl Iterator<Item = &Segments> {
        let tidied = self.tidied.iter().flat_map(|tidied| tidied.iter());
        std::iter::once(&self.sent).chain(tidied)
    }

    /// A router that does not decode would take `%68ealthz` for another route than `healthz`.
    pub(crate) fn is_respelt(&self, index: usize) -> bool {
        self.respelt >> index & 1 == 1
    }
}

fn is_respelt(spelt: &[u8], decoded: &[u8]) -> bool {
    let needs_encoding = |byte: &&u8| !byte.is_ascii_graphic() || b"\"#%<>?`{}".contains(byte);
    let encoded = spelt.iter().filter(|&&byte| byte == b'%').count();
    encoded > decoded.iter().filter(needs_encoding).count()
}

/// One reading of a path.
#[derive(Default)]
pub(crate) struct Segments {
    /// The segments, with a slash between each two.
    text: SmallVec<[u8; 96]>,
    ends: SmallVec<[usize; 8]>,
}

impl Segments {
    /// [`split`], with one copy for the whole text.
    #[inline]
    fn cut(path: &[u8]) -> Self {
        let text = path.strip_prefix(b"/").unwrap_or(path);
        let mut ends = SmallVec::new();
        let mut start = 0;
        for segment in split(path) {
            ends.push(start + segment.len());
            start += segment.len() + 1;
        }
        Self {
            text: SmallVec::from_slice(text),
            ends,
        }
    }

    fn resolve_dots<'a>(segments: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut resolved = Self::default();
        for segment in segments {
            match segment {
                b"" | b"." => {}
                b".." => resolved.pop(),
                _ => resolved.push(segment),
            }
        }
        resolved
    }

    #[inline]
    fn push(&mut self, segment: &[u8]) {
        if !self.ends.is_empty() {
            self.text.push(b'/');
        }
        self.text.extend_from_slice(segment);
        self.ends.push(self.text.len());
    }

    fn pop(&mut self) {
        self.ends.pop();
        self.text.truncate(self.ends.last().copied().unwrap_or(0));
    }

    fn start_of(&self, index: usize) -> usize {
        index
            .checked_sub(1)
            .map_or(0, |before| self.ends[before] + 1)
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len()).map(|index| &self[index])
    }

    /// The text from the start of a segment on. It is empty if there is no such segment.
    pub(crate) fn rest(&self, index: usize) -> &[u8] {
        match index < self.len() {
            true => &self.text[self.start_of(index)..],
            false => &[],
        }
    }
}

impl std::ops::Index<usize> for Segments {
    type Output = [u8];

    fn index(&self, index: usize) -> &[u8] {
        &self.text[self.start_of(index)..self.ends[index]]
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for Segments {
    fn from_iter<I: IntoIterator<Item = T>>(segments: I) -> Self {
        let mut all = Self::default();
        for segment in segments {
            all.push(segment.as_ref());
        }
        all
    }
}

/// The segments as they were sent. The root has none, and a final slash makes an empty one.
pub(crate) fn split(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let rest = path.strip_prefix(b"/").unwrap_or(path);
    rest.split(|&byte| byte == b'/')
        .skip(usize::from(rest.is_empty()))
}

pub(crate) fn decode(segment: &[u8]) -> Cow<'_, [u8]> {
    percent_decode(segment).into()
}

/// Decodes first, so `%2F` separates segments. Then it drops empty and dot segments.
pub(crate) fn cleaned(path: &[u8]) -> Segments {
    without_dots(&decode(path))
}

/// The same for a path that is already decoded.
pub(crate) fn without_dots(path: &[u8]) -> Segments {
    Segments::resolve_dots(split(path))
}
