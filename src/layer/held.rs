//! What a request keeps while its inner service works.

use std::sync::Arc;

use super::bid::{Bid, Stage};
use super::cpu::yielding::Yielding;
use super::follow_up::FollowUp;
use super::policy::Policy;
use super::protocol::Protocol;
use crate::limit::class::Outcome;
use crate::limit::decision::Unit;
use crate::limit::guard::{Event, Guard};

pub struct Held<P: Protocol> {
    pub(super) guard: Guard,
    pub(super) follow_up: Option<Box<FollowUp<P>>>,
    pub(super) yielding: Yielding,
}

impl<P: Protocol> Default for Held<P> {
    #[inline]
    fn default() -> Self {
        Self {
            guard: Guard::default(),
            follow_up: None,
            yielding: Yielding::default(),
        }
    }
}

impl<P: Protocol> Held<P> {
    /// Starts the grants of a request that every limit has admitted.
    #[inline(always)]
    pub(super) fn start(policy: &Arc<Policy<P>>, bids: &mut [Bid], is_in_server: bool) -> Self {
        let mut held = Self::default();
        for bid in bids {
            let gate = policy.gate(bid);
            let mut task = None;
            match bid.stage {
                Stage::Granted => {
                    bid.reply
                        .grant
                        .start(gate.observer(), bid.demand.cost, Outcome::Failure)
                }
                _ => task = bid.start_in_shadow(gate),
            }
            if !bid.reply.grant.slots.is_empty() && !gate.shadow.is_on() {
                bid.reply.grant.slots.stall_timeout = gate.stall_timeout.filter(|_| is_in_server);
                if let Some(layer) = gate.layer_id
                    && !bid.is_in_batch
                {
                    held.yielding = Yielding::new(layer, bid.demand.priority);
                }
            }
            if gate.follows_up() || bid.demand.unit != Unit::Any {
                held.follow_up
                    .get_or_insert_with(|| FollowUp::new(policy))
                    .add(bid, task);
            }
            bid.reply.grant.tokens = None;
            held.guard.take_over(&mut bid.reply.grant.slots);
        }
        held
    }

    /// Tells the adaptive limits that have no hook of their own how the work ended.
    #[inline]
    pub(super) fn report(&mut self, outcome: impl FnOnce() -> Outcome) {
        if self.guard.listens() {
            self.guard.notify(Event::Answered {
                outcome: outcome(),
                queued: self.yielding.queued(),
            });
        }
    }
}
