//! What `lease.lua` is sent, and what it answers.

use std::time::Duration;

use super::script::{CallHeader, Run, Script, numbers, push};
use crate::limit::labels::Kind;
use crate::redis::bulkhead::ops::LeaseOp;

pub(crate) struct LeaseScript {
    /// With a serial number, it names a lease.
    owner: u64,
    lease_time: Duration,
}

impl LeaseScript {
    pub(crate) fn new(lease_time: Duration) -> Self {
        Self {
            // As many bits as a double holds.
            owner: fastrand::u64(..1 << 53),
            lease_time,
        }
    }
}

impl Script for LeaseScript {
    type Op = LeaseOp;

    const KIND: Kind = Kind::Bulkhead;
    const SOURCE: &'static str = include_str!("lease.lua");
    const COMMANDS: &'static [&'static str] = &[
        "ZADD",
        "ZSCORE",
        "ZRANGE",
        "ZRANGEBYSCORE",
        "ZREVRANGEBYSCORE",
        "PEXPIREAT",
        "ZREM",
    ];

    /// Leases have names, so running a call twice does no harm and it needs no record.
    fn encode(
        &self,
        _: &CallHeader<'_>,
        runs: &[Run<'_, LeaseOp>],
        _: &mut Vec<String>,
    ) -> Vec<u8> {
        let mut bytes = Vec::new();
        let millis = self.lease_time.as_millis() as u64;
        for &Run { key, op, repeats } in runs {
            let fields = [
                key as u64 + 1,
                repeats as u64,
                op.verb as u64,
                self.owner,
                op.serial,
                op.cost,
                op.limit,
                millis,
            ];
            push(&mut bytes, fields.map(|number| number as f64));
        }
        bytes
    }

    /// The answer to a stripped call does not line up with `ops`, but nobody waits for it any more.
    fn decode<'a>(
        &self,
        answer: &[u8],
        _: impl Iterator<Item = &'a LeaseOp>,
        mut deliver: impl FnMut(Option<u64>),
    ) {
        for &[repeats, answer] in numbers(answer).as_chunks().0 {
            (0..repeats as usize).for_each(|_| deliver((answer >= 0.0).then_some(answer as u64)));
        }
    }
}
