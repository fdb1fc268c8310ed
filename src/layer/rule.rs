//! One limit, with everything that a layer was told about it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::builder::conflicts::{Setting, Settings};
use super::cpu::yielding::{self, LayerId};
use super::hooks::{Hooks, either};
use super::limiter::AnyLimiter;
use super::marker::Responses;
use super::protocol::Protocol;
use crate::http::counted::Counted;
use crate::http::grpc;
use crate::http::headers::QuotaHeaders;
use crate::limit::common::Common;
use crate::limit::decision::{Demand, Order, Terms};
use crate::limit::guard::Millis;
use crate::limit::interface::Limit;
use crate::limit::labels::Kind;
use crate::limit::observe::Observer;
use crate::limit::queue::QueueLimit;
use crate::limit::stalls::DEFAULT_STALL_TIMEOUT;
use crate::limit::switch::Switch;
use crate::limit::usage::{Level, Levels};
use crate::rejection::Rejection;
use crate::time::Nanos;

const DEFAULT_MAX_QUEUE: usize = 1024;

pub(crate) struct Rule<P: Protocol> {
    pub(crate) gate: Gate,
    pub(crate) hooks: Hooks<P::Head, P::Ending>,
}

/// The part of a rule that is the same for every kind of service. Its clones share one queue.
#[derive(Clone)]
pub(crate) struct Gate {
    pub(crate) limit: Arc<AnyLimiter>,
    pub(super) holds_slots: bool,
    queue: Arc<QueueLimit>,
    pub(crate) shadow: Arc<Switch>,
    /// `None` unless its requests yield on a saturated thread.
    pub(super) layer_id: Option<LayerId>,
    pub(crate) settings: Settings,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) max_queue: Option<usize>,
    pub(crate) lock_out: Option<Duration>,
    /// `None` if it is for ever.
    pub(crate) stall_timeout: Option<Millis>,
    pub(crate) headers: QuotaHeaders,
    pub(crate) counted: Option<Arc<Counted>>,
}

impl<P: Protocol + 'static> Rule<P> {
    /// What code has set, and the file's value of everything else.
    pub(super) fn over(&self, file: &Rule<Responses>) -> Self {
        let own = &self.gate;
        let gate = Gate {
            settings: own.settings.union(file.gate.settings),
            max_wait: own.max_wait.or(file.gate.max_wait),
            max_queue: own.max_queue.or(file.gate.max_queue),
            lock_out: own.lock_out.or(file.gate.lock_out),
            stall_timeout: match own.settings.has(Setting::StallTimeout) {
                true => own.stall_timeout,
                false => file.gate.stall_timeout,
            },
            headers: own.headers.or(&file.gate.headers),
            counted: own.counted.clone().or(file.gate.counted.clone()),
            ..own.clone()
        };
        let from_file = P::from_file(&file.hooks);
        // An operator can leave out more requests than the code does.
        let except = either(self.hooks.except.clone(), from_file.except.clone());
        let hooks = Hooks {
            except,
            ..self.hooks.or(from_file)
        };
        Self { gate, hooks }
    }
}

impl<P: Protocol> From<Gate> for Rule<P> {
    fn from(gate: Gate) -> Self {
        Self {
            gate,
            hooks: Hooks::default(),
        }
    }
}

impl<P: Protocol> Clone for Rule<P> {
    fn clone(&self) -> Self {
        Self {
            gate: self.gate.clone(),
            hooks: self.hooks.clone(),
        }
    }
}

impl Gate {
    /// `settings` are those of the limiter itself.
    pub(crate) fn new(limit: AnyLimiter, settings: Settings) -> Self {
        let holds_slots = limit.common().observer.kind == Kind::Bulkhead;
        Self {
            limit: Arc::new(limit),
            holds_slots,
            queue: Arc::default(),
            shadow: Arc::default(),
            layer_id: holds_slots.then(LayerId::new),
            settings,
            max_wait: None,
            max_queue: None,
            lock_out: None,
            stall_timeout: Millis::new(DEFAULT_STALL_TIMEOUT),
            headers: QuotaHeaders::default(),
            counted: None,
        }
    }

    /// Tells the limit whether keys can be locked out, by this gate or by one that code has made.
    pub(crate) fn prepare_limit(&self) {
        if let Some(rate) = self.limit.as_rate() {
            let in_code = self.common().has_lock_out_in_code.load(Relaxed);
            rate.set_lock_outs(in_code || self.lock_out.is_some());
        }
    }

    pub(super) fn set_lock_out_in_code(&mut self, length: Duration) {
        self.lock_out = Some(length);
        self.common().has_lock_out_in_code.store(true, Relaxed);
        self.prepare_limit();
    }

