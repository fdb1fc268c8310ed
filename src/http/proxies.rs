//! Which peers are proxies, and which entry of their header is the client.

use std::net::IpAddr;

use super::ranges::{Ranges, parse_range};
use crate::error::ConfigError;

/// What the user has said about proxies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Proxies {
    pub(super) trusted: Option<Trusted>,
    pub(super) hops: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Trusted {
    peers: Ranges,
    /// The same without `0.0.0.0/0` and `::/0`, which would make every forged entry a proxy.
    entries: Ranges,
    has_unix: bool,
}

impl Trusted {
    pub(super) fn parse(proxies: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        let mut ranges = Vec::new();
        let mut has_unix = false;
        for proxy in proxies {
            match proxy.as_ref() {
                unix if unix.trim().eq_ignore_ascii_case("unix") => has_unix = true,
                range => ranges.push(parse_range(range)?),
            }
        }
        Ok(Self {
            peers: ranges.iter().copied().collect(),
            entries: ranges
                .into_iter()
                .filter(|range| range.prefix_len() > 0)
                .collect(),
            has_unix,
        })
    }

    fn is_empty(&self) -> bool {
        self.peers.is_empty() && !self.has_unix
    }
}

impl Proxies {
    pub(super) fn are_unknown(&self) -> bool {
        self.trusted.is_none() && self.hops.is_none()
    }

    /// Whether the user has said that there is none.
    pub(super) fn are_ruled_out(&self) -> bool {
        self.hops == Some(0) || self.trusted.as_ref().is_some_and(Trusted::is_empty)
    }

    /// Whether one setting says that there is a proxy, and the other that there is none.
    pub(super) fn contradict(&self) -> bool {
        let both = self.trusted.as_ref().zip(self.hops);
        both.is_some_and(|(trusted, hops)| trusted.is_empty() != (hops == 0))
    }

    #[inline]
    pub(super) fn include(&self, peer: Option<IpAddr>) -> bool {
        match &self.trusted {
            Some(trusted) => peer.map_or(trusted.has_unix, |peer| trusted.peers.contains(peer)),
            None => self.hops.is_some(),
        }
    }

    /// `entries` are those of a proxy's header, nearest first. One that is not an address is `None`.
    ///
    /// In place of an unreadable client it gives the proxy that passed that entry on, which is `None` for the peer.
    pub(super) fn client_among(
        &self,
        entries: impl Iterator<Item = Option<IpAddr>>,
    ) -> Option<IpAddr> {
        if let Some(hops) = self.hops {
            return entries.take(hops).flatten().last();
        }
        let trusted = self.trusted.as_ref()?;
        let mut client = None;
        for entry in entries.map_while(|entry| entry) {
            client = Some(entry);
            if !trusted.entries.contains(entry) {
                break;
            }
        }
        client
    }
}

/// Whether nobody on the internet can have this address. Carrier-grade NAT's range is among them, because
/// clusters and VPNs use it.
pub(super) fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_shared = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || is_shared
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}
