//! What `rate.lua` is sent, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::rate_units::{MOST, Units};
use super::script::{CallHeader, MAX_DOUBT, Run, Script, numbers, push};
use crate::limit::observe::Kind;
use crate::quota::value::{Part, Quota, Span, WindowRule};
use crate::redis::link::Arrival;
use crate::redis::rate::ops::{RateAnswer, RateOp, RateVerb, Receipt, Used};
use crate::redis::transport::connector::Connector;
use crate::time::Time;

/// How long the store remembers a call that carries nothing owed. If it is needed after that, a few
/// tokens that were granted to nobody stay spent.
const SHORT_MEMORY: Duration = Duration::from_secs(10);

pub(crate) struct RateScript {
    connector: Arc<Connector>,
    windows_prefix: String,
    /// The quota of the last operation, which is nearly always that of the next.
    last: Mutex<(Quota, SmallVec<[Units; Quota::MAX_PARTS]>)>,
}

fn micros(time: Time) -> f64 {
    (time / 1000) as f64
}

fn length(duration: Duration) -> f64 {
    duration.as_micros().min(MOST.into()) as f64
}

fn windows(quota: &Quota) -> impl Iterator<Item = WindowRule> {
    quota.parts().iter().filter_map(|part| match *part {
        Part::Window(rule) => Some(rule),
        Part::Bucket(_) => None,
    })
}

/// The script takes the buckets of a quota first, and then its windows.
fn in_script_order(quota: &Quota, values: [f64; Quota::MAX_PARTS]) -> [f64; Quota::MAX_PARTS] {
    let mut order: [usize; Quota::MAX_PARTS] = std::array::from_fn(|index| index);
    order.sort_by_key(|&index| !matches!(quota.parts().get(index), Some(Part::Bucket(_))));
    order.map(|index| values[index])
}

impl RateScript {
    pub(crate) fn new(connector: &Arc<Connector>, prefix: &str) -> Self {
        let (connector, windows_prefix) = (connector.clone(), format!("{prefix}:v1:windows:"));
        Self {
            connector,
            windows_prefix,
            last: Mutex::new((Quota::UNLIMITED, SmallVec::new())),
        }
    }

    /// The units of each bucket of `quota`.
    fn units(&self, quota: &Quota) -> SmallVec<[Units; Quota::MAX_PARTS]> {
        let mut last = self.last.lock();
        if last.0.parts() != quota.parts() {
            let units = quota.parts().iter().filter_map(|part| match *part {
                Part::Bucket(rate) => Some(Units::new(rate)),
                Part::Window(_) => None,
            });
            *last = (*quota, units.collect());
        }
        last.1.clone()
    }

    fn push_quota(&self, bytes: &mut Vec<u8>, quota: &Quota) {
        let (units, windows) = (self.units(quota), || windows(quota));
        push(
            bytes,
            [units.len(), windows().count()].map(|count| count as f64),
        );
        let buckets = quota
            .parts()
            .iter()
            .filter(|part| matches!(part, Part::Bucket(_)));
        for (part, Units { unit, rate, burst }) in buckets.zip(units) {
            push(
                bytes,
                [
                    part.usual_period() as f64 / 1000.0,
                    unit as f64,
                    rate,
                    burst as f64,
                ],
            );
        }
        for WindowRule { count, span } in windows() {
            // Lua knows no time zones, so it is told the boundaries around the server's time.
            let (is_calendar, boundaries) = match span {
                Span::Sliding(_) => (0.0, [0; 4]),
                Span::Calendar(calendar) => {
                    let now = self.connector.store_time(self.connector.clock.now());
                    let this = calendar.period_at(now);
                    let before = calendar.period_at(this.start.saturating_sub(1)).start;
                    (
                        1.0,
                        [
                            before,
                            this.start,
                            this.end,
                            calendar.period_at(this.end).end,
                        ],
                    )
                }
            };
            let length = span.usual_length().div_ceil(1000) as f64;
            push(bytes, [is_calendar, length, count.min(MOST) as f64]);
            push(bytes, boundaries.map(micros));
        }
    }

