//! Layers for services whose requests are not HTTP.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;
use tower_service::Service;

use super::common::LimitLayer;
use super::conflicts::Setting;
use crate::key::Key;
use crate::layer::marker::sealed::Mode;
use crate::layer::marker::{AnyRequest, Concurrency, InCall, Joined, Rate};
use crate::layer::policy::Policy;
use crate::layer::rule::{self, Rule};
use crate::layer::typed_service::TypedService;
use crate::limit::class::Outcome;
use crate::limit::class::Priority;
use crate::quota::value::Quota;
use crate::rejection::Rejection;

/// A limit for a service that has its own request, response and error types.
/// [`LimitLayer::typed`] makes one.
///
/// Its hooks take the service's own types. A refusal becomes the service's own error, through
/// `From<Rejection>`. A bulkhead's slot is freed when the response future ends.
///
/// ```
/// use std::time::Duration;
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_weir::{BulkheadLayer, Key, Quota, RateLayer, Rejection};
///
/// struct Job { owner: u64, rows: u64 }
///
/// #[derive(Debug)]
/// enum JobError { Refused(Rejection) }
///
/// impl From<Rejection> for JobError {
///     fn from(rejection: Rejection) -> Self {
///         Self::Refused(rejection)
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let rows = RateLayer::new(Quota::per_minute(1000))
///     .typed()
///     .key(|job: &Job| Some(Key::from(job.owner)))
///     .cost(|job| job.rows);
/// let workers = BulkheadLayer::new(4).wait(Duration::from_secs(1)).typed();
///
/// let import = rows.and(workers).layer(service_fn(async |job: Job| Ok::<_, JobError>(job.rows)));
/// let too_large = import.oneshot(Job { owner: 7, rows: 5000 }).await;
/// assert!(matches!(too_large, Err(JobError::Refused(_))));
/// # }
/// ```
#[must_use = "a layer does nothing until it wraps a service"]
pub struct TypedLayer<K, Req, Res, Err, M = InCall> {
    policy: Arc<Policy>,
    markers: PhantomData<(K, M, Call<Req, Res, Err>)>,
}

type Call<Req, Res, Err> = fn(Req) -> Result<Res, Err>;

impl<K, M> LimitLayer<K, AnyRequest, M> {
    /// Makes this a layer for a service with its own request, response and error types. See
    /// [`TypedLayer`].
    ///
    /// Call it after the settings that need no request, such as [`wait`](Self::wait), and before the
    /// hooks.
    #[track_caller]
    pub fn typed<Req, Res, Err>(self) -> TypedLayer<K, Req, Res, Err, M> {
        // It is not recorded, because the typed forms of the same settings may follow.
        self.policy.rules[0].check(Setting::Typed);
        TypedLayer::new(self.policy)
    }
}

impl<K, Req, Res, Err, M> TypedLayer<K, Req, Res, Err, M> {
    fn new(policy: Arc<Policy>) -> Self {
        Self {
            policy,
            markers: PhantomData,
        }
    }

    #[track_caller]
    fn set(self, setting: Setting, change: impl FnMut(&mut Rule)) -> Self {
        Self::new(self.policy.set(setting, change))
    }

    /// [`LimitLayer::and`]. A key or a cost that you give afterwards applies to all the limits.
    pub fn and<K2>(
        self,
        other: TypedLayer<K2, Req, Res, Err, M>,
    ) -> TypedLayer<Joined, Req, Res, Err, M> {
        TypedLayer::new(self.policy.join(&other.policy))
    }
}

impl<K, Req: 'static, Res, Err, M> TypedLayer<K, Req, Res, Err, M> {
    /// [`LimitLayer::key`].
    #[track_caller]
    pub fn key(self, hook: impl Fn(&Req) -> Option<Key> + Send + Sync + 'static) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Key, |rule| rule.request.key = hook.clone())
    }

    /// [`LimitLayer::cost`].
    #[track_caller]
    pub fn cost(self, hook: impl Fn(&Req) -> u64 + Send + Sync + 'static) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Cost, |rule| rule.request.cost = hook.clone())
    }
}

