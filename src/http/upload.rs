//! Reports a request's body to its watch, and charges it to the bulkheads that count bytes.

use std::mem::take;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::{Request, Version};
use http_body::{Body, Frame, SizeHint};

use super::body::Polled;
use super::grpc::Framing;
use super::refused_body;
use super::request_body::{Wrappable, Wrapper, wrap};
use super::watch::{Position, Watch, Watching};
use crate::error::BoxError;
use crate::limit::guard::Resize;
use crate::limit::shared_slots::SharedSlots;
use crate::rejection::Rejection;

/// About what a handler spends on keeping a frame, beyond its bytes.
const FRAME_COST: u64 = 64;
/// A body may have this many frames for free, and one more for each KiB.
const FREE_FRAMES: u64 = 1024;

/// The body must not keep the slots, because a task can keep the body after the response has ended.
pub(crate) type Budgets = Vec<Weak<SharedSlots>>;

/// `reads_refused` says whether to read the rest of a body that outgrows a budget.
pub(crate) fn watch<B: 'static>(
    req: &mut Request<B>,
    watching: &Watching,
    budgets: Budgets,
    reads_refused: bool,
) {
    let framing = Framing::of(req);
    let meter = Meter {
        watch: watching.begin_upload(position(framing.as_ref())),
        framing,
        budgets,
        arrived: 0,
        frames: 0,
        reads_refused: reads_refused.then(|| req.version()),
    };
    wrap(req.body_mut(), meter);
}

fn position(framing: Option<&Framing>) -> Position {
    match framing {
        Some(framing) if !framing.has_begun => Position::BeforeFirstMessage,
        Some(framing) if framing.is_between_messages() => Position::AfterMessage,
        _ => Position::WithinBody,
    }
}

struct Meter {
    watch: Arc<Watch>,
    framing: Option<Framing>,
    budgets: Budgets,
    arrived: u64,
    frames: u64,
    reads_refused: Option<Version>,
}

impl Meter {
    fn on_data(&mut self, data: &[u8]) -> Result<(), Rejection> {
        if let Some(framing) = &mut self.framing {
            framing.advance(data, |_, _| {});
        }
        self.watch
            .on_upload_data(data.len(), position(self.framing.as_ref()));
        self.arrived = self.arrived.saturating_add(data.len() as u64);
        self.frames += 1;
        for budget in self.budgets.iter().filter_map(Weak::upgrade) {
            budget.resize(Resize::AtLeast(self.cost()))?;
        }
        Ok(())
    }

    /// A body that comes a byte at a time takes fifty times its length to keep.
    fn cost(&self) -> u64 {
        let excess = self
            .frames
            .saturating_sub(FREE_FRAMES + self.arrived / 1024);
        self.arrived
            .saturating_add(excess.saturating_mul(FRAME_COST))
    }

    /// A frame keeps the server's whole read buffer alive, which can be thousands of times its size.
    /// A copy holds only the bytes that were charged.
    fn as_counted(&self, data: Bytes) -> Bytes {
        match self.budgets.is_empty() {
            true => data,
            false => Bytes::copy_from_slice(&data),
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.watch.on_upload_end();
    }
}

impl Wrapper for Meter {
    fn put_around<B: Wrappable>(self, body: &mut B) {
        *body = B::holding(Metered {
            body: take(body),
            waker: self.watch.clone().into(),
            meter: self,
            refusal: None,
        });
    }
}

struct Metered<B> {
    body: B,
    /// It wakes the reader by way of the watch.
    waker: Waker,
    meter: Meter,
    /// Every poll from now on gives this, so that nobody takes what came for the whole body.
    refusal: Option<Rejection>,
}

impl<B: Wrappable> Metered<B> {
    fn fail(&mut self, rejection: Rejection) -> Polled {
        self.body = B::default();
        self.refusal = Some(rejection.clone());
        Poll::Ready(Some(Err(rejection.into())))
    }
}

impl<B: Wrappable> Body for Metered<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        let watch = &this.meter.watch;
        watch.reader.register(cx.waker());
        if let Some(rejection) = this.refusal.take().or_else(|| watch.interruption()) {
            return this.fail(rejection);
        }
        watch.on_upload_poll();
        let next =
            ready!(Pin::new(&mut this.body).poll_frame(&mut Context::from_waker(&this.waker)));
        let data = next
            .as_ref()
            .and_then(|frame| frame.as_ref().ok()?.data_ref());
        if data.is_none() || this.body.is_end_stream() {
            watch.on_upload_end();
        }
        if let Some(Err(rejection)) = data.map(|data| this.meter.on_data(data)) {
            if let Some(version) = this.meter.reads_refused {
                refused_body::discard(version, take(&mut this.body));
            }
            this.meter.watch.interrupt(rejection.clone());
            return this.fail(rejection);
        }
        let keep = |frame: Frame<Bytes>| frame.map_data(|data| this.meter.as_counted(data));
        Poll::Ready(next.map(|frame| frame.map(keep).map_err(B::unwrap_error)))
    }

    fn is_end_stream(&self) -> bool {
        self.refusal.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.refusal {
            None => self.body.size_hint(),
            Some(_) => SizeHint::new(),
        }
    }
}
