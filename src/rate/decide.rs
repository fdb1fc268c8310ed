//! A local rate limiter as a [`Limit`].

use std::sync::Arc;

use super::limiter::RateLimiter;
use super::shards::OnOtherPlan;
use super::state::access::{Access, Levels};
use super::state::key::{KeyState, Shortage};
use super::state::pace::Answer;
use super::state::refunds::Receipt;
use super::tokens::{Owner, Tokens};
use super::waiter::Waiter;
use crate::clock;
use crate::limit::class::Priority;
use crate::limit::decision::{Decision, Demand, Intent, Terms};
use crate::limit::grant::Grant;
use crate::limit::interface::{Adjustment, Capabilities, Common, FastPath, Limit};
use crate::limit::queue::{Newcomer, QueuePlace, Rank, Signal};
use crate::limit::snapshot::Snapshot;
use crate::time::Time;

/// What a demand got under the lock.
enum Outcome {
    Charged,
    Refundable(Receipt),
    Queued(usize, Arc<Signal>),
}

fn take_or_queue(
    state: &mut KeyState,
    access: &mut Access<'_>,
    cost: u64,
    terms: &Terms<'_>,
) -> Result<Outcome, Shortage> {
    let (now, deadline) = (access.now, clock::after(access.now, terms.max_wait));
    let due = state.due(access, cost, deadline)?;
    if due > now {
        let rank = Rank {
            priority: Priority::Normal,
            key: access.key,
            tenant: None,
        };
        let (place, displaced) = QueuePlace::take(terms.queue, rank, Newcomer::Due { now, due })
            .ok_or(Shortage::QueueFull(due))?;
        access
            .wakeups
            .extend(displaced.map(|displaced| displaced.signal));
        let signal = place.signal.clone();
        return Ok(Outcome::Queued(
            state.join(now, cost, (due, deadline), place),
            signal,
        ));
    }
    *access.admitted += 1;
    if terms.intent != Intent::Use {
        return Ok(Outcome::Refundable(state.take_with_receipt(
            access,
            (now, now),
            cost,
        )));
    }
    state.take(now, cost);
    Ok(Outcome::Charged)
}

impl Limit for RateLimiter {
    #[inline]
    fn common(&self) -> &Common {
        &self.core.common
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        let lookup = self.core.lookup(demand, OnOtherPlan::Switch);
        let (now, outcome) = self.core.with(lookup, |state, access| {
            (access.now, take_or_queue(state, access, demand.cost, terms))
        });
        let owner = || Owner {
            core: self.core.clone(),
            key: lookup.key,
        };
        match outcome {
            Ok(Outcome::Charged) => Decision::Admit(Grant::Charged(now)),
            Ok(Outcome::Refundable(receipt)) => {
                Decision::Admit(Grant::Tokens(Tokens::new(owner(), receipt)))
            }
            Ok(Outcome::Queued(id, signal)) => {
                let waiter = Waiter::new(owner(), id, signal, now);
                self.common().wait(|| waiter.wait())
            }
            Err(shortage) => Decision::Refuse(shortage.rejection(now)),
        }
    }

    fn snapshot(&self) -> Snapshot {
        self.core.snapshot()
    }

    fn set_max_keys(&self, max: usize) {
        self.core.set_max_keys(max);
    }

    fn fast_path(&self) -> FastPath {
        FastPath::Rate(self.clone())
    }

    fn adjust(&self, demand: &Demand, charged_at: Option<Time>, adjustment: Adjustment) {
        self.core.with(
            self.core.lookup(demand, OnOtherPlan::Stay),
            |state, access| {
                let (now, cost) = (access.now, demand.cost);
                let at = charged_at.unwrap_or(now);
                let answer = |refused| Answer {
                    sent: at,
                    cost,
                    refused,
                };
                match adjustment {
                    Adjustment::Settle(actual) => state.settle(access, charged_at, cost, actual),
                    Adjustment::Undo => state.give_back(access, &Receipt::afterwards(at, cost)),
                    Adjustment::Keep(lock) => state.keep(access, at, cost, clock::after(now, lock)),
                    Adjustment::Pause(length) => state.pause(access, clock::after(now, length)),
                    Adjustment::Accepted => state.learn(access, answer(false)),
                    Adjustment::Refused => state.learn(access, answer(true)),
                    Adjustment::Reset => state.reset(access),
                }
            },
        );
    }

    fn levels(&self, demand: &Demand) -> Levels {
        self.core.with(
            self.core.lookup(demand, OnOtherPlan::Stay),
            |state, access| state.levels(access, demand.quota.as_ref(), demand.cost),
        )
    }
}
