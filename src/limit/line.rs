//! Lines, in which equal requests take turns at waiting for two limits.
//!
//! A waiter holds nothing, so when one limit grants it room and the other has none, it gives that room
//! to the next waiter and moves to the other queue. If the limits take turns at being full, a whole
//! queue would move back and forth for each request that starts. If both have room at once, two queues
//! could even hand it round for ever. So those who move back line up here instead, and only the head
//! of a line goes on to the limits' own queues.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::class::Priority;
use super::queue::{Newcomer, QueueLimit, QueuePlace, Rank, Signal};
use crate::key::Key;

/// What the requests of one line have in common, besides the limit that the line belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LineId {
    pub(crate) other_limit: usize,
    /// The request's key in this limit, and in the other.
    pub(crate) keys: [Option<Key>; 2],
    pub(crate) priority: Priority,
    pub(crate) tenant: Option<Key>,
}

/// One limit's lines.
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
    /// How many equal requests are in the limit's own queue, and since when there have been any.
    tallies: HashMap<LineId, (u64, Instant)>,
}

struct Line {
    head: Arrival,
    behind: BTreeMap<Arrival, Arc<Signal>>,
}

/// Orders requests by when they began to wait. No two are equal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrival(u64);

/// One request's place in a line. Dropping it lets the next one move up.
pub(crate) struct LinePlace {
    lines: Arc<Lines>,
    id: LineId,
    arrival: Arrival,
    /// `None` once the request has seen that it is the head.
    queued: Option<QueuePlace>,
}

/// Counts a request among the equal ones in the limit's own queue, until it is dropped.
pub(crate) struct Tally {
    lines: Arc<Lines>,
    id: LineId,
    /// The count with this request, and for how long it had been above 0.
    pub(crate) count: u64,
    pub(crate) age: Duration,
}

impl Arrival {
    /// Later than that of any request.
    pub(crate) const LAST: Self = Self(u64::MAX);

    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl Lines {
    #[inline]
    pub(crate) fn are_in_use(&self) -> bool {
        self.lines.load(Relaxed) > 0
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub(crate) fn has_one_before(&self, id: &LineId, arrival: Arrival) -> bool {
        let is_older =
            |line: &Line| line.head < arrival || line.behind.range(..arrival).next().is_some();
        self.state.lock().lines.get(id).is_some_and(is_older)
    }

    pub(crate) fn tally(self: &Arc<Self>, id: LineId) -> Tally {
        let now = Instant::now();
        let mut state = self.state.lock();
        let (count, since) = state.tallies.entry(id).or_insert((0, now));
        *count += 1;
        Tally {
            lines: self.clone(),
            id,
            count: *count,
            age: now - *since,
        }
    }

    /// Returns `None` if `capacity` requests with at least as good a claim wait in these lines.
    pub(crate) fn join(
        self: &Arc<Self>,
        id: LineId,
        rank: Rank,
        arrival: Arrival,
        capacity: usize,
    ) -> Option<LinePlace> {
        let (queued, displaced) = match self.state.lock().lines.entry(id) {
            Entry::Vacant(vacant) => {
                vacant.insert(Line {
                    head: arrival,
                    behind: BTreeMap::new(),
                });
                self.lines.fetch_add(1, Relaxed);
                (None, None)
            }
            Entry::Occupied(line) => {
                let bound = Some((&self.places, capacity));
                let (queued, displaced) = QueuePlace::take(bound, rank, Newcomer::Id(0))?;
                line.into_mut()
                    .behind
                    .insert(arrival, queued.signal.clone());
                self.waiting.fetch_add(1, Relaxed);
                (Some(queued), displaced)
            }
        };
        if let Some(displaced) = displaced {
            displaced.signal.wake();
        }
        Some(LinePlace {
            lines: self.clone(),
            id,
            arrival,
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
        if self.lines.state.lock().lines[&self.id].head == self.arrival {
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
        if line.head != self.arrival {
            line.behind.remove(&self.arrival);
            lines.waiting.fetch_sub(1, Relaxed);
        } else if let Some((next, signal)) = line.behind.pop_first() {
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
        if let Entry::Occupied(mut tally) = self.lines.state.lock().tallies.entry(self.id) {
            tally.get_mut().0 -= 1;
            if tally.get().0 == 0 {
                tally.remove();
            }
        }
    }
}
