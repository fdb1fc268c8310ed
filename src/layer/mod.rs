//! Level 5: the layers, and the one admission path that serves all of them.
//!
//! Builder calls fill in a `Policy`, which has a `Rule` for each limit. For a request, `admit` tries
//! the fast path. Failing that it starts an `Attempt`, which asks every limit that applies. Then
//! `admission` waits for the attempt, runs the request or refuses it.

pub(crate) mod admission;
pub(crate) mod admit;
pub(crate) mod attempt;
mod builder;
mod bulkhead;
mod follow_up;
mod future;
mod handle;
mod joined;
pub mod marker;
pub(crate) mod policy;
mod rate;
mod readiness;
pub(crate) mod rule;
mod service;
pub(crate) mod settings;
mod typed;
mod typed_service;
mod yielding;

pub use builder::LimitLayer;
pub use bulkhead::BulkheadLayer;
pub use future::{ErrorFuture, ResponseFuture};
pub use handle::{Charge, Slot};
pub use joined::JoinedLayer;
pub use rate::RateLayer;
pub use service::LimitService;
pub use typed::TypedLayer;
pub use typed_service::{TypedFuture, TypedService};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
