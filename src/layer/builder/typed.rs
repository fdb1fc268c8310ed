//! Layers for services whose requests are not HTTP.

use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;
use tower_service::Service;

use super::common::LimitLayer;
use super::conflicts::Setting;
use crate::key::Key;
use crate::layer::hooks::{RequestHook, capped, capped_count, for_key};
use crate::layer::marker::{Concurrency, InCall, Rate, Typed};
use crate::layer::readiness::Mode;
use crate::layer::service::LimitService;
use crate::layer::typed_service::TypedService;
use crate::limit::class::{Outcome, Priority};
use crate::limit::decision::{Plan, Unit};
use crate::quota::value::Quota;
use crate::rejection::Rejection;

/// A limit for a service that has its own request, response and error types.
/// [`LimitLayer::typed`] makes one.
///
/// Its hooks take the service's own types. A refusal becomes the service's own error, through
/// `From<Rejection>` or the function given to [`typed_with`](LimitLayer::typed_with).
/// A bulkhead's slot is freed when the response future ends.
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
pub type TypedLayer<K, Req, Res, Err, M = InCall> = LimitLayer<K, M, Typed<Req, Res, Err>>;

impl<K, M> LimitLayer<K, M> {
    /// Makes this a layer for a service with its own request, response and error types. See
    /// [`TypedLayer`].
    ///
    /// Call it before the hooks, because those that come earlier read HTTP.
    #[track_caller]
    pub fn typed<Req: 'static, Res: 'static, Err: From<Rejection> + 'static>(
        self,
    ) -> TypedLayer<K, Req, Res, Err, M> {
        self.typed_with(|rejection| rejection.into())
    }

    /// [`typed`](Self::typed), for an error type that is not `From<Rejection>`, such as that of another crate.
    ///
    /// ```
    /// use std::io;
    /// use tower::{Layer, ServiceExt, service_fn};
    /// use tower_weir::BulkheadLayer;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let closed = BulkheadLayer::new(0).typed_with(|rejection| io::Error::new(io::ErrorKind::ResourceBusy, rejection));
    /// let read = closed.layer(service_fn(tokio::fs::read));
    /// assert_eq!(read.oneshot("notes.txt").await.unwrap_err().kind(), io::ErrorKind::ResourceBusy);
    /// # }
    /// ```
    #[track_caller]
    pub fn typed_with<Req: 'static, Res: 'static, Err: 'static>(
        self,
        into_error: impl Fn(Rejection) -> Err + Send + Sync + 'static,
    ) -> TypedLayer<K, Req, Res, Err, M> {
        self.blueprint.check(Setting::Typed);
        let blueprint = self
            .blueprint
            .for_protocol::<Typed<Req, Res, Err>>(Arc::new(into_error));
        LimitLayer::from_blueprint(blueprint)
    }
}

fn infallible<Req, T>(hook: impl Fn(&Req) -> T + Send + Sync + 'static) -> RequestHook<Req, T> {
    Arc::new(move |req| Ok(hook(req)))
}

impl<K, Req: 'static, Res: 'static, Err: 'static> TypedLayer<K, Req, Res, Err> {
    /// [`LimitLayer::key`].
    #[track_caller]
    pub fn key(self, hook: impl Fn(&Req) -> Option<Key> + Send + Sync + 'static) -> Self {
        self.key_by(for_key(hook))
    }

    /// [`LimitLayer::cost`].
    #[track_caller]
    pub fn cost(self, hook: impl Fn(&Req) -> u64 + Send + Sync + 'static) -> Self {
        let hook = infallible(move |req| (hook(req), Unit::Any));
        self.set(Setting::Cost, |rule| rule.hooks.cost = Some(hook.clone()))
    }
}

impl<Req: 'static, Res: 'static, Err: 'static> TypedLayer<Rate, Req, Res, Err> {
    /// [`RateLayer::plan`](crate::RateLayer::plan).
    #[track_caller]
    pub fn plan(self, hook: impl Fn(&Req) -> Option<Quota> + Send + Sync + 'static) -> Self {
        let hook = Arc::new(move |req: &Req, _| Ok(hook(req).map(Plan::Quota)));
        self.set(Setting::Plan, |rule| rule.hooks.plan = Some(hook.clone()))
    }
}

