//! Reads the body of a refused request to its end, so that the connection can go on.
//!
//! hyper closes an HTTP/1 connection whose request was not read, and a client that is still writing
//! then never sees its refusal. On HTTP/2, each small frame that arrives for a closed stream uses up
//! some of a budget, and the whole connection is closed when that runs out.

use std::pin::pin;
use std::time::Duration;

use bytes::Buf;
use http::Request;
use http::header::EXPECT;
use http::request::Parts;
use http_body::Body;
use tokio::runtime::Handle;

/// A client that sends more than this, or takes longer, loses its stream or its HTTP/1 connection.
const MAX_BYTES: u64 = 4 << 20;
const MAX_TIME: Duration = Duration::from_secs(5);

/// Reads in a task of its own, so that the refusal does not wait for it.
pub(crate) fn read_and_discard<B: Body + Send + 'static>(req: Request<B>) {
    let (Parts { headers, .. }, body) = req.into_parts();
    // Reading would tell a client that waits for `100 Continue` to send its body after all.
    if body.is_end_stream() || body.size_hint().lower() > MAX_BYTES || headers.contains_key(EXPECT)
    {
        return;
    }
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(async { tokio::time::timeout(MAX_TIME, read_to_end(body)).await });
    }
}

async fn read_to_end(body: impl Body) {
    let (mut body, mut read) = (pin!(body), 0);
    while read <= MAX_BYTES {
        let frame = std::future::poll_fn(|cx| {
            body.as_mut()
                .poll_frame(cx)
                .map(|frame| Some(frame?.ok()?.data_ref()?.remaining()))
        });
        let Some(len) = frame.await else { return };
        read += len.max(1) as u64;
        tokio::task::coop::consume_budget().await;
    }
}
