//! A local rate limiter as a [`Limit`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::atomic::LockFreeTake;
use super::shard::Shard;
use super::shards::{Lookup, OnOtherPlan, RateCore};
use super::state::access::Access;
use super::state::key::KeyState;
use super::state::pace::ProviderAnswer;
use super::state::shortage::Shortage;
use super::state::table::Table;
use super::state::window::max_charge;
use super::waiter::Waiter;
use crate::clock::Deadline;
use crate::key::Fingerprint;
use crate::limit::admit::wait;
use crate::limit::class::Priority;
use crate::limit::common::Common;
use crate::limit::decision::{Decision, Demand, Reply, Terms};
use crate::limit::grant::{ChargedAt, Grant, Kinds, Receipt};
use crate::limit::interface::{Adjustment, Limit, RateLimit, Refund, Sending};
use crate::limit::labels::Gauge;
use crate::limit::queue::{Newcomer, QueuePlace, Rank, Signal};
use crate::limit::snapshot::Snapshot;
use crate::limit::usage::Levels;
use crate::rejection::Rejection;
use crate::sync::MutexGuard;
use crate::time::Time;

enum LockedTake {
    Granted(Receipt),
    Queued(usize, Arc<Signal>, Time),
}

fn take_or_queue(
    state: &mut KeyState,
    access: &mut Access<'_>,
    cost: u64,
    terms: &Terms<'_>,
) -> Result<LockedTake, Shortage> {
    let now = access.now;
    let deadline = now.after(terms.max_wait);
    let due = state.due(access, cost, deadline)?;
    if due == now {
        *access.admitted += 1;
        let receipt = state.take_with_receipt(access, (now, now), cost);
        return Ok(LockedTake::Granted(receipt));
    }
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
    let id = state.join(now, cost, due, deadline, place);
    Ok(LockedTake::Queued(id, signal, now))
}

impl RateCore {
    /// Decides on the key's whole state. `shard` is that of the key, if it has one.
    fn decide_in_full(
        self: &Arc<Self>,
        shard: Option<(MutexGuard<'_, Shard<Table>>, Fingerprint, Time)>,
        demand: &Demand,
        terms: &Terms<'_>,
        reply: &mut Reply,
    ) -> Decision {
        let serve = |state: &mut KeyState, access: &mut Access<'_>| {
            let served = take_or_queue(state, access, demand.cost, terms);
            if terms.wants_levels && !matches!(served, Ok(LockedTake::Queued(..))) {
                reply.levels = state.levels(access, None, demand.cost);
            }
            served.map_err(|shortage| shortage.rejection(access.now))
        };
        let lookup = self.lookup(demand, OnOtherPlan::Switch);
        let served = match shard {
            Some((shard, key, now)) => self.with_key(shard, key, lookup, now, serve),
            None => self.with(lookup, serve),
        };
        match served {
            Ok(LockedTake::Granted(receipt)) => {
                reply.grant.tokens = Some(receipt);
                Decision::Admit
            }
            Ok(LockedTake::Queued(id, signal, joined)) => {
                let waiter = Waiter::new(self.clone(), lookup.key, id, signal, joined);
                wait(self, || waiter.wait())
            }
            Err(rejection) => Decision::Refuse(rejection),
        }
    }

    /// A demand that names a plan moves its key there.
    pub(crate) fn set_used(&self, demand: &Demand, used: u64) {
        let on_other_plan = match demand.plan {
            Some(_) => OnOtherPlan::Switch,
            None => OnOtherPlan::Stay,
        };
        self.with(self.lookup(demand, on_other_plan), |state, access| {
            state.set_used(access, used)
        });
    }

    /// Runs `f` on the state of the demand's key, and leaves that key on its present plan.
    pub(crate) fn with_state_of<T>(
        &self,
        demand: &Demand,
        f: impl FnOnce(&mut KeyState, &mut Access<'_>) -> T,
    ) -> T {
        self.with(self.lookup(demand, OnOtherPlan::Stay), f)
    }
}

impl Limit for Arc<RateCore> {
    #[inline]
    fn common(&self) -> &Common {
        &self.common
    }

    /// Most requests are on the default quota, and find one bucket that has room.
    #[inline]
    fn decide(&self, demand: &Demand, terms: &Terms<'_>, reply: &mut Reply) -> Decision {
        if demand.plan.is_some() {
            return self.decide_in_full(None, demand, terms, reply);
        }
        let now = self.clock.now();
        let Some(key) = demand.key else {
            let taken = self
                .atomic
                .try_take(now, demand.cost, terms.wants_levels, reply);
            return match taken {
                LockFreeTake::Granted => Decision::Admit,
                LockFreeTake::Short(wait)
                    if wait > terms.max_wait.into() && !terms.wants_levels =>
                {
                    Decision::Refuse(Shortage::TooLate(Some(now + wait)).rejection(now))
                }
                _ => self.decide_in_full(None, demand, terms, reply),
            };
        };
        let key = self.common.fingerprints.of(key);
        let mut shard = self.lock_shard(key);
        match shard.take_from_mark(now, key, demand.cost, terms.wants_levels, reply) {
            true => Decision::Admit,
            false => self.decide_in_full(Some((shard, key, now)), demand, terms, reply),
        }
    }