impl<Req: 'static, Res: 'static, Err: 'static, M> TypedLayer<Rate, Req, Res, Err, M> {
    /// [`RateLayer::settle`](crate::RateLayer::settle).
    #[track_caller]
    pub fn settle(
        self,
        hook: impl Fn(&Result<Res, Err>) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        let hook = Arc::new(hook);
        self.set(Setting::Settle, |rule| {
            rule.hooks.settle = Some(hook.clone())
        })
    }

    /// [`RateLayer::obey_retry_after`](crate::RateLayer::obey_retry_after). The hook says how long a
    /// pause the far side asked for, if it asked for one.
    #[track_caller]
    pub fn obey_retry_after(
        self,
        cap: Duration,
        hook: impl Fn(&Result<Res, Err>) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        let hook = capped(cap, hook);
        self.set(Setting::ObeyRetryAfter, |rule| {
            rule.hooks.pause = Some(hook.clone())
        })
    }

    /// [`RateLayer::obey_remaining`](crate::RateLayer::obey_remaining). The hook says how much the provider has left
    /// and the time until that resets, if the result tells.
    #[track_caller]
    pub fn obey_remaining(
        self,
        cap: Duration,
        hook: impl Fn(&Result<Res, Err>) -> Option<(u64, Duration)> + Send + Sync + 'static,
    ) -> Self {
        let hook = capped_count(cap, hook);
        self.set(Setting::ObeyRemaining, |rule| {
            rule.hooks.remaining = Some(hook.clone())
        })
    }

    /// [`RateLayer::adapt_to_refusals`](crate::RateLayer::adapt_to_refusals). The hook says whether the
    /// far side refused the call for coming too fast.
    #[track_caller]
    pub fn adapt_to_refusals(
        self,
        hook: impl Fn(&Result<Res, Err>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let hook = Arc::new(move |result: &Result<Res, Err>| Some(hook(result)));
        self.set(Setting::AdaptToRefusals, |rule| {
            rule.hooks.throttled = Some(hook.clone())
        })
    }
}

impl<Req: 'static, Res: 'static, Err: 'static> TypedLayer<Concurrency, Req, Res, Err> {
    /// [`BulkheadLayer::plan`](crate::BulkheadLayer#method.plan).
    #[track_caller]
    pub fn plan(self, hook: impl Fn(&Req) -> Option<u64> + Send + Sync + 'static) -> Self {
        let hook = Arc::new(move |req: &Req, _| Ok(hook(req).map(Plan::Slots)));
        self.set(Setting::Plan, |rule| rule.hooks.plan = Some(hook.clone()))
    }

    /// [`BulkheadLayer::priority`](crate::BulkheadLayer::priority).
    #[track_caller]
    pub fn priority(self, hook: impl Fn(&Req) -> Priority + Send + Sync + 'static) -> Self {
        let hook = infallible(hook);
        self.set(Setting::Priority, |rule| {
            rule.hooks.priority = Some(hook.clone())
        })
    }

    /// [`BulkheadLayer::tenant`](crate::BulkheadLayer::tenant).
    #[track_caller]
    pub fn tenant(self, hook: impl Fn(&Req) -> Option<Key> + Send + Sync + 'static) -> Self {
        let hook = for_key(hook);
        self.set(Setting::Tenant, |rule| {
            rule.hooks.tenant = Some(hook.clone())
        })
    }

    /// [`BulkheadLayer::tenant_weight`](crate::BulkheadLayer::tenant_weight).
    #[track_caller]
    pub fn tenant_weight(self, hook: impl Fn(&Req) -> u32 + Send + Sync + 'static) -> Self {
        let hook = infallible(hook);
        self.set(Setting::TenantWeight, |rule| {
            rule.hooks.tenant_weight = Some(hook.clone())
        })
    }
}

impl<Req: 'static, Res: 'static, Err: 'static, M> TypedLayer<Concurrency, Req, Res, Err, M> {
    /// [`BulkheadLayer::outcome`](crate::BulkheadLayer::outcome). Without it, every `Ok` is a success
    /// and every `Err` a failure.
    #[track_caller]
    pub fn outcome(
        self,
        hook: impl Fn(&Result<Res, Err>) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let hook = Arc::new(hook);
        self.set(Setting::Outcome, |rule| {
            rule.hooks.outcome = Some(hook.clone())
        })
    }
}

impl<S, K, Req, Res, Err, M: Mode> Layer<S> for TypedLayer<K, Req, Res, Err, M>
where
    S: Service<Req, Response = Res, Error = Err>,
{
    type Service = TypedService<S, Req, M>;

    fn layer(&self, inner: S) -> Self::Service {
        TypedService {
            limited: LimitService::new(inner, self.policy.clone()),
        }
    }
}
