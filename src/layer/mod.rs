//! Level 5: the two layers, and the one admission path that serves them in every mode.
//!
//! `builder` fills in a `Policy`. `admit` reads the request and asks the limiter, and `admission`
//! takes it from there: wait, run or refuse.

mod admission;
mod admit;
mod builder;
mod bulkhead;
mod follow_up;
mod future;
mod handle;
pub mod marker;
pub(crate) mod policy;
mod rate;
mod readiness;
mod service;
mod yielding;

pub use builder::LimitLayer;
pub use bulkhead::BulkheadLayer;
pub use future::{ErrorFuture, ResponseFuture};
pub use handle::{Charge, Slot};
pub use rate::RateLayer;
pub use service::LimitService;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
