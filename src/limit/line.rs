//! Lines, in which requests that need the same two limits take turns at waiting for them.
//!
//! A waiter holds nothing, so when one limit grants it room and the other has none, it gives that room
//! to the next waiter and moves to the other queue. If the limits take turns at being full, a whole
//! queue would move back and forth for each request that starts. If both have room at once, two queues
//! could even hand it round for ever. So those who move back line up here instead, and only the head
//! of a line waits in the limits' own queues.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll};

use parking_lot::Mutex;

use super::class::Priority;
use super::queue::{Newcomer, QueueLimit, QueuePlace, Rank, Signal};
use crate::key::{Fingerprint, Key};

/// Tells a limit's lines apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LineId {
    pub(crate) other_limit: usize,
    /// The request's key in this limit, and in the other.
    pub(crate) keys: [Option<Key>; 2],
}

/// The lines of which one limit is asked first.
#[derive(Default)]
pub(crate) struct Lines {
    state: Mutex<State>,
    /// How many lines there are, and how many requests stand behind their heads. These change only
    /// under the lock. A stale count lets one newcomer ask the limits without lining up.
    lines: AtomicUsize,
    waiting: AtomicUsize,
    places: Arc<QueueLimit>,
}

#[derive(Default)]
struct State {
    lines: HashMap<LineId, Line>,
    tallies: HashMap<LineId, u64>,
}

struct Line {
    head: Position,
    behind: BTreeMap<Position, Arc<Signal>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    priority: Reverse<Priority>,
    tenant: Option<Fingerprint>,
    arrival: Arrival,
}

/// Orders requests by when they began to wait. No two are equal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrival(u64);

impl Arrival {
    /// Later than that of any request.
    pub(crate) const LAST: Self = Self(u64::MAX);

    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl Position {
    fn new(rank: Rank, arrival: Arrival) -> Self {
        Self {
            priority: Reverse(rank.priority),
            tenant: rank.tenant,
            arrival,
        }
    }
}

impl Line {
    /// Whether the head is older than `position`, or else a request of the same class and tenant.
    fn has_older(&self, position: Position) -> bool {
        let oldest = Position {
            arrival: Arrival(0),
            ..position
        };
        self.head.arrival < position.arrival || self.behind.range(oldest..position).next().is_some()
    }

    /// The oldest request of the next tenant in the highest class, so that tenants take turns.
    fn next(&self) -> Option<Position> {
        let &first = self.behind.keys().next()?;
        let end_of_heads_tenant = Position {
            tenant: self.head.tenant,
            arrival: Arrival::LAST,
            ..first
        };
        let later = self
            .behind
            .range((Excluded(end_of_heads_tenant), Unbounded));
        let next = later.map(|(&position, _)| position).next();
        Some(
            next.filter(|next| next.priority == first.priority)
                .unwrap_or(first),
        )
    }
}

/// One request's place in a line. Dropping it lets the next one move up.
pub(crate) struct LinePlace {
    lines: Arc<Lines>,
    id: LineId,
    position: Position,
    /// `None` once the request has seen that it is the head.
    queued: Option<QueuePlace>,
}

/// Counts a request that waits for one limit of a pair without lining up, until it is dropped.
pub(crate) struct Tally(Arc<Lines>, LineId);

impl Lines {
    #[inline]
    pub(crate) fn are_in_use(&self) -> bool {
        self.lines.load(Relaxed) > 0
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Whether there is such a line, with a request that a newcomer of this rank must not pass.
    pub(crate) fn is_ahead_of(&self, id: &LineId, rank: Rank, arrival: Arrival) -> bool {
        let state = self.state.lock();
        state
            .lines
            .get(id)
            .is_some_and(|line| line.has_older(Position::new(rank, arrival)))
    }

    /// Returns `None` if `most` requests are counted already. The first is always counted.
    pub(crate) fn tally(self: &Arc<Self>, id: LineId, most: u64) -> Option<Tally> {
        let mut state = self.state.lock();
        let count = state.tallies.entry(id).or_default();
        if *count >= most.max(1) {
            return None;
        }
        *count += 1;
        Some(Tally(self.clone(), id))
    }

    /// Returns `None` if `capacity` requests with at least as good a claim wait in these lines.
    pub(crate) fn join(
        self: &Arc<Self>,
        id: LineId,
        rank: Rank,
        arrival: Arrival,
        capacity: usize,
    ) -> Option<LinePlace> {
        let mut state = self.state.lock();
        let position = Position::new(rank, arrival);
        let (queued, displaced) = match state.lines.entry(id) {
            Entry::Vacant(vacant) => {
                vacant.insert(Line {
                    head: position,
                    behind: BTreeMap::new(),
                });
                self.lines.fetch_add(1, Relaxed);
                (None, None)
            }
            Entry::Occupied(line) => {
                let line = line.into_mut();
                let bound = Some((&self.places, capacity));
                let (queued, displaced) = QueuePlace::take(bound, rank, Newcomer::Id(0))?;

                line.behind.insert(position, queued.signal.clone());
                self.waiting.fetch_add(1, Relaxed);
                (Some(queued), displaced)
            }
        };
        drop(state);
        if let Some(displaced) = displaced {
            displaced.signal.wake();
        }
        Some(LinePlace {
            lines: self.clone(),
            id,
            position,
            queued,
        })
    }
}

impl LinePlace {
    pub(crate) fn is_head(&self) -> bool {
        self.queued.is_none()
    }

    /// Gives `true` once it is the head, or `false` if another request has taken its place.
    pub(crate) fn poll_turn(&mut self, cx: &Context<'_>) -> Poll<bool> {
        let Some(queued) = &self.queued else {
            return Poll::Ready(true);
        };
        queued.signal.register(cx.waker());
        if self.lines.state.lock().lines[&self.id].head == self.position {
            self.queued = None;
            Poll::Ready(true)
        } else if queued.signal.is_displaced() {
            Poll::Ready(false)
        } else {
            Poll::Pending
        }
    }
}

impl Drop for LinePlace {
    fn drop(&mut self) {
        let lines = &self.lines;
        let mut state = lines.state.lock();
        let line = state
            .lines
            .get_mut(&self.id)
            .expect("a place keeps its line");

        if line.head != self.position {
            line.behind.remove(&self.position);
            lines.waiting.fetch_sub(1, Relaxed);
        } else if let Some((next, signal)) =
            line.next().and_then(|next| line.behind.remove_entry(&next))
        {
            line.head = next;
            lines.waiting.fetch_sub(1, Relaxed);
            drop(state);
            signal.wake();
        } else {
            state.lines.remove(&self.id);
            lines.lines.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.0.state.lock().tallies.entry(self.1) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
