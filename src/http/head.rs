//! A request's head while it is being read.

use std::cell::Cell;
use std::net::IpAddr;

use http::request::Parts;

use super::address::ClientAddress;
use crate::key::Key;

/// It remembers the client's address, which several limits and matches may ask for.
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct Head {
    pub(crate) parts: Parts,
    /// The address, and where the settings are that found it. They outlive the head.
    client: Cell<(usize, Option<IpAddr>)>,
}

/// The client's address is needed, and the server supplied none.
pub(crate) struct NoAddress;

impl Head {
    #[inline]
    pub(crate) fn new(parts: Parts) -> Self {
        Self {
            parts,
            client: Cell::new((0, None)),
        }
    }

    #[inline]
    pub(crate) fn address(&self, settings: &ClientAddress) -> Result<IpAddr, NoAddress> {
        let id = std::ptr::from_ref(settings).addr();
        let (found_by, mut address) = self.client.get();
        if found_by != id {
            address = settings.ip(&self.parts);
            self.client.set((id, address));
        }
        address.ok_or(NoAddress)
    }

    #[inline]
    pub(crate) fn address_key(&self, settings: &ClientAddress) -> Result<Option<Key>, NoAddress> {
        Ok(Some(settings.key_of(self.address(settings)?)))
    }
}
