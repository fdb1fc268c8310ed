//! What the two scripts do, for the stand-in that runs no Lua. The local arithmetic does most of it.

use std::time::Duration;

use smallvec::SmallVec;

use crate::limit::grant::{ChargedAt, Kinds};
use crate::limit::interface::Refund;
use crate::rate::state::access::Access;
use crate::rate::state::bucket::Bucket;
use crate::rate::state::key::KeyState;
use crate::rate::state::meter::Meter;
use crate::rate::state::refunds::RefundLog;
use crate::redis::bulkhead::ops::{LeaseOp, LeaseVerb};
use crate::redis::rate::ops::{
    Locks, RateAnswer, RateOp, RateVerb, StoreCharge, StoreReceipt, Used,
};
use crate::time::{StoreTime, Time};

fn charged_at(charge: StoreCharge) -> ChargedAt {
    ChargedAt::new(Time(charge.at.0), charge.serial, charge.kinds)
}

/// A serial is a time, as in Redis. `last_serial` keeps those of one paused instant in order.
pub(crate) fn run_rate_op(
    state: &mut KeyState,
    op: &RateOp,
    now: Time,
    last_serial: &mut u64,
) -> RateAnswer {
    let mut refunds = RefundLog::default();
    refunds.last_serial = now.0.max(*last_serial);
    let access = &mut Access {
        now,
        key: None,
        wakeups: &mut Vec::new(),
        refunds: &mut refunds,
        admitted: &mut 0,
    };
    state.serve(access);
    let is_on_a_quota = !op.quota.is_unlimited();
    if matches!(
        op.verb,
        RateVerb::Take { .. } | RateVerb::SetUsed { is_plan: true, .. }
    ) || (is_on_a_quota && state.is_unused(now))
    {
        state.follow(access, Some(&op.quota), &op.quota);
    }
    if op.locks == Locks::Ignored {
        state.unlock();
    }
    let mut answer = RateAnswer {
        granted: false,
        is_undecided: false,
        wait: Duration::ZERO,
        locked_for: Duration::ZERO,
        paused_for: Duration::ZERO,
        available: 0,
        receipt: StoreReceipt {
            charge: StoreCharge {
                at: StoreTime(now.0),
                serial: 0,
                kinds: Kinds::of(&op.quota),
            },
            until_full: Default::default(),
        },
        used: SmallVec::new(),
    };
    let mut asked_for = 0;
    match op.verb {
        RateVerb::Take { cost, max_wait, .. } => {
            asked_for = cost;
            let due = state.meters.due(now, cost).unwrap_or(Time::END);
            let locked_until = state.locked_until(now);
            answer.wait = now.until(due.max(locked_until.unwrap_or(now)));
            answer.granted = locked_until.is_none() && answer.wait <= max_wait;
            if answer.granted {
                answer.receipt.until_full =
                    state.take_with_receipt(access, (now, due), cost).until_full;
                answer.receipt.charge.at = StoreTime(due.0);
            }
        }
        RateVerb::Settle {
            charge,
            is_plan,
            charged,
            actual,
        } => {
            let plan = (is_plan || charge.is_some()).then_some(&op.quota);

            let at = charge.map(charged_at);
            match charged.checked_sub(actual) {
                Some(tokens) => state.refund(
                    access,
                    &[Refund {
                        at,
                        charged,
                        tokens,
                    }],
                    plan,
                ),
                None => {
                    let new = ChargedAt::new(
                        now,
                        access.refunds.next_serial(),
                        Kinds::of_charge(None, plan),
                    );
                    state.charge_more(access, at.unwrap_or(new), actual - charged, plan);
                }
            }
        }
        RateVerb::Undo { receipt, .. } if state.was_reset_since(&charged_at(receipt.charge)) => {}
        RateVerb::Undo { cost, receipt, .. } => {
            let charge = charged_at(receipt.charge);
            let at = charge.local;
            // What would have overflowed since stays spent, and so does what later bookings need.
            let forfeit = |index: usize, bucket: &Bucket| {
                let until_full = receipt.until_full.get(index).copied().unwrap_or_default();
                Some((now - at - until_full) + (bucket.due(now, 0)? - at.max(now)))
            };
            state
                .meters
                .put_back(now, charge.kinds, &Refund::whole(charge, cost), forfeit);
        }
        RateVerb::Charge(tokens) => {
            state.meters.park_missing(&op.quota, Kinds::ALL);
            for meter in &mut state.meters.all {
                charge(meter, meter.charge_under(&op.quota, tokens), now);
            }
        }
        RateVerb::Pause(until) => state.pause(access, Time(until.0)),
        RateVerb::Keep {
            charge,
            attempt,
            keep,
        } => state.keep(access, charged_at(charge), attempt, keep),
        RateVerb::Peek { as_plan } => {
            answer.available = state.available(access, as_plan.then_some(&op.quota))
        }
        RateVerb::Reset { .. } => state.reset(access),
        RateVerb::SetUsed { used, .. } => state.set_used(access, used),
    }
    answer.locked_for = now.until(state.locked_until(now).unwrap_or(now));
    answer.paused_for = now.until(state.meters.paused_until());
    answer.used = state
        .preview(access, Some(&op.quota))
        .iter()
        .filter_map(|meter| used(meter, asked_for, now))
        .collect();
    *last_serial = refunds.last_serial;
    answer.receipt.charge.serial = refunds.last_serial;
    answer
}

