//! The response body that carries a permit.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::limit::guard::{Event, Guard};

pin_project! {
    /// The body of a limited service's response: the inner body, or a refusal.
    ///
    /// It holds the request's slots until the inner body ends, fails or is dropped.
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
        Refused { rest: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(crate) fn admitted(body: B, guard: Guard) -> Self {
        Self {
            content: Content::Admitted { body, guard },
        }
    }

    pub(crate) fn refused(rest: Bytes) -> Self {
        Self {
            content: Content::Refused { rest },
        }
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().content.project() {
            ContentProjection::Admitted { body, guard } if guard.is_empty() => body.poll_frame(cx),
            ContentProjection::Admitted { mut body, guard } => {
                let poll = body.as_mut().poll_frame(cx);
                let goes_on = match &poll {
                    Poll::Ready(Some(Ok(frame))) => frame.is_data() && !body.is_end_stream(),
                    other => other.is_pending(),
                };
                if !goes_on {
                    if let Poll::Ready(Some(Ok(frame))) = &poll
                        && let Some(trailers) = frame.trailers_ref()
                    {
                        guard.notify(Event::Trailers(trailers));
                    }
                    *guard = Guard::default();
                }
                poll
            }
            ContentProjection::Refused { rest } => {
                Poll::Ready((!rest.is_empty()).then(|| Ok(Frame::data(std::mem::take(rest)))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Admitted { body, .. } => body.is_end_stream(),
            Content::Refused { rest } => rest.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Admitted { body, .. } => body.size_hint(),
            Content::Refused { rest } => SizeHint::with_exact(rest.len() as u64),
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
