//! Everything that a layer was told, and what that makes of a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response, request, response};

use super::yielding::{self, LayerId};
use crate::engine::Miss;
use crate::engine::bucket::Levels;
use crate::limiter::{Demand, Hold, Intent, Limiter, Queue, Terms};
use crate::protocol::headers::Styles;
use crate::protocol::{ClientAddress, deadline, path};
use crate::value::{Key, Outcome, Priority, Quota, Reason, Rejection};

type Head<'a> = (&'a HeaderMap, &'a Extensions);
type Hook<In, Out> = Option<Arc<dyn Fn(&In) -> Out + Send + Sync>>;
type OnRefusal = dyn Fn(&Rejection, &request::Parts) -> Response<Bytes> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Policy {
    pub(crate) limiter: Limiter,
    queue: Arc<Queue>,
    /// Only a bulkhead has one.
    pub(super) id: Option<LayerId>,
    /// In nanoseconds. The largest value is for ever.
    pub(crate) max_wait: Live,
    pub(crate) max_queue: Live,
    pub(crate) shadow: Live,
    pub(crate) wait: bool,
    pub(super) backpressure: bool,
    pub(super) errors: bool,
    pub(super) drains: bool,
    /// Whether any setting from `paths` to `tenant` is in use.
    pub(super) has_hooks: bool,
    /// Whether any setting from `handle` to `obey` is in use.
    pub(super) follows_up: bool,
    /// Whether none of either is.
    pub(super) simple: bool,

    pub(crate) address: Option<ClientAddress>,
    pub(crate) paths: Option<Vec<String>>,
    pub(super) cost: Hook<request::Parts, u64>,
    pub(crate) key: Hook<request::Parts, Option<Key>>,
    pub(super) plan: Hook<request::Parts, Option<Quota>>,
    pub(super) priority: Hook<request::Parts, Priority>,
    pub(super) tenant: Hook<request::Parts, Option<Key>>,

    pub(crate) handle: bool,
    pub(crate) headers: Styles,
    pub(super) settle: Hook<response::Parts, Option<u64>>,
    pub(super) outcome: Hook<response::Parts, Outcome>,
    pub(crate) obey: Option<Duration>,

    pub(super) on_refusal: Option<Arc<OnRefusal>>,
}

/// A number that can change under running services. A builder call replaces the cell, and so
/// leaves earlier clones of the layer alone.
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

    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

pub(crate) fn wait_nanos(max: Duration) -> u64 {
    if max == Duration::MAX { u64::MAX } else { max.as_nanos().min((u64::MAX - 1).into()) as u64 }
}

/// What one request wants, as the hooks read it.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) demand: Demand<'static>,
    plan: Option<Quota>,
}

impl Reading {
    pub(super) const PLAIN: Self = Self { demand: Demand::ONE, plan: None };

    #[inline]
    pub(super) fn demand(&self) -> Demand<'_> {
        Demand { plan: self.plan.as_ref(), ..self.demand }
    }
}

impl Policy {
    pub(crate) const DEFAULT_MAX_QUEUE: u64 = 1024;

    pub(crate) fn new(limiter: Limiter) -> Self {
        Self {
            id: limiter.holds_slots().then(LayerId::new),
            limiter,
            queue: Arc::default(),
            max_wait: Live::new(0),
            max_queue: Live::new(Self::DEFAULT_MAX_QUEUE),
            shadow: Live::new(0),
            wait: false,
            backpressure: false,
            errors: false,
            drains: false,
            has_hooks: false,
            follows_up: false,
            simple: true,
            paths: None,
            cost: None,
            key: None,
            address: None,
            plan: None,
            priority: None,
            tenant: None,
            handle: false,
            headers: Styles::default(),
            settle: None,
            outcome: None,
            obey: None,
            on_refusal: None,
        }
    }

    /// Works out what follows from the settings, and panics if two of them contradict each other.
    #[track_caller]
    pub(crate) fn seal(&mut self) {
        let keys = [(self.key.is_some(), ".key"), (self.address.is_some(), ".key_by_address")];
        let ranks = [(self.priority.is_some(), ".priority"), (self.tenant.is_some(), ".tenant")];
        let others = [
            (self.paths.is_some(), ".only"),
            (self.cost.is_some(), ".cost"),
            (self.plan.is_some(), ".plan"),
        ];
        let obey = [(self.obey.is_some(), ".obey_retry_after")];
        let on_response = [
            (self.headers.standard, ".rate_limit_headers"),
            (self.headers.x, ".x_rate_limit_headers"),
            (self.settle.is_some(), ".settle"),
            (self.outcome.is_some(), ".outcome"),
            obey[0],
        ];
        let on_request = [&keys[..], &ranks, &others].concat();
        let backpressure = (self.backpressure, ".backpressure");
        let errors = (self.errors, ".with_errors");
        let redis = (!self.limiter.is_local(), "a Redis limiter");
        let adaptive = self.limiter.is_adaptive();
        let address_header =
            self.address.as_ref().is_some_and(ClientAddress::names_a_header_in_vain);

        exclude(backpressure, &on_request, "`poll_ready` cannot see a request; use `.wait`");
        exclude(backpressure, &[(self.wait, ".wait")], "a request waits in one place");
        exclude(errors, &on_response, "the response need not be HTTP");
        exclude(
            errors,
            &[(self.on_refusal.is_some(), ".on_refusal"), (self.drains, ".drain_refused")],
            "a refusal is an error or a response",
        );
        exclude(
            (adaptive, "adaptive"),
            &keys,
            "the limit is found for a whole service; use `.tenant`",
        );
        exclude(redis, &ranks, "replicas do not share a queue");
        exclude(redis, &obey, "a pause is not shared between replicas");
        assert!(
            !address_header,
            "`.forwarded_header` is never believed without `.trusted_proxies`"
        );

        self.has_hooks = keys[0].0 || ranks.iter().chain(&others).any(|&(used, _)| used);
        self.follows_up = self.handle || on_response.iter().any(|&(used, _)| used);
        self.simple = !self.has_hooks && !self.follows_up;
    }

