//! What is recorded of a run. Times count from its start.

use std::cell::{Cell, RefCell, RefMut};
use std::fmt;
use std::time::{Duration, Instant};

use tower_weir::StoreStatus;

use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: Duration,
    pub to: Duration,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Granted,
    Refused,
    /// The caller lost patience and dropped the request.
    Abandoned,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub replica: u64,
    /// From the question to the answer.
    pub span: Span,
    pub outcome: Outcome,
    /// Whether the replica counted it as a failure of the store.
    pub is_alone: bool,
}

impl Request {
    pub fn is_granted(&self) -> bool {
        self.outcome == Outcome::Granted
    }
}

/// A request for a customer's tokens.
#[derive(Debug)]
pub struct Purchase {
    pub request: Request,
    pub customer: u64,
    pub estimate: u64,
    /// What it cost after settling, which is 0 unless it was granted.
    pub actual: u64,
}

/// A request that got slots.
#[derive(Debug)]
pub struct Work {
    pub request: Request,
    pub could_wait: bool,
    pub cost: u64,
    pub ended: Duration,
}

#[derive(Default)]
pub struct History {
    pub credits: Vec<Purchase>,
    pub trials: Vec<Purchase>,
    pub packs: Vec<Purchase>,
    pub fast: Vec<Request>,
    pub work: Vec<Work>,
    /// From the start of each fault that may be an outage, until every replica is back.
    pub outages: Vec<Span>,
    /// At the end of each of these, Redis may have lost what was written in it.
    pub losses: Vec<Span>,
    /// The names of the faults, and when they began.
    pub faults: Vec<(String, Duration)>,
    /// Each status that a replica had when it decided alone, and when that first happened.
    pub statuses: Vec<(StoreStatus, Duration)>,
}

impl History {
    fn purchases(&self) -> impl Iterator<Item = &Purchase> {
        self.credits.iter().chain(&self.trials).chain(&self.packs)
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        let purchases = self.purchases().map(|purchase| &purchase.request);
        purchases
            .chain(&self.fast)
            .chain(self.work.iter().map(|work| &work.request))
    }

    pub fn customers(&self) -> u64 {
        self.purchases()
            .map(|one| one.customer + 1)
            .max()
            .unwrap_or(0)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let alone = self.requests().filter(|request| request.is_alone).count();
        write!(
            f,
            "{} requests, {alone} without Redis",
            self.requests().count()
        )?;
        self.faults
            .iter()
            .try_for_each(|(name, at)| write!(f, "; {name} at {at:.1?}"))
    }
}

pub struct Recorder {
    start: Instant,
    has_ended: Cell<bool>,
    history: RefCell<History>,
}

impl Recorder {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            has_ended: false.into(),
            history: RefCell::default(),
        }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn history(&self) -> RefMut<'_, History> {
        self.history.borrow_mut()
    }

    pub fn end(&self) {
        self.has_ended.set(true);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    pub fn into_history(self) -> History {
        self.history.into_inner()
    }

    /// The proxies run on this thread. If a busy machine holds it up, Redis really is silent.
    pub async fn watch_for_stalls(&self) {
        while !self.has_ended() {
            let from = self.now();
            tokio::time::sleep(ms(20)).await;
            if self.now() > from + ms(250) {
                let mut history = self.history();
                history.outages.push(Span {
                    from,
                    to: self.now() + secs(1),
                });
                history.faults.push(("a stall of the machine".into(), from));
            }
        }
    }
}
