//! The settings that every layer has.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;

use super::blueprint::Blueprint;
use super::conflicts::{Setting, Settings};
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::{
    Backpressure, Concurrency, Errors, InCall, Rate, Responses, SameBodies, WrappedBodies,
};
use crate::layer::policy::PolicyRef;
use crate::layer::protocol::{HttpWording, Protocol};
use crate::layer::readiness::Mode;
use crate::layer::rule::{Gate, Rule};
use crate::layer::service::LimitService;
use crate::layer::wrap_bodies::WrapBodies;
use crate::limit::drain::drain;
use crate::limit::interface::Limit;
use crate::limit::snapshot::Snapshot;

/// The type behind [`RateLayer`](crate::RateLayer), [`BulkheadLayer`](crate::BulkheadLayer) and the layers
/// that are made from them. Start from one of those two.
///
/// The limit's state is made with the layer. Every clone, route and connection under one layer
/// value counts against that one limit. The type parameters are [markers](crate::marker).
///
/// The inner service must be `Clone`, unless the layer uses `backpressure`. It must take and return
/// `http` types, unless the layer uses [`typed`](Self::typed) or [`with_errors`](Self::with_errors).
///
/// | When there is no room | Call | For |
/// |---|---|---|
/// | refuse at once | nothing | the edge of a service |
/// | queue in the response future | [`wait`](Self::wait) | short bursts, inner dependencies |
/// | stay `Pending` in `poll_ready` | [`backpressure`](Self::backpressure) | clients, workers, balancers |
///
/// ```
/// use std::time::Duration;
/// use tower_weir::BulkheadLayer;
///
/// let layer = BulkheadLayer::new(32)
///     .wait(Duration::from_millis(100))
///     .max_queue(200)
///     .cost(|req| if req.uri.path() == "/export" { 8 } else { 1 });
///
/// let app: axum::Router = axum::Router::new().fallback("hello").layer(layer);
/// ```
///
/// # Panics
///
/// A builder call panics if it contradicts an earlier one, and the message names both. The
/// [guide](crate::guide::combinations) lists these pairs. A call that is repeated replaces the
/// earlier setting, but `.only` and `.except` add their paths.
#[must_use = "a layer does nothing until it wraps a service"]
pub struct LimitLayer<K, M = InCall, P: Protocol = Responses, W = SameBodies> {
    pub(super) blueprint: Arc<Blueprint<P>>,
    pub(super) policy: PolicyRef<P>,
    markers: PhantomData<(K, M, W)>,
}

/// The kinds of layer that have exactly one limit. Users can neither name nor implement this.
pub trait OneLimit {}

impl OneLimit for Rate {}
impl OneLimit for Concurrency {}

impl<K> LimitLayer<K> {
    pub(super) fn over(limit: AnyLimiter, settings: Settings) -> Self {
        let gate = Gate::new(limit, settings);
        Self::from_blueprint(Blueprint::new(gate, None, HttpWording::default()))
    }
}

impl<K, M, P: Protocol + 'static, W> LimitLayer<K, M, P, W> {
    pub(crate) fn from_blueprint(blueprint: Blueprint<P>) -> Self {
        let blueprint = Arc::new(blueprint);
        Self {
            policy: blueprint.build(),
            blueprint,
            markers: PhantomData,
        }
    }

    /// Applies a builder call to every rule. Clones that were made earlier are left alone.
    #[track_caller]
    pub(super) fn set<M2>(
        self,
        setting: impl Into<Option<Setting>>,
        mut change: impl FnMut(&mut Rule<P>),
    ) -> LimitLayer<K, M2, P, W> {
        let setting = setting.into();
        if let Some(setting) = setting {
            self.blueprint.check(setting);
        }
        let mut blueprint = Blueprint::clone(&self.blueprint);
        for (rule, _) in &mut blueprint.rules {
            change(rule);
            if let Some(setting) = setting {
                rule.gate.settings = rule.gate.settings.with(setting);
            }
        }
        LimitLayer::from_blueprint(blueprint)
    }

    pub(super) fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.blueprint.rules.iter().map(|(rule, _)| &rule.gate)
    }

    /// Lets at most `max` requests wait in this layer and its clones, over all keys. The default is
    /// 1,024.
    ///
    /// When the queue is full, a newcomer takes the place of a waiter that has a lower
    /// [priority](crate::BulkheadLayer::priority), or whose key or tenant has more waiters than its
    /// own. So no key can take every place. If there is no such waiter, the newcomer is refused.
    pub fn max_queue(self, max: usize) -> Self {
        self.set(None, |rule| rule.gate.max_queue = Some(max))
    }

    /// Sets how many keys the limiter holds, for everyone who shares it. The default is 100,000.
    pub fn max_keys(self, max: usize) -> Self {
        for gate in self.gates() {
            gate.limit.set_max_keys(max);
        }
        self
    }

    /// In shadow mode the layer decides and counts as usual, but refuses and delays nothing.
    ///
    /// ```
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// let layer = RateLayer::new(Quota::per_second(100)).shadow(true);
    /// let app: axum::Router = axum::Router::new().fallback("hello").layer(layer.clone());
    ///
    /// // Later, once the count shows that the limit is right:
    /// if layer.snapshot().would_refuse() == 0 {
    ///     layer.set_shadow(false);
    /// }
    /// ```
    pub fn shadow(self, on: bool) -> Self {
        let layer: Self = self.set(None, |rule| rule.gate.shadow = Arc::default());
        layer.set_shadow(on);
        layer
    }

    /// Switches [shadow mode](Self::shadow) in this layer, its clones and their running services.
    /// Switching it on lets through every request that is waiting.
    pub fn set_shadow(&self, on: bool) {
        for gate in self.gates() {
            gate.shadow.set(on);
        }
    }

    /// Makes the limiter refuse all waiters and newcomers from now on, with a 503 that a client can
    /// retry on another replica. A drain cannot be undone. Customers on an unlimited plan are
    /// refused too. Requests still pass if they cost 0, if [`only`](Self::only) or [`except`](Self::except) leaves
    /// them out, and under shadow mode.
    ///
    /// The future ends when a bulkhead has no work in flight. A rate limit does not know what is
    /// running, so its future ends at once. A limit in Redis then also waits until Redis has what it is owed, or
    /// has taken nothing for two seconds.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let layer = tower_weir::BulkheadLayer::new(64);
    /// let app: axum::Router = axum::Router::new().fallback("hello").layer(layer.clone());
    ///
    /// // When it is time to shut down:
    /// layer.drain().await;
    /// # }
    /// ```
    pub fn drain(&self) -> impl Future<Output = ()> + Send + Sync + use<K, M, P, W> {
        drain(self.gates().map(|gate| gate.limit.clone()).collect())
    }
}

