//! One limit, with everything that a layer was told about it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::request::Parts;

use super::builder::conflicts::{Conflict, Setting, Settings};
use super::cpu::yielding::{self, LayerId};
use crate::http::address::ClientAddress;
use crate::http::grpc;
use crate::http::headers::QuotaHeaders;
use crate::http::path::Prefixes;
use crate::http::response::Counted;
use crate::key::Key;
use crate::limit::class::Outcome;
use crate::limit::class::Priority;
use crate::limit::decision::{Demand, Intent, Terms};
use crate::limit::interface::{Capabilities, FastPath, Limit};
use crate::limit::queue::QueueLimit;
use crate::limit::shadow::Shadow;
use crate::quota::value::Quota;
use crate::rejection::Rejection;

/// A user's closure over a request or a response. The type of its argument is erased, so that one
/// admission path serves HTTP and every other protocol.
pub(crate) type Hook<T> = Option<Arc<dyn Fn(&dyn Any) -> T + Send + Sync>>;

pub(crate) fn hook<In: Any, T>(f: impl Fn(&In) -> T + Send + Sync + 'static) -> Hook<T> {
    Some(Arc::new(move |input| {
        f(input
            .downcast_ref()
            .expect("a layer's type fixes its hooks'"))
    }))
}

pub(crate) fn pause_hook<In: Any>(
    cap: Duration,
    asked_for: impl Fn(&In) -> Option<Duration> + Send + Sync + 'static,
) -> Hook<Option<Duration>> {
    hook(move |ending| Some(asked_for(ending)?.min(cap)))
}

#[derive(Clone)]
pub(crate) struct Rule {
    pub(crate) limit: Shadow,
    pub(super) fast_path: FastPath,
    pub(super) capabilities: Capabilities,
    /// Only a bulkhead has one.
    pub(super) layer_id: Option<LayerId>,
    queue: Arc<QueueLimit>,
    /// In nanoseconds. The largest value means for ever.
    pub(crate) max_wait: Live,
    pub(crate) max_queue: Live,
    pub(crate) settings: Settings,
    /// Who is told about builder calls, if the rule came from the limits file.
    pub(crate) origin: Option<Arc<dyn Origin>>,
    pub(crate) request: RequestHooks,
    pub(crate) response: ResponseHooks,
    /// It is shown each request that this rule refuses.
    pub(crate) on_refused: Hook<()>,
}

type ReadDemand = dyn Fn(&Parts, &mut Demand) + Send + Sync;

/// How the rule reads a request.
#[derive(Clone, Default)]
pub(crate) struct RequestHooks {
    pub(crate) only: Option<Prefixes>,
    /// It runs before the hooks below, so code has the last word.
    pub(crate) from_file: Option<Arc<ReadDemand>>,
    pub(crate) cost: Hook<u64>,
    pub(crate) address: Option<ClientAddress>,
    pub(crate) key: Hook<Option<Key>>,
    pub(crate) quota: Hook<Option<Quota>>,
    pub(crate) limit: Hook<Option<u64>>,
    pub(crate) priority: Hook<Priority>,
    pub(crate) tenant: Hook<Option<Key>>,
}

/// What the rule does once a request has been admitted.
#[derive(Clone, Default)]
pub(crate) struct ResponseHooks {
    pub(crate) handle: bool,
    pub(crate) headers: QuotaHeaders,
    pub(crate) counted: Option<Counted>,
    pub(crate) lock_out: Option<Duration>,
    pub(crate) settle: Hook<Option<u64>>,
    pub(crate) outcome: Hook<Outcome>,
    pub(crate) pause: Hook<Option<Duration>>,
    pub(crate) throttled: Hook<Option<bool>>,
}

/// The limits file, as a builder sees it.
pub(crate) trait Origin: Send + Sync {
    /// Code has added `setting`, so a reload must not bring one that clashes with it.
    fn on_setting(&self, setting: Setting);

    /// Returns whether the conflict will be reported as an error, so that no panic is needed.
    fn on_conflict(&self, conflict: Conflict) -> bool;
}

/// A number that can change under running services. A builder call replaces the cell, and so leaves
/// earlier clones of the layer alone.
#[derive(Clone)]
pub(crate) struct Live(Arc<AtomicU64>);

