//! The service that a [`TypedLayer`](super::TypedLayer) makes, and its future.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::admission::{Admission, Answer, Ending, Form};
use super::attempt::{Claim, Refusal};
use super::marker::sealed::{LetGo, Mode};
use super::marker::{Errors, InCall, Typed};
use super::policy::Policy;
use super::service::LimitService;
use crate::limit::class::Outcome;
use crate::rejection::Rejection;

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
    limited: LimitService<S, Typed, M, Errors>,
    conversions: Conversions<S::Response, S::Error>,
}

/// These stand in for bounds on the `Service` impl. With such bounds the compiler cannot prove that
/// a task is `Send` if it awaits a service whose error is a `Box<dyn Error>`.
struct Conversions<Res, Err> {
    for_hooks: fn(&Result<Res, Err>) -> &dyn Any,
    into_error: fn(Rejection) -> Err,
}

impl<S: Service<Req>, Req, M: Mode> TypedService<S, Req, M> {
    pub(super) fn new(inner: S, policy: Arc<Policy>) -> Self
    where
        S: Service<Req, Response: 'static, Error: From<Rejection> + 'static>,
    {
        let conversions = Conversions {
            for_hooks: |result| result,
            into_error: From::from,
        };
        Self {
            limited: LimitService::new(inner, policy),
            conversions,
        }
    }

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

impl<S: Service<Req>, Req: 'static, M: Mode + LetGo<S>> Service<Req> for TypedService<S, Req, M> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = TypedFuture<S, Req>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.limited.poll_room(cx)
    }

    fn call(&mut self, req: Req) -> Self::Future {
        TypedFuture {
            admission: self.limited.parts().admit(req),
            conversions: self.conversions,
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
        admission: Admission<S, Req, Typed, Rejection>,
        conversions: Conversions<S::Response, S::Error>,
    }
}

impl<S: Service<Req>, Req: 'static> Form<S, Req> for Admission<S, Req, Typed, Rejection> {
    type Inspect = Typed;
    type Answer = Rejection;

    fn new(admission: Self) -> Self {
        admission
    }
}

impl<Req> Answer<Req> for Rejection {
    fn new(refusal: Refusal, _: Req, _: &Policy, _: &[Claim], _: fn(Req)) -> Self {
        refusal.rejection
    }
}

impl<S: Service<Req>, Req: 'static> Future for TypedFuture<S, Req> {
    type Output = Result<S::Response, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Conversions {
            for_hooks,
            into_error,
        } = self.conversions;
        self.project().admission.poll(
            cx,
            |result,
             Ending {
                 guard,
                 follow_up,
                 queued,
             }| {
                if let Some(follow_up) = follow_up {
                    follow_up.run_hooks(for_hooks(result), guard, queued);
                }
                if result.is_ok() {
                    guard.report(Outcome::Success, queued);
                }
            },
            |result, guard| {
                guard.release();
                result
            },
            |rejection| Err(into_error(rejection)),
        )
    }
}

impl<Res, Err> Copy for Conversions<Res, Err> {}

impl<Res, Err> Clone for Conversions<Res, Err> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Service<Req> + Clone, Req, M: Mode> Clone for TypedService<S, Req, M> {
    fn clone(&self) -> Self {
        Self {
            limited: self.limited.clone(),
            conversions: self.conversions,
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
