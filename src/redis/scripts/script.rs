//! What the two Lua scripts have in common.

use std::time::Duration;

use crate::limit::labels::Kind;
use crate::redis::link::Operation;
use crate::time::StoreTime;

/// How long the store remembers a call that carries something owed, and so how long it is kept here.
pub(crate) const MAX_DOUBT: Duration = Duration::from_secs(600);

/// A Lua script, and the encoding of its operations.
pub(crate) trait Script: Send + Sync + 'static {
    type Op: Operation;

    const KIND: Kind;
    const SOURCE: &'static str;
    /// What it needs besides `TIME`, `SET`, `MGET` and `DEL`, in the order in which a probe must try them.
    const COMMANDS: &'static [&'static str];

    /// Appends the keys of the call, and returns its one argument.
    fn encode(
        &self,
        call: &CallHeader<'_>,
        runs: &[Run<'_, Self::Op>],
        keys: &mut Vec<String>,
    ) -> Vec<u8>;

    /// Passes on the answer to each of `ops`, or `None` if the script could not use its key. It does
    /// nothing if the answer is that of a call without its requests.
    fn decode<'a>(
        &self,
        answer: &[u8],
        ops: impl Iterator<Item = &'a Self::Op>,
        deliver: impl FnMut(Option<<Self::Op as Operation>::Answer>),
    ) where
        Self::Op: 'a;
}

pub(crate) struct CallHeader<'a> {
    /// The name of the key that remembers the call.
    pub(crate) record: &'a str,
    pub(crate) serial: u64,
    pub(crate) owes: bool,
    /// Only the operations that are owed are left.
    pub(crate) is_stripped: bool,
}

/// Equal operations in a row, on the key at this index of the call's keys.
pub(crate) struct Run<'a, Op> {
    pub(crate) key: usize,
    pub(crate) op: &'a Op,
    pub(crate) repeats: usize,
}

/// Scripts compute in doubles, so that is what they are sent and what they return.
pub(crate) fn push(bytes: &mut Vec<u8>, numbers: impl IntoIterator<Item = f64>) {
    for number in numbers {
        bytes.extend(number.to_le_bytes());
    }
}

pub(crate) fn micros(time: StoreTime) -> f64 {
    (time.0 / 1000) as f64
}

pub(crate) fn numbers(bytes: &[u8]) -> Vec<f64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f64::from_le_bytes(bytes))
        .collect()
}
