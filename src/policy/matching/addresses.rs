//! Finds the ranges that contain an address, with one binary search.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::key::embedded_ipv4;

/// Address ranges, each with an id.
#[derive(Default)]
pub(super) struct AddressIndex {
    v4: Family,
    v6: Family,
}

/// Two ranges are either apart or one inside the other. So the last range that starts at or before
/// an address either contains it, or lies inside every range that does.
#[derive(Default)]
struct Family {
    starts: Vec<u128>,
    ranges: Vec<Range>,
}

struct Range {
    last: u128,
    ids: Vec<usize>,
    /// The smallest range around this one.
    parent: Option<usize>,
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl AddressIndex {
    pub(super) fn new(mut ranges: Vec<(IpNet, usize)>) -> Self {
        ranges.sort_unstable_by_key(|(range, _)| (range.network(), range.prefix_len()));
        let mut index = Self::default();
        for (range, id) in ranges {
            let family = if range.addr().is_ipv4() {
                &mut index.v4
            } else {
                &mut index.v6
            };
            family.push(bits(range.network()), bits(range.broadcast()), id);
        }
        index
    }

    /// An IPv4 client that arrives through a translator is in the ranges of both its addresses.
    pub(super) fn find(&self, address: IpAddr, found: &mut impl FnMut(usize)) {
        let v4 = match address {
            IpAddr::V4(v4) => Some(v4),
            IpAddr::V6(v6) => {
                self.v6.find(v6.to_bits(), found);
                embedded_ipv4(v6)
            }
        };
        if let Some(v4) = v4 {
            self.v4.find(v4.to_bits().into(), found);
        }
    }
}

impl Family {
    /// The ranges from `index` outwards that reach as far as `address`.
    fn around(&self, index: Option<usize>, address: u128) -> impl Iterator<Item = usize> {
        std::iter::successors(index, |&index| self.ranges[index].parent)
            .filter(move |&index| self.ranges[index].last >= address)
    }

    fn push(&mut self, start: u128, last: u128, id: usize) {
        match self.ranges.last_mut() {
            Some(same) if self.starts.last() == Some(&start) && same.last == last => {
                same.ids.push(id)
            }
            _ => {
                let parent = self.around(self.ranges.len().checked_sub(1), start).next();
                self.starts.push(start);
                self.ranges.push(Range {
                    last,
                    ids: vec![id],
                    parent,
                });
            }
        }
    }

    fn find(&self, address: u128, found: &mut impl FnMut(usize)) {
        let nearest = self
            .starts
            .partition_point(|&start| start <= address)
            .checked_sub(1);
        for index in self.around(nearest, address) {
            self.ranges[index].ids.iter().for_each(|&id| found(id));
        }
    }
}
