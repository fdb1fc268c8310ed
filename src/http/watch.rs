//! Follows one request's upload and download, so that it can be cut if its client stalls.
//!
//! Three parties meet here: the task that answers the request, whoever reads its body, and another
//! request that needs its slots. One lock orders them. Bodies and guards are foreign code, so they are
//! taken out of the lock before they are polled or dropped.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::time::Duration;

use atomic_waker::AtomicWaker;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::BoxError;
use crate::limit::guard::{Event, Guard, Issuer, Ticket};
use crate::limit::stalls::{Handover, Holder, Lister, Listings, Reclaimed};
use crate::rejection::{Reason, Rejection};
use crate::sync::Mutex;

/// An upload must bring this many bytes within each stall timeout.
const LEAST_BYTES: usize = 1024;
/// Socket buffers hide a slow reader's progress, so a download gets this many timeouts.
const DOWNLOAD_TIMEOUTS: u32 = 3;

#[derive(Default)]
pub(crate) struct Watch {
    state: Mutex<State>,
    /// The task that polls the response's future, and then its body.
    pub(crate) answerer: AtomicWaker,
    /// The task that polls the request's body.
    pub(super) reader: AtomicWaker,
    listings: OnceLock<Listings>,
}

#[derive(Default)]
struct State {
    /// `None` once the request's body has ended or been dropped.
    upload: Option<UploadWait>,
    /// `None` before the response, and while its body is being polled.
    download: Option<Download>,
    /// Since when the server has not asked for the response's next frame.
    unread_since: Option<Instant>,
    interruption: Option<Rejection>,
    handover: Option<oneshot::Sender<()>>,
    has_ended: bool,
}

/// How long the handler has waited for the latest bytes, which are fewer than [`LEAST_BYTES`].
#[derive(Default)]
struct UploadWait {
    bytes: usize,
    waited: Duration,
    waiting_since: Option<Instant>,
    position: Position,
}

impl UploadWait {
    fn stop_waiting(&mut self) {
        let waited = self.waiting_since.take().map(|since| since.elapsed());
        self.waited += waited.unwrap_or_default();
    }
}

/// Where an upload is. A gRPC stream may be silent between its messages.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Position {
    #[default]
    WithinBody,
    BeforeFirstMessage,
    AfterMessage,
}

/// What a response holds. The body is dropped before the slots, so that no more run than the limit allows.
#[derive(Default)]
pub(super) struct Download {
    /// `None` for a small body, which stays with the response.
    pub(super) body: Option<UnsyncBoxBody<Bytes, BoxError>>,
    /// What is left of a large frame.
    pub(super) rest: Bytes,
    pub(super) guard: Guard,
    /// Whether the last poll of the body gave a frame.
    pub(super) had_frame: bool,
}

/// Ends the watch when it is dropped, which must come after the request has let go of its slots.
pub(crate) struct Watching(Arc<Watch>);

impl Watching {
    pub(crate) fn start<'a>(guards: impl IntoIterator<Item = &'a Guard>) -> Self {
        let watch = Arc::<Watch>::default();
        watch.listings.get_or_init(|| {
            let mut lister = Lister::new(&watch);
            guards.into_iter().for_each(|guard| guard.list(&mut lister));
            lister.listings
        });
        Self(watch)
    }

    /// Watches a small body that has turned out to have several frames. That body is pinned and cannot be
    /// taken away, so a cut takes only its slots.
    #[cold]
    pub(super) fn start_within(guard: &mut Guard) {
        let watching = Self::start([&*guard]);
        let download = Download {
            guard: std::mem::take(guard),
            ..Download::default()
        };
        watching.put_download(download, true);
        *guard = Guard::new(Arc::new(watching), Guard::LISTENS);
    }

    pub(super) fn begin_upload(&self, position: Position) -> Arc<Watch> {
        self.state.lock().upload = Some(UploadWait {
            position,
            ..UploadWait::default()
        });
        self.0.clone()
    }
}

impl Deref for Watching {
    type Target = Watch;

    fn deref(&self) -> &Watch {
        &self.0
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.has_ended = true;
        let download = state.download.take();
        let handover = state.handover.take();
        drop(state);
        // The handover tells another request that the slots are free, so it goes last.
        drop((download, handover));
    }
}