impl<Req: 'static, Res: 'static, Err: 'static, M> TypedLayer<Rate, Req, Res, Err, M> {
    /// [`RateLayer::plan`](crate::RateLayer::plan).
    #[track_caller]
    pub fn plan(self, hook: impl Fn(&Req) -> Option<Quota> + Send + Sync + 'static) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Plan, |rule| rule.request.quota = hook.clone())
    }

    /// [`RateLayer::settle`](crate::RateLayer::settle).
    #[track_caller]
    pub fn settle(
        self,
        hook: impl Fn(&Result<Res, Err>) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Settle, |rule| rule.response.settle = hook.clone())
    }

    /// [`RateLayer::obey_retry_after`](crate::RateLayer::obey_retry_after). The hook says how long a
    /// pause the far side asked for, if it asked for one.
    #[track_caller]
    pub fn obey_retry_after(
        self,
        cap: Duration,
        hook: impl Fn(&Result<Res, Err>) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        let hook = rule::pause_hook(cap, hook);
        self.set(Setting::ObeyRetryAfter, |rule| {
            rule.response.pause = hook.clone()
        })
    }

    /// [`RateLayer::adapt_to_refusals`](crate::RateLayer::adapt_to_refusals). The hook says whether the
    /// far side refused the call for coming too fast.
    #[track_caller]
    pub fn adapt_to_refusals(
        self,
        hook: impl Fn(&Result<Res, Err>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let hook = rule::hook(move |result| Some(hook(result)));
        self.set(Setting::AdaptToRefusals, |rule| {
            rule.response.throttled = hook.clone()
        })
    }
}

impl<Req: 'static, Res: 'static, Err: 'static, M> TypedLayer<Concurrency, Req, Res, Err, M> {
    /// [`BulkheadLayer::plan`](crate::BulkheadLayer#method.plan).
    #[track_caller]
    pub fn plan(self, hook: impl Fn(&Req) -> Option<u64> + Send + Sync + 'static) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Plan, |rule| rule.request.limit = hook.clone())
    }

    /// [`BulkheadLayer::priority`](crate::BulkheadLayer::priority).
    #[track_caller]
    pub fn priority(self, hook: impl Fn(&Req) -> Priority + Send + Sync + 'static) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Priority, |rule| {
            rule.request.priority = hook.clone()
        })
    }

    /// [`BulkheadLayer::tenant`](crate::BulkheadLayer::tenant).
    #[track_caller]
    pub fn tenant(self, hook: impl Fn(&Req) -> Option<Key> + Send + Sync + 'static) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Tenant, |rule| rule.request.tenant = hook.clone())
    }

    /// [`BulkheadLayer::outcome`](crate::BulkheadLayer::outcome). Without it, every `Ok` is a success
    /// and every `Err` a failure.
    #[track_caller]
    pub fn outcome(
        self,
        hook: impl Fn(&Result<Res, Err>) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let hook = rule::hook(hook);
        self.set(Setting::Outcome, |rule| {
            rule.response.outcome = hook.clone()
        })
    }
}

impl<S, K, Req, Res, Err, M: Mode> Layer<S> for TypedLayer<K, Req, Res, Err, M>
where
    S: Service<Req, Response = Res, Error = Err>,
    Res: 'static,
    Err: From<Rejection> + 'static,
{
    type Service = TypedService<S, Req, M>;

    fn layer(&self, inner: S) -> Self::Service {
        TypedService::new(inner, self.policy.clone())
    }
}

impl<K, Req, Res, Err, M> Clone for TypedLayer<K, Req, Res, Err, M> {
    fn clone(&self) -> Self {
        Self::new(self.policy.clone())
    }
}

impl<K, Req, Res, Err, M> fmt::Debug for TypedLayer<K, Req, Res, Err, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TypedLayer")
            .field("limits", &self.policy)
            .finish_non_exhaustive()
    }
}
