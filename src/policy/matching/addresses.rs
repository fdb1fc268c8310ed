//! Finds the ranges that contain an address.

use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::http::path::Strictness;
use crate::key::embedded_ipv4;

pub(crate) type ByRange<T> = JointPrefixMap<IpNet, T>;

/// An IPv4 client that arrives through a translator is limited and blocked by both its addresses. But
/// nothing vouches for the embedded one, so that never lets a request off.
pub(super) fn readings(address: IpAddr, strictness: Strictness) -> impl Iterator<Item = IpAddr> {
    let embedded = embedded_ipv4(address).filter(|_| strictness == Strictness::AnyReading);
    std::iter::once(address).chain(embedded.map(IpAddr::V4))
}
