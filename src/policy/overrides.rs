//! The plans that a file gives to single keys and to ranges of addresses.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::matching::addresses::ByRange;
use super::matching::key_text::{Client, Part, is_one_client};
use crate::http::address::ClientAddress;
use crate::key::{Key, embedded_ipv4};
use crate::limit::decision::Plan;

#[derive(Default)]
pub(super) struct Overrides {
    pub(super) by_key: FxHashMap<Key, Plan>,
    /// By the other parts of the key, and then by the address.
    by_range: FxHashMap<Option<Key>, ByRange<Plan>>,
}

impl Overrides {
    pub(super) fn insert(&mut self, parts: &[Part], plan: Plan, settings: &ClientAddress) {
        let client = Client::of(parts, settings);
        match parts.iter().find_map(Part::range) {
            Some(range) if !is_one_client(range, settings) || is_translated(&client) => {
                let ranges = self.by_range.entry(client.others).or_default();
                ranges.insert(range.trunc(), plan);
            }
            _ => self.by_key.extend(client.key.map(|key| (key, plan))),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_key.is_empty() && self.by_range.is_empty()
    }

    pub(super) fn has_ranges(&self) -> bool {
        !self.by_range.is_empty()
    }

    /// The narrowest that covers the client. Without one, it would get `usual`.
    pub(super) fn find(&self, client: &Client, usual: &Plan) -> Option<Plan> {
        let of_range = |address: IpAddr| {
            let ranges = self.by_range.get(&client.others)?;
            Some(*ranges.get_lpm(&address.into())?.1)
        };
        let of_key = client.key.and_then(|key| self.by_key.get(&key).copied());
        let of_own_range = client.address.and_then(of_range);
        let Some(embedded) = client.address.and_then(embedded_ipv4) else {
            return of_key.or(of_own_range);
        };
        // A translated client has the key of the address that it embeds. Nothing vouches for that address, so its
        // override can only hold the client back.
        match of_key.or_else(|| of_range(embedded.into())) {
            Some(of_embedded) => Some(of_own_range.unwrap_or(*usual).and(of_embedded)),
            None => of_own_range,
        }
    }
}

fn is_translated(client: &Client) -> bool {
    client.address.and_then(embedded_ipv4).is_some()
}
