//! A shared rate limit as a [`Limit`].

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, TryFutureExt, select};

use super::claim::Claim;
use super::known::Known;
use super::ops::Locks;
use super::recovery::{Step, Taken};
use super::shared::SharedRate;
use super::stock::{Errand, Supply};
use super::tokens::{SharedTokens, local_receipt};
use crate::limit::admit::wait;
use crate::limit::common::Common;
use crate::limit::decision::{Decision, Demand, Reply, Terms};
use crate::limit::grant::{ChargedAt, Grant, Kinds, Receipt};
use crate::limit::interface::{Adjustment, Limit, RateLimit, Refund, Sending};
use crate::limit::snapshot::Snapshot;
use crate::limit::usage::{Levels, hold_back};
use crate::rate::state::shortage::Shortage;
use crate::redis::replica::attended;
use crate::redis::scripts::rate_units;
use crate::redis::store::Flush;
use crate::redis::waiter::OwnedTerms;
use crate::rejection::Rejection;
use crate::time::{Nanos, Time};

/// What this replica can say about a request without asking the store.
enum Local {
    FromStock,
    Short(Shortage),
    Unknown,
}

impl Known {
    fn repeat_refusal(&self, now: Time, claim: &Claim) -> Option<Time> {
        let cost = claim.cost;
        if now >= self.refusal.holds_until || cost < self.refusal.cost {
            return None;
        }
        let meters = self.meters_under(&claim.quota)?;
        let later = meters.due(now, cost).filter(|_| cost > self.refusal.cost);
        Some(self.refusal.due.max(later.unwrap_or_default()))
    }
}

impl SharedRate {
    #[inline]
    fn decide_locally(self: &Arc<Self>, claim: &Claim, now: Time) -> Local {
        let horizon = self.usable_horizon(claim.key);
        let mut errand = None;
        let local = self.with_known(claim.key, |known| {
            let mut due = None;
            if horizon > Nanos::ZERO {
                let draw = known.take_from_stock(&self.journal, now, claim, horizon);
                errand = draw.errand;
                if let (Some(Errand::Start(_)), Some(stock)) = (&errand, &mut known.stock) {
                    // This is under the key's lock, which `set_quota` takes after its change.
                    stock.is_default = claim.quota == self.quota();
                }
                match draw.supply {
                    Supply::Granted => return Local::FromStock,
                    Supply::EmptyUntil(time) => due = Some(time),
                    Supply::AskTheStore => {}
                }
            }
            match due.or_else(|| known.repeat_refusal(now, claim)) {
                Some(due) if known.locked_until > now => Local::Short(Shortage::LockedUntil(due)),
                Some(due) => Local::Short(Shortage::TooLate(Some(due))),
                None => Local::Unknown,
            }
        });
        if let Some(errand) = errand {
            self.run_errand(claim.key, errand);
        }
        local.unwrap_or(Local::Unknown)
    }

    fn conclude(&self, taken: Taken) -> Result<SharedTokens, Rejection> {
        taken?.map_err(|shortage| shortage.rejection(self.now()))
    }

    #[inline]
    fn admit(&self, receipt: Receipt, reply: &mut Reply) -> Decision {
        reply.grant = self.replica.granted(receipt.into());
        Decision::Admit
    }

    fn decide_in_full(
        self: &Arc<Self>,
        demand: &Demand,
        terms: &Terms<'_>,
        reply: &mut Reply,
    ) -> Decision {
        let claim = self.resolve(demand);
        let (key, quota, cost) = (claim.key, &claim.quota, claim.cost);
        let now = self.now();
        let local = match quota.max_cost() {
            _ if quota.is_unlimited() => Local::FromStock,
            most if cost > most => Local::Short(Shortage::TooCostly),
            _ => self.decide_locally(&claim, now),
        };
        let known_due = match local {
            Local::FromStock => {
                return self.admit(local_receipt(now, Kinds::of(quota), cost), reply);
            }
            Local::Short(Shortage::TooLate(Some(due))) if due <= now.after(terms.max_wait) => {
                Some(due)
            }
            Local::Short(shortage) => return Decision::Refuse(shortage.rejection(now)),
            Local::Unknown => None,
        };
        if terms.is_first_try && self.queues.has_waiters(key) {
            return Decision::Refuse(Shortage::TooLate(Some(now)).rejection(now));
        }
        if terms.max_wait.is_zero()
            && !self.store().is_up(key)
            && let Step::Decided(taken) = self.fall_back(&claim, Duration::ZERO, now)
        {
            return match self.conclude(taken) {
                Ok(tokens) => self.admit(tokens.spend(), reply),
                Err(rejection) => Decision::Refuse(rejection),
            };
        }
        let (limit, demand, is_unattended) = (self.clone(), *demand, terms.is_unattended);
        let terms = OwnedTerms::new(terms);
        wait(self, move || {
            let deciding = limit
                .clone()
                .take_under_current_quota(demand, terms, known_due);
            attended(limit.store().runtime(), is_unattended, deciding).map_ok(move |tokens| {
                match tokens {
                    Some(tokens) => limit.replica.granted(tokens.spend().into()),
                    None => Grant::default(),
                }
            })
        })
    }

