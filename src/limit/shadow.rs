//! Shadow mode: a limit decides and counts as usual, but refuses and delays nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::class::Outcome;
use super::decision::{Decision, Demand, Pending, Terms};
use super::grant::{BoxedGrant, ChargeRecord, Grant, Started};
use super::guard::InFlightGuard;
use super::interface::{Adjustment, Capabilities, Common, FastPath, Limit};
use super::observe::Observer;
use super::snapshot::Snapshot;
use super::switch::Switch;
use crate::rate::state::access::Levels;
use crate::rejection::Reason;
use crate::time::Time;

/// A limit with a switch. While the switch is off, it behaves like the limit inside.
#[derive(Clone, Debug)]
pub(crate) struct Shadow {
    pub(crate) inner: Arc<dyn Limit>,
    switch: Arc<Switch>,
}

impl Shadow {
    pub(crate) fn new(inner: Arc<dyn Limit>, on: bool) -> Self {
        let shadow = Self {
            inner,
            switch: Arc::default(),
        };
        shadow.set(on);
        shadow
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.switch.is_on()
    }

    /// Switching it on lets through everyone who waits.
    pub(crate) fn set(&self, on: bool) {
        self.switch.set(on);
    }

    fn enforce(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        match self.inner.admit(demand, terms) {
            Decision::Wait(pending) => {
                let switch = self.switch.clone();
                let holds_slots = self.capabilities().holds_slots;
                let reason = if holds_slots {
                    Reason::Full
                } else {
                    Reason::RateLimited
                };
                Decision::Wait(Box::pin(async move {
                    match switch.unless_on(pending).await {
                        Some(Err(late)) if switch.is_on() => Ok(Grant::WouldRefuse(late.reason)),
                        Some(result) => result,
                        None => Ok(Grant::WouldRefuse(reason)),
                    }
                }))
            }
            decided => decided,
        }
    }

    fn observe(&self, demand: &Demand, terms: &Terms<'_>) -> Grant {
        // Nobody can know when a slot would have come, so a wait for one counts as a refusal.
        let holds_slots = self.capabilities().holds_slots;
        let max_wait = if holds_slots {
            Duration::ZERO
        } else {
            terms.max_wait
        };
        match self.inner.admit(demand, &Terms { max_wait, ..*terms }) {
            Decision::Admit(grant) => grant,
            Decision::Refuse(rejection) => Grant::WouldRefuse(rejection.reason),
            Decision::Wait(pending) => {
                let limit = self.inner.clone();
                Grant::Other(Box::new(Undecided {
                    limit,
                    demand: *demand,
                    pending,
                }))
            }
        }
    }
}

impl Limit for Shadow {
    fn common(&self) -> &Common {
        self.inner.common()
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn admit(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        self.decide(demand, terms)
    }

    fn decide(&self, demand: &Demand, terms: &Terms<'_>) -> Decision {
        match self.is_on() {
            true => Decision::Admit(self.observe(demand, terms)),
            false => self.enforce(demand, terms),
        }
    }

    fn snapshot(&self) -> Snapshot {
        self.inner.snapshot()
    }

    fn set_max_keys(&self, max: usize) {
        self.inner.set_max_keys(max);
    }

    /// Callers use it only while the switch is off.
    fn fast_path(&self) -> FastPath {
        self.inner.fast_path()
    }

    fn adjust(&self, demand: &Demand, at: Option<Time>, adjustment: Adjustment) {
        self.inner.adjust(demand, at, adjustment);
    }

    /// Clients must not notice a limit in shadow mode, so it has nothing to put into headers.
    fn levels(&self, demand: &Demand) -> Levels {
        if self.is_on() {
            Levels::new()
        } else {
            self.inner.levels(demand)
        }
    }

    fn expect_lock_outs(&self) {
        self.inner.expect_lock_outs();
    }
}

/// A decision that is still being made while its request already runs.
struct Undecided {
    limit: Arc<dyn Limit>,
    demand: Demand,
    pending: Pending,
}

impl BoxedGrant for Undecided {
    /// Hands the wait to a task, which holds the grant until the request has ended.
    fn start(self: Box<Self>, _: &Observer) -> Started {
        let Ok(runtime) = Handle::try_current() else {
            return Started::default();
        };
        let holds_slots = self.limit.capabilities().holds_slots;
        let (request, mut adjustments) = mpsc::unbounded_channel();
        runtime.spawn(async move {
            let Self {
                limit,
                demand,
                pending,
            } = *self;
            let grant = pending
                .await
                .unwrap_or_else(|refusal| Grant::WouldRefuse(refusal.reason));
            let started = grant.start(&limit.common().observer, Outcome::Failure);
            while let Some((cost, adjustment)) = adjustments.recv().await {
                if let Some(charge) = &started.charge {
                    charge.adjust(&*limit, &Demand { cost, ..demand }, adjustment);
                }
            }
            drop(started);
        });
        match holds_slots {
            true => Started {
                guard: InFlightGuard::keeping(request),
                charge: None,
            },
            false => Started {
                charge: Some(ChargeRecord::Undecided(request)),
                ..Started::default()
            },
        }
    }
}
