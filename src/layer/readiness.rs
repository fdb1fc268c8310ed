//! Under `.backpressure`, what `poll_ready` has obtained for the next `call`.

use std::task::{Context, Poll, ready};

use super::policy::Policy;
use crate::limiter::{Decision, Demand, Grant, Intent, Pending, Terms, Verdict};
use crate::value::Rejection;

#[derive(Default)]
#[expect(missing_debug_implementations, reason = "public only as far as a sealed trait needs")]
pub struct Readiness(State);

#[derive(Default)]
enum State {
    #[default]
    Unasked,
    Waiting(Pending),
    /// `late` until a caller has been told, if that was not in the poll that asked.
    Decided {
        verdict: Verdict,
        late: bool,
    },
    /// The service turned ready in shadow mode, without asking.
    Shadowed,
}

impl Readiness {
    /// Waits for this limit and then for `inner`, so that a waiter holds nothing of the inner
    /// service.
    pub(super) fn poll<E>(
        &mut self,
        policy: &Policy,
        cx: &mut Context<'_>,
        inner: impl FnOnce(&mut Context<'_>) -> Poll<Result<(), E>>,
    ) -> Poll<Result<(), E>> {
        if let State::Unasked = &mut self.0 {
            let decided =
                |result| State::Decided { verdict: Verdict { result, levels: None }, late: false };
            self.0 = match policy.in_shadow() {
                true => State::Shadowed,
                false => {
                    match policy.limiter.ask(&Demand::ONE, &policy.terms(Intent::Hold, None)) {
                        Decision::Admit(grant) => decided(Ok(grant)),
                        Decision::Refuse(rejection) => decided(Err(rejection)),
                        Decision::Wait(pending) => State::Waiting(pending),
                    }
                }
            };
        }
        if let State::Waiting(pending) = &mut self.0 {
            self.0 = State::Decided { verdict: ready!(pending.as_mut().poll(cx)), late: true };
        }
        let poll = inner(cx);
        match (&poll, &mut self.0) {
            (Poll::Ready(Err(_)), _) => self.0 = State::Unasked,
            (Poll::Pending, State::Decided { late, .. }) => *late = true,
            (Poll::Ready(Ok(())), State::Decided { verdict, late }) => {
                if let (true, Ok(Grant::Tokens(tokens))) =
                    (std::mem::take(late), &mut verdict.result)
                {
                    tokens.offer();
                }
            }
            _ => {}
        }
        poll
    }

    /// The verdict for a call that is made now, or `None` in shadow mode. It never waits.
    pub(super) fn redeem(&mut self, policy: &Policy) -> Option<Verdict> {
        let earlier = match std::mem::take(&mut self.0) {
            State::Shadowed => return None,
            State::Decided { verdict, .. } if !policy.limiter.is_local() => return Some(verdict),
            State::Decided { verdict, .. } => Some(verdict.result),
            State::Unasked | State::Waiting(_) => None,
        };
        let result = match earlier {
            Some(Ok(Grant::Tokens(mut tokens))) => tokens.confirm().map(|()| Grant::Tokens(tokens)),
            Some(Ok(grant)) => Ok(grant),
            _ if policy.in_shadow() => return None,
            earlier => match policy.limiter.ask(&Demand::ONE, &Terms::NOW) {
                Decision::Admit(grant) => Ok(grant),
                Decision::Refuse(now) => {
                    let reason = earlier
                        .and_then(Result::err)
                        .filter(|then| then.retry_after.is_some() && now.retry_after.is_some());
                    Err(Rejection { reason: reason.map_or(now.reason, |then| then.reason), ..now })
                }
                Decision::Wait(_) => {
                    panic!("a limit in Redis was called before `poll_ready` returned `Ready`")
                }
            },
        };
        Some(Verdict { result, levels: None })
    }
}