impl Live {
    pub(super) fn new(value: u64) -> Self {
        Self(Arc::new(AtomicU64::new(value)))
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[cfg(feature = "config")]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

pub(crate) fn wait_nanos(max: Duration) -> u64 {
    if max == Duration::MAX {
        u64::MAX
    } else {
        max.as_nanos().min((u64::MAX - 1).into()) as u64
    }
}

impl RequestHooks {
    /// Whether there is any but the address, which the fast path can read by itself.
    pub(super) fn any(&self) -> bool {
        let Self {
            only,
            from_file,
            cost,
            address: _,
            key,
            quota,
            limit,
            priority,
            tenant,
        } = self;
        let chooses = only.is_some() || cost.is_some() || quota.is_some() || limit.is_some();
        chooses || from_file.is_some() || key.is_some() || priority.is_some() || tenant.is_some()
    }

    #[inline]
    pub(super) fn read(&self, req: &dyn Any, demand: &mut Demand) {
        let http = || req.downcast_ref::<Parts>();
        if let Some(paths) = &self.only
            && !http().is_some_and(|req| paths.cover(req.uri.path()))
        {
            demand.cost = 0;
            return;
        }
        if let Some(read) = &self.from_file
            && let Some(req) = http()
        {
            read(req, demand);
        }
        if let Some(cost) = &self.cost {
            demand.cost = cost(req);
        }
        if demand.cost == 0 {
            return;
        }
        if let Some(quota) = &self.quota {
            demand.quota = quota(req);
        }
        if let Some(limit) = &self.limit {
            demand.limit = limit(req);
        }
        if let Some(priority) = &self.priority {
            demand.priority = priority(req);
        }
        if let Some(tenant) = &self.tenant {
            demand.tenant = tenant(req);
        }
        if let Some(key) = &self.key {
            demand.key = key(req);
        } else if let Some(address) = &self.address {
            demand.key = http().and_then(|req| address.key(req));
            demand.lacks_address = demand.key.is_none();
        }
    }
}

impl ResponseHooks {
    pub(super) fn any(&self) -> bool {
        self.headers.any() || self.has_more_than_headers()
    }

    pub(super) fn has_more_than_headers(&self) -> bool {
        self.outcome.is_some() || self.needs_bill()
    }

    /// Whether the charge may be adjusted after the request has started.
    pub(super) fn needs_bill(&self) -> bool {
        let ends = self.counted.is_some() || self.lock_out.is_some();
        self.handle
            || ends
            || self.settle.is_some()
            || self.pause.is_some()
            || self.throttled.is_some()
    }

    pub(super) fn has_closures(&self) -> bool {
        let Self {
            settle,
            outcome,
            pause,
            throttled,
            ..
        } = self;
        settle.is_some() || outcome.is_some() || pause.is_some() || throttled.is_some()
    }
}

impl Rule {
    pub(crate) const DEFAULT_MAX_QUEUE: u64 = 1024;

    pub(crate) fn new(limit: Arc<dyn Limit>) -> Self {
        let capabilities = limit.capabilities();
        Self {
            fast_path: limit.fast_path(),
            limit: Shadow::new(limit, false),
            capabilities,
            layer_id: capabilities.holds_slots.then(LayerId::new),
            queue: Arc::default(),
            max_wait: Live::new(0),
            max_queue: Live::new(Self::DEFAULT_MAX_QUEUE),
            settings: Settings::default(),
            origin: None,
            request: RequestHooks::default(),
            response: ResponseHooks::default(),
            on_refused: None,
        }
    }

    /// Panics if `setting` contradicts an earlier one, unless the limits file takes the error.
    #[track_caller]
    pub(super) fn check(&self, setting: Setting) {
        let Capabilities {
            shared,
            adaptive,
            prefetches,
            ..
        } = self.limit.capabilities();
        let of_limiter = [
            (shared, Setting::Shared),
            (adaptive, Setting::Adaptive),
            (prefetches, Setting::Prefetch),
        ];
        let all = self
            .settings
            .and(Settings::from_iter(of_limiter).with(setting));
        match (all, &self.origin) {
            (Ok(_), Some(origin)) => origin.on_setting(setting),
            (Ok(_), None) => {}
            (Err(conflict), Some(origin)) if origin.on_conflict(conflict) => {}
            (Err(conflict), _) => panic!("{conflict}"),
        }
    }

    pub(crate) fn set_lock_out(&mut self, length: Duration) {
        self.limit.expect_lock_outs();
        self.response.lock_out = Some(length);
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.limit.common().observer.name()
    }

    pub(super) fn is_keyed(&self) -> bool {
        self.settings.has(Setting::Key) || self.settings.has(Setting::KeyByAddress)
    }

    #[inline]
    pub(super) fn may_wait(&self) -> bool {
        self.max_wait.get() > 0
    }

    /// `time_left` is how long the caller will wait for an answer, if it has said so.
    pub(super) fn terms(&self, intent: Intent, time_left: Option<Duration>) -> Terms<'_> {
        let max_wait = match self.max_wait.get() {
            u64::MAX => Duration::MAX,
            nanos => Duration::from_nanos(nanos),
        };
        // A local rate limit knows at once whether it will refuse, so it needs no margin.
        let may_refuse_late = self.capabilities.holds_slots || self.capabilities.shared;
        let max_wait = match time_left {
            Some(time) if may_refuse_late => max_wait.min(grpc::in_time_to_refuse(time)),
            Some(time) => max_wait.min(time),
            None => max_wait,
        };
        let max_queue = self.max_queue.get().try_into().unwrap_or(usize::MAX);
        Terms {
            max_wait,
            queue: Some((&self.queue, max_queue)),
            intent,
        }
    }

    /// Counts a refusal, and puts the limit's name into it.
    pub(super) fn refused(&self, mut rejection: Rejection) -> Rejection {
        // Callers without a key are one client among the others, and not the whole service.
        rejection.own_allowance |= self.is_keyed() && rejection.reason.can_be_one_clients_fault();
        if !rejection.own_allowance {
            yielding::on_refusal();
        }
        self.limit.common().observer.refused(rejection)
    }
}
