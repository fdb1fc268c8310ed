//! The settings that read an HTTP request or word its refusal.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::blueprint::Blueprint;
use super::common::LimitLayer;
use super::conflicts::Setting;
use crate::http::address::ClientAddress;
use crate::http::head::Head;
use crate::http::path::Strictness;
use crate::http::pattern::{check_prefix, doubt_prefix};
use crate::http::pattern_set::PatternSet;
use crate::key::Key;
use crate::layer::hooks::{RequestHook, either, for_key};
use crate::layer::marker::{Errors, InCall, Responses, WrappedBodies};
use crate::layer::protocol::{HttpWording, Protocol};
use crate::limit::decision::Unit;
use crate::rejection::Rejection;

pub(super) fn hook<T>(f: impl Fn(&Parts) -> T + Send + Sync + 'static) -> RequestHook<Head, T> {
    Arc::new(move |head| Ok(f(&head.parts)))
}

pub(super) fn key_hook(
    f: impl Fn(&Parts) -> Option<Key> + Send + Sync + 'static,
) -> RequestHook<Head, Option<Key>> {
    for_key(move |head: &Head| f(&head.parts))
}

fn add_paths(hook: &mut Option<RequestHook<Head, bool>>, paths: &Arc<PatternSet>) {
    let paths = paths.clone();
    let added: RequestHook<Head, _> = Arc::new(move |head| Ok(paths.covers(head)));
    *hook = either(hook.take(), Some(added));
}

impl<K, W> LimitLayer<K, InCall, Responses, W> {
    /// Says how many tokens or slots a request takes. One of cost 0 passes untouched.
    #[track_caller]
    pub fn cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        let hook = hook(move |req| (cost(req), Unit::Any));
        self.set(Setting::Cost, |rule| rule.hooks.cost = Some(hook.clone()))
    }

    /// Limits only these paths and all below them. Other requests pass untouched.
    ///
    /// Paths are compared segment by segment. Percent-encoding, doubled slashes and dot segments do
    /// not get a request past the limit. Inside axum's `Router::nest`, a path may be whole
    /// (with the `axum` feature) or lack the prefix.
    ///
    /// ```
    /// // One gRPC method, one whole gRPC service, and one HTTP subtree.
    /// let paths = ["/shop.Cart/Export", "/shop.Search", "/reports"];
    /// let layer = tower_weir::BulkheadLayer::new(8).only(paths);
    /// ```
    ///
    /// # Panics
    ///
    /// If there is no path, or one does not start with `/`, or holds a wildcard.
    #[track_caller]
    pub fn only(self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        let paths = self.checked_paths("only", paths);
        assert!(
            !paths.is_empty(),
            "`.only` with no paths would limit nothing"
        );
        let paths = Arc::new(PatternSet::of_prefixes(Strictness::AnyReading, paths));
        self.set(Setting::Only, |rule| {
            add_paths(&mut rule.hooks.only, &paths)
        })
    }

    /// Leaves out these paths and all below them, so that a health check passes however busy the service is.
    ///
    /// Paths are written as for [`only`](Self::only). A request is let off only if it is below one of them however
    /// a router reads it, so `/healthz/../search` is still limited.
    ///
    /// ```
    /// let layer = tower_weir::BulkheadLayer::new(64).except(["/healthz", "/grpc.health.v1.Health"]);
    /// ```
    ///
    /// # Panics
    ///
    /// If a path does not start with `/`, or holds a wildcard.
    #[track_caller]
    pub fn except(self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        let paths = self.checked_paths("except", paths);
        let paths = Arc::new(PatternSet::of_prefixes(Strictness::EveryReading, paths));
        self.set(Setting::Except, |rule| {
            add_paths(&mut rule.hooks.except, &paths)
        })
    }

    #[track_caller]
    fn checked_paths(
        &self,
        call: &str,
        paths: impl IntoIterator<Item: Into<String>>,
    ) -> Vec<String> {
        let paths: Vec<String> = paths.into_iter().map(Into::into).collect();
        for prefix in &paths {
            if let Err(error) = check_prefix(prefix) {
                panic!("`.{call}`: {error}");
            }
            if let Some(doubt) = doubt_prefix(prefix)
                && let Some(gate) = self.gates().next()
            {
                gate.observer().warn(doubt);
            }
        }
        paths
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
    pub fn key(self, key: impl Fn(&Parts) -> Option<Key> + Send + Sync + 'static) -> Self {
        self.key_by(key_hook(key))
    }

    /// Gives each client address a limit of its own.
    ///
    /// Behind a proxy, [`ClientAddress`] must be told about it. If the server supplies no address, or a request
    /// comes through an unlisted proxy on a private network, it gets a 500 that names the fix. A proxy that has a public
    /// address or sends no forwarding header looks like a client, so everyone behind it shares one limit.
    ///
    /// Together with [`key`](Self::key), in either order, each pair of an address and a key gets a limit of its own.
    ///
    /// ```
    /// use tower_weir::{ClientAddress, Quota, RateLayer};
    ///
    /// let layer = RateLayer::new(Quota::per_second(20)).key_by_address(ClientAddress::new());
    /// ```
    #[track_caller]
    pub fn key_by_address(self, address: ClientAddress) -> Self {
        if let Err(cause) = address.check() {
            panic!("{cause}");
        }
        for origin in self.blueprint.origins() {
            origin.note_address(&address);
        }
        let hook: RequestHook<Head, _> = Arc::new(move |head| head.address_key(&address));
        // The address is the first part, whichever call came first.
        self.set(Setting::KeyByAddress, |rule| {
            let replaced = usize::from(rule.gate.settings.has(Setting::KeyByAddress));
            rule.hooks.key.splice(..replaced, [hook.clone()]);
        })
    }
}

