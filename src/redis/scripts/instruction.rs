//! A rate operation, as the numbers that `rate.lua` takes.

use std::time::Duration;

use super::rate_units::MOST;
use super::script::micros;
use crate::limit::grant::Kinds;
use crate::quota::value::{Part, Quota};
use crate::redis::link::Arrival;
use crate::redis::rate::ops::{RateVerb, StoreReceipt};
use crate::time::StoreTime;

/// The verbs of `rate.lua`, in its order.
#[derive(Clone, Copy, Debug)]
pub(super) enum Opcode {
    Take,
    Settle,
    Undo,
    Charge,
    Keep,
    Peek,
    Reset,
    UndoLate,
    Pause,
    SetUsed,
}

pub(super) struct Instruction {
    pub(super) opcode: Opcode,
    pub(super) cost: f64,
    pub(super) argument: f64,
    /// A `Take` has none.
    pub(super) more: Option<More>,
}

pub(super) struct More {
    pub(super) arguments: [f64; Quota::MAX_PARTS],
    /// The serial of the charge that it is about, and whether that has gone to buckets and to windows.
    /// All are 0 if the store is to find that out.
    pub(super) charge: [f64; 3],
}

impl Instruction {
    pub(super) fn new(verb: &RateVerb, quota: &Quota) -> Self {
        let (serial, kinds) = match *verb {
            RateVerb::Settle {
                charge: Some(charge),
                ..
            }
            | RateVerb::Undo {
                receipt: StoreReceipt { charge, .. },
                ..
            }
            | RateVerb::Keep { charge, .. } => (charge.serial, charge.kinds),
            RateVerb::Settle { is_plan: false, .. }
            | RateVerb::Reset { is_plan: false }
            | RateVerb::SetUsed { is_plan: false, .. } => (0, Kinds::NONE),
            _ => (0, Kinds::of(quota)),
        };
        let charge = [
            micros(StoreTime(serial)),
            kinds.buckets.into(),
            kinds.windows.into(),
        ];
        let with = |opcode, cost, argument, arguments| Self {
            opcode,
            cost,
            argument,
            more: Some(More { arguments, charge }),
        };
        let for_all = |value| [value; Quota::MAX_PARTS];
        match *verb {
            RateVerb::Take { cost, max_wait, .. } => Self {
                opcode: Opcode::Take,
                cost: cost as f64,
                argument: length(max_wait),
                more: None,
            },
            RateVerb::Settle {
                charge,
                charged,
                actual,
                ..
            } => {
                let difference = (i128::from(actual) - i128::from(charged)) as f64;
                let at = charge.map_or(0.0, |charge| micros(charge.at));
                with(Opcode::Settle, difference, at, for_all(charged as f64))
            }
            RateVerb::Undo {
                cost,
                receipt,
                arrival,
            } => {
                let opcode = match arrival {
                    Arrival::InTime => Opcode::Undo,
                    Arrival::Late => Opcode::UndoLate,
                };
                let until_full = receipt.until_full.map(|span| length(span.into()));
                let arguments = in_script_order(quota, until_full);
                with(opcode, cost as f64, micros(receipt.charge.at), arguments)
            }
            RateVerb::Charge(tokens) => {
                with(Opcode::Charge, 0.0, 0.0, in_script_order(quota, tokens))
            }
            RateVerb::Keep {
                charge,
                attempt,
                keep,
            } => {
                let arguments = [length(keep.lock), attempt as f64, 0.0, 0.0];
                with(
                    Opcode::Keep,
                    keep.tokens as f64,
                    micros(charge.at),
                    arguments,
                )
            }
            RateVerb::Pause(until) => with(Opcode::Pause, 0.0, micros(until), for_all(0.0)),
            RateVerb::Peek { as_plan } => with(Opcode::Peek, 0.0, as_plan.into(), for_all(0.0)),
            RateVerb::Reset { .. } => with(Opcode::Reset, 0.0, 0.0, for_all(0.0)),
            RateVerb::SetUsed { used, is_plan } => with(
                Opcode::SetUsed,
                used.min(MOST) as f64,
                is_plan.into(),
                for_all(0.0),
            ),
        }
    }
}

fn length(duration: Duration) -> f64 {
    duration.as_micros().min(MOST.into()) as f64
}

/// The script takes the buckets of a quota first, and then its windows.
fn in_script_order(quota: &Quota, values: [f64; Quota::MAX_PARTS]) -> [f64; Quota::MAX_PARTS] {
    let mut order: [usize; Quota::MAX_PARTS] = std::array::from_fn(|index| index);
    order.sort_by_key(|&index| !matches!(quota.parts().get(index), Some(Part::Bucket(_))));
    order.map(|index| values[index])
}

#[test]
fn the_opcodes_are_those_of_the_script() {
    use Opcode::*;
    let all = [
        Take, Settle, Undo, Charge, Keep, Peek, Reset, UndoLate, Pause, SetUsed,
    ];
    let names = all
        .map(|opcode| format!("{opcode:?}").to_uppercase())
        .join(", ");
    let numbers = all.map(|opcode| (opcode as u8).to_string()).join(", ");
    assert!(
        include_str!("rate.lua")
            .replace('_', "")
            .contains(&format!("local {names} = {numbers}\n"))
    );
}
