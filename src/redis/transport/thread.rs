//! The store's own thread and runtime.
//!
//! With them the store works from any of the application's runtimes, it outlives them, and a saturated
//! application does not look like a silent Redis.

use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::cluster::follow_layout;
use super::connector::Connector;
use super::supervisor::supervise;

impl Connector {
    pub(crate) fn started(self: &Arc<Self>) -> &Handle {
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().build();
            let runtime = runtime.expect("the system has resources for one more runtime");
            for node in &self.routes.read().nodes {
                runtime.spawn(supervise(node.clone(), Arc::downgrade(self)));
            }
            runtime.spawn(follow_layout(
                Arc::downgrade(self),
                self.layout_changed.clone(),
            ));
            let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
            std::thread::Builder::new()
                .name("tower-weir-redis".into())
                .spawn(with_callers_subscriber(move || {
                    _ = runtime.block_on(stopped)
                }))
                .expect("the system has resources for one more thread");
            (handle, stop)
        };
        &self.thread.get_or_init(start).0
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