impl<K, P: Protocol + 'static, W> LimitLayer<K, InCall, P, W> {
    #[track_caller]
    pub(super) fn key_by(self, hook: RequestHook<P::Head, Option<Key>>) -> Self {
        self.set(Setting::Key, |rule| {
            let kept = usize::from(rule.gate.settings.has(Setting::KeyByAddress));
            rule.hooks.key.splice(kept.., [hook.clone()]);
        })
    }
}

impl<K, M, W> LimitLayer<K, M, Responses, W> {
    /// Puts a handle into each request's extensions: a [`Slot`](crate::Slot) from a bulkhead, or a
    /// [`Charge`](crate::Charge) from a rate limit. It costs a few allocations.
    #[track_caller]
    pub fn with_handle(self) -> Self {
        self.set(Setting::Handle, |_| {})
    }

    /// Words refusals in your own way. With the `axum` feature, `on_refusal_axum` takes anything that a handler
    /// could return.
    ///
    /// The layer adds what the hook leaves out: `Retry-After`, and the refusal's status in place of a 200. A gRPC
    /// client gets a gRPC refusal with the hook's headers, and without its body. To send a 200, or no `Retry-After`,
    /// start from [`Rejection::to_response`] and change that.
    ///
    /// ```
    /// let layer = tower_weir::BulkheadLayer::new(8)
    ///     .on_refusal(|_rejection, _req| http::Response::new("Please try again later.".into()));
    /// ```
    #[track_caller]
    pub fn on_refusal(
        self,
        hook: impl Fn(&Rejection, &Parts) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        let layer: Self = self.set(Setting::OnRefusal, |_| {});
        layer.reword(|wording| wording.on_refusal = Some(Arc::new(hook)))
    }

    /// Drops the body of a refused request unread, for a server that would rather lose the connection than
    /// receive that upload.
    ///
    /// Otherwise a layer in a server [reads and discards](crate::guide::overload#refused-bodies) that body,
    /// so that the client gets its answer and the connection lives.
    pub fn drop_refused_bodies(self) -> Self {
        self.reword(|wording| wording.drops_bodies = true)
    }

    /// Says that the layer limits outgoing calls. A proxy needs this, because the requests that it
    /// forwards still look like a server's. So does a client that marks its requests as HTTP/2 and sends axum's `Body`.
    ///
    /// The layer then reads no refused body, cuts no stalled request, and keeps its waiters in order.
    pub fn client_side(self) -> Self {
        self.reword(|wording| wording.is_client_side = true)
    }

    fn reword(self, change: impl FnOnce(&mut HttpWording)) -> Self {
        let mut blueprint = Blueprint::clone(&self.blueprint);
        change(&mut blueprint.wording);
        Self::from_blueprint(blueprint)
    }
}

impl<K, M> LimitLayer<K, M> {
    /// Hands the inner service a [`RequestBody`](crate::RequestBody), so that a bulkhead can see an upload
    /// [stall](crate::BulkheadLayer::stall_timeout) or [grow](crate::BulkheadLayer::cost_by_body).
    ///
    /// A server needs this if its bodies are hyper's own, as in plain hyper or around a whole axum `Router`. With the
    /// features `axum` and `tonic`, a layer inside those frameworks wraps their bodies without it. The layer takes
    /// this call as proof that it is in a server.
    ///
    /// ```
    /// use hyper_util::service::TowerToHyperService;
    /// use tower::ServiceBuilder;
    /// use tower_weir::BulkheadLayer;
    ///
    /// let limited = ServiceBuilder::new()
    ///     .layer(BulkheadLayer::new(64).wrap_bodies())
    ///     .service(axum::Router::<()>::new());
    /// let for_hyper = TowerToHyperService::new(limited);
    /// ```
    pub fn wrap_bodies(self) -> LimitLayer<K, M, Responses, WrappedBodies> {
        LimitLayer::from_blueprint(Blueprint::clone(&self.blueprint))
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
    pub fn with_errors(self) -> LimitLayer<K, M, Errors> {
        self.blueprint.check(Setting::WithErrors);
        LimitLayer::from_blueprint(self.blueprint.for_protocol(()))
    }
}
