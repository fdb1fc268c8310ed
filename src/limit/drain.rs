//! Closes limits at shutdown.

use std::sync::Arc;

use super::interface::Limit;

/// Makes `limits` refuse their waiters and all newcomers. The future ends when nothing is in flight, and
/// their stores have what they are owed or have failed to take it.
pub(crate) fn drain(limits: Vec<Arc<impl Limit>>) -> impl Future<Output = ()> + Send + Sync {
    for limit in &limits {
        limit.common().draining.set(true);
    }
    async move {
        for limit in &limits {
            loop {
                // The snapshot takes a bulkhead's lock. So every later release takes it too, sees
                // the drain, and completes this future, which is older than the snapshot.
                let released = limit.common().released.notified();
                if limit.snapshot().in_flight() == 0 {
                    break;
                }
                released.await;
            }
        }
        let sending: Vec<_> = limits
            .iter()
            .filter_map(|limit| limit.send_what_is_owed())
            .collect();
        for sending in sending {
            _ = sending.await;
        }
    }
}
