//! Reads the body of a refused request to its end, so that the connection can go on.
//!
//! hyper closes an HTTP/1 connection whose request was not read, and a client that is still writing
//! then never sees its refusal. On HTTP/2, each small frame that arrives for a closed stream uses up
//! some of a budget, and the whole connection is closed when that runs out.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use http::Version;
use http_body::Body;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::coop::{consume_budget, unconstrained};
use tokio::time::timeout;

/// A client that sends nothing for this long loses its stream, or its HTTP/1 connection.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

static HTTP_1: Readers = Readers::new(1024, Duration::from_secs(30));
/// A stream that is being read counts against its connection's limit, which is rarely below 100. One
/// connection can meet many layers, so the count is that of the whole process.
static HTTP_2: Readers = Readers::new(64, Duration::from_secs(5));

/// The tasks that are waiting for more of a body, oldest first. Dropping a sender ends its task.
struct Readers {
    waiting: Mutex<VecDeque<oneshot::Sender<()>>>,
    most: usize,
    max_time: Duration,
}

/// Reads in a task of its own, so that the refusal does not wait for it.
pub(crate) fn discard<B: Body + Send + 'static>(version: Version, body: B) {
    if body.is_end_stream() {
        return;
    }
    let readers = if version >= Version::HTTP_2 {
        &HTTP_2
    } else {
        &HTTP_1
    };
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(readers.read(body));
    }
}

impl Readers {
    const fn new(most: usize, max_time: Duration) -> Self {
        Self {
            waiting: Mutex::new(VecDeque::new()),
            most,
            max_time,
        }
    }

    /// A body that has already arrived takes no place.
    async fn read(&self, body: impl Body) {
        let mut reading = pin!(read_to_end(body));
        let giving_up = async { timeout(self.max_time, self.take_place()).await };
        // A body that is always ready spends the task's whole budget, which would leave none for this.
        let mut giving_up = pin!(unconstrained(giving_up));
        poll_fn(|cx| match reading.as_mut().poll(cx) {
            Poll::Pending => giving_up.as_mut().poll(cx).map(drop),
            ended => ended,
        })
        .await;
    }

    /// The receiver ends when newer bodies have pushed this one out.
    fn take_place(&self) -> oneshot::Receiver<()> {
        let (place, pushed_out) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        if waiting.len() == self.most {
            waiting.retain(|place| !place.is_closed());
        }
        waiting.push_back(place);
        let oldest = (waiting.len() > self.most).then(|| waiting.pop_front());
        drop(waiting);
        drop(oldest);
        pushed_out
    }
}

async fn read_to_end(body: impl Body) {
    let mut body = pin!(body);
    loop {
        let has_more = poll_fn(|cx| {
            body.as_mut()
                .poll_frame(cx)
                .map(|frame| matches!(frame, Some(Ok(_))))
        });
        if timeout(LONGEST_PAUSE, has_more).await != Ok(true) {
            return;
        }
        consume_budget().await;
    }
}
