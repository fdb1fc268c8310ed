//! Finds the ranges that contain an address.

use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::key::embedded_ipv4;

/// Address ranges, each with its ids.
pub(super) struct AddressIndex(JointPrefixMap<IpNet, Vec<usize>>);

impl AddressIndex {
    pub(super) fn new(ranges: Vec<(IpNet, usize)>) -> Self {
        let mut index = JointPrefixMap::<IpNet, Vec<usize>>::new();
        for (range, id) in ranges {
            index.entry(range.trunc()).or_default().push(id);
        }
        Self(index)
    }

    /// An IPv4 client that arrives through a translator is in the ranges of both its addresses.
    pub(super) fn find(&self, address: IpAddr, found: &mut impl FnMut(usize)) {
        for (_, ids) in self.0.cover(&address.into()) {
            ids.iter().copied().for_each(&mut *found);
        }
        if let IpAddr::V6(v6) = address
            && let Some(v4) = embedded_ipv4(v6)
        {
            self.find(v4.into(), found);
        }
    }
}
