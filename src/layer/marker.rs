//! The type parameters of a [`LimitLayer`](super::LimitLayer).
//!
//! Builder calls choose them, and they need naming only in a signature:
//!
//! ```
//! use std::time::Duration;
//! use tower_weir::marker::{Backpressure, Errors, HttpRequest, InCall, Responses};
//! use tower_weir::{Key, Quota, RateLayer};
//!
//! fn for_jobs() -> RateLayer<Backpressure, Errors> {
//!     RateLayer::new(Quota::per_second(5)).backpressure(Duration::MAX).with_errors()
//! }
//!
//! fn for_each_user() -> RateLayer<InCall, Responses, HttpRequest> {
//!     RateLayer::new(Quota::per_second(5)).key(|req| req.headers.get("x-user").map(Key::new))
//! }
//! ```

use http::request::Parts;
use http::{HeaderMap, Request};

/// The layer limits how often requests start.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rate;

/// The layer limits how many requests run at once.
#[derive(Debug)]
#[non_exhaustive]
pub struct Concurrency;

/// Requests are decided in `call`, and wait in the response future. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct InCall;

/// Requests wait in `poll_ready`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backpressure;

/// A refusal is an HTTP or gRPC response. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct Responses;

/// A refusal is an error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Errors;

/// No setting looks at the request. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct AnyRequest;

/// A setting looks at the request, which must therefore be an [`http::Request`].
#[derive(Debug)]
#[non_exhaustive]
pub struct HttpRequest;

/// What the markers mean to the admission path. Users can neither name nor implement these.
pub(super) mod sealed {
    use super::*;

    #[diagnostic::on_unimplemented(
        message = "`{S}` must be `Clone` to go inside this layer",
        note = "a layer with `.backpressure(..)` takes a service that is not `Clone`"
    )]
    pub trait Mode<S> {
        const BACKPRESSURE: bool;

        /// Gives up what `poll_ready` reserved in `inner`, and returns a clone to use later.
        fn let_go(inner: &mut S) -> Option<S>;
    }

    impl<S: Clone> Mode<S> for InCall {
        const BACKPRESSURE: bool = false;

        fn let_go(inner: &mut S) -> Option<S> {
            *inner = inner.clone();
            Some(inner.clone())
        }
    }

    impl<S> Mode<S> for Backpressure {
        const BACKPRESSURE: bool = true;

        fn let_go(_: &mut S) -> Option<S> {
            None
        }
    }

    #[diagnostic::on_unimplemented(
        message = "this layer looks at the request, so it needs an `http::Request`, not `{Req}`"
    )]
    pub trait Inspect<Req> {
        fn headers(req: &Req) -> Option<&HeaderMap>;
        fn with_parts(req: Req, f: impl FnOnce(&mut Parts)) -> Req;
    }

    impl<Req> Inspect<Req> for AnyRequest {
        fn headers(_: &Req) -> Option<&HeaderMap> {
            None
        }

        fn with_parts(req: Req, _: impl FnOnce(&mut Parts)) -> Req {
            req
        }
    }

    impl<B> Inspect<Request<B>> for HttpRequest {
        #[inline]
        fn headers(req: &Request<B>) -> Option<&HeaderMap> {
            Some(req.headers())
        }

        #[inline]
        fn with_parts(req: Request<B>, f: impl FnOnce(&mut Parts)) -> Request<B> {
            let (mut parts, body) = req.into_parts();
            f(&mut parts);
            Request::from_parts(parts, body)
        }
    }
}
