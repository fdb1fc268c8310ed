//! Doubly linked lists in a slab, so that a waiter can leave from the middle in constant time.

use std::ops::{Index, IndexMut};

use slab::Slab;

/// The storage for any number of lists. A value keeps its id when it is unlinked.
pub(crate) struct Nodes<T>(Slab<ListNode<T>>);

struct ListNode<T> {
    value: T,
    prev: Option<u32>,
    next: Option<u32>,
}

#[derive(Default)]
pub(crate) struct List {
    front: Option<u32>,
    back: Option<u32>,
    len: usize,
}

impl List {
    pub(crate) fn front(&self) -> Option<usize> {
        self.front.map(|id| id as usize)
    }

    pub(crate) fn back(&self) -> Option<usize> {
        self.back.map(|id| id as usize)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl<T> Nodes<T> {
    pub(crate) fn push(&mut self, list: &mut List, value: T) -> usize {
        let id = self.0.insert(ListNode {
            value,
            prev: list.back,
            next: None,
        });
        let link = Some(u32::try_from(id).expect("four billion waiters do not fit in memory"));
        match list.back {
            Some(back) => self.0[back as usize].next = link,
            None => list.front = link,
        }
        list.back = link;
        list.len += 1;
        id
    }

    pub(crate) fn unlink(&mut self, list: &mut List, id: usize) {
        let ListNode { prev, next, .. } = self.0[id];
        match prev {
            Some(prev) => self.0[prev as usize].next = next,
            None => list.front = next,
        }
        match next {
            Some(next) => self.0[next as usize].prev = prev,
            None => list.back = prev,
        }
        list.len -= 1;
    }

    /// The id that the next [`push`](Self::push) will return.
    pub(crate) fn next_id(&self) -> usize {
        self.0.vacant_key()
    }

    /// Frees a node that has been unlinked.
    pub(crate) fn remove(&mut self, id: usize) -> T {
        self.0.remove(id).value
    }

    pub(crate) fn after(&self, id: usize) -> Option<usize> {
        self.0[id].next.map(|id| id as usize)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.0.iter_mut().map(|(id, node)| (id, &mut node.value))
    }

    pub(crate) fn get(&self, id: usize) -> Option<&T> {
        self.0.get(id).map(|node| &node.value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for Nodes<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Index<usize> for Nodes<T> {
    type Output = T;

    fn index(&self, id: usize) -> &T {
        &self.0[id].value
    }
}

impl<T> IndexMut<usize> for Nodes<T> {
    fn index_mut(&mut self, id: usize) -> &mut T {
        &mut self.0[id].value
    }
}