impl<K, P: Protocol + 'static, W> LimitLayer<K, InCall, P, W> {
    /// Lets a request queue inside its response future, and refuses it after `max`.
    ///
    /// An outer timeout counts this wait. A gRPC call never waits past its `grpc-timeout`, and the time
    /// that it waited is taken off that header before the inner service sees it.
    ///
    /// A bulkhead serves its waiters in order. But once a request to a server has waited the whole of `max` in
    /// vain, or the queue has overflowed, it serves the newest first until the queue is empty. Under lasting
    /// overload the requests that get through then hardly wait, where they would all have waited for `max`.
    ///
    /// `max` does not cover the wait for the inner service to be ready. Zero refuses at once, and only
    /// [`Duration::MAX`] waits for ever.
    pub fn wait(self, max: Duration) -> Self {
        self.set(None, |rule| rule.gate.max_wait = Some(max))
    }

    /// Keeps `poll_ready` pending until there is room. It replaces [`wait`](Self::wait), and the
    /// inner service need not be `Clone`.
    ///
    /// After `max`, or at once if room cannot come by then, it turns ready, and `call` is refused
    /// if there is still none. A ready service holds its slot or token until it is called or
    /// dropped.
    ///
    /// On a server prefer [`wait`](Self::wait). axum, hyper and tonic poll a service only after a
    /// request has arrived, so this does not slow the socket, and no timeout counts the time.
    ///
    /// ```
    /// use std::time::Duration;
    /// use futures::{StreamExt, stream};
    /// use tower::{Layer, ServiceExt, service_fn};
    /// use tower_weir::{Quota, RateLayer};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let job = service_fn(async |id: u32| Ok::<_, std::io::Error>(id));
    /// let paced = RateLayer::new(Quota::per_second(10)).backpressure(Duration::MAX).with_errors();
    ///
    /// let done: Vec<_> = paced.layer(job).call_all(stream::iter(0..100)).collect().await;
    /// assert!(done.iter().all(Result::is_ok));
    /// # }
    /// ```
    #[track_caller]
    pub fn backpressure(self, max: Duration) -> LimitLayer<K, Backpressure, P, W> {
        self.set(Setting::Backpressure, |rule| rule.gate.max_wait = Some(max))
    }
}

impl<K: OneLimit, M, P: Protocol, W> LimitLayer<K, M, P, W> {
    /// The state and counts of the layer's limiter.
    pub fn snapshot(&self) -> Snapshot {
        let (rule, _) = &self.blueprint.rules[0];
        rule.gate.limit.snapshot()
    }
}

impl<S, K, M: Mode> Layer<S> for LimitLayer<K, M> {
    type Service = LimitService<S, M>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.policy.clone())
    }
}

impl<S, K, M: Mode> Layer<S> for LimitLayer<K, M, Responses, WrappedBodies> {
    type Service = WrapBodies<LimitService<S, M>>;

    fn layer(&self, inner: S) -> Self::Service {
        WrapBodies(LimitService::new(inner, self.policy.clone()))
    }
}

impl<S, K, M: Mode> Layer<S> for LimitLayer<K, M, Errors> {
    type Service = LimitService<S, M, Errors>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.policy.clone())
    }
}

impl<K, M, P: Protocol, W> Clone for LimitLayer<K, M, P, W> {
    fn clone(&self) -> Self {
        Self {
            blueprint: self.blueprint.clone(),
            policy: self.policy.clone(),
            markers: PhantomData,
        }
    }
}

impl<K, M, P: Protocol, W> fmt::Debug for LimitLayer<K, M, P, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitLayer")
            .field("limits", &self.policy)
            .finish_non_exhaustive()
    }
}
