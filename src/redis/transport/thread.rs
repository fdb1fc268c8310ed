//! The store's own thread and runtime.
//!
//! With them the store works from any of the application's runtimes, it outlives them, and a saturated
//! application does not look like a silent Redis.

use std::sync::{Arc, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Notify;

use super::connector::Connector;
use crate::redis::backend::StoreStatus;
use crate::redis::unfinished::FLUSH_PATIENCE;

/// How long dropping a store may block. Otherwise a process that then exits would send nothing.
const LONGEST_DROP: Duration = Duration::from_millis(500);

pub(super) struct Thread {
    runtime: Handle,
    id: ThreadId,
    stop: Arc<Notify>,
    /// Its sender is dropped once the thread has sent what it could.
    stopped: Mutex<mpsc::Receiver<()>>,
}

impl Connector {
    pub(crate) fn started(self: &Arc<Self>) -> &Handle {
        &self.thread.get_or_init(|| self.start_thread()).runtime
    }

    fn start_thread(self: &Arc<Self>) -> Thread {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("the system has resources for one more runtime");
        for node in &self.routes.read().nodes {
            runtime.spawn(self.clone().supervise(node.clone()));
        }
        runtime.spawn(self.clone().follow_layout());
        runtime.spawn(self.clone().keep_calling_roll());
        let handle = runtime.handle().clone();
        let stop = Arc::new(Notify::new());
        let (running, stopped) = mpsc::channel();
        let (connector, told_to_stop) = (self.clone(), stop.clone());
        // Dropping the runtime ends every task, whatever it waits for.
        let run = move || {
            runtime.block_on(async move {
                let _running = running;
                told_to_stop.notified().await;
                _ = connector.unfinished.wait(FLUSH_PATIENCE).await;
            })
        };
        let thread = thread::Builder::new()
            .name("tower-weir-redis".into())
            .spawn(with_callers_subscriber(run))
            .expect("the system has resources for one more thread");
        Thread {
            runtime: handle,
            id: thread.thread().id(),
            stop,
            stopped: stopped.into(),
        }
    }

    pub(super) fn stop_thread(&self) {
        let Some(thread) = self.thread.get() else {
            return;
        };
        let is_down = matches!(
            *self.status.borrow(),
            StoreStatus::Down { partial: false, .. }
        );
        let is_worth_waiting = !is_down && !self.unfinished.is_empty();
        thread.stop.notify_one();
        if is_worth_waiting && thread::current().id() != thread.id {
            _ = thread.stopped.lock().recv_timeout(LONGEST_DROP);
        }
    }
}

/// Lets the store's thread log to a subscriber that is set only for the thread which started it.
fn with_callers_subscriber(f: impl FnOnce() + Send) -> impl FnOnce() + Send {
    #[cfg(feature = "tracing")]
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    move || {
        #[cfg(feature = "tracing")]
        let _guard = (!subscriber.is::<tracing::subscriber::NoSubscriber>())
            .then(|| tracing::dispatcher::set_default(&subscriber));
        f();
    }
}
