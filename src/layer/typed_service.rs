//! The service that a [`TypedLayer`](crate::TypedLayer) makes, and its future.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::admission::Admission;
use super::held::Held;
use super::marker::{InCall, Typed};
use super::readiness::{LetGo, Mode};
use super::service::LimitService;
use crate::limit::class::Outcome;

/// A service behind a [`TypedLayer`](crate::TypedLayer). It has the inner service's own types.
///
/// ```
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_weir::{BulkheadLayer, TypedService};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let echo = service_fn(async |n: u32| Ok::<_, BoxError>(n));
/// let service: TypedService<_, u32> = BulkheadLayer::new(8).typed().layer(echo);
/// assert_eq!(service.oneshot(7).await?, 7);
/// # Ok(()) }
/// ```
pub struct TypedService<S: Service<Req>, Req, M: Mode = InCall> {
    pub(super) limited: LimitService<S, M, Typed<Req, S::Response, S::Error>>,
}

impl<S: Service<Req>, Req, M: Mode> TypedService<S, Req, M> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        self.limited.get_ref()
    }

    /// The inner service. Calls that you make on it directly are not limited.
    pub fn get_mut(&mut self) -> &mut S {
        self.limited.get_mut()
    }

    /// Returns the inner service, and gives back anything that `poll_ready` has reserved.
    pub fn into_inner(self) -> S {
        self.limited.into_inner()
    }
}

impl<S: Service<Req>, Req, M: LetGo<S>> Service<Req> for TypedService<S, Req, M> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = TypedFuture<S, Req>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.limited.poll_room(cx)
    }

    fn call(&mut self, req: Req) -> Self::Future {
        TypedFuture {
            admission: self.limited.admit(req),
        }
    }
}

pin_project! {
    /// The future of a [`TypedService`].
    ///
    /// ```
    /// use tower::{BoxError, Layer, Service, service_fn};
    /// use tower_weir::{BulkheadLayer, TypedFuture};
    ///
    /// let echo = service_fn(async |n: u32| Ok::<_, BoxError>(n));
    /// let future: TypedFuture<_, u32> = BulkheadLayer::new(8).typed().layer(echo).call(1);
    /// ```
    #[must_use = "futures do nothing unless polled"]
    pub struct TypedFuture<S, Req>
    where
        S: Service<Req>,
    {
        #[pin]
        admission: Admission<S, Req, Typed<Req, S::Response, S::Error>>,
    }
}

impl<S: Service<Req>, Req> Future for TypedFuture<S, Req> {
    type Output = Result<S::Response, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().admission.poll(
            cx,
            |result, held| {
                if result.is_ok() {
                    held.report(|| Outcome::Success);
                }
                if let Some(follow_up) = &mut held.follow_up {
                    follow_up.run_hooks(&result, &mut held.guard, held.yielding.queued());
                }
                *held = Held::default();
                result
            },
            |(rejection, into_error)| Err(into_error(rejection)),
        )
    }
}

impl<S: Service<Req> + Clone, Req, M: Mode> Clone for TypedService<S, Req, M> {
    fn clone(&self) -> Self {
        Self {
            limited: self.limited.clone(),
        }
    }
}

impl<S: Service<Req> + fmt::Debug, Req, M: Mode> fmt::Debug for TypedService<S, Req, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedService").field(&self.limited).finish()
    }
}

impl<S: Service<Req>, Req> fmt::Debug for TypedFuture<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TypedFuture").finish_non_exhaustive()
    }
}
