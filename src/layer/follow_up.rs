//! The optional work around an admitted request: handles, headers, settling and pausing.

use std::sync::Arc;

use http::{Extensions, Response};

use super::handle::{Bill, Charge, Slot};
use super::policy::{Policy, Reading};
use crate::engine::bucket::Levels;
use crate::limiter::Hold;
use crate::protocol::response;

/// How a request came to be admitted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Passage {
    Charged,
    /// Charged in shadow mode, which the client must not notice.
    Shadowed,
    Free,
}

pub(super) struct FollowUp {
    policy: Arc<Policy>,
    reading: Reading,
    passage: Passage,
    levels: Levels,
    bill: Option<Arc<Bill>>,
}

impl FollowUp {
    #[inline]
    pub(super) fn new(
        policy: &Arc<Policy>,
        reading: &Reading,
        passage: Passage,
        levels: Levels,
    ) -> Box<Self> {
        let settles = policy.settle.is_some() || (policy.handle && !policy.limiter.holds_slots());
        Box::new(Self {
            policy: policy.clone(),
            reading: *reading,
            passage,
            levels,
            bill: (settles && passage != Passage::Free).then(|| Bill::new(policy, reading)),
        })
    }

    pub(super) fn attach_handle(&self, extensions: &mut Extensions, hold: &mut Hold) {
        match self.policy.limiter.holds_slots() {
            true => Slot::attach(extensions, hold),
            false => Charge::attach(extensions, self.bill.clone()),
        }
    }

    pub(super) fn on_response<B>(&self, response: &mut Response<B>, hold: &mut Hold, queued: u64) {
        let policy = &*self.policy;
        if let Some(outcome) = policy.outcome.as_ref().filter(|_| hold.wants_report()) {
            hold.report(response::with_parts(response, &**outcome), queued);
        }
        if let (Some(settle), Some(bill)) = (&policy.settle, &self.bill)
            && let Some(actual) = response::with_parts(response, &**settle)
        {
            bill.settle(actual);
        }
        if let Some(cap) = policy.obey.filter(|cap| self.passage != Passage::Free && !cap.is_zero())
            && let Some(wait) = response::pushback(response)
        {
            policy.limiter.pause(&self.reading.demand(), wait.min(cap));
        }
        let name = policy.limiter.observer().name();
        let settled =
            self.bill.as_ref().is_some_and(|bill| bill.cost() != self.reading.demand.cost);
        if settled && !self.levels.is_empty() && policy.limiter.is_local() {
            policy.headers.write(
                response,
                name,
                &policy.limiter.levels(&self.reading.demand()),
                false,
            );
        } else {
            policy.headers.write(response, name, &self.levels, false);
        }
    }
}
