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

/// How long dropping a store may block. Otherwise a process that then exits would send nothing.
const LONGEST_DROP: Duration = Duration::from_millis(500);

pub(super) struct Thread {
    pub(super) runtime: Handle,
    id: ThreadId,
    stop: Arc<Notify>,
    /// Its sender is dropped once the last task has ended.
    stopped: Mutex<mpsc::Receiver<()>>,
}

impl Thread {
    pub(super) fn start(last_task: impl Future<Output = ()> + Send + 'static) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("the system has resources for one more runtime");
        let handle = runtime.handle().clone();
        let stop = Arc::new(Notify::new());
        let (running, stopped) = mpsc::channel();
        let told_to_stop = stop.clone();
        // Dropping the runtime ends every task, whatever it waits for.
        let run = move || {
            runtime.block_on(async move {
                let _running = running;
                told_to_stop.notified().await;
                last_task.await;
            })
        };
        let thread = thread::Builder::new()
            .name("tower-weir-redis".into())
            .spawn(with_callers_subscriber(run))
            .expect("the system has resources for one more thread");
        Self {
            runtime: handle,
            id: thread.thread().id(),
            stop,
            stopped: stopped.into(),
        }
    }

    pub(super) fn stop(&self, is_worth_waiting: bool) {
        self.stop.notify_one();
        if is_worth_waiting && thread::current().id() != self.id {
            _ = self.stopped.lock().recv_timeout(LONGEST_DROP);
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
