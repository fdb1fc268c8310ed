//! A layer stripped of all but one clock read, one atomic and the body wrapper.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::AcqRel, Ordering::Acquire};
use std::task::{Context, Poll, ready};

use http::Response;
use http_body::{Body, Frame};
use tower::Service;

#[derive(Clone)]
pub struct Floor<S, C> {
    inner: S,
    clock: C,
    word: Arc<AtomicU64>,
}

pub fn floor<S, C: Fn() -> u64>(inner: S, clock: C) -> Floor<S, C> {
    Floor {
        inner,
        clock,
        word: Arc::default(),
    }
}

pub fn check(word: &AtomicU64, now: u64) -> bool {
    word.fetch_update(AcqRel, Acquire, |word| Some(word.max(now) + 1))
        .is_ok()
}

pin_project_lite::pin_project! {
    /// A future or a body, with the slot that it holds.
    pub struct Holding<T> { #[pin] inner: T, slot: Option<Slot> }
}

struct Slot(Arc<AtomicU64>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, AcqRel);
    }
}

impl<S: Service<Req, Response = Response<B>>, C: Fn() -> u64, Req, B> Service<Req> for Floor<S, C> {
    type Response = Response<Holding<B>>;
    type Error = S::Error;
    type Future = Holding<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, req: Req) -> Self::Future {
        let slot = check(&self.word, (self.clock)()).then(|| Slot(self.word.clone()));
        Holding {
            inner: self.inner.call(req),
            slot,
        }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for Holding<F> {
    type Output = Result<Response<Holding<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.inner.poll(cx))?;
        Poll::Ready(Ok(response.map(|inner| Holding {
            inner,
            slot: this.slot.take(),
        })))
    }
}

impl<B: Body> Body for Holding<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().inner.poll_frame(cx)
    }
}

/// The bare clock that the limiters read.
pub fn clock() -> impl Fn() -> u64 + Copy + Sync {
    #[cfg(feature = "quanta")]
    {
        let counter: &_ = Box::leak(Box::new(quanta::Clock::new()));
        move || counter.delta_as_nanos(0, counter.raw())
    }
    #[cfg(not(feature = "quanta"))]
    {
        let start = tokio::time::Instant::now();
        move || start.elapsed().as_nanos() as u64
    }
}
