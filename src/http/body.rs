//! The response body that carries a permit.

use std::fmt;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use pin_project_lite::pin_project;

use super::watch::{Download, Watching};
use crate::error::BoxError;
use crate::limit::guard::{Event, Guard};

/// A body that is known to be no larger fits into the buffers of any server.
const SMALL: u64 = 64 << 10;

pin_project! {
    /// The body of a limited service's response: the inner body, or a refusal.
    ///
    /// It holds the request's slots until the inner body ends, fails or is dropped. If it loses them
    /// because its client has [stalled](crate::BulkheadLayer::stall_timeout), it gives an error that downcasts to
    /// [`Rejection`](crate::Rejection). Any other error is the inner body's, in a box.
    ///
    /// ```
    /// use http_body_util::Full;
    /// use tower::{Layer, ServiceExt, service_fn};
    /// use tower_weir::{Bulkhead, BulkheadLayer, ResponseBody};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let bulkhead = Bulkhead::new(8);
    /// let service = BulkheadLayer::from(bulkhead.clone()).layer(service_fn(async |_| {
    ///     Ok::<_, std::io::Error>(http::Response::new(Full::from("hello")))
    /// }));
    ///
    /// let response = service.oneshot(http::Request::new(String::new())).await.unwrap();
    /// let body: ResponseBody<Full<bytes::Bytes>> = response.into_body();
    /// assert_eq!(bulkhead.in_flight(), 1);
    /// drop(body);
    /// assert_eq!(bulkhead.in_flight(), 0);
    /// # }
    /// ```
    pub struct ResponseBody<B> {
        #[pin]
        content: Content<B>,
    }
}

pin_project! {
    #[project = ContentProjection]
    enum Content<B> {
        Admitted { #[pin] body: B, guard: Guard },
        // The watch has the inner body, which said this about its size after its last frame.
        Watched { watching: Watching, size: SizeHint },
        Whole { rest: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(crate) fn refused(rest: Bytes) -> Self {
        Self {
            content: Content::Whole { rest },
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> ResponseBody<B> {
    /// `upload` is the watch that has followed the request's body, if one has.
    #[inline(always)]
    pub(crate) fn admitted(body: B, mut guard: Guard, upload: Option<Watching>) -> Self {
        // Nobody polls a body that has already ended.
        if !guard.is_empty() && body.is_end_stream() {
            guard = Guard::default();
        }
        // Even a small body may be waiting for the rest of the upload, as an echo does.
        let may_stall = || {
            body.size_hint().upper().is_none_or(|size| size > SMALL)
                || upload.as_ref().is_some_and(|watch| watch.is_uploading())
        };
        if guard.can_stall() && may_stall() {
            return Self::watched(body, guard, upload);
        }
        Self {
            content: Content::Admitted { body, guard },
        }
    }

    #[inline(never)]
    fn watched(body: B, guard: Guard, upload: Option<Watching>) -> Self {
        let watching = upload.unwrap_or_else(|| Watching::start([&guard]));
        let size = body.size_hint();
        let download = Download {
            body: Some(body.map_err(Into::into).boxed_unsync()),
            guard,
            ..Download::default()
        };
        watching.put_download(download, true);
        Self {
            content: Content::Watched { watching, size },
        }
    }
}

pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Shows the guard the frame that it polls.
#[inline]
fn observe(
    body: Pin<&mut impl Body<Data = Bytes, Error: Into<BoxError>>>,
    guard: &Guard,
    cx: &mut Context<'_>,
) -> Polled {
    let poll = body.poll_frame(cx).map_err(Into::into);
    if guard.listens()
        && let Poll::Ready(Some(Ok(frame))) = &poll
    {
        if let Some(data) = frame.data_ref() {
            guard.notify(Event::Data(data));
        } else if let Some(trailers) = frame.trailers_ref() {
            guard.notify(Event::Trailers(trailers));
        }
    }
    poll
}

/// Whether the body has more to come after this, and so must keep its slots.
#[inline]
fn has_more(poll: &Polled, body: &impl Body) -> bool {
    match poll {
        Poll::Ready(Some(Ok(frame))) => frame.is_data() && !body.is_end_stream(),
        other => other.is_pending(),
    }
}

/// Also returns whether the watch is still needed. After a cut it is, to repeat the error.
fn poll_watched(watching: &Watching, size: &mut SizeHint, cx: &mut Context<'_>) -> (Polled, bool) {
    watching.answerer.register(cx.waker());
    let mut download = match watching.take_download() {
        Ok(download) => download,
        Err(rejection) => return (Poll::Ready(Some(Err(rejection.into()))), true),
    };
    let body = download
        .body
        .as_mut()
        .expect("it was put there with the guard");
    let mut poll = match take(&mut download.rest) {
        rest if rest.is_empty() => observe(Pin::new(&mut *body), &download.guard, cx),
        rest => Poll::Ready(Some(Ok(Frame::data(rest)))),
    };
    let goes_on = has_more(&poll, body);
    // An inner body that reads the upload may have taken the upload's error for its end.
    if !goes_on && let Some(rejection) = watching.interruption() {
        watching.put_download(download, false);
        return (Poll::Ready(Some(Err(rejection.into()))), true);
    }
    if goes_on {
        // Progress shows only between frames, so a large one goes out in pieces.
        if let Poll::Ready(Some(Ok(frame))) = &mut poll
            && let Some(data) = frame.data_mut()
        {
            download.rest = data.split_off(data.len().min(SMALL as usize));
        }
        *size = body.size_hint() + SizeHint::with_exact(download.rest.len() as u64);
        // When its socket fills, hyper can stop with room in its own buffer, and top that up whenever it is next
        // woken, such as by an old timer. That would look like progress, so it is made to happen now.
        if download.had_frame && poll.is_ready() {
            cx.waker().wake_by_ref();
        }
        download.had_frame = poll.is_ready();
        watching.put_download(download, poll.is_ready());
    }
    (poll, goes_on)
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let mut content = self.project().content;
        match content.as_mut().project() {
            ContentProjection::Admitted { body, guard } if guard.is_empty() => {
                body.poll_frame(cx).map_err(Into::into)
            }
            ContentProjection::Admitted { mut body, guard } => {
                let poll = observe(body.as_mut(), guard, cx);
                let had_frame = poll.is_ready();
                if !has_more(&poll, &*body) {
                    *guard = Guard::default();
                } else if had_frame && guard.can_stall() {
                    Watching::start_within(guard);
                } else {
                    guard.notify(Event::Polled { had_frame });
                }
                poll
            }
            ContentProjection::Watched { watching, size } => {
                let (poll, goes_on) = poll_watched(watching, size, cx);
                if !goes_on {
                    content.set(Content::Whole { rest: Bytes::new() });
                }
                poll
            }
            ContentProjection::Whole { rest } => {
                Poll::Ready((!rest.is_empty()).then(|| Ok(Frame::data(take(rest)))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Admitted { body, .. } => body.is_end_stream(),
            Content::Watched { .. } => false,
            Content::Whole { rest } => rest.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Admitted { body, .. } => body.size_hint(),
            Content::Watched { size, .. } => *size,
            Content::Whole { rest } => SizeHint::with_exact(rest.len() as u64),
        }
    }
}

impl<B: Default> Default for ResponseBody<B> {
    fn default() -> Self {
        Self {
            content: Content::Admitted {
                body: B::default(),
                guard: Guard::default(),
            },
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
