//! What `rate.lua` is sent, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::instruction::{Instruction, More};
use super::rate_units::{MOST, Units};
use super::script::{CallHeader, MAX_DOUBT, Run, Script, micros, numbers, push};
use crate::limit::grant::Kinds;
use crate::limit::labels::Kind;
use crate::quota::value::{Part, Quota, Rate, Span, WindowRule};
use crate::redis::clock::StoreClock;
use crate::redis::rate::ops::{
    Locks, RateAnswer, RateOp, RateVerb, StoreCharge, StoreReceipt, Used,
};
use crate::time::{Nanos, StoreTime, Time};

/// How long the store remembers a call that carries nothing owed. If it is needed after that, a few
/// tokens that were granted to nobody stay spent.
const SHORT_MEMORY: Duration = Duration::from_secs(10);

pub(crate) struct RateScript {
    clock: Arc<StoreClock>,
    prefix: String,
    /// The quota of the last operation, which is nearly always that of the next.
    last: Mutex<(Quota, SmallVec<[Units; Quota::MAX_PARTS]>)>,
}

fn buckets(quota: &Quota) -> impl Iterator<Item = Rate> {
    quota.parts().iter().filter_map(|part| match *part {
        Part::Bucket(rate) => Some(rate),
        Part::Window(_) => None,
    })
}

fn windows(quota: &Quota) -> impl Iterator<Item = WindowRule> {
    quota.parts().iter().filter_map(|part| match *part {
        Part::Window(rule) => Some(rule),
        Part::Bucket(_) => None,
    })
}

impl RateScript {
    pub(crate) fn new(clock: Arc<StoreClock>, prefix: &str) -> Self {
        Self {
            clock,
            prefix: prefix.into(),
            last: Mutex::new((Quota::UNLIMITED, SmallVec::new())),
        }
    }

    /// The units of each bucket of `quota`.
    fn units(&self, quota: &Quota) -> SmallVec<[Units; Quota::MAX_PARTS]> {
        let mut last = self.last.lock();
        if last.0.parts() != quota.parts() {
            *last = (*quota, buckets(quota).map(Units::new).collect());
        }
        last.1.clone()
    }

    fn push_quota(&self, bytes: &mut Vec<u8>, quota: &Quota) {
        let units = self.units(quota);
        let counts = [units.len(), windows(quota).count()];
        push(bytes, counts.map(|count| count as f64));
        for (bucket, Units { unit, rate, burst }) in buckets(quota).zip(units) {
            let period = bucket.period.as_f64() / 1000.0;
            push(bytes, [period, unit as f64, rate, burst as f64]);
        }
        for WindowRule { count, span } in windows(quota) {
            // Lua knows no time zones, so it is told the boundaries around the server's time.
            let (is_calendar, boundaries) = match span {
                Span::Sliding(_) => (0.0, [Time::EPOCH; 4]),
                Span::Calendar(calendar) => {
                    let this = calendar.period_at(Time(self.clock.now().0));
                    let before = calendar.period_at(this.start - Nanos(1)).start;
                    let after = calendar.period_at(this.end).end;
                    (1.0, [before, this.start, this.end, after])
                }
            };
            let length = span.usual_length().0.div_ceil(1000) as f64;
            push(bytes, [is_calendar, length, count.min(MOST) as f64]);
            push(bytes, boundaries.map(|time| micros(StoreTime(time.0))));
        }
    }

    /// Reads the answer that a run of equal operations share, and returns it for each by how many came after.
    fn read(
        &self,
        op: &RateOp,
        now: StoreTime,
        answer: &[f64],
    ) -> Option<impl Fn(usize) -> RateAnswer + use<>> {
        let (&[granted, wait], rest) = answer.split_first_chunk()?;
        let (granted, is_undecided) = (granted == 1.0, granted == 2.0);
        let units = self.units(&op.quota);
        let (owed, extras) = rest.split_at_checked(units.len())?;
        let (&[locked_for, paused_for], windows) =
            extras.split_first_chunk().unwrap_or((&[0.0; 2], &[]));
        let mut buckets = units.iter().zip(owed);
        let mut windows = windows.as_chunks().0.iter();
        let cost = match op.verb {
            RateVerb::Take { cost, .. } if granted => cost as f64,
            _ => 0.0,
        };
        let time = |micros: f64| Duration::from_micros(micros as u64);
        let receipt = StoreReceipt {
            charge: StoreCharge {
                at: now + Nanos(1000) * (wait as u64).min(MOST),
                serial: now.0,
                kinds: Kinds::of(&op.quota),
            },
            until_full: Default::default(),
        };
        let mut used = SmallVec::new();
        // For each bucket, the microseconds until it is full after the whole run, and that one cost adds.
        let mut refills = [(0.0, 0.0); Quota::MAX_PARTS];
        for (part, refill) in op.quota.parts().iter().zip(&mut refills) {
            used.push(match part {
                Part::Bucket(bucket) => {
                    let (&Units { unit, rate, burst }, &owed) = buckets.next()?;
                    *refill = (owed / rate - wait, cost * unit as f64 / rate);
                    let period = u128::from(bucket.period);
                    let fraction = (owed.fract() * period as f64) as u128;
                    let beyond_most = u128::from(bucket.burst - burst) * period;
                    Used::Bucket(
                        (owed as u128 * period + fraction) / u128::from(unit) + beyond_most,
                    )
                }
                Part::Window(_) => {
                    let &[first_left, first, last_left, all] = windows.next()?;
                    Used::Window([
                        (time(first_left), first as u64),
                        (time(last_left), (all - first) as u64),
                    ])
                }
            });
        }
        let shared = RateAnswer {
            granted,
            is_undecided,
            wait: time(wait),
            locked_for: time(locked_for),
            paused_for: time(paused_for),
            available: wait as u64,
            receipt,
            used,
        };
        Some(move |later| {
            let mut answer = shared.clone();
            let without_it =
                |(all, one): (f64, f64)| Nanos(((all - (later + 1) as f64 * one) * 1000.0) as u64);
            answer.receipt.until_full = refills.map(without_it);
            answer
        })
    }
}

