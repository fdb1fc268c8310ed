//! A demand whose key and quota have been worked out.

use crate::key::Key;
use crate::quota::value::Quota;

pub(super) struct Claim {
    pub(super) key: Option<Key>,
    pub(super) quota: Quota,
    /// If the quota is only the default, the key may be on any plan.
    pub(super) is_plan: bool,
    pub(super) cost: u64,
}
