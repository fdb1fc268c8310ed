//! The optional work around an admitted request: handles, headers, settling and pausing.

use std::mem::take;
use std::sync::Arc;

use http::{Extensions, Response};
use smallvec::SmallVec;

use super::bid::Bid;
use super::bill::{Bill, Charged};
use super::builder::conflicts::Setting;
use super::handle::{Charge, Slot};
use super::marker::Responses;
use super::policy::Policy;
use super::protocol::Protocol;
use super::upload::Upload;
use crate::http::headers::{Role, TakenNames};
use crate::http::response;
use crate::limit::decision::Unit;
use crate::limit::grant::Grant;
use crate::limit::guard::{Event, Guard};
use crate::limit::interface::Adjustment;
use crate::limit::shadow::Adjustments;
use crate::limit::shared_slots::SharedSlots;
use crate::limit::usage::Levels;
use crate::time::Nanos;

pub(super) struct FollowUp<P: Protocol> {
    pub(super) policy: Arc<Policy<P>>,
    duties: SmallVec<[Duty; 1]>,
    pub(super) is_http_10: bool,
    /// It comes last, so that it is dropped after the slots.
    pub(super) upload: Option<Upload>,
}

struct Duty {
    rule: usize,
    levels: Levels,
    has_handle: bool,
    /// `None` if no tokens were charged, or nothing will adjust them.
    bill: Option<Arc<Bill>>,
    /// The slots for a handle, until it is attached.
    shared_slots: Option<Arc<SharedSlots>>,
    /// The slots of a rule with an outcome hook. They stay apart until the hook has reported.
    own_slots: Guard,
}

impl<P: Protocol> FollowUp<P> {
    pub(super) fn new(policy: &Arc<Policy<P>>) -> Box<Self> {
        Box::new(Self {
            policy: policy.clone(),
            duties: SmallVec::new(),
            is_http_10: false,
            upload: None,
        })
    }

    /// `task` is still deciding the bid.
    pub(super) fn add(&mut self, bid: &mut Bid, task: Option<Adjustments>) {
        let rule = &self.policy.rules[bid.rule];
        let gate = &rule.gate;
        bid.look_up_levels(gate);
        let Grant { tokens, slots } = &mut bid.reply.grant;
        let charge = tokens
            .map(|receipt| Charged::At(receipt.at))
            .or(task.map(Charged::Undecided));
        let charge = charge.filter(|_| gate.needs_bill());
        let counts_bytes = bid.demand.unit != Unit::Any;
        let wants_handle = gate.settings.has(Setting::Handle);
        let shares_slots = gate.holds_slots && (counts_bytes || wants_handle);
        self.duties.push(Duty {
            rule: bid.rule,
            levels: take(&mut bid.reply.levels),
            has_handle: shares_slots || wants_handle,
            bill: charge.map(|charge| Bill::new(gate, bid.demand, charge)),
            shared_slots: shares_slots
                .then(|| SharedSlots::new(slots, counts_bytes, gate.shadow.clone())),
            own_slots: if rule.hooks.outcome.is_some() {
                take(slots)
            } else {
                Guard::default()
            },
        });
    }

    /// The slots that are not yet in the request's own guard.
    pub(super) fn guards(&self) -> impl Iterator<Item = &Guard> {
        self.duties.iter().map(|duty| &duty.own_slots)
    }

    /// The slots that grow with the body. There are none once the handles have been attached.
    pub(super) fn budgets(&self) -> impl Iterator<Item = &Arc<SharedSlots>> {
        let shared = self
            .duties
            .iter()
            .filter_map(|duty| duty.shared_slots.as_ref());
        shared.filter(|slots| slots.counts_bytes)
    }

    pub(super) fn has_handles(&self) -> bool {
        self.duties.iter().any(|duty| duty.has_handle)
    }

    pub(super) fn attach_handles(&mut self, extensions: &mut Extensions) {
        for duty in self.duties.iter_mut().filter(|duty| duty.has_handle) {
            match duty.shared_slots.take() {
                Some(slots) => Slot::attach(extensions, slots),
                None => Charge::attach(extensions, duty.bill.clone()),
            }
        }
    }

    /// Shows the hooks how the request ended, and moves all its slots into `guard`.
    pub(super) fn run_hooks(&mut self, ending: &P::Ending, guard: &mut Guard, queued: Nanos) {
        for Duty {
            rule,
            bill,
            own_slots,
            ..
        } in &mut self.duties
        {
            let hooks = &self.policy.rules[*rule].hooks;
            if let Some(hook) = &hooks.outcome
                && own_slots.listens()
            {
                own_slots.notify(Event::Answered {
                    outcome: hook(ending),
                    queued,
                });
            }
            guard.take_over(own_slots);
            let Some(bill) = bill else { continue };
            if let Some(actual) = hooks.settle.as_ref().and_then(|hook| hook(ending)) {
                bill.settle(actual);
            }
            if let Some(wait) = hooks.pause.as_ref().and_then(|hook| hook(ending)) {
                bill.adjust(Adjustment::Pause(wait));
            }
            if let Some(hook) = &hooks.remaining {
                bill.end_call(hook(ending));
            }
            if let Some(refused) = hooks.throttled.as_ref().and_then(|hook| hook(ending)) {
                bill.adjust(Adjustment::Learn { refused });
            }
        }
    }
}

impl FollowUp<Responses> {
    pub(super) fn on_response<B>(
        &mut self,
        response: &mut Response<B>,
        guard: &mut Guard,
        queued: Nanos,
    ) {
        let has_hooks = |duty: &Duty| {
            let hooks = &self.policy.rules[duty.rule].hooks;
            hooks.outcome.is_some()
                || hooks.settle.is_some()
                || hooks.pause.is_some()
                || hooks.remaining.is_some()
                || hooks.throttled.is_some()
        };
        if self.duties.iter().any(has_hooks) {
            response::with_parts(response, |head| self.run_hooks(head, guard, queued));
        }
        let mut taken = TakenNames::default();
        for Duty {
            rule, levels, bill, ..
        } in &mut self.duties
        {
            let gate = &self.policy.rules[*rule].gate;
            if let Some(bill) = bill {
                // Without a handle nothing more can be recorded, and the headers should show the cost.
                if let Some(bill) = Arc::get_mut(bill) {
                    bill.settle_as_recorded();
                }
                bill.settle_by_status(response, guard);
                // A store has yet to hear of a settlement, so its levels show the estimate.
                if bill.is_corrected() && !levels.is_empty() && !gate.is_shared() {
                    *levels = gate.levels(&bill.demand);
                }
            }
            gate.headers.write(
                response,
                gate.observer().name(),
                levels,
                Role::Admitted,
                &mut taken,
            );
        }
    }
}
