//! What a limiter must implement. No method has a default, so none can be forgotten.

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use super::common::Common;
use super::decision::{Decision, Demand, Reply, Terms};
use super::grant::{ChargedAt, Receipt};
use super::snapshot::Snapshot;
use super::usage::Levels;
use crate::quota::value::Quota;
use crate::rejection::Rejection;

/// Anything that can admit or refuse a request.
pub(crate) trait Limit: fmt::Debug + Send + Sync {
    fn common(&self) -> &Common;

    /// Decides a demand that [`Common::screen`] has passed.
    fn decide(&self, demand: &Demand, terms: &Terms<'_>, reply: &mut Reply) -> Decision;

    /// Refuses such a demand if it is sure not to be granted within `max_wait`. It takes nothing.
    fn check(&self, demand: &Demand, max_wait: Duration) -> Result<(), Rejection>;

    /// How many requests are in the queue that `demand` would join.
    fn queued_for(&self, demand: &Demand) -> usize;

    fn snapshot(&self) -> Snapshot;

    fn set_max_keys(&self, max: usize);

    /// Starts to send a shared limit's store, or a state file, what it is owed.
    fn send_what_is_owed(&self) -> Option<Sending>;

    fn as_rate(&self) -> Option<&dyn RateLimit>;
}

pub(crate) type Sending = Pin<Box<dyn Future<Output = Result<(), Rejection>> + Send + Sync>>;

/// What only a limit that grants tokens can do.
pub(crate) trait RateLimit: Limit {
    /// Takes back tokens that were never used.
    fn give_back(&self, demand: &Demand, receipt: &Receipt);

    /// Replaces the unused tokens in `reply` if they are older than `fresh_for`. The new ones go ahead of
    /// any waiter, and are in `reply` even while the decision waits for their time.
    fn renew(
        &self,
        demand: &Demand,
        fresh_for: Duration,
        max_wait: Duration,
        reply: &mut Reply,
    ) -> Decision;

    /// Charges a request more than it was at `first`, if the caller knows when that was.
    fn charge_more(&self, demand: &Demand, first: Option<ChargedAt>, tokens: u64) -> ChargedAt;

    /// Takes back some of a request's charges, all before any waiter is served.
    fn refund(&self, demand: &Demand, refunds: &[Refund]);

    /// The most that one request is charged. Sums of more might lose digits, and then a refund would
    /// take the charges of other requests with it.
    fn max_charge(&self, demand: &Demand) -> u64;

    /// Follows up on `demand`, which was charged `at` that time if the caller knows it.
    fn adjust(&self, demand: &Demand, at: Option<ChargedAt>, adjustment: Adjustment);

    /// How full the meters are for `demand`. A shared limit reports what it last heard.
    fn levels(&self, demand: &Demand) -> Levels;

    /// Says whether [`Adjustment::Keep`] is in use. If it is not, no key is locked out.
    fn set_lock_outs(&self, on: bool);
}

/// What follows from a request that a rate limit has admitted.
#[derive(Clone, Copy)]
pub(crate) enum Adjustment {
    Keep(Keep),
    /// The far side has asked to be left alone for this long.
    Pause(Duration),
    /// The far side has accepted the call, or refused it for coming too fast.
    Learn {
        refused: bool,
    },
    /// The call is on its way to a provider whose count is obeyed. An `End` always follows.
    Start,
    End(Option<ProviderCount>),
}

/// What a provider says is left of its allowance.
#[derive(Clone, Copy)]
pub(crate) struct ProviderCount {
    pub(crate) left: u64,
    /// It is at most `cap`.
    pub(crate) resets_in: Duration,
    /// The longest that it may hold calls back.
    pub(crate) cap: Duration,
}

#[derive(Clone, Copy)]
pub(crate) struct Refund {
    /// `None` if the caller does not know when the charge was made.
    pub(crate) at: Option<ChargedAt>,
    pub(crate) charged: u64,
    /// How many of those come back.
    pub(crate) tokens: u64,
}

impl Refund {
    pub(crate) fn undated(charged: u64, tokens: u64) -> Self {
        Self {
            at: None,
            charged,
            tokens,
        }
    }

    pub(crate) fn whole(at: ChargedAt, charged: u64) -> Self {
        Self {
            at: Some(at),
            charged,
            tokens: charged,
        }
    }
}

/// A request has ended and keeps this many tokens, which may lock its key out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Keep {
    pub(crate) tokens: u64,
    pub(crate) lock: Duration,
}

/// Corrects a charge for a caller that uses no layer, and so cannot say when it was made.
pub(crate) fn settle_directly(rate: &impl RateLimit, demand: &Demand, actual: u64) {
    if demand.quota().is_some_and(Quota::is_unlimited) {
        return;
    }
    let most = rate.max_charge(demand);
    let charged = demand.cost.min(most);
    let actual = actual.min(most);
    rate.common().observer.settled(charged, actual);
    match charged.checked_sub(actual) {
        Some(tokens) => rate.refund(demand, &[Refund::undated(charged, tokens)]),
        None => _ = rate.charge_more(demand, None, actual - charged),
    }
}
