//! Where requests wait, and under `.backpressure`, what `poll_ready` has obtained for the next `call`.

use std::mem::take;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use super::attempt::{self, Progress, Refusal};
use super::bid::{Asker, Bid, Patience};
use super::marker::{Backpressure, InCall};
use super::open_attempt::{FRESH, OpenAttempt};
use super::policy::PolicyRef;
use super::protocol::Protocol;
use super::rule::Rule;

/// Users can neither name nor implement this.
pub trait Mode {
    /// What a service keeps from `poll_ready` to `call`. Servers clone one for each request.
    type Kept<P: Protocol>: Default;

    fn readiness<P: Protocol>(kept: &mut Self::Kept<P>) -> Option<&mut Readiness<P>>;
}

impl Mode for InCall {
    type Kept<P: Protocol> = ();

    fn readiness<P: Protocol>((): &mut ()) -> Option<&mut Readiness<P>> {
        None
    }
}

impl Mode for Backpressure {
    type Kept<P: Protocol> = Readiness<P>;

    fn readiness<P: Protocol>(kept: &mut Readiness<P>) -> Option<&mut Readiness<P>> {
        Some(kept)
    }
}

#[diagnostic::on_unimplemented(
    message = "`{S}` must be `Clone` to go inside this layer",
    note = "a layer with `.backpressure(..)` takes a service that is not `Clone`"
)]
pub trait LetGo<S>: Mode {
    /// Gives up what `poll_ready` reserved in `inner`, and returns a clone to use later.
    fn let_go(inner: &mut S) -> Option<S>;
}

impl<S: Clone> LetGo<S> for InCall {
    fn let_go(inner: &mut S) -> Option<S> {
        *inner = inner.clone();
        Some(inner.clone())
    }
}

impl<S> LetGo<S> for Backpressure {
    fn let_go(_: &mut S) -> Option<S> {
        None
    }
}

#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct Readiness<P: Protocol> {
    attempt: Option<OpenAttempt<P>>,
    /// `None` until the limits have been asked.
    progress: Option<Progress>,
    /// When the caller was last told that there are tokens.
    offered: Option<Instant>,
}

impl<P: Protocol> Default for Readiness<P> {
    fn default() -> Self {
        Self {
            attempt: None,
            progress: None,
            offered: None,
        }
    }
}

/// No setting may read the request here, so the bids are the same for every call.
fn open<P: Protocol>(policy: &PolicyRef<P>) -> OpenAttempt<P> {
    let policy = policy.load().clone();
    let bids = (0..policy.rules.len()).map(Bid::new).collect();
    OpenAttempt::new(policy, bids)
}

impl<P: Protocol> Readiness<P> {
    /// Waits for the limits and then for `inner`, so a waiter holds nothing of the inner service.
    pub(super) fn poll<E>(
        &mut self,
        policy: &PolicyRef<P>,
        cx: &mut Context<'_>,
        mut inner: impl FnMut(&mut Context<'_>) -> Poll<Result<(), E>>,
    ) -> Poll<Result<(), E>> {
        let patience = Patience::new(Asker::PollReady, || None);
        let open = self.attempt.get_or_insert_with(|| open(policy));
        let mut may_have_lapsed = self.progress.is_some();
        let progress = self.progress.get_or_insert_with(|| open.begin(patience));
        self.offered = None;
        loop {
            if let Progress::Waiting = progress {
                *progress = open.poll(patience, cx);
            }
            if let Progress::Waiting = progress {
                return Poll::Pending;
            }
            if let Err(error) = ready!(inner(cx)) {
                *self = Self::default();
                return Poll::Ready(Err(error));
            }
            if take(&mut may_have_lapsed) && matches!(progress, Progress::Admitted) {
                *progress = open.renew(patience);
            }
            if !matches!(progress, Progress::Waiting) {
                let has_tokens = open.policy.rules.iter().any(|rule| !rule.gate.holds_slots);
                self.offered = has_tokens.then(Instant::now);
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Decides the call that is being made now. It never waits.
    pub(super) fn redeem(&mut self, policy: &PolicyRef<P>) -> (Progress, OpenAttempt<P>) {
        let Self {
            attempt,
            progress,
            offered,
        } = take(self);
        let mut open = attempt.unwrap_or_else(|| open(policy));
        let is_fresh = offered.is_some_and(|offered| offered.elapsed() <= FRESH);
        let needs_a_round_trip =
            |rule: &Rule<P>| rule.gate.is_shared() && !rule.gate.shadow.is_on();
        let patience = Patience::new(Asker::Readiness, || Some(Duration::ZERO));
        let mut earlier = None;
        match progress {
            Some(Progress::Admitted) if is_fresh => return (Progress::Admitted, open),
            Some(Progress::Admitted) => return (open.renew(patience), open),
            Some(refused @ Progress::Refused(_))
                if open.policy.rules.iter().any(needs_a_round_trip) =>
            {
                return (refused, open);
            }
            Some(Progress::Refused(refusal)) => earlier = Some(refusal),
            Some(Progress::Waiting) | None => {}
        }
        open.withdraw();
        let progress = match attempt::ask(&mut open.bids, &open.policy, patience) {
            Progress::Admitted => Progress::Admitted,
            Progress::Waiting => {
                panic!("a limit in Redis was called before `poll_ready` returned `Ready`")
            }
            Progress::Refused(refusal) => Progress::Refused(with_reason_of(refusal, earlier)),
        };
        (progress, open)
    }
}

/// A request that has waited in vain has timed out, although asking again only finds the limit full.
fn with_reason_of(mut now: Refusal, earlier: Option<Refusal>) -> Refusal {
    let can_retry = |refusal: &Refusal| refusal.rejection.retry_after.is_some();
    if let Some(earlier) = earlier
        && now.rule == earlier.rule
        && can_retry(&now)
        && can_retry(&earlier)
    {
        now.rejection.reason = earlier.rejection.reason;
    }
    now
}
