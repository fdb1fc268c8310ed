//! The vocabulary that both layers share.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use tower_layer::Layer;

use super::LimitService;
use super::marker::sealed::Mode;
use super::marker::{AnyRequest, Backpressure, Draining, Errors, HttpRequest, InCall, Responses};
use super::policy::{Live, Policy, wait_nanos};
use crate::limiter::{Limiter, Snapshot};
use crate::protocol::{ClientAddress, path};
use crate::value::{Key, Rejection};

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
/// A builder call panics if it contradicts an earlier one, and names both. The
/// [guide](crate::guide::combinations) has the table. A second key or `.only` panics too, and any
/// other call that is repeated replaces its setting.
#[must_use = "a layer does nothing until it wraps a service"]
pub struct LimitLayer<K, Q = AnyRequest, M = InCall, R = Responses> {
    policy: Arc<Policy>,
    markers: PhantomData<(K, Q, M, R)>,
}

impl<K, Q, M, R> LimitLayer<K, Q, M, R> {
    pub(super) fn over(limiter: Limiter) -> Self {
        Self::with_policy(Arc::new(Policy::new(limiter)))
    }

    pub(crate) fn with_policy(policy: Arc<Policy>) -> Self {
        Self { policy, markers: PhantomData }
    }

    #[track_caller]
    pub(super) fn set<Q2, M2, R2>(
        mut self,
        change: impl FnOnce(&mut Policy),
    ) -> LimitLayer<K, Q2, M2, R2> {
        let policy = Arc::make_mut(&mut self.policy);
        change(policy);
        policy.seal();
        LimitLayer::with_policy(self.policy)
    }

    /// Lets a request queue inside its response future, and refuses it after `max`.
    ///
    /// An outer timeout sees this wait, and a gRPC call never waits past its `grpc-timeout`. `max`
    /// does not cover the inner service's own readiness. Zero refuses at once, and only
    /// [`Duration::MAX`] waits for ever.
    #[track_caller]
    pub fn wait(self, max: Duration) -> Self {
        self.set(|policy| (policy.wait, policy.max_wait) = (true, Live::new(wait_nanos(max))))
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
        self.set(|policy| {
            (policy.backpressure, policy.max_wait) = (true, Live::new(wait_nanos(max)))
        })
    }

    /// Lets at most `max` requests wait in this layer and its clones, over all keys. The default is
    /// 1,024. The next is refused at once, unless it outranks a waiter.
    pub fn max_queue(self, max: usize) -> Self {
        self.set(|policy| policy.max_queue = Live::new(max as u64))
    }

    /// Makes a refusal an error that downcasts to [`Rejection`], so that the layer serves any
    /// `Service<Req>`. axum allows no errors, so leave this out there.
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
        self.set(|policy| policy.errors = true)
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
    /// let layer = tower_weir::BulkheadLayer::new(8).drain_refused();
    /// let app: axum::Router = axum::Router::new().fallback("hello").layer(layer);
    /// ```
    #[track_caller]
    pub fn drain_refused(self) -> LimitLayer<K, Q, M, Draining> {
        self.set(|policy| policy.drains = true)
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
        self.set(|policy| policy.on_refusal = Some(Arc::new(hook)))
    }

    /// Says how many tokens or slots a request takes. One of cost 0 passes untouched.
    #[track_caller]
    pub fn cost(
        self,
        hook: impl Fn(&Parts) -> u64 + Send + Sync + 'static,
    ) -> LimitLayer<K, HttpRequest, M, R> {
        self.set(|policy| policy.cost = Some(Arc::new(hook)))
    }

    /// Limits only these paths and all below them. Other requests pass untouched.
    ///
    /// Paths are compared as the layer sees them, segment by segment, without decoding. Inside
    /// axum's `Router::nest` the prefix is already gone, so write `/users` and not `/api/users`.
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
        assert!(!paths.is_empty(), "`.only` with no paths would limit nothing");
        if let Err(error) = paths.iter().try_for_each(|prefix| path::check(prefix)) {
            panic!("`.only`: {error}");
        }
        assert!(
            self.policy.paths.is_none(),
            "`.only` cannot follow another `.only` or the limits file's `only`: give one list"
        );
        self.set(|policy| policy.paths = Some(paths))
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
        self.assert_has_no_key(".key");
        self.set(|policy| policy.key = Some(Arc::new(hook)))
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
        self.assert_has_no_key(".key_by_address");
        self.set(|policy| policy.address = Some(address))
    }

    #[track_caller]
    fn assert_has_no_key(&self, call: &str) {
        assert!(
            self.policy.key.is_none() && self.policy.address.is_none(),
            "`{call}` cannot follow a `.key`, a `.key_by_address` or the limits file's `key`: \
             a request has one key; stack two layers"
        );
    }

    /// Sets how many keys the limiter holds, for everyone who shares it. The default is 100,000.
    pub fn max_keys(self, max: usize) -> Self {
        self.policy.limiter.set_max_keys(max);
        self
    }

    /// Puts a handle into each request's extensions: a [`Slot`](crate::Slot) from a bulkhead, or a
    /// [`Charge`](crate::Charge) from a rate limit. It costs a few allocations.
    pub fn with_handle(self) -> LimitLayer<K, HttpRequest, M, R> {
        self.set(|policy| policy.handle = true)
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
        self.set(|policy| policy.shadow = Live::new(on.into()))
    }

    /// Switches [shadow mode](Self::shadow) in this layer, its clones and their running services.
    pub fn set_shadow(&self, on: bool) {
        self.policy.shadow.set(on.into());
    }

    /// The state and counts of the layer's limiter.
    pub fn snapshot(&self) -> Snapshot {
        self.policy.limiter.snapshot()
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
        f.debug_struct("LimitLayer").field("limiter", &self.policy.limiter).finish_non_exhaustive()
    }
}
