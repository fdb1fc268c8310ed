//! Under `.backpressure`, what `poll_ready` has obtained for the next `call`.

use std::mem::take;
use std::task::{Context, Poll};
use std::time::Duration;

use super::attempt::{self, Attempt, Claim, Patience, Progress, Refusal, Stage};
use super::policy::Policy;
use crate::limit::decision::Intent;

#[derive(Default)]
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct Readiness {
    attempt: Attempt<1>,
    /// `None` until the limits have been asked.
    progress: Option<Progress>,
    /// The grants are older than the present poll, so the caller has not been told about them yet.
    is_late: bool,
}

impl Readiness {
    /// Waits for the limits and then for `inner`, so a waiter holds nothing of the inner service.
    pub(super) fn poll<E>(
        &mut self,
        policy: &Policy,
        cx: &mut Context<'_>,
        inner: impl FnOnce(&mut Context<'_>) -> Poll<Result<(), E>>,
    ) -> Poll<Result<(), E>> {
        let patience = Patience {
            intent: Intent::Readiness,
            time_left: || None,
        };
        if self.progress.is_none() {
            self.progress = Some(attempt::ask(self.claims(policy), policy, patience));
        }
        if let Some(progress @ Progress::Waiting) = &mut self.progress {
            self.is_late = true;
            *progress = attempt::poll(&mut self.attempt.0, policy, patience, cx);
            if let Progress::Waiting = progress {
                return Poll::Pending;
            }
        }
        let poll = inner(cx);
        match poll {
            Poll::Pending => self.is_late = true,
            Poll::Ready(Err(_)) => *self = Self::default(),
            Poll::Ready(Ok(())) if take(&mut self.is_late) => {
                for claim in &mut self.attempt.0 {
                    if let Stage::Granted(grant) = &mut claim.stage {
                        grant.offer();
                    }
                }
            }
            Poll::Ready(Ok(())) => {}
        }
        poll
    }

    /// No setting may read the request here, so the claims are the same for every call.
    fn claims(&mut self, policy: &Policy) -> &mut [Claim] {
        for rule in self.attempt.0.len()..policy.rules.len() {
            self.attempt.add(rule);
        }
        &mut self.attempt.0
    }

    /// Decides the call that is being made now. It never waits.
    pub(super) fn redeem(&mut self, policy: &Policy) -> (Progress, &mut [Claim]) {
        let earlier = self.progress.take();
        let claims = self.claims(policy);
        let needs_a_round_trip = || {
            policy
                .rules
                .iter()
                .any(|rule| rule.capabilities.shared && !rule.limit.is_on())
        };
        let earlier = match earlier {
            Some(Progress::Admitted) if confirm(claims) => return (Progress::Admitted, claims),
            Some(refused @ Progress::Refused(_)) if needs_a_round_trip() => {
                return (refused, claims);
            }
            Some(Progress::Refused(refusal)) => Some(refusal),
            Some(Progress::Waiting) => {
                attempt::withdraw(claims, policy);
                None
            }
            _ => None,
        };
        claims.iter_mut().for_each(|claim| claim.levels.clear());
        let patience = Patience {
            intent: Intent::Use,
            time_left: || Some(Duration::ZERO),
        };
        let progress = match (attempt::ask(claims, policy, patience), earlier) {
            (Progress::Waiting, _) => {
                panic!("a limit in Redis was called before `poll_ready` returned `Ready`")
            }
            (Progress::Refused(now), Some(earlier)) => {
                Progress::Refused(with_reason_of(now, earlier))
            }
            (progress, _) => progress,
        };
        (progress, claims)
    }
}

/// Returns whether every grant still holds. One that does not is left to be asked for again.
fn confirm(claims: &mut [Claim]) -> bool {
    let mut all_hold = true;
    for claim in claims {
        if let Stage::Granted(grant) = &mut claim.stage
            && grant.confirm().is_err()
        {
            (claim.stage, all_hold) = (Stage::Unasked, false);
        }
    }
    all_hold
}

/// A request that has waited in vain has timed out, although asking again only finds the limit full.
fn with_reason_of(mut now: Refusal, earlier: Refusal) -> Refusal {
    let can_retry = |refusal: &Refusal| refusal.rejection.retry_after.is_some();
    if now.rule == earlier.rule && can_retry(&now) && can_retry(&earlier) {
        now.rejection.reason = earlier.rejection.reason;
    }
    now
}
