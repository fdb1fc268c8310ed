//! The closures with which a rule looks at a request and at how it ended.
//!
//! Builder calls and the limits file fill in the same hooks, so both are read in the same way.

use std::sync::Arc;
use std::time::Duration;

use crate::http::address::{Unidentified, unless_address_failed};
use crate::key::Key;
use crate::limit::class::{Outcome, Priority};
use crate::limit::decision::{Demand, Plan, Unit};
use crate::limit::interface::ProviderCount;
use crate::rejection::Reason;

pub(crate) type RequestHook<Q, T> = Arc<dyn Fn(&Q) -> Result<T, Unidentified> + Send + Sync>;
/// It is told the request's key, which can have a plan of its own.
type PlanHook<Q> = Arc<dyn Fn(&Q, Option<Key>) -> Result<Option<Plan>, Unidentified> + Send + Sync>;
type RefusalHook<Q> = Arc<dyn Fn(&Q, Key) + Send + Sync>;
type EndingHook<E, T> = Arc<dyn Fn(&E) -> T + Send + Sync>;

/// `Q` is what they see of a request, and `E` of its ending.
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct Hooks<Q, E> {
    pub(crate) only: Option<RequestHook<Q, bool>>,
    pub(crate) except: Option<RequestHook<Q, bool>>,
    pub(crate) cost: Option<RequestHook<Q, (u64, Unit)>>,
    /// The parts of the key.
    pub(crate) key: Vec<RequestHook<Q, Option<Key>>>,
    pub(crate) plan: Option<PlanHook<Q>>,
    pub(crate) priority: Option<RequestHook<Q, Priority>>,
    pub(crate) tenant: Option<RequestHook<Q, Option<Key>>>,
    pub(crate) tenant_weight: Option<RequestHook<Q, u32>>,
    pub(crate) on_refused: Option<RefusalHook<Q>>,
    pub(crate) settle: Option<EndingHook<E, Option<u64>>>,
    pub(crate) outcome: Option<EndingHook<E, Outcome>>,
    pub(crate) pause: Option<EndingHook<E, Option<Duration>>>,
    pub(crate) remaining: Option<EndingHook<E, Option<ProviderCount>>>,
    pub(crate) throttled: Option<EndingHook<E, Option<bool>>>,
}

impl<Q, E> Hooks<Q, E> {
    /// Fills in what `req` wants of the rule. A request that the rule leaves out costs nothing.
    #[inline]
    pub(super) fn read(&self, req: &Q, demand: &mut Demand) {
        let lacks = &mut demand.unidentified;
        let is_left_out = ask(self.only.as_ref(), req, lacks) == Some(false)
            || ask(self.except.as_ref(), req, lacks) == Some(true);
        if is_left_out {
            demand.cost = 0;
        } else if let Some((cost, unit)) = ask(self.cost.as_ref(), req, lacks) {
            demand.cost = cost;
            demand.unit = unit;
        }
        if demand.cost == 0 {
            return;
        }
        demand.key = match &self.key[..] {
            [] => None,
            [only] => ask(Some(only), req, lacks).flatten(),
            parts => Key::of_parts(
                parts
                    .iter()
                    .map(|part| ask(Some(part), req, lacks).flatten()),
            ),
        };
        if let Some(plan) = &self.plan {
            demand.plan = note(plan(req, demand.key), lacks).flatten();
        }
        demand.priority = ask(self.priority.as_ref(), req, lacks).unwrap_or_default();
        demand.tenant = ask(self.tenant.as_ref(), req, lacks).flatten();
        demand.weight = ask(self.tenant_weight.as_ref(), req, lacks)
            .unwrap_or(1)
            .max(1);
    }

    /// These hooks, and those of `other` where there is none.
    pub(super) fn or(&self, other: Self) -> Self {
        Self {
            only: self.only.clone().or(other.only),
            except: self.except.clone().or(other.except),
            cost: self.cost.clone().or(other.cost),
            key: if self.key.is_empty() {
                other.key
            } else {
                self.key.clone()
            },
            plan: self.plan.clone().or(other.plan),
            priority: self.priority.clone().or(other.priority),
            tenant: self.tenant.clone().or(other.tenant),
            tenant_weight: self.tenant_weight.clone().or(other.tenant_weight),
            on_refused: self.on_refused.clone().or(other.on_refused),
            settle: self.settle.clone().or(other.settle),
            outcome: self.outcome.clone().or(other.outcome),
            pause: self.pause.clone().or(other.pause),
            remaining: self.remaining.clone().or(other.remaining),
            throttled: self.throttled.clone().or(other.throttled),
        }
    }
}

/// The hook for a user's closure that finds a key or a tenant.
pub(crate) fn for_key<Q>(
    find: impl Fn(&Q) -> Option<Key> + Send + Sync + 'static,
) -> RequestHook<Q, Option<Key>> {
    Arc::new(move |req| unless_address_failed(|| find(req)))
}

pub(crate) fn either<Q: 'static>(
    first: Option<RequestHook<Q, bool>>,
    second: Option<RequestHook<Q, bool>>,
) -> Option<RequestHook<Q, bool>> {
    match (first, second) {
        (Some(first), Some(second)) => Some(Arc::new(move |req| Ok(first(req)? || second(req)?))),
        (first, second) => first.or(second),
    }
}

pub(crate) fn capped<E>(
    cap: Duration,
    asked_for: impl Fn(&E) -> Option<Duration> + Send + Sync + 'static,
) -> EndingHook<E, Option<Duration>> {
    Arc::new(move |ending| Some(asked_for(ending)?.min(cap)))
}

pub(crate) fn capped_count<E>(
    cap: Duration,
    reported: impl Fn(&E) -> Option<(u64, Duration)> + Send + Sync + 'static,
) -> EndingHook<E, Option<ProviderCount>> {
    Arc::new(move |ending| {
        let (left, resets_in) = reported(ending)?;
        Some(ProviderCount {
            left,
            resets_in: resets_in.min(cap),
            cap,
        })
    })
}

#[inline]
fn ask<Q, T>(
    hook: Option<&RequestHook<Q, T>>,
    req: &Q,
    unidentified: &mut Option<Reason>,
) -> Option<T> {
    note(hook?(req), unidentified)
}

/// Reading goes on without an address, because the request's plan may not need one.
#[inline]
fn note<T>(answer: Result<T, Unidentified>, unidentified: &mut Option<Reason>) -> Option<T> {
    answer
        .map_err(|Unidentified(reason)| *unidentified = Some(reason))
        .ok()
}

impl<Q, E> Default for Hooks<Q, E> {
    fn default() -> Self {
        Self {
            only: None,
            except: None,
            cost: None,
            key: Vec::new(),
            plan: None,
            priority: None,
            tenant: None,
            tenant_weight: None,
            on_refused: None,
            settle: None,
            outcome: None,
            pause: None,
            remaining: None,
            throttled: None,
        }
    }
}

impl<Q, E> Clone for Hooks<Q, E> {
    fn clone(&self) -> Self {
        self.or(Self::default())
    }
}
