//! When a request yields to the scheduler.
//!
//! A handler that computes without awaiting ends before the next request is even read. The queue
//! then forms in the scheduler and the sockets, where no limit can count it. So while a thread is
//! saturated, an admitted request yields before each poll of its handler, once for every request
//! ahead of it. The scheduler reads the sockets between any two handlers, the waiting requests hold
//! their slots, and the excess is refused at once.
//!
//! A request counts down its own turns, so none depends on another being polled. All the state is
//! the thread's own, and a task that moves to another thread just takes its count along.
//!
//! Only a request that a tokio task polls with its own waker yields. Another executor may never return
//! to the scheduler, and a wrapped waker belongs to a batch of jobs, which yielding would make overlap.
//! For the same reason, only one request of a task yields at a time.

use std::cell::{Cell, RefCell};
use std::num::NonZeroU8;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::task;

use super::saturation::{LONG_POLL, Saturation};
use super::scheduler::{TurnCounter, find_task_waker, is_a_tasks_own, wake_after_this_turn};
use crate::clock::Clock;
use crate::limit::class::Priority;
use crate::limit::sampler::Sampler;
use crate::time::{Nanos, Time};

/// Every waiting request is polled in every turn, and this bounds what that costs.
const MAX_TURNS: u64 = 24;
/// After a long poll, every poll is timed until this many in a row have been quick.
const POLLS_TO_TIME: u32 = 4096;

/// How long a request waits for slots that a yielding request of its own task may hold.
pub(crate) const WAIT_FOR_OWN_TASK: Duration = Duration::from_secs(1);

thread_local! {
    static POLLS_TO_SKIP: Cell<u32> = const { Cell::new(0) };
    static REFUSED: Cell<u32> = const { Cell::new(0) };
    static WORKER: RefCell<Worker> = RefCell::new(Worker::new());
}

/// Tells bulkhead layers apart, so that only those whose own handlers compute make requests yield.
/// Two that share an id share that verdict, which costs at most some needless yields.
#[derive(Clone, Copy)]
pub(crate) struct LayerId(NonZeroU8);

impl LayerId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        Self(NonZeroU8::new(NEXT.fetch_add(1, Relaxed)).unwrap_or(NonZeroU8::MAX))
    }
}

/// Counts a request that a bulkhead had no room for, as work that this thread was offered.
#[inline]
pub(crate) fn on_refusal() {
    REFUSED.set(REFUSED.get().saturating_add(1));
}

/// Whether a request of the present task has yielded in this turn, and so holds slots for nothing.
pub(crate) fn has_paused_this_task() -> bool {
    WORKER.try_with(|worker| worker.borrow().has_paused_this_task()) == Ok(true)
}

/// One request's part in this. The default never yields.
#[derive(Clone, Copy, Default)]
pub(crate) struct Yielding {
    layer: Option<LayerId>,
    essential: bool,
    /// The turn in which the handler is polled, where 1 is the next. 0 if it has none yet.
    turn: u8,
    /// Microseconds spent yielding. While it yields, the time at which it began is subtracted.
    queued: u32,
}

pub(crate) struct TimedPoll {
    start: Time,
    before: Totals,
}

impl Yielding {
    pub(crate) fn new(layer: LayerId, priority: Priority) -> Self {
        Self {
            layer: Some(layer),
            essential: priority == Priority::Essential,
            ..Self::default()
        }
    }

    /// How long the request has waited for the CPU.
    pub(crate) fn queued(&self) -> Nanos {
        Nanos(1000) * self.queued.into()
    }

    /// Ready once the handler may be polled. Pass the result to [`polled`](Self::polled).
    #[inline]
    pub(crate) fn poll_turn(&mut self, cx: &Context<'_>) -> Poll<Option<TimedPoll>> {
        let Some(layer) = self.layer else {
            return Poll::Ready(None);
        };
        if self.turn == 0 && POLLS_TO_SKIP.get() > 0 {
            POLLS_TO_SKIP.set(POLLS_TO_SKIP.get() - 1);
            return Poll::Ready(None);
        }
        self.ask_worker(layer, cx)
    }

    fn ask_worker(&mut self, layer: LayerId, cx: &Context<'_>) -> Poll<Option<TimedPoll>> {
        let poll =
            WORKER.try_with(|worker| worker.borrow_mut().before_poll(layer, self, cx.waker()));
        match poll {
            Ok(Poll::Pending) => {
                wake_after_this_turn(cx.waker());
                Poll::Pending
            }
            Ok(Poll::Ready(timed)) => Poll::Ready(Some(timed)),
            Err(_thread_is_ending) => Poll::Ready(None),
        }
    }

    #[inline]
    pub(crate) fn polled(&mut self, timed: Option<TimedPoll>, served: bool) {
        if let Some(timed) = timed
            && let Some(layer) = self.layer
        {
            self.tell_worker(layer, timed, served);
        }
    }

