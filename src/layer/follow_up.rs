//! The optional work around an admitted request: handles, headers, settling and pausing.

use std::any::Any;
use std::mem::take;
use std::sync::Arc;

use http::{Extensions, Response};
use smallvec::SmallVec;

use super::attempt::Claim;
use super::handle::{Bill, Charge, Slot};
use super::policy::Policy;
use crate::http::headers::Role;
use crate::http::response;
use crate::limit::grant::Started;
use crate::limit::guard::{InFlightGuard, SharedGuard};
use crate::limit::interface::Adjustment;
use crate::rate::state::access::Levels;
use crate::time::Time;

pub(crate) struct FollowUp {
    policy: Arc<Policy>,
    entries: SmallVec<[Entry; 1]>,
}

/// What one rule needs in order to follow up.
struct Entry {
    rule: usize,
    levels: Levels,
    /// `None` if no tokens were charged, or nothing will adjust them.
    bill: Option<Arc<Bill>>,
    /// The slots for a handle, until it is attached.
    slots: Option<Arc<SharedGuard>>,
}

impl FollowUp {
    pub(super) fn new(policy: &Arc<Policy>) -> Box<Self> {
        Box::new(Self {
            policy: policy.clone(),
            entries: SmallVec::new(),
        })
    }

    /// For a policy of one rule that only sends headers. Its levels are filled in afterwards.
    pub(super) fn for_headers(policy: &Arc<Policy>) -> Box<Self> {
        let entry = Entry {
            rule: 0,
            levels: Levels::new(),
            bill: None,
            slots: None,
        };
        Box::new(Self {
            policy: policy.clone(),
            entries: SmallVec::from_buf([entry]),
        })
    }

    pub(super) fn first_levels(&mut self) -> &mut Levels {
        &mut self.entries[0].levels
    }

    pub(super) fn add(&mut self, claim: &mut Claim, started: &mut Started) {
        let rule = &self.policy.rules[claim.rule];
        claim.look_up_levels(rule);
        let charge = started.charge.take().filter(|_| rule.response.needs_bill());
        let shares_slots = rule.response.handle && rule.capabilities.holds_slots;
        self.entries.push(Entry {
            rule: claim.rule,
            levels: take(&mut claim.levels),
            bill: charge.map(|charge| Bill::new(&self.policy, claim, charge)),
            slots: shares_slots.then(|| started.guard.share()),
        });
    }

    pub(super) fn has_handles(&self) -> bool {
        self.entries
            .iter()
            .any(|entry| self.policy.rules[entry.rule].response.handle)
    }

    pub(super) fn attach_handles(&mut self, extensions: &mut Extensions) {
        for entry in &mut self.entries {
            match entry.slots.take() {
                Some(slots) => Slot::attach(extensions, slots),
                None if self.policy.rules[entry.rule].response.handle => {
                    Charge::attach(extensions, entry.bill.clone());
                }
                None => {}
            }
        }
    }

    /// Shows the hooks how the request ended: an HTTP response's head, or a typed service's result.
    pub(super) fn run_hooks(&self, ending: &dyn Any, guard: &mut InFlightGuard, queued: Time) {
        for Entry { rule, bill, .. } in &self.entries {
            let hooks = &self.policy.rules[*rule].response;
            if let Some(outcome) = hooks.outcome.as_ref().filter(|_| guard.wants_report()) {
                guard.report(outcome(ending), queued);
            }
            let Some(bill) = bill else { continue };
            if let Some(actual) = hooks.settle.as_ref().and_then(|hook| hook(ending)) {
                bill.settle(actual);
            }
            if let Some(wait) = hooks.pause.as_ref().and_then(|hook| hook(ending)) {
                bill.adjust(Adjustment::Pause(wait));
            }
            if let Some(throttled) = hooks.throttled.as_ref().and_then(|hook| hook(ending)) {
                bill.adjust(if throttled {
                    Adjustment::Refused
                } else {
                    Adjustment::Accepted
                });
            }
        }
    }

    pub(super) fn on_response<B>(
        &self,
        response: &mut Response<B>,
        guard: &mut InFlightGuard,
        queued: Time,
    ) {
        let rules = &self.policy.rules;
        if self
            .entries
            .iter()
            .any(|entry| rules[entry.rule].response.has_closures())
        {
            response::with_parts(response, |head| self.run_hooks(head, guard, queued));
        }
        for Entry {
            rule, levels, bill, ..
        } in &self.entries
        {
            let rule = &rules[*rule];
            if let (Some(counted), Some(bill)) = (&rule.response.counted, bill) {
                match counted.includes(response) {
                    Some(true) => {}
                    Some(false) => bill.settle(0),
                    None => guard.add(bill.clone().settle_by_trailers()),
                }
            }
            let settled = bill
                .as_ref()
                .filter(|_| !levels.is_empty())
                .and_then(|b| b.new_levels());
            let levels = settled.as_ref().unwrap_or(levels);
            rule.response
                .headers
                .write(response, rule.name(), levels, Role::Admitted);
        }
    }
}