impl Script for RateScript {
    type Op = RateOp;

    const KIND: Kind = Kind::Rate;
    const SOURCE: &'static str = concat!(include_str!("windows.lua"), include_str!("rate.lua"));
    const COMMANDS: &'static [&'static str] = &[];

    fn encode(
        &self,
        call: &CallHeader<'_>,
        runs: &[Run<'_, RateOp>],
        keys: &mut Vec<String>,
    ) -> Vec<u8> {
        let memory = if call.owes { MAX_DOUBT } else { SHORT_MEMORY };
        let mut bytes = Vec::with_capacity(24 + 96 * runs.len());
        let (serial, memory) = (call.serial as f64, memory.as_millis() as f64);
        push(&mut bytes, [serial, memory, call.is_stripped.into()]);
        // The index of each key's second key, which holds its windows and its lock-out, or 0. Its pause is next.
        let mut second_keys = vec![0; keys.len()];
        let is_plain = |op: &RateOp| {
            // Any other operation may concern the windows of another plan, or a reset.
            let is_take = matches!(
                op.verb,
                RateVerb::Take {
                    looks_for_pause: false,
                    ..
                }
            );
            is_take && op.locks != Locks::Expected && !Kinds::of(&op.quota).windows
        };
        let goes_on = |a: &Run<'_, RateOp>, b: &Run<'_, RateOp>| {
            let is_new_key = a.key + 1 == b.key;
            is_new_key && a.repeats == b.repeats && a.op == b.op && is_plain(a.op)
        };
        for alike in runs.chunk_by(goes_on) {
            let Run { key, op, repeats } = alike[0];
            let RateOp { quota, verb, locks } = op;
            if !is_plain(op) && second_keys[key] == 0 {
                second_keys[key] = keys.len() + 1;
                for kind in ["windows", "pause"] {
                    keys.push(format!("{}:v1:{kind}:{{{}}}", self.prefix, keys[key]));
                }
            }
            let windows = if alike.len() > 1 { 0 } else { second_keys[key] };
            let Instruction {
                opcode,
                cost,
                argument,
                more,
            } = Instruction::new(verb, quota);
            let (first, last) = (key + 1, key + alike.len());
            let header = [last, first, windows, repeats, opcode as usize];
            push(&mut bytes, header.map(|number| number as f64));
            push(&mut bytes, [cost, argument, f64::from(*locks as u8)]);
            self.push_quota(&mut bytes, quota);
            if let Some(More { arguments, charge }) = more {
                push(&mut bytes, arguments);
                push(&mut bytes, charge);
            }
        }
        keys.push(call.record.into());
        bytes
    }

    fn decode<'a>(
        &self,
        answer: &[u8],
        mut ops: impl Iterator<Item = &'a RateOp>,
        mut deliver: impl FnMut(Option<RateAnswer>),
    ) {
        let numbers = numbers(answer);
        let [_serial, 0.0, now, rest @ ..] = &numbers[..] else {
            return;
        };
        let now = StoreTime(*now as u64 * 1000);
        let mut rest = rest;
        while let [times, len, after @ ..] = rest
            && let Some((answer, after)) = after.split_at_checked(*len as usize)
        {
            let op = ops.by_ref().take(*times as usize).last();
            let read = op.and_then(|op| self.read(op, now, answer));
            for later in (0..*times as usize).rev() {
                deliver(read.as_ref().map(|answer_for| answer_for(later)));
            }
            rest = after;
        }
    }
}