    fn tell_worker(&mut self, layer: LayerId, timed: TimedPoll, served: bool) {
        WORKER.with_borrow_mut(|worker| {
            if worker.totals.yields == timed.before.yields {
                worker.after_poll(layer, &timed, served);
            } else {
                // A bulkhead further in is counting the turns, so this one must not count them too.
                self.turn = 1;
                self.queued = self.queued.wrapping_sub(micros(worker.clock.now()));
            }
        });
    }
}

/// Wraps after 71 minutes, which differences survive.
fn micros(time: Time) -> u32 {
    (time.0 / 1000) as u32
}

/// Sums over a thread's life. Their growth during a poll is what bulkheads further in have done.
#[derive(Clone, Copy, Default)]
struct Totals {
    time: Nanos,
    served: u64,
    yields: u64,
}

struct Worker {
    /// tokio's, on which no poll takes any time while it is paused.
    clock: Clock,
    saturation: Saturation,
    totals: Totals,
    /// A moving mean of how long a poll takes, for each [`LayerId`], in nanoseconds.
    poll_times: [u32; 256],
    turns: TurnCounter,
    /// The task whose request has last yielded, and the turn in which it did.
    last_yield: Option<(task::Id, u64)>,
    /// The first turn that no waiting request has been given.
    free_turn: u64,
    /// The same, counting only essential requests, which do not wait behind the others.
    free_essential_turn: u64,
    polls_to_time: u32,
    sampler: Sampler<1, 36>,
}

impl Worker {
    fn new() -> Self {
        Self {
            clock: Clock::tokio(),
            saturation: Saturation::default(),
            totals: Totals::default(),
            poll_times: [0; 256],
            turns: TurnCounter::default(),
            last_yield: None,
            free_turn: 0,
            free_essential_turn: 0,
            polls_to_time: 0,
            sampler: Sampler::default(),
        }
    }

    fn has_paused_this_task(&self) -> bool {
        self.last_yield
            .is_some_and(|(task, turn)| self.turns.is_in(turn) && task::try_id() == Some(task))
    }

    fn pause(&mut self) -> Poll<TimedPoll> {
        self.last_yield = task::try_id().zip(Some(self.turns.current()));
        self.totals.yields += 1;
        Poll::Pending
    }

    fn before_poll(
        &mut self,
        layer: LayerId,
        request: &mut Yielding,
        waker: &Waker,
    ) -> Poll<TimedPoll> {
        if request.turn > 1 && is_a_tasks_own(waker) {
            request.turn -= 1;
            return self.pause();
        }
        let now = self.clock.now();
        self.saturation.advance(now, || REFUSED.take());
        let computes = Nanos(self.poll_times[usize::from(layer.0.get())].into()) >= LONG_POLL / 2;
        if std::mem::take(&mut request.turn) > 0 {
            request.queued = request.queued.wrapping_add(micros(now));
        } else if self.saturation.is_saturated()
            && computes
            && is_a_tasks_own(waker)
            && !self.has_paused_this_task()
        {
            request.turn = self.assign_turn(request.essential);
            request.queued = request.queued.wrapping_sub(micros(now));
            return self.pause();
        }
        // Reading the clock would be most of what a bulkhead costs, so most quick polls skip it.
        self.polls_to_time = self.polls_to_time.saturating_sub(1);
        if self.polls_to_time == 0 {
            POLLS_TO_SKIP.set(self.sampler.sampled(now) as u32);
        }
        Poll::Ready(TimedPoll {
            start: now,
            before: self.totals,
        })
    }

    /// Returns how many turns a newcomer waits.
    fn assign_turn(&mut self, essential: bool) -> u8 {
        let current = self.turns.current();
        let take = |free: &mut u64| {
            let given = (*free).clamp(current + 1, current + MAX_TURNS);
            *free = given + 1;
            (given - current) as u8
        };
        // An essential request uses up an ordinary turn too, so it can have any share of the CPU.
        let ordinary = take(&mut self.free_turn);
        if essential {
            take(&mut self.free_essential_turn)
        } else {
            ordinary
        }
    }

    fn after_poll(&mut self, layer: LayerId, timed: &TimedPoll, served: bool) {
        let now = self.clock.now();
        let took = now - timed.start - (self.totals.time - timed.before.time);
        let served = served && self.totals.served == timed.before.served;
        self.totals.time += took;
        self.totals.served += u64::from(served);

        // Capped, so that one poll that the kernel interrupted does not mark a layer.
        let mean = &mut self.poll_times[usize::from(layer.0.get())];
        *mean = *mean - *mean / 32 + (took.min(LONG_POLL * 14) / 32).0 as u32;

        self.saturation.on_poll(took, served);
        if took >= LONG_POLL {
            find_task_waker();
            self.polls_to_time = POLLS_TO_TIME;
            POLLS_TO_SKIP.set(0);
            self.saturation
                .on_long_poll(now, took, self.turns.current(), task::try_id());
        }
    }
}