impl Issuer for Watching {
    fn on_event(&self, _: Ticket, event: Event<'_>) {
        if let Ok(download) = self.take_download() {
            download.guard.notify(event);
            self.put_download(download, matches!(event, Event::Polled { had_frame: true }));
        }
    }

    fn release(&self, _: Ticket) {}
}

impl Watch {
    pub(crate) fn interruption(&self) -> Option<Rejection> {
        self.state.lock().interruption.clone()
    }

    pub(super) fn is_uploading(&self) -> bool {
        self.state.lock().upload.is_some()
    }

    /// Call this before the body is polled, so that no wake-up can come before the wait that it ends.
    pub(super) fn on_upload_poll(&self) {
        let now = Instant::now();
        if let Some(upload) = &mut self.state.lock().upload {
            upload.waiting_since.get_or_insert(now);
        }
    }

    pub(super) fn on_upload_data(&self, bytes: usize, position: Position) {
        let Some(upload) = &mut self.state.lock().upload else {
            return;
        };
        upload.stop_waiting();
        upload.bytes += bytes;
        // The silence before a message says nothing about how that message comes.
        if upload.bytes >= LEAST_BYTES || (bytes > 0 && upload.position != Position::WithinBody) {
            *upload = UploadWait::default();
        }
        upload.position = position;
    }

    pub(super) fn on_upload_end(&self) {
        self.state.lock().upload = None;
    }

    /// Fails only if the request has been interrupted.
    pub(super) fn take_download(&self) -> Result<Download, Rejection> {
        let mut state = self.state.lock();
        state.unread_since = None;
        let download = state.download.take();
        download.ok_or_else(|| state.interruption.clone().unwrap_or_else(stalled))
    }

    /// `is_unread` says that it is now up to the server to ask for more.
    pub(super) fn put_download(&self, download: Download, is_unread: bool) {
        let unread_since = is_unread.then(Instant::now);
        let mut state = self.state.lock();
        if state.interruption.is_some() {
            let handover = state.handover.take();
            drop(state);
            drop((download, handover));
            return;
        }
        // So far a silence before the first message has counted, and from now on it does not.
        if let Some(upload) = &mut state.upload
            && upload.position == Position::BeforeFirstMessage
        {
            upload.position = Position::AfterMessage;
        }
        state.download = Some(download);
        state.unread_since = unread_since;
    }

    /// Ends the request. Returns `None` if it has ended already.
    pub(super) fn interrupt(&self, rejection: Rejection) -> Option<Handover> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        if state.has_ended || state.interruption.is_some() {
            return None;
        }
        state.interruption = Some(rejection);
        // The server does not poll a body that it cannot send, so that is dropped from here.
        let mut let_go = None;
        match state.download.take() {
            Some(download) => let_go = Some((download, sender)),
            None => state.handover = Some(sender),
        }
        drop(state);
        drop(let_go);
        self.reader.wake();
        self.answerer.wake();
        Some(Handover(receiver))
    }
}

/// The request's body wakes its reader through the watch. A handler that has asked for more and then
/// turned to other work is not waiting once more has come.
impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        if let Some(upload) = &mut self.state.lock().upload {
            upload.stop_waiting();
        }
        self.reader.wake();
    }
}

impl Holder for Watch {
    fn stalls_at(&self, timeout: Duration) -> Option<Instant> {
        let now = Instant::now();
        let state = self.state.lock();
        if state.has_ended || state.interruption.is_some() {
            return None;
        }
        let download = state.unread_since.unwrap_or(now) + timeout * DOWNLOAD_TIMEOUTS;
        let Some(upload) = &state.upload else {
            return Some(download);
        };
        let left = timeout.saturating_sub(upload.waited);
        let upload = match upload.waiting_since {
            _ if upload.position == Position::AfterMessage => now + timeout,
            Some(since) => since + left,
            // The handler is busy. The floor keeps it from being asked all the time.
            None => now + left.max(timeout / 10),
        };
        Some(download.min(upload))
    }

    fn reclaim(&self) -> Option<Reclaimed> {
        self.interrupt(stalled()).map(Reclaimed::All)
    }
}

fn stalled() -> Rejection {
    Rejection::of(Reason::Stalled)
}
