//! Tells the time in the limiters' nanoseconds, and sleeps.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::catch_unwind;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures_timer::Delay;
use pin_project_lite::pin_project;
use tokio::runtime::{Handle, Id};
use tokio::time::Sleep;

#[cfg(feature = "quanta")]
use crate::cycles::CycleClock;
use crate::quota::value::{Part, Quota};
use crate::sync::Instant;
use crate::time::{Nanos, Time};

/// A paused runtime can be behind the real clock that a limiter was built on, so a clock counts
/// from this long before it was made.
const HEAD_START: Duration = Duration::from_secs(3600);

const NEVER: u64 = u64::MAX;

/// A monotonic clock that is set to the system's time once, when it is made.
pub(crate) struct Clock {
    ticks: Ticks,
    /// The Unix time at which `ticks` reads 0.
    origin: AtomicU64,
    /// When to compare with the system's time again. That is never, until a calendar is in use.
    next_check: AtomicU64,
    follows_system: bool,
}

enum Ticks {
    Tokio(Instant),
    #[cfg(feature = "quanta")]
    Cycles(&'static CycleClock),
}

impl Clock {
    /// The cycle counter if the `quanta` feature asks for it, unless a test may need tokio's clock.
    pub(crate) fn for_rates() -> Self {
        #[cfg(feature = "quanta")]
        if !cfg!(debug_assertions) && !is_paused() {
            return Self::new(Ticks::Cycles(CycleClock::get()), None);
        }
        Self::tokio()
    }

    pub(crate) fn tokio() -> Self {
        let now = Instant::now();
        let start = now.checked_sub(HEAD_START).unwrap_or(now);
        Self::new(Ticks::Tokio(start), None)
    }

    /// tokio's clock, on which it is now `start`.
    #[cfg(feature = "calendar")]
    pub(super) fn starting_at(start: SystemTime) -> Self {
        Self::new(Ticks::Tokio(Instant::now()), Some(start))
    }

    fn new(ticks: Ticks, start: Option<SystemTime>) -> Self {
        let origin = unix(start.unwrap_or_else(SystemTime::now)) - ticks.elapsed();
        Self {
            ticks,
            origin: origin.0.into(),
            next_check: NEVER.into(),
            follows_system: start.is_none(),
        }
    }

    /// Both atomics only ever move the time forward, and no other memory depends on them.
    #[inline]
    pub(crate) fn now(&self) -> Time {
        let now = (Time(self.origin.load(Relaxed)) + self.ticks.elapsed()).min(Time::END);
        if now.0 < self.next_check.load(Relaxed) {
            now
        } else {
            self.catch_up(now)
        }
    }

    /// Makes the clock follow the system's date from now on, if `quota` depends on the date.
    pub(super) fn prepare_for(&self, quota: &Quota) {
        if self.follows_system
            && self.next_check.load(Relaxed) == NEVER
            && quota.parts().iter().any(Part::is_calendar)
        {
            self.next_check.store(0, Relaxed);
        }
    }

    /// The monotonic clock stands still while a machine sleeps, and misses a date that is set after
    /// boot. So it jumps forward to the system's time if that is over a minute ahead. It never
    /// follows the system backwards, which would open a period that has closed.
    #[cold]
    fn catch_up(&self, mut now: Time) -> Time {
        let system = system_time();
        if system > now + Nanos::SECOND * 60 {
            self.origin
                .fetch_max((system - self.ticks.elapsed()).0, Relaxed);
            now = system;
        }
        self.next_check.store((now + Nanos::SECOND).0, Relaxed);
        now
    }
}

impl Ticks {
    #[inline]
    fn elapsed(&self) -> Nanos {
        match self {
            Self::Tokio(start) => Instant::now().saturating_duration_since(*start).into(),
            #[cfg(feature = "quanta")]
            Self::Cycles(clock) => Nanos(clock.elapsed()),
        }
    }
}

/// Whether tokio's clock stands still while the system's moves.
#[cfg(feature = "quanta")]
fn is_paused() -> bool {
    let before = Instant::now();
    let real = std::time::Instant::now();
    while real.elapsed().is_zero() {}
    Instant::now().saturating_duration_since(before).is_zero()
}

pub(crate) fn system_time() -> Time {
    unix(SystemTime::now())
}

fn unix(time: SystemTime) -> Time {
    Time::EPOCH.after(
        time.duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default(),
    )
}

/// When a wait must end.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    /// `Duration::MAX` means never.
    length: Duration,
}

impl Deadline {
    pub(crate) fn after(length: Duration) -> Self {
        Self {
            start: Instant::now(),
            length,
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Instant::now().saturating_duration_since(self.start)
    }

    /// It is never more than the whole length, even on a runtime whose clock is behind.
    pub(crate) fn time_left(&self) -> Duration {
        match self.length {
            Duration::MAX | Duration::ZERO => self.length,
            length => length.saturating_sub(self.elapsed()),
        }
    }

    pub(crate) fn timer(self) -> Timer {
        Timer {
            deadline: self,
            runtime: None,
            sleep: None,
            delay: None,
        }
    }

    /// Runs `future`, and returns `None` if the deadline passes first.
    pub(crate) async fn limit<F: Future>(self, future: F) -> Option<F::Output> {
        let mut future = pin!(future);
        let mut timer = pin!(self.timer());
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Pending => timer.as_mut().poll(cx).map(|()| None),
            ready => ready.map(Some),
        })
        .await
    }
}

pin_project! {
    /// Sleeps on whichever runtime polls it. tokio's own timer belongs to the first one, and panics
    /// or never fires if a pending service is moved to another.
    pub(crate) struct Timer {
        deadline: Deadline,
        runtime: Option<Id>,
        #[pin]
        sleep: Option<Sleep>,
        // Where tokio has no timer, a helper thread does the waking.
        delay: Option<Delay>,
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        if this.deadline.length == Duration::MAX {
            return Poll::Pending;
        }
        let runtime = Handle::try_current().ok().map(|runtime| runtime.id());
        if std::mem::replace(this.runtime, runtime) != runtime {
            let time_left = this.deadline.time_left();
            this.sleep
                .set(runtime.and_then(|id| try_sleep(id, time_left)));
        }
        if let Some(sleep) = this.sleep.as_pin_mut() {
            return sleep.poll(cx);
        }
        // A longer time could overflow the instant that it is added to.
        let new = || Delay::new(Nanos::from(this.deadline.time_left()).into());
        Pin::new(this.delay.get_or_insert_with(new)).poll(cx)
    }
}

/// Only its panic tells that a runtime was built without timers, so a thread finds that out once.
fn try_sleep(runtime: Id, length: Duration) -> Option<Sleep> {
    thread_local!(static WITHOUT_TIMERS: Cell<Option<Id>> = const { Cell::new(None) });
    if WITHOUT_TIMERS.get() == Some(runtime) {
        return None;
    }
    let sleep = catch_unwind(|| tokio::time::sleep(length));
    sleep
        .inspect_err(|_| WITHOUT_TIMERS.set(Some(runtime)))
        .ok()
}
