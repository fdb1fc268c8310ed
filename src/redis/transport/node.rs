//! One Redis server: its connection, and whether it is up.
//!
//! A connection that breaks is simply made again, and calls wait for that. The server is down only
//! if it refuses the new connection, fails a call, or says nothing for a whole timeout. Calls then
//! skip it until it passes a probe.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::connection::Connection;
use super::target::Target;

/// The default timeout is this many round trips, within the range below.
const ROUND_TRIPS: u32 = 4;
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout until a round trip has been measured.
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Node {
    pub(super) target: Target,
    pub(super) host: String,
    pub(super) health: watch::Sender<Health>,
    /// Counts the server's answers, so that a call can tell a busy server from a silent one.
    answers: AtomicU64,
    /// The key of the last call that failed. A probe uses its cluster slot.
    pub(super) failed_key: Mutex<Option<String>>,
    /// The last two. The shorter one counts, so that one stall does not lengthen the timeout.
    round_trips: Mutex<[Option<Duration>; 2]>,
    pub(super) last_eviction: Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub(super) enum Health {
    Connecting,
    Up(Arc<Connection>),
    Down(String),
}

impl Node {
    pub(super) fn new(target: Target, host: String) -> Arc<Self> {
        let health = watch::Sender::new(Health::Connecting);
        Arc::new(Self {
            target,
            host,
            health,
            answers: 0.into(),
            failed_key: Mutex::default(),
            round_trips: Mutex::default(),
            last_eviction: Mutex::default(),
        })
    }

    pub(super) fn is_among(self: &Arc<Self>, nodes: &[Arc<Self>]) -> bool {
        nodes.iter().any(|node| Arc::ptr_eq(node, self))
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.health.borrow(), Health::Down(_))
    }

    /// Waits while a connection is being made. `None` means that the server is down.
    pub(super) async fn connection(&self) -> Option<Arc<Connection>> {
        let mut health = self.health.subscribe();
        let settled = health.wait_for(|health| !matches!(health, Health::Connecting));
        match &*settled.await.ok()? {
            Health::Up(connection) => Some(connection.clone()),
            _ => None,
        }
    }

    pub(super) fn heard(&self) {
        self.answers.fetch_add(1, Relaxed);
    }

    /// The connection may lead to a server at another distance.
    pub(super) fn on_new_connection(&self) {
        self.heard();
        *self.round_trips.lock() = [None; 2];
    }

    pub(super) fn on_round_trip(&self, time: Duration) {
        let mut last = self.round_trips.lock();
        *last = [last[1], Some(time)];
    }

    /// How long the server may be silent, unless the user has said.
    pub(super) fn usual_timeout(&self) -> Duration {
        let round_trip = self.round_trips.lock().into_iter().flatten().min();
        let timeout = round_trip.map_or(FIRST_TIMEOUT, |time| time * ROUND_TRIPS);
        timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT)
    }

    pub(super) fn is_evicting(&self) -> bool {
        let last = *self.last_eviction.lock();
        last.is_some_and(|time| time.elapsed() < Duration::from_secs(60))
    }

    /// Runs `future` until the server has been silent for `patience`.
    ///
    /// A server answers in order, so as long as it answers other calls it will get to this one. The
    /// time is counted in ticks, so that a pause of this thread is not blamed on the server.
    pub(super) async fn unless_silent<F: Future>(
        &self,
        patience: Duration,
        future: F,
    ) -> Option<F::Output> {
        const TICKS: u32 = 4;

        let mut future = pin!(future);
        let mut silent_ticks = 0;
        while silent_ticks < TICKS {
            let before = self.answers.load(Relaxed);
            if let Ok(output) = timeout(patience / TICKS, &mut future).await {
                return Some(output);
            }
            let has_answered = self.answers.load(Relaxed) != before;
            silent_ticks = if has_answered { 0 } else { silent_ticks + 1 };
        }
        None
    }

    /// Moves to `next`, unless the connection that was `used` has already been replaced.
    pub(super) fn replace(&self, used: Option<&Arc<Connection>>, next: Health) {
        self.health.send_if_modified(|health| {
            let is_current = match (&*health, used) {
                (Health::Up(current), Some(used)) => Arc::ptr_eq(current, used),
                (Health::Connecting, None) => true,
                _ => false,
            };
            if is_current {
                *health = next;
            }
            is_current
        });
    }

    pub(super) fn fail(&self, used: Option<&Arc<Connection>>, key: &str, cause: String) {
        *self.failed_key.lock() = Some(key.into());
        self.replace(used, Health::Down(cause));
    }
}
