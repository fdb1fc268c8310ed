//! A request's head while it is being read.

use std::cell::{Cell, OnceCell};
use std::net::IpAddr;

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http_body::Body;

use super::address::{ClientAddress, Unidentified};
use super::path::Path;
use super::request_body::can_wrap;
use super::text::number_in;
use crate::key::Key;
use crate::limit::decision::Unit;

/// It remembers the path and the client's address, which several limits and matches may ask for.
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct Head {
    pub(crate) parts: Parts,
    /// The client's address, beside the memory address of the settings that found it, which outlive the head.
    client: Cell<Option<(usize, Result<IpAddr, Unidentified>)>>,
    path: OnceCell<Path>,
    nested_path: OnceCell<Option<Box<Path>>>,
    body: BodyFacts,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct BodyFacts {
    least_size: u64,
    is_exact: bool,
    can_wrap: bool,
}

impl BodyFacts {
    #[inline]
    pub(crate) fn of<B: Body + 'static>(body: &B) -> Self {
        let size = body.size_hint();
        Self {
            least_size: size.lower(),
            is_exact: size.exact().is_some() || body.is_end_stream(),
            can_wrap: can_wrap::<B>(),
        }
    }
}

impl Head {
    #[inline]
    pub(crate) fn new(parts: Parts, body: BodyFacts) -> Self {
        Self {
            parts,
            body,
            client: Cell::new(None),
            path: OnceCell::new(),
            nested_path: OnceCell::new(),
        }
    }

    /// The path that the client sent.
    pub(crate) fn path(&self) -> &Path {
        self.path.get_or_init(|| Path::new(self.whole_path()))
    }

    /// What is left of the path, if a nested router has taken its prefix off the URI.
    pub(crate) fn nested_path(&self) -> Option<&Path> {
        let left = self.parts.uri.path();
        let read = || (left != self.whole_path()).then(|| Box::new(Path::new(left)));
        self.nested_path.get_or_init(read).as_deref()
    }

    /// Whether the prefix that a nested router has taken off has a part that the client chooses.
    pub(super) fn is_nested_below_a_parameter(&self) -> bool {
        #[cfg(feature = "axum")]
        if let Some(prefix) = self.parts.extensions.get::<axum::extract::NestedPath>() {
            return prefix.as_str().contains('{');
        }
        false
    }

    fn whole_path(&self) -> &str {
        #[cfg(feature = "axum")]
        if let Some(axum::extract::OriginalUri(uri)) = self.parts.extensions.get() {
            return uri.path();
        }
        self.parts.uri.path()
    }

    /// The length that the body declares. One that may be longer costs at least 1, so that it is counted.
    pub(crate) fn cost_of_body(&self) -> (u64, Unit) {
        let body = self.body;
        let headers = &self.parts.headers;
        let declared =
            number_in(headers, CONTENT_LENGTH).filter(|_| !headers.contains_key(TRANSFER_ENCODING));
        let least = body.least_size.max(u64::from(!body.is_exact));
        let cost = declared.unwrap_or(0).max(least);
        match body.is_exact || declared.is_some() || body.can_wrap {
            true => (cost, Unit::Bytes),
            false => (cost, Unit::UnknownBytes),
        }
    }

    #[inline]
    pub(crate) fn address(&self, settings: &ClientAddress) -> Result<IpAddr, Unidentified> {
        let id = std::ptr::from_ref(settings).addr();
        if let Some((found_by, address)) = self.client.get()
            && found_by == id
        {
            return address;
        }
        let address = settings.find(&self.parts);
        self.client.set(Some((id, address)));
        address
    }

    #[inline]
    pub(crate) fn address_key(
        &self,
        settings: &ClientAddress,
    ) -> Result<Option<Key>, Unidentified> {
        Ok(Some(settings.key_of(self.address(settings)?)))
    }
}
