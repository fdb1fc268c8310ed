//! The type parameters of a [`LimitLayer`](super::LimitLayer).
//!
//! Builder calls choose them, and they need naming only in a signature. In order, they say whether
//! a setting reads the request, where requests wait, and what a refusal is.
//!
//! ```
//! use std::time::Duration;
//! use tower_weir::marker::{AnyRequest, Backpressure, Errors, HttpRequest};
//! use tower_weir::{Key, Quota, RateLayer};
//!
//! fn for_each_user() -> RateLayer<HttpRequest> {
//!     RateLayer::new(Quota::per_second(5)).key(|req| req.headers.get("x-user").map(Key::new))
//! }
//!
//! fn for_jobs() -> RateLayer<AnyRequest, Backpressure, Errors> {
//!     RateLayer::new(Quota::per_second(5)).backpressure(Duration::MAX).with_errors()
//! }
//! ```

use std::any::Any;

use http::request::Parts;
use http::{Extensions, HeaderMap, Request};

/// The layer limits how often requests start.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rate;

/// The layer limits how many requests run at once.
#[derive(Debug)]
#[non_exhaustive]
pub struct Concurrency;

/// The layer has several limits.
#[derive(Debug)]
#[non_exhaustive]
pub struct Joined;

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

/// A refusal is an HTTP or gRPC response, and the refused request's body is read and thrown away.
#[derive(Debug)]
#[non_exhaustive]
pub struct ReadBodies;

/// A refusal is an error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Errors;

/// Settings look at a request of the service's own type.
pub(crate) struct Typed;

/// No setting looks at the request. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct AnyRequest;

/// A setting looks at the request, which must therefore be an [`http::Request`].
#[derive(Debug)]
#[non_exhaustive]
pub struct HttpRequest;

/// What the markers mean to the admission path. Users can neither name nor implement these.
pub(crate) mod sealed {
    use super::*;
    use crate::layer::readiness::Readiness;

    pub trait Mode {
        /// What a service keeps from `poll_ready` to `call`. Servers clone one for each request.
        type Kept: Default + Send + Sync + Unpin;

        fn readiness(kept: &mut Self::Kept) -> Option<&mut Readiness>;
    }

    impl Mode for InCall {
        type Kept = ();

        fn readiness((): &mut ()) -> Option<&mut Readiness> {
            None
        }
    }

    impl Mode for Backpressure {
        type Kept = Readiness;

        fn readiness(kept: &mut Readiness) -> Option<&mut Readiness> {
            Some(kept)
        }
    }

    #[diagnostic::on_unimplemented(
        message = "`{S}` must be `Clone` to go inside this layer",
        note = "a layer with `.backpressure(..)` takes a service that is not `Clone`"
    )]
    pub trait LetGo<S> {
        /// Gives up what `poll_ready` reserved in `inner`, and returns a clone to use later.
        fn let_go(inner: &mut S) -> Option<S>;
    }

    impl<S: Clone> LetGo<S> for InCall {
        fn let_go(inner: &mut S) -> Option<S> {
            *inner = inner.clone();
            Some(inner.clone())
        }
    }

    impl<S> LetGo<S> for Backpressure {
        fn let_go(_: &mut S) -> Option<S> {
            None
        }
    }

    pub trait Dispose<Req> {
        /// Gets rid of a refused request.
        fn dispose(_: Req) {}
    }

    impl<Req> Dispose<Req> for Responses {}
    impl<Req> Dispose<Req> for Errors {}

    impl<B: http_body::Body + Send + 'static> Dispose<Request<B>> for ReadBodies {
        fn dispose(req: Request<B>) {
            crate::http::refused_body::read_and_discard(req);
        }
    }

    #[diagnostic::on_unimplemented(
        message = "this layer looks at the request, so it needs an `http::Request`, not `{Req}`"
    )]
    pub trait Inspect<Req> {
        /// Shows `f` what the layer's hooks take.
        fn inspect(req: Req, f: impl FnOnce(&dyn Any)) -> Req;

        fn head(_: &Req) -> Option<(&HeaderMap, &Extensions)> {
            None
        }

        /// Lets `f` change the head of an HTTP request.
        fn edit(req: Req, _: impl FnOnce(&mut Parts)) -> Req {
            req
        }
    }

    impl<Req> Inspect<Req> for AnyRequest {
        fn inspect(req: Req, f: impl FnOnce(&dyn Any)) -> Req {
            f(&());
            req
        }
    }

    impl<Req: 'static> Inspect<Req> for Typed {
        fn inspect(req: Req, f: impl FnOnce(&dyn Any)) -> Req {
            f(&req);
            req
        }
    }

    impl<B> Inspect<Request<B>> for HttpRequest {
        #[inline]
        fn inspect(req: Request<B>, f: impl FnOnce(&dyn Any)) -> Request<B> {
            Self::edit(req, |parts| f(parts))
        }

        fn head(req: &Request<B>) -> Option<(&HeaderMap, &Extensions)> {
            Some((req.headers(), req.extensions()))
        }

        #[inline]
        fn edit(req: Request<B>, f: impl FnOnce(&mut Parts)) -> Request<B> {
            let (mut parts, body) = req.into_parts();
            f(&mut parts);
            Request::from_parts(parts, body)
        }
    }
}