    fn check(&self, demand: &Demand, max_wait: Duration) -> Result<(), Rejection> {
        self.with(self.lookup(demand, OnOtherPlan::Switch), |state, access| {
            let due = state.due(access, demand.cost, access.now.after(max_wait));
            due.map(drop)
                .map_err(|shortage| shortage.rejection(access.now))
        })
    }

    fn queued_for(&self, demand: &Demand) -> usize {
        self.with_state_of(demand, |state, _| state.waiters())
    }

    fn snapshot(&self) -> Snapshot {
        let keyless = self.with(Lookup::of(None), |_, access| *access.admitted);
        let admitted = keyless + self.each_shard().map(|shard| shard.admitted).sum::<u64>();
        Snapshot {
            limit: self.quota().max_cost(),
            queued: self.queued.load(Relaxed) + self.common.lines.waiting(),
            keys: self.keys.load(Relaxed),
            ..self.common.observer.snapshot(admitted)
        }
    }

    fn set_max_keys(&self, max: usize) {
        let growth = self.reshard(max);
        self.common.observer.add(Gauge::Keys, growth);
    }

    fn send_what_is_owed(&self) -> Option<Sending> {
        None
    }

    fn as_rate(&self) -> Option<&dyn RateLimit> {
        Some(self)
    }
}

impl RateLimit for Arc<RateCore> {
    fn give_back(&self, demand: &Demand, receipt: &Receipt) {
        self.with_state_of(demand, |state, access| state.give_back(access, receipt));
    }

    fn renew(
        &self,
        demand: &Demand,
        fresh_for: Duration,
        max_wait: Duration,
        reply: &mut Reply,
    ) -> Decision {
        let has_lapsed =
            |receipt: &mut Receipt| receipt.at.local.after(fresh_for) < self.clock.now();
        let Some(lapsed) = reply.grant.tokens.take_if(has_lapsed) else {
            return Decision::Admit;
        };
        reply.levels.clear();
        let (now, renewed) = self.with_state_of(demand, |state, access| {
            let deadline = access.now.after(max_wait);
            (access.now, state.renew(access, &lapsed, deadline))
        });
        reply.grant.tokens = renewed.ok();
        match renewed.map(|receipt| now.until(receipt.at.local)) {
            Ok(Duration::ZERO) => Decision::Admit,
            Ok(delay) => {
                let due = Deadline::after(delay);
                wait(self, move || async move {
                    due.timer().await;
                    Ok(Grant::default())
                })
            }
            Err(shortage) => {
                self.common.observer.withdrawn();
                Decision::Refuse(shortage.rejection(now))
            }
        }
    }

    fn charge_more(&self, demand: &Demand, first: Option<ChargedAt>, tokens: u64) -> ChargedAt {
        self.with_state_of(demand, |state, access| {
            let kinds = Kinds::of_charge(first, demand.quota());
            let charge = ChargedAt::new(access.now, access.refunds.next_serial(), kinds);
            state.charge_more(access, charge, tokens, demand.quota());
            charge
        })
    }

    fn refund(&self, demand: &Demand, refunds: &[Refund]) {
        self.with_state_of(demand, |state, access| {
            state.refund(access, refunds, demand.quota())
        });
    }

    fn max_charge(&self, demand: &Demand) -> u64 {
        // Reading the default quota would take a lock that all keys share.
        max_charge(self.common.limit_for(demand))
    }

    fn adjust(&self, demand: &Demand, at: Option<ChargedAt>, adjustment: Adjustment) {
        let cost = demand.cost;
        self.with_state_of(demand, |state, access| {
            let now = access.now;
            let at = at.unwrap_or(ChargedAt::new(now, 0, Kinds::ALL));
            match adjustment {
                Adjustment::Keep(keep) if self.has_lock_outs.load(Relaxed) => {
                    state.keep(access, at, cost, keep)
                }
                Adjustment::Keep(_) => {}
                Adjustment::Pause(length) => state.pause(access, now.after(length)),
                Adjustment::Learn { refused } => state.learn(
                    access,
                    ProviderAnswer {
                        sent: at.local,
                        cost,
                        refused,
                    },
                ),
                Adjustment::Start => {
                    state.update_provider(access, |provider| provider.remaining.on_start(cost))
                }
                Adjustment::End(count) => state.update_provider(access, |provider| {
                    provider.remaining.on_end(now, at, cost, count)
                }),
            }
        });
    }

    fn levels(&self, demand: &Demand) -> Levels {
        self.with_state_of(demand, |state, access| {
            state.levels(access, demand.quota(), demand.cost)
        })
    }

    fn set_lock_outs(&self, on: bool) {
        self.switch_lock_outs(on);
    }
}
