//! The settings that both kinds of layer have.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use tower_layer::Layer;

use super::conflicts::Setting;
use crate::http::address::ClientAddress;
use crate::http::path::{self, Prefixes};
use crate::key::Key;
use crate::layer::marker::sealed::Mode;
use crate::layer::marker::{
    AnyRequest, Backpressure, Errors, HttpRequest, InCall, ReadBodies, Responses,
};
use crate::layer::policy::Policy;
use crate::layer::rule::{self, Live, Rule, wait_nanos};
use crate::layer::service::LimitService;
use crate::limit::interface::Limit;
use crate::limit::shadow::Shadow;
use crate::limit::snapshot::Snapshot;
use crate::rejection::Rejection;

/// The type behind [`RateLayer`](crate::RateLayer) and [`BulkheadLayer`](crate::BulkheadLayer).
/// Start from one of those.
///
/// The limit's state is made with the layer. Every clone, route and connection under one layer
/// value counts against that one limit. The type parameters are [markers](crate::marker).
///
/// The inner service must be `Clone`, unless the layer uses `backpressure`. It must take and return
/// `http` types, unless the layer uses [`with_errors`](Self::with_errors).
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
/// [guide](crate::guide::combinations) lists these pairs. A second key or a second `.only` panics too.
/// Any other call that is repeated replaces the earlier setting.
#[must_use = "a layer does nothing until it wraps a service"]
pub struct LimitLayer<K, Q = AnyRequest, M = InCall, R = Responses> {
    pub(super) policy: Arc<Policy>,
    markers: PhantomData<(K, Q, M, R)>,
}

impl<K, Q, M, R> LimitLayer<K, Q, M, R> {
    pub(crate) fn over(limit: impl Limit) -> Self {
        Self::with_policy(Policy::of(Rule::new(Arc::new(limit))))
    }

    pub(crate) fn with_policy(policy: Arc<Policy>) -> Self {
        Self {
            policy,
            markers: PhantomData,
        }
    }

    #[track_caller]
    pub(super) fn set<Q2, M2, R2>(
        self,
        setting: impl Into<Option<Setting>>,
        change: impl FnMut(&mut Rule),
    ) -> LimitLayer<K, Q2, M2, R2> {
        LimitLayer::with_policy(self.policy.set(setting, change))
    }

    fn limit(&self) -> &Shadow {
        &self.policy.rules[0].limit
    }