fn charge(meter: &mut Meter, tokens: f64, now: Time) {
    match meter {
        Meter::Bucket(bucket) => {
            let units = (tokens * bucket.rate.period.as_f64()).ceil() as u128;
            *bucket = Bucket::owing(bucket.rate, now, bucket.owed(now).saturating_add(units));
        }
        Meter::Window(window) => window.take(now, tokens as u64),
        Meter::Provider(_) => {}
    }
}

fn used(meter: &Meter, cost: u64, now: Time) -> Option<Used> {
    match meter {
        Meter::Bucket(bucket) => Some(Used::Bucket(bucket.owed(now))),
        Meter::Window(window) => {
            let empty_at = window.last_expiry(now).unwrap_or(now);
            let fits_at = window.due(now, cost).unwrap_or(empty_at);
            let rest = window.used(fits_at);
            Some(Used::Window([
                (now.until(fits_at), window.used(now) - rest),
                (now.until(empty_at), rest),
            ]))
        }
        Meter::Provider(_) => None,
    }
}

/// One key's leases and waiters, in order of arrival.
#[derive(Default)]
pub(crate) struct LeasePool(Vec<PoolMember>);

struct PoolMember {
    name: (u64, u64),
    cost: u64,
    expiry: Time,
    is_waiting: bool,
}

fn cost_of(members: &[PoolMember], is_waiting: bool) -> u64 {
    let counts = |member: &&PoolMember| member.is_waiting == is_waiting;
    members
        .iter()
        .filter(counts)
        .map(|member| member.cost)
        .sum()
}

impl LeasePool {
    pub(crate) fn run(&mut self, owner: u64, op: &LeaseOp, now: Time, lease_time: Duration) -> u64 {
        const PATIENCE: Duration = Duration::from_millis(250);
        let LeaseOp {
            verb,
            serial,
            cost,
            limit,
        } = *op;
        let name = (owner, serial);
        self.0.retain(|member| member.expiry > now);
        let held = cost_of(&self.0, false);
        if verb == LeaseVerb::Peek {
            return held;
        }
        let known = self.0.iter().position(|member| member.name == name);
        let was_held = known.is_some_and(|place| !self.0.remove(place).is_waiting);
        let place = known.unwrap_or(self.0.len());
        let ahead = cost_of(&self.0[..place], true);
        let is_granted = verb == LeaseVerb::Renew || was_held || held + ahead + cost <= limit;
        if verb != LeaseVerb::Release && (is_granted || verb == LeaseVerb::Wait) {
            let expiry = now.after(if is_granted { lease_time } else { PATIENCE });
            self.0.insert(
                place,
                PoolMember {
                    name,
                    cost,
                    expiry,
                    is_waiting: !is_granted,
                },
            );
        }
        is_granted.into()
    }
}