    /// A waiter on the default quota starts again when that changes, and so is timed afresh.
    /// `None` means that the quota has become unlimited.
    async fn take_under_current_quota(
        self: Arc<Self>,
        demand: Demand,
        terms: OwnedTerms,
        mut known_due: Option<Time>,
    ) -> Result<Option<SharedTokens>, Rejection> {
        loop {
            let changed = pin!(self.quota_changed.notified());
            let claim = self.resolve(&demand);
            if claim.quota.is_unlimited() {
                return Ok(None);
            } else if claim.cost > claim.quota.max_cost() {
                return Err(Shortage::TooCostly.rejection(self.now()));
            }
            let waiting = pin!(self.wait(&claim, &terms, known_due.take()));
            if claim.is_plan || !terms.may_wait {
                return self.conclude(waiting.await).map(Some);
            } else if let Either::Left((taken, _)) = select(waiting, changed).await {
                return self.conclude(taken).map(Some);
            }
        }
    }
}

impl Limit for Arc<SharedRate> {
    fn common(&self) -> &Common {
        &self.replica.common
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>, reply: &mut Reply) -> Decision {
        match self.take_surplus(demand) {
            Some(at) => {
                reply.grant.tokens = Some(local_receipt(at, Kinds::BUCKETS, demand.cost));
                Decision::Admit
            }
            None => self.decide_in_full(demand, terms, reply),
        }
    }

    /// Only the store knows more, and asking it would take a round trip.
    fn check(&self, demand: &Demand, _: Duration) -> Result<(), Rejection> {
        if demand.cost > self.resolve(demand).quota.max_cost() {
            return Err(Shortage::TooCostly.rejection(self.now()));
        }
        Ok(())
    }

    fn queued_for(&self, demand: &Demand) -> usize {
        self.queues.len_of(self.resolve(demand).key)
    }

    fn snapshot(&self) -> Snapshot {
        let admitted = self.replica.admitted.load(Relaxed) + self.known.admitted();
        Snapshot {
            limit: self.quota().max_cost(),
            queued: self.queues.len() + self.common().lines.waiting(),
            keys: self.known.len(),
            ..self.common().observer.snapshot(admitted)
        }
    }

    fn set_max_keys(&self, max: usize) {
        self.known.set_max_keys(max);
    }

    fn send_what_is_owed(&self) -> Option<Sending> {
        self.give_everything_back();
        Some(Box::pin(self.replica.store.send_what_is_owed()))
    }

    fn as_rate(&self) -> Option<&dyn RateLimit> {
        Some(self)
    }
}

impl RateLimit for Arc<SharedRate> {
    fn give_back(&self, demand: &Demand, receipt: &Receipt) {
        let claim = self.resolve(demand);
        if !claim.quota.is_unlimited() {
            self.pass_on(&claim, receipt);
        }
    }

    /// Deciding again would take a round trip, so the grant stands.
    fn renew(&self, _: &Demand, _: Duration, _: Duration, _: &mut Reply) -> Decision {
        Decision::Admit
    }

    fn charge_more(&self, demand: &Demand, first: Option<ChargedAt>, tokens: u64) -> ChargedAt {
        self.charge_further(&self.resolve(demand), first, tokens)
    }

    fn refund(&self, demand: &Demand, refunds: &[Refund]) {
        let claim = self.resolve(demand);
        for refund in refunds {
            self.refund_one(&claim, refund);
        }
    }

    fn max_charge(&self, demand: &Demand) -> u64 {
        rate_units::max_charge(&self.resolve(demand).quota)
    }

    fn adjust(&self, demand: &Demand, at: Option<ChargedAt>, adjustment: Adjustment) {
        let claim = self.resolve(demand);
        match (adjustment, at) {
            _ if claim.quota.is_unlimited() => {}
            (Adjustment::Keep(keep), Some(at)) if self.may_be_locked() => {
                self.keep(&claim, at, keep)
            }
            (Adjustment::Pause(length), _) => self.pause(claim.key, &claim.quota, length),
            // Layers rule out learning a pace and following a count.
            _ => {}
        }
    }

    fn levels(&self, demand: &Demand) -> Levels {
        let (claim, now) = (self.resolve(demand), self.now());
        let levels = self.with_known(claim.key, |known| {
            // During an outage the fleet's balance is not known, so there is nothing true to report.
            if known.allowance.is_some() {
                return None;
            }
            let mut levels = known.meters_under(&claim.quota)?.levels(now, claim.cost);
            hold_back(&mut levels, now.until(known.closed_until()));
            Some(levels)
        });
        levels.flatten().unwrap_or_default()
    }

    fn set_lock_outs(&self, on: bool) {
        self.set_locks(if on { Locks::Expected } else { Locks::Ignored });
    }
}

impl fmt::Debug for SharedRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisRateLimiter")
            .field("name", &self.replica.common.observer.name())
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}
