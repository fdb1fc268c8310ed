//! Locks a key out once the requests that have ended and kept their charge have used up its quota.

use super::access::Access;
use super::key::KeyState;
use super::meters::Meters;
use super::shortage::Shortage;
use super::traces::Trace;
use crate::limit::grant::ChargedAt;
use crate::limit::interface::Keep;
use crate::time::Time;

impl Meters {
    /// Takes the `tokens` that a request has kept since `at`, and returns whether another `attempt` would not fit.
    pub(crate) fn is_used_up_by(&mut self, now: Time, at: Time, tokens: u64, attempt: u64) -> bool {
        let at = at.min(now);
        self.take_late(now, at, tokens);
        // The windows have forgotten the past, so `at` only keeps a bucket's refill out of it.
        self.available(at) < attempt
    }
}

impl KeyState {
    pub(crate) fn locked_until(&self, now: Time) -> Option<Time> {
        Some(self.extras.as_ref()?.locked_until).filter(|&end| end > now)
    }

    /// Counts a request that has ended, and locks the key out if another `attempt` would not fit.
    pub(crate) fn keep(
        &mut self,
        access: &mut Access<'_>,
        charge: ChargedAt,
        attempt: u64,
        keep: Keep,
    ) {
        if self.was_reset_since(&charge) {
            return;
        }
        let now = access.now;
        let quota = self.meters.quota();
        let extras = self.extras.get_or_insert_default();
        let kept = extras.kept.get_or_insert_with(|| Meters::full(&quota));
        if !kept.follows(&quota) {
            kept.set_quota(now, &quota);
        }
        if kept.is_used_up_by(now, charge.local, keep.tokens, attempt) && extras.locked_until <= now
        {
            extras.locked_until = now.after(keep.lock);
            let shortage = Shortage::LockedUntil(extras.locked_until);
            self.refuse_waiters(access, shortage);
        }
    }

    #[cfg(feature = "state")]
    pub(crate) fn can_be_locked_out(&self) -> bool {
        self.extras
            .as_ref()
            .is_some_and(|extras| extras.kept.is_some())
    }

    pub(crate) fn unlock(&mut self) {
        if let Some(extras) = &mut self.extras {
            extras.kept = None;
            extras.locked_until = Time::EPOCH;
        }
    }

    pub(super) fn trace(&self, now: Time) -> Trace {
        let kept = self.extras.as_ref().and_then(|extras| extras.kept.as_ref());
        let locked_until = self.locked_until(now).unwrap_or_default();
        Trace {
            used: self.meters.most_used(now),
            kept: kept.map_or(0, |kept| kept.most_used(now)),
            charged_at: self.meters.last_charge(now),
            locked_until,
            expiry: self.meters.full_at(now).max(locked_until),
        }
    }

    /// Gives a new key what an evicted one had used.
    pub(super) fn inherit(&mut self, now: Time, trace: &Trace) {
        let mut kept = self.meters.clone();
        kept.take_late(now, trace.charged_at, trace.kept);
        self.meters.take_late(now, trace.charged_at, trace.used);
        let extras = self.extras.get_or_insert_default();
        extras.kept = Some(kept);
        extras.locked_until = trace.locked_until;
    }
}