    /// `later` is how many operations that share this answer came after this one.
    fn read(&self, op: &RateOp, now: Time, answer: &[f64], later: usize) -> Option<RateAnswer> {
        let ([granted, wait, locked_for], rest) =
            answer.split_first_chunk().map(|(a, b)| (*a, b))?;
        let (granted, units) = (granted == 1.0, self.units(&op.quota));
        let (owed, windows) = rest.split_at_checked(units.len())?;
        let (mut buckets, mut windows) = (units.iter().zip(owed), windows.as_chunks().0.iter());
        let cost = match op.verb {
            RateVerb::Take { cost, .. } if granted => cost as f64,
            _ => 0.0,
        };
        let time = |micros: f64| Duration::from_micros(micros as u64);
        let mut receipt = Receipt {
            at: now + (wait as Time).min(MOST) * 1000,
            until_full: [0; Quota::MAX_PARTS],
        };
        let mut used = SmallVec::new();
        for (part, until_full) in op.quota.parts().iter().zip(&mut receipt.until_full) {
            used.push(match part {
                Part::Bucket(bucket) => {
                    let (&Units { unit, rate, burst }, owed) = buckets.next()?;
                    let owed = owed - later as f64 * cost * unit as f64;
                    *until_full = (((owed - cost * unit as f64) / rate - wait) * 1000.0) as Time;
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
        let (available, wait, locked_for) = (wait as u64, time(wait), time(locked_for));
        Some(RateAnswer {
            granted,
            wait,
            locked_for,
            available,
            receipt,
            used,
        })
    }
}

impl Script for RateScript {
    type Op = RateOp;
    type Answer = RateAnswer;

    const KIND: Kind = Kind::Rate;
    const SOURCE: &'static str = concat!(include_str!("windows.lua"), include_str!("rate.lua"));
    const COMMANDS: &'static [&'static str] = &["MGET"];

    fn encode(
        &self,
        call: &CallHeader<'_>,
        runs: &[Run<'_, RateOp>],
        keys: &mut Vec<String>,
    ) -> Vec<u8> {
        let memory = if call.owes { MAX_DOUBT } else { SHORT_MEMORY };
        let mut bytes = Vec::with_capacity(24 + 96 * runs.len());
        push(
            &mut bytes,
            [
                call.serial as f64,
                memory.as_millis() as f64,
                call.is_stripped.into(),
            ],
        );
        // The index of each key's second key, which holds its windows and its lock-out. 0 is none.
        let mut second_keys = vec![0; keys.len()];
        for &Run {
            key,
            op:
                RateOp {
                    quota,
                    verb,
                    may_be_locked,
                },
            repeats,
        } in runs
        {
            let is_for_operator = matches!(verb, RateVerb::Peek { .. } | RateVerb::Reset);
            let needs_second = *may_be_locked || is_for_operator || windows(quota).next().is_some();
            if needs_second && second_keys[key] == 0 {
                keys.push(format!("{}{{{}}}", self.windows_prefix, keys[key]));
                second_keys[key] = keys.len();
            }
            let (code, cost, argument, more) = match *verb {
                RateVerb::Take { cost, max_wait } => (0, cost as f64, length(max_wait), None),
                RateVerb::Settle {
                    at,
                    charged,
                    actual,
                } => {
                    let difference = (i128::from(actual) - i128::from(charged)) as f64;
                    (
                        1,
                        difference,
                        at.map_or(0.0, micros),
                        Some([charged as f64; Quota::MAX_PARTS]),
                    )
                }
                RateVerb::Undo {
                    cost,
                    receipt: Receipt { at, until_full },
                    arrival,
                } => (
                    if arrival == Arrival::Late { 7 } else { 2 },
                    cost as f64,
                    micros(at),
                    Some(in_script_order(quota, until_full.map(micros))),
                ),
                RateVerb::Charge(tokens) => (3, 0.0, 0.0, Some(in_script_order(quota, tokens))),
                RateVerb::Keep { at, cost, lock } => (
                    4,
                    cost as f64,
                    micros(at),
                    Some([length(lock); Quota::MAX_PARTS]),
                ),
                RateVerb::Peek { as_plan } => {
                    (5, 0.0, as_plan.into(), Some([0.0; Quota::MAX_PARTS]))
                }
                RateVerb::Reset => (6, 0.0, 0.0, Some([0.0; Quota::MAX_PARTS])),
            };
            push(
                &mut bytes,
                [key + 1, second_keys[key], repeats, code].map(|number| number as f64),
            );
            push(&mut bytes, [cost, argument]);
            self.push_quota(&mut bytes, quota);
            push(&mut bytes, more.into_iter().flatten());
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
        let (now, mut rest) = (*now as Time * 1000, rest);
        while let [times, len, after @ ..] = rest
            && let Some((answer, after)) = after.split_at_checked(*len as usize)
        {
            for (later, op) in (0..*times as usize).rev().zip(ops.by_ref()) {
                deliver(self.read(op, now, answer, later));
            }
            rest = after;
        }
    }
}
