//! What a shared rate limit asks its store, and what the store answers.

use std::time::Duration;

use smallvec::SmallVec;

use crate::limit::grant::Kinds;
use crate::limit::interface::Keep;
use crate::quota::value::{Part, Quota};
use crate::rate::state::bucket::Bucket;
use crate::rate::state::meter::Meter;
use crate::rate::state::meters::Meters;
use crate::rate::state::window::Window;
use crate::redis::link::{Arrival, Operation};
use crate::time::{Nanos, StoreTime, Time};

#[derive(Clone, PartialEq)]
pub(crate) struct RateOp {
    pub(crate) quota: Quota,
    pub(crate) verb: RateVerb,
    pub(crate) locks: Locks,
}

impl RateOp {
    pub(super) fn new(quota: &Quota, verb: RateVerb) -> Self {
        Self {
            quota: *quota,
            verb,
            locks: Locks::Unexpected,
        }
    }

    /// The same operation, to be sent this much later. A lock-out still ends when it would have.
    pub(super) fn delayed(mut self, delay: Duration) -> Self {
        if let RateVerb::Keep { keep, .. } = &mut self.verb {
            keep.lock = keep.lock.saturating_sub(delay);
        }
        self
    }
}

impl Operation for RateOp {
    type Answer = RateAnswer;

    fn undo(&self, answer: &RateAnswer, arrival: Arrival) -> Option<Self> {
        let RateVerb::Take { cost, .. } = self.verb else {
            return None;
        };
        let receipt = answer.receipt;
        let verb = RateVerb::Undo {
            cost,
            receipt,
            arrival,
        };
        answer.granted.then_some(Self { verb, ..*self })
    }
}

/// What a limit knows about lock-outs, in the order of `windows.lua`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Locks {
    /// It imposes none, and heeds one only if it finds it beside a key's windows.
    Unexpected,
    /// The store must look for one, which takes it a second look-up.
    Expected,
    /// The limits file has no lock, so none counts that an earlier file has imposed.
    Ignored,
}

/// A charge as the store knows it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StoreCharge {
    /// When the tokens were due.
    pub(crate) at: StoreTime,
    /// When the store made the charge, or 0 if it did not. It serves as the serial of a `ChargedAt`.
    pub(crate) serial: u64,
    pub(crate) kinds: Kinds,
}

#[derive(Clone, PartialEq)]
pub(crate) enum RateVerb {
    /// Takes tokens that are due within `max_wait`.
    Take {
        cost: u64,
        max_wait: Duration,
        /// A bucket holds a pause as debt, so the store need not look for one unless this asks it to.
        looks_for_pause: bool,
    },
    /// A further charge is made as `charge` says, and a refund goes to `charge`. Without one, the
    /// correction goes to the meters of the operation's quota, or if that is only the default, to
    /// whichever the key has.
    Settle {
        charge: Option<StoreCharge>,
        is_plan: bool,
        charged: u64,
        actual: u64,
    },
    /// Gives back a grant that was never used.
    Undo {
        cost: u64,
        receipt: StoreReceipt,
        /// After a late grant, a debt is taken to be the charge for the outage. Otherwise it is
        /// taken to be later bookings, which depend on these tokens staying spent.
        arrival: Arrival,
    },
    /// Charges each part of the quota this many tokens.
    Charge([f64; Quota::MAX_PARTS]),
    /// A request has ended and keeps its charge, which may lock the key out.
    Keep {
        charge: StoreCharge,
        attempt: u64,
        keep: Keep,
    },
    /// Grants nothing before this time.
    Pause(StoreTime),
    /// If `as_plan` is false, `available` is that of whichever plan the key is on.
    Peek { as_plan: bool },
    /// If `is_plan` is false, the key may be on any plan.
    Reset { is_plan: bool },
    /// If `is_plan` is true, the key moves to the operation's quota first.
    SetUsed { used: u64, is_plan: bool },
}

/// What the store needs to give a grant back without creating tokens.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StoreReceipt {
    pub(crate) charge: StoreCharge,
    /// For how long after they were due each bucket would have been short of full without them.
    pub(crate) until_full: [Nanos; Quota::MAX_PARTS],
}

#[derive(Clone)]
pub(crate) struct RateAnswer {
    pub(crate) granted: bool,
    /// The key is on another quota, so the store decides only if it may look for a pause.
    pub(crate) is_undecided: bool,
    /// The time until the tokens are due, whether or not they were granted.
    pub(crate) wait: Duration,
    pub(crate) locked_for: Duration,
    /// It is 0 if the store did not look for a pause.
    pub(crate) paused_for: Duration,
    /// Only a peek sets it.
    pub(crate) available: u64,
    pub(crate) receipt: StoreReceipt,
    /// For each part of the quota, after the operation and any equal ones that were decided with it.
    pub(crate) used: SmallVec<[Used; 2]>,
}

#[derive(Clone, Copy)]
pub(crate) enum Used {
    /// In the units of a [`Bucket`].
    Bucket(u128),
    /// The tokens that must expire before the same cost fits again, and then the rest.
    Window([(Duration, u64); 2]),
}

impl RateAnswer {
    pub(super) fn meters(&self, quota: &Quota, now: Time) -> Meters {
        let meter = |(&part, used): (&Part, &Used)| match (part, used) {
            (Part::Bucket(rate), Used::Bucket(owed)) => {
                Meter::Bucket(Bucket::owing(rate, now, *owed))
            }
            (Part::Window(rule), Used::Window(steps)) => {
                let mut window = Window::new(rule);
                for &(left, tokens) in steps.iter().filter(|step| step.1 > 0) {
                    window.take_until(now.after(left), tokens);
                }
                Meter::Window(window)
            }
            _ => Meter::new(part),
        };
        quota.parts().iter().zip(&self.used).map(meter).collect()
    }
}
