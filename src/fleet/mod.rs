//! Level 3: what a limit needs when a fleet shares it, whichever store holds its state.
//!
//! That is waiting in order, repeating a refusal without asking, getting through an outage, and
//! buying tokens ahead. The store itself is behind the [`Store`] trait.

pub(crate) mod bulkhead;
mod lease;
mod queue;
pub(crate) mod rate;
mod store;

pub use lease::Lease;
pub(crate) use lease::{LeaseOp, LeaseVerb};
pub(crate) use store::{Arrival, Delivery, Failure, Flush, Replica, Store, store_down};
pub use store::{OnFailure, StoreStatus};

/// Runs its closure when it is dropped, unless that has been taken out.
struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(f) = self.0.take() {
            f();
        }
    }
}