    /// [`Limiter::admit_at_once`] for a request that had to be read, or needs the bucket's
    /// `levels`.
    #[inline]
    pub(super) fn admit_as_read(
        &self,
        reading: &Reading,
        levels: &mut Levels,
    ) -> Result<Hold, Miss> {
        let Demand { cost, key, plan, tenant, priority } = reading.demand();
        let plain =
            cost > 0 && plan.is_none() && tenant.is_none() && priority != Priority::Essential;
        // A simple request has had its one step.
        if !plain || self.simple {
            return Err(Miss::Undecided);
        }
        self.limiter.admit_at_once(cost, key, |bucket, now| {
            if self.headers.any() {
                levels.clear();
                levels.push(bucket.level(now, cost));
            }
        })
    }

    /// The refusal that follows from a miss, unless the request may wait or needs a full decision.
    #[inline]
    pub(super) fn rejection(&self, miss: Miss) -> Option<Rejection> {
        miss.rejection().filter(|_| self.max_wait.get() == 0)
    }

    #[inline]
    pub(super) fn run_hooks(&self, req: &request::Parts, reading: &mut Reading) {
        let demand = &mut reading.demand;
        let chosen =
            |paths: &Vec<String>| paths.iter().any(|prefix| path::is_under(req.uri.path(), prefix));
        demand.cost = match &self.cost {
            _ if !self.paths.as_ref().is_none_or(chosen) => 0,
            Some(cost) => cost(req),
            None => 1,
        };
        if demand.cost == 0 {
            return;
        }
        if let Some(plan) = &self.plan {
            reading.plan = plan(req);
        }
        if let Some(priority) = &self.priority {
            demand.priority = priority(req);
        }
        if let Some(tenant) = &self.tenant {
            demand.tenant = tenant(req);
        }
        if let Some(key) = &self.key {
            demand.key = key(req);
        }
    }

    #[inline]
    pub(super) fn address_key(&self, head: Option<Head<'_>>) -> Option<Key> {
        let (headers, extensions) = head?;
        self.address.as_ref()?.key_in(headers, extensions)
    }

    #[inline]
    pub(super) fn read_address(
        &self,
        head: Option<Head<'_>>,
        reading: &mut Reading,
    ) -> Result<(), Rejection> {
        if self.address.is_some() && reading.demand.cost > 0 {
            let missing = || Rejection::by_capacity(Reason::NoAddress, false);
            reading.demand.key = Some(self.address_key(head).ok_or_else(missing)?);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn terms(&self, intent: Intent, headers: Option<&HeaderMap>) -> Terms<'_> {
        let mut max_wait = match self.max_wait.get() {
            0 => return Terms { intent, ..Terms::NOW },
            u64::MAX => Duration::MAX,
            nanos => Duration::from_nanos(nanos),
        };
        if let Some(timeout) = headers.and_then(deadline::grpc_timeout) {
            // A local rate limit knows at once whether it will refuse, and needs no margin.
            let unsure = self.limiter.holds_slots() || !self.limiter.is_local();
            max_wait =
                max_wait.min(if unsure { deadline::in_time_to_refuse(timeout) } else { timeout });
        }
        let max_queue = self.max_queue.get().try_into().unwrap_or(usize::MAX);
        Terms { max_wait, queue: Some((&self.queue, max_queue)), intent }
    }

    #[inline]
    pub(super) fn in_shadow(&self) -> bool {
        self.shadow.get() != 0
    }

    /// Counts a refusal and names the limit in it.
    #[inline(always)]
    pub(super) fn refused(&self, mut rejection: Rejection) -> Rejection {
        // Callers without a key are one client among the others, and not the whole service.
        rejection.own_allowance |= self.key.is_some()
            && !matches!(rejection.reason, Reason::StoreDown | Reason::TooManyKeys);
        if !rejection.own_allowance {
            yielding::on_refusal();
        }
        self.limiter.observer().refused(rejection)
    }
}

#[track_caller]
fn exclude((used, name): (bool, &str), others: &[(bool, &str)], because: &str) {
    if let Some((_, other)) = others.iter().find(|&&(also_used, _)| used && also_used) {
        panic!("`{name}` cannot be combined with `{other}`: {because}");
    }
}