    /// The limiter, if it is a `T`.
    pub(crate) fn limiter_as<T: Clone + 'static>(&self) -> Option<T> {
        (&*self.limit().inner as &dyn Any).downcast_ref().cloned()
    }

    /// Lets a request queue inside its response future, and refuses it after `max`.
    ///
    /// An outer timeout counts this wait. A gRPC call never waits past its `grpc-timeout`, and the time
    /// that it waited is taken off that header before the inner service sees it.
    ///
    /// `max` does not cover the wait for the inner service to be ready. Zero refuses at once, and only
    /// [`Duration::MAX`] waits for ever.
    #[track_caller]
    pub fn wait(self, max: Duration) -> Self {
        self.set(Setting::Wait, |rule| {
            rule.max_wait = Live::new(wait_nanos(max))
        })
    }

    /// Keeps `poll_ready` pending until there is room. The inner service need not be `Clone`.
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
    pub fn backpressure(self, max: Duration) -> LimitLayer<K, Q, Backpressure, R> {
        self.set(Setting::Backpressure, |rule| {
            rule.max_wait = Live::new(wait_nanos(max))
        })
    }

    /// Lets at most `max` requests wait in this layer and its clones, over all keys. The default is
    /// 1,024.
    ///
    /// When the queue is full, a newcomer takes the place of a waiter that has a lower
    /// [priority](crate::BulkheadLayer::priority), or whose key or tenant has more waiters than its
    /// own. So no key can take every place. If there is no such waiter, the newcomer is refused.
    pub fn max_queue(self, max: usize) -> Self {
        self.set(None, |rule| rule.max_queue = Live::new(max as u64))
    }

    /// Makes a refusal an error that downcasts to [`Rejection`], so that the layer serves any
    /// `Service<Req>`. axum allows no errors, so leave this out there. To read keys and costs from your own
    /// request type, or to keep your own error type, use [`typed`](Self::typed).
    ///
    /// It cannot see a body, so a slot is freed when the response future ends. With the `tonic`
    /// feature, tonic turns the error into the right gRPC code, but sends no pushback.
    ///
    /// ```
    /// use tower::{Layer, ServiceExt, service_fn};
    /// use tower_weir::{BulkheadLayer, Rejection};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let double = service_fn(async |n: u32| Ok::<_, std::io::Error>(n * 2));
    /// let closed = BulkheadLayer::new(0).with_errors().layer(double);
    /// assert!(closed.oneshot(21).await.unwrap_err().is::<Rejection>());
    /// # }
    /// ```
    #[track_caller]
    pub fn with_errors(self) -> LimitLayer<K, Q, M, Errors> {
        self.set(Setting::WithErrors, |_| {})
    }

    /// Reads the body of a refused request and throws it away, so that the client keeps its
    /// connection. Use it on a server that takes uploads or gRPC calls.
    ///
    /// Without it, an HTTP/1 client that is still uploading gets a broken pipe and never sees its
    /// refusal. An HTTP/2 server closes the whole connection, with the admitted calls on it, after a
    /// few thousand bodies have gone unread.
    ///
    /// The refusal is sent at once, and a task reads up to 4 MiB for up to 5 seconds. The request
    /// body must be [`Send`] and `'static`, as those of axum, hyper and tonic are. A request with
    /// `Expect: 100-continue` is not read, because its client has not sent the body.
    ///
    /// ```
    /// let layer = tower_weir::BulkheadLayer::new(8).read_refused_bodies();
    /// let app: axum::Router = axum::Router::new().fallback("hello").layer(layer);
    /// ```
    #[track_caller]
    pub fn read_refused_bodies(self) -> LimitLayer<K, Q, M, ReadBodies> {
        self.set(Setting::ReadRefusedBodies, |_| {})
    }

    /// Answers refusals with the hook's response, for gRPC too, so the hook must set the status.
    /// Nothing is added to it but the `RateLimit` headers, if the layer was asked for those, and a
    /// reply to HEAD loses its body.
    ///
    /// ```
    /// let layer = tower_weir::BulkheadLayer::new(8).on_refusal(|rejection, _req| {
    ///     let mut response = http::Response::builder().status(rejection.status());
    ///     if let Some(wait) = rejection.retry_after() {
    ///         response = response.header("retry-after", wait.as_secs() + 1);
    ///     }
    ///     response.body(r#"{"error":"busy"}"#.into()).unwrap()
    /// });
    /// ```
    #[track_caller]
    pub fn on_refusal(
        self,
        hook: impl Fn(&Rejection, &Parts) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        Self::with_policy(self.policy.set_on_refusal(Arc::new(hook)))
    }

    /// Says how many tokens or slots a request takes. One of cost 0 passes untouched.
    #[track_caller]
    pub fn cost(
        self,
        hook: impl Fn(&Parts) -> u64 + Send + Sync + 'static,
    ) -> LimitLayer<K, HttpRequest, M, R> {
        let hook = rule::hook(hook);
        self.set(Setting::Cost, |rule| rule.request.cost = hook.clone())
    }

    /// Limits only these paths and all below them. Other requests pass untouched.
    ///
    /// Paths are compared segment by segment. Percent-encoding, doubled slashes and dot segments do
    /// not get a request past the limit. Inside axum's `Router::nest` the prefix is already gone, so write `/users` and not `/api/users`.
    ///
    /// ```
    /// // One gRPC method, one whole gRPC service, and one HTTP subtree.
    /// let paths = ["/shop.Cart/Export", "/shop.Search", "/reports"];
    /// let layer = tower_weir::BulkheadLayer::new(8).only(paths);
    /// ```
    ///
    /// # Panics
    ///
    /// If there is no path, or one does not start with `/`, or holds a wildcard, or the layer
    /// already has paths.
    #[track_caller]
    pub fn only(
        self,
        paths: impl IntoIterator<Item: Into<String>>,
    ) -> LimitLayer<K, HttpRequest, M, R> {
        let paths: Vec<String> = paths.into_iter().map(Into::into).collect();
        assert!(
            !paths.is_empty(),
            "`.only` with no paths would limit nothing"
        );
        for prefix in &paths {
            if let Err(error) = path::check_prefix(prefix) {
                panic!("`.only`: {error}");
            } else if let Some(doubt) = path::doubt_prefix(prefix) {
                self.limit().common().observer.warn(doubt);
            }
        }
        let paths = Prefixes::new(paths.iter().map(String::as_str));
        self.set(Setting::Only, |rule| {
            rule.request.only = Some(paths.clone())
        })
    }

    /// Gives each key a limit of its own. Requests without a key share one.
    ///
    /// Every made-up key gets a fresh limit, so take it from something that has been verified. See
    /// the [guide](crate::guide::keys).
    ///
    /// ```
    /// use tower_weir::{Key, Quota, RateLayer};
    ///
    /// #[derive(Clone)]
    /// struct User(String); // put there by your authentication layer
    ///
    /// let layer = RateLayer::new(Quota::per_minute(60))
    ///     .key(|req| req.extensions.get().map(|User(name)| Key::new(name)))
    ///     .max_keys(1_000_000);
    /// ```
    #[track_caller]
    pub fn key(
        self,
        hook: impl Fn(&Parts) -> Option<Key> + Send + Sync + 'static,
    ) -> LimitLayer<K, HttpRequest, M, R> {
        let hook = rule::hook(hook);
        self.set(Setting::Key, |rule| rule.request.key = hook.clone())
    }

    /// Gives each client address a limit of its own.
    ///
    /// If the server supplies no address, requests are refused with a 500 that names the fix.
    ///
    /// ```
    /// use tower_weir::{ClientAddress, Quota, RateLayer};
    ///
    /// let layer = RateLayer::new(Quota::per_second(20)).key_by_address(ClientAddress::new());
    /// ```
    #[track_caller]
    pub fn key_by_address(self, address: ClientAddress) -> LimitLayer<K, HttpRequest, M, R> {
        assert!(
            !address.names_a_header_in_vain(),
            "`.forwarded_header` is never believed without `.trusted_proxies`"
        );
        self.set(Setting::KeyByAddress, |rule| {
            rule.request.address = Some(address.clone())
        })
    }

    /// Sets how many keys the limiter holds, for everyone who shares it. The default is 100,000.
    pub fn max_keys(self, max: usize) -> Self {
        self.limit().set_max_keys(max);
        self
    }

    /// Puts a handle into each request's extensions: a [`Slot`](crate::Slot) from a bulkhead, or a
    /// [`Charge`](crate::Charge) from a rate limit. It costs a few allocations.
    pub fn with_handle(self) -> LimitLayer<K, HttpRequest, M, R> {
        self.set(None, |rule| rule.response.handle = true)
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
        self.set(None, |rule| {
            rule.limit = Shadow::new(rule.limit.inner.clone(), on)
        })
    }

    /// Switches [shadow mode](Self::shadow) in this layer, its clones and their running services.
    /// Switching it on lets through every request that is waiting.
    pub fn set_shadow(&self, on: bool) {
        self.limit().set(on);
    }

    /// The state and counts of the layer's limiter.
    pub fn snapshot(&self) -> Snapshot {
        self.limit().snapshot()
    }

    /// Makes the limiter refuse all waiters and newcomers from now on, with a 503 that a client can
    /// retry on another replica. A drain cannot be undone. Requests that the layer does not limit still
    /// pass, such as those outside [`only`](Self::only) or under shadow mode.
    ///
    /// The future ends when a bulkhead has no work in flight. A rate limit does not know what is
    /// running, so its future ends at once.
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
    pub fn drain(&self) -> impl Future<Output = ()> + Send + Sync + use<K, Q, M, R> {
        self.policy.drain()
    }
}

impl<S, K, Q, M: Mode, R> Layer<S> for LimitLayer<K, Q, M, R> {
    type Service = LimitService<S, Q, M, R>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.policy.clone())
    }
}

impl<K, Q, M, R> Clone for LimitLayer<K, Q, M, R> {
    fn clone(&self) -> Self {
        Self::with_policy(self.policy.clone())
    }
}

impl<K, Q, M, R> fmt::Debug for LimitLayer<K, Q, M, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitLayer")
            .field("limiter", &self.policy)
            .finish_non_exhaustive()
    }
}
