//! One request's attempt to be admitted by all of its limits, or else by none.
//!
//! The limits are asked in the policy's order. Rate limits that need time are waited for together.
//! A bulkhead is asked only once nothing before it is queueing, so slots are not held in vain. If any
//! limit refuses, or the attempt is given up, every grant is given back.

use std::mem::take;
use std::task::{Context, Poll};
use std::time::Duration;

use smallvec::SmallVec;

use super::policy::Policy;
use super::rule::Rule;
use crate::limit::decision::{Decision, Demand, Intent, Pending};
use crate::limit::grant::Grant;
use crate::limit::interface::Limit;
use crate::rate::state::access::Levels;
use crate::rejection::Rejection;

/// It has room for `N` limits before it allocates.
#[derive(Default)]
pub(crate) struct Attempt<const N: usize = 4>(pub(super) SmallVec<[Claim; N]>);

/// What the request wants of one rule, and how far that has got.
pub(crate) struct Claim {
    pub(super) rule: usize,
    pub(super) demand: Demand,
    pub(super) stage: Stage,
    /// For the response's headers. They are empty until someone has looked them up.
    pub(super) levels: Levels,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Unasked,
    Waiting(Pending),
    Granted(Grant),
}

pub(super) enum Progress {
    Admitted,
    Waiting,
    /// Every grant has been given back.
    Refused(Refusal),
}

pub(crate) struct Refusal {
    /// The rule that refused, unless the request was blocked before any was asked.
    pub(super) rule: Option<usize>,
    pub(super) rejection: Rejection,
}

/// What limits how long a request may wait, besides each rule's own setting.
#[derive(Clone, Copy)]
pub(super) struct Patience<F> {
    pub(super) intent: Intent,
    /// How long the caller will still wait for an answer. It is called only if a limit may wait.
    pub(super) time_left: F,
}

impl<const N: usize> Attempt<N> {
    /// Adds a rule, and returns its demand to be filled in.
    #[inline]
    pub(crate) fn add(&mut self, rule: usize) -> &mut Demand {
        let index = self.0.len();
        // A claim is large, and `push` would build it on the stack and copy it twice.
        self.0.extend(std::iter::once_with(|| Claim {
            rule,
            demand: Demand::ONE,
            stage: Stage::Unasked,
            levels: Levels::new(),
        }));
        &mut self.0[index].demand
    }
}

/// Asks every limit that can be asked now.
#[inline]
pub(super) fn ask(
    claims: &mut [Claim],
    policy: &Policy,
    patience: Patience<impl Fn() -> Option<Duration>>,
) -> Progress {
    let Patience {
        mut intent,
        time_left,
    } = patience;
    let (mut waits, mut queues, mut index) = (false, false, 0);
    while let Some(claim) = claims.get_mut(index) {
        let rule = &policy.rules[claim.rule];
        if let Stage::Unasked = claim.stage {
            if queues && rule.capabilities.holds_slots {
                break;
            }
            if let Err(rejection) = claim.ask(rule, intent, &time_left) {
                return refuse(claims, policy, index, rejection);
            }
        }
        index += 1;
        if let Stage::Waiting(_) = claim.stage {
            (waits, queues) = (true, queues || rule.may_wait());
            if intent == Intent::Use && claims.len() > 1 {
                // Tokens that were taken without a receipt can be given back in full only at once.
                // So they are exchanged for some with a receipt.
                claims
                    .iter_mut()
                    .for_each(|claim| claim.withdraw_if_charged(policy));
                (intent, queues, index) = (Intent::Join, false, 0);
            }
        }
    }
    if waits {
        Progress::Waiting
    } else {
        Progress::Admitted
    }
}

/// Carries on after [`ask`] has returned `Waiting`.
pub(super) fn poll(
    claims: &mut [Claim],
    policy: &Policy,
    patience: Patience<impl Fn() -> Option<Duration> + Copy>,
    cx: &mut Context<'_>,
) -> Progress {
    loop {
        let mut has_moved = false;
        for index in 0..claims.len() {
            if let Stage::Waiting(pending) = &mut claims[index].stage
                && let Poll::Ready(result) = pending.as_mut().poll(cx)
            {
                has_moved = true;
                match result {
                    Ok(grant) => claims[index].stage = Stage::Granted(grant),
                    Err(rejection) => return refuse(claims, policy, index, rejection),
                }
            }
        }
        match ask(claims, policy, patience) {
            // A limit that has only just been asked has yet to be polled.
            Progress::Waiting if has_moved => {}
            progress => return progress,
        }
    }
}

/// Gives up, and gives everything back.
pub(super) fn withdraw(claims: &mut [Claim], policy: &Policy) {
    claims
        .iter_mut()
        .rev()
        .for_each(|claim| claim.withdraw(policy));
}

#[cold]
pub(super) fn refuse(
    claims: &mut [Claim],
    policy: &Policy,
    index: usize,
    mut rejection: Rejection,
) -> Progress {
    claims[index].stage = Stage::Unasked;
    // A retry must get past the other limits too, so the longest wait is the one to report.
    for (_, other) in claims
        .iter_mut()
        .enumerate()
        .filter(|&(other, _)| other != index)
    {
        other.withdraw(policy);
        other.levels = match other.demand.is_free() {
            true => Levels::new(),
            false => policy.rules[other.rule].limit.levels(&other.demand),
        };
        if let Some(wait) = other
            .levels
            .iter()
            .filter_map(|level| level.until_fits)
            .max()
        {
            rejection = rejection.no_sooner_than(wait);
        }
    }
    Progress::Refused(Refusal {
        rule: Some(claims[index].rule),
        rejection,
    })
}

impl Claim {
    #[inline]
    fn ask(
        &mut self,
        rule: &Rule,
        intent: Intent,
        time_left: impl Fn() -> Option<Duration>,
    ) -> Result<(), Rejection> {
        if intent == Intent::Use && self.demand.is_plain() && !rule.limit.is_on() {
            let levels = rule.response.headers.any().then_some(&mut self.levels);
            match rule.fast_path.try_admit(&self.demand, levels) {
                Ok(grant) => {
                    self.stage = Stage::Granted(grant);
                    return Ok(());
                }
                Err(miss) => match miss.rejection() {
                    Some(rejection) if !rule.may_wait() => return Err(rejection),
                    _ => self.levels.clear(),
                },
            }
        }
        let terms = rule.terms(intent, if rule.may_wait() { time_left() } else { None });
        self.stage = match rule.limit.admit(&self.demand, &terms) {
            Decision::Admit(grant) => Stage::Granted(grant),
            Decision::Wait(pending) => Stage::Waiting(pending),
            Decision::Refuse(rejection) => return Err(rejection),
        };
        Ok(())
    }

    fn withdraw(&mut self, policy: &Policy) {
        self.levels.clear();
        if let Stage::Granted(grant) = take(&mut self.stage) {
            grant.withdraw(&policy.rules[self.rule].limit, &self.demand);
        }
    }

    fn withdraw_if_charged(&mut self, policy: &Policy) {
        if let Stage::Granted(Grant::Charged(_)) = self.stage {
            self.withdraw(policy);
        }
    }

    /// Looks up the levels, if the rule sends headers and they are not known yet.
    pub(super) fn look_up_levels(&mut self, rule: &Rule) {
        let is_counted = !self.demand.is_free() && !self.demand.lacks_address;
        if rule.response.headers.any() && self.levels.is_empty() && is_counted {
            self.levels = rule.limit.levels(&self.demand);
        }
    }
}