    #[inline]
    pub(super) fn common(&self) -> &Common {
        self.limit.common()
    }

    #[inline]
    pub(super) fn observer(&self) -> &Observer {
        &self.common().observer
    }

    pub(super) fn is_shared(&self) -> bool {
        self.settings.has(Setting::Shared)
    }

    #[inline]
    pub(super) fn is_shared_rate(&self) -> bool {
        self.is_shared() && !self.holds_slots
    }

    fn is_keyed(&self) -> bool {
        self.settings
            .has_any(&[Setting::Key, Setting::KeyByAddress])
    }

    #[inline]
    pub(super) fn may_wait(&self) -> bool {
        self.max_wait.is_some_and(|max| !max.is_zero())
    }

    pub(super) fn max_queue(&self) -> usize {
        self.max_queue.unwrap_or(DEFAULT_MAX_QUEUE)
    }

    /// Whether it can refuse `demand` or make it wait.
    pub(super) fn limits(&self, demand: &Demand) -> bool {
        !demand.is_free() && !self.shadow.is_on()
    }

    /// Whether its charge can change after the request has started.
    #[inline]
    pub(super) fn needs_bill(&self) -> bool {
        use Setting::*;
        self.settings.has_any(&[
            Handle,
            Settle,
            Count,
            LockOut,
            ObeyRetryAfter,
            ObeyRemaining,
            AdaptToRefusals,
        ])
    }

    #[inline]
    pub(super) fn follows_up(&self) -> bool {
        self.needs_bill() || self.headers.any() || self.settings.has(Setting::Outcome)
    }

    /// Where it comes among the rules of one layer.
    ///
    /// Tokens come before slots, local tokens before shared ones, and one client's limit before everyone's,
    /// so that a flood is refused where that is cheapest. The rest gives any two limits one line in all layers,
    /// and two shared limits one order in all replicas.
    pub(crate) fn order(&self) -> impl Ord + use<> {
        let shared_name = self.observer().name().filter(|_| self.is_shared());
        (
            self.holds_slots,
            self.is_shared_rate(),
            !self.is_keyed(),
            shared_name.map(str::to_owned),
            self.common().serial,
        )
    }

    /// `time_left` is how long the caller will wait for an answer, if it has said so. Only in a server may
    /// newer requests pass a waiter, because a client's calls may depend on their order.
    pub(super) fn terms(&self, time_left: Option<Duration>, is_in_server: bool) -> Terms<'_> {
        let time_left = match time_left {
            // Only a local rate limit knows at once whether it will refuse, and needs no margin.
            Some(time) if self.holds_slots || self.is_shared() => grpc::in_time_to_refuse(time),
            time => time.unwrap_or(Duration::MAX),
        };
        let max_wait = self.max_wait.unwrap_or_default();
        let order = if !is_in_server || max_wait == Duration::MAX {
            Order::Kept
        } else if time_left < max_wait {
            Order::LooseAndHurried
        } else {
            Order::Loose
        };
        Terms {
            max_wait: max_wait.min(time_left),
            order,
            queue: Some((&self.queue, self.max_queue())),
            ..Terms::now()
        }
    }

    /// How full a rate limit is. Clients must not notice one in shadow mode, so that has no levels.
    pub(super) fn levels(&self, demand: &Demand) -> Levels {
        let is_counted = self.limits(demand) && demand.unidentified.is_none();
        let rate = self.limit.as_rate().filter(|_| is_counted);
        rate.map(|rate| rate.levels(demand)).unwrap_or_default()
    }

    /// How many requests like `demand` it could at most let start within `time`, if none ends.
    pub(super) fn most_requests(&self, demand: &Demand, time: Duration) -> u64 {
        let tokens = |level: &Level| {
            let earned = u128::from(level.part.count()) * u128::from(Nanos::from(time))
                / u128::from(level.period);
            let earned = earned.try_into().unwrap_or(u64::MAX);
            level.part.capacity().saturating_add(earned)
        };
        let most = self.levels(demand).iter().map(tokens).min();
        most.unwrap_or_else(|| self.common().limit_for(demand)) / demand.cost.max(1)
    }

    /// Counts a refusal, and puts the limit's name into it.
    pub(super) fn refused(&self, mut rejection: Rejection) -> Rejection {
        // Callers without a key are one client among the others, and not the whole service.
        rejection.own_allowance |= self.is_keyed() && rejection.reason.can_be_one_clients_fault();
        if !rejection.own_allowance {
            yielding::on_refusal();
        }
        self.observer().refused(rejection)
    }
}
