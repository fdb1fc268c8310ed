//! What an operation on one key needs besides that key's own state.

use super::refunds::RefundLog;
use crate::key::Fingerprint;
use crate::limit::queue::Wakeups;
use crate::time::Time;

pub(crate) struct Access<'a> {
    /// It never goes back from one access to the next.
    pub(crate) now: Time,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) wakeups: &'a mut Wakeups,
    pub(crate) refunds: &'a mut RefundLog,
    /// The limiter's count of admissions, which is free to keep under the lock.
    pub(crate) admitted: &'a mut u64,
}
