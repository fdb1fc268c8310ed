//! A layer's waiting room: how many of its requests wait, over all keys.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::list::{List, Nodes};
use crate::value::{Fingerprint, Priority};

/// Counts one layer's waiters.
#[derive(Clone, Default)]
pub(crate) struct Room(Arc<AtomicUsize>);

/// One place in a [`Room`], free again on drop.
pub(crate) struct Seat(Room);

impl Room {
    pub(crate) fn seat(&self, capacity: usize) -> Option<Seat> {
        let taken = self.0.fetch_update(Relaxed, Relaxed, |n| (n < capacity).then_some(n + 1));
        taken.ok().map(|_| Seat(self.clone()))
    }

    /// Unique for as long as the room or one of its seats exists.
    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

/// The waiters in one room that have the same priority and tenant.
type Party = (usize, Priority, Option<Fingerprint>);

/// Who sits in each room, arranged to find the waiter with the least claim to a seat: the newest
/// one of the largest tenant in the lowest class.
#[derive(Default)]
pub(crate) struct Seating {
    seated: Nodes<(Party, usize, Seat)>,
    parties: HashMap<Party, List>,
    ranks: BTreeSet<(usize, Priority, Reverse<usize>, Option<Fingerprint>)>,
}

impl Seating {
    /// Returns an id for [`remove`](Self::remove).
    pub(crate) fn add(
        &mut self,
        seat: Seat,
        priority: Priority,
        tenant: Option<Fingerprint>,
        waiter: usize,
    ) -> usize {
        let party = (seat.0.id(), priority, tenant);
        self.resize(party, |seated, list| seated.push(list, (party, waiter, seat)))
    }

    pub(crate) fn remove(&mut self, id: usize) {
        self.resize(self.seated[id].0, |seated, list| seated.unlink(list, id));
        self.seated.remove(id);
    }

    /// The waiter who must give its seat to such an arrival, if any must.
    pub(crate) fn outranked(
        &self,
        room: &Room,
        priority: Priority,
        tenant: Option<Fingerprint>,
    ) -> Option<usize> {
        let first = (room.id(), Priority::Optional, Reverse(usize::MAX), None);
        let &(id, lowest, Reverse(len), largest) =
            self.ranks.range(first..).next().filter(|rank| rank.0 == room.id())?;
        let own_len = self.parties.get(&(id, priority, tenant)).map_or(0, List::len);
        let outranks = priority > lowest || (priority == lowest && own_len + 1 < len);
        let newest = self.parties[&(id, lowest, largest)].back()?;
        outranks.then(|| self.seated[newest].1)
    }

    fn resize<T>(
        &mut self,
        party: Party,
        change: impl FnOnce(&mut Nodes<(Party, usize, Seat)>, &mut List) -> T,
    ) -> T {
        let (room, priority, tenant) = party;
        let list = self.parties.entry(party).or_default();
        self.ranks.remove(&(room, priority, Reverse(list.len()), tenant));
        let result = change(&mut self.seated, list);
        if list.len() == 0 {
            self.parties.remove(&party);
        } else {
            self.ranks.insert((room, priority, Reverse(list.len()), tenant));
        }
        result
    }
}
