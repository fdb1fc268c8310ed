//! The type parameters of a [`LimitLayer`](crate::LimitLayer).
//!
//! They say what it limits, where requests wait, what a refusal is, and which body the inner service gets.
//! Only `.and`, `.backpressure`, `.with_errors`, `.typed` and `.wrap_bodies` change them, and they need naming
//! only in a signature.
//!
//! ```
//! use std::time::Duration;
//! use tower_weir::marker::{Backpressure, Errors};
//! use tower_weir::{Quota, RateLayer};
//!
//! fn for_jobs() -> RateLayer<Backpressure, Errors> {
//!     RateLayer::new(Quota::per_second(5)).backpressure(Duration::MAX).with_errors()
//! }
//! ```

use std::marker::PhantomData;

/// The layer limits how often requests start.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rate;

/// The layer limits how many requests run at once.
#[derive(Debug)]
#[non_exhaustive]
pub struct Concurrency;

/// The layer has several limits.
#[derive(Debug)]
#[non_exhaustive]
pub struct Joined;

/// Requests wait in the response future. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct InCall;

/// Requests wait in `poll_ready`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backpressure;

/// A refusal is an HTTP or gRPC response. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct Responses;

/// A refusal is a boxed error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Errors;

/// The service has types of its own, and a refusal is its own error.
#[derive(Debug)]
pub struct Typed<Req, Res, Err>(PhantomData<fn(Req, Res, Err)>);

/// The inner service gets the type of request body that the layer got. The default.
#[derive(Debug)]
#[non_exhaustive]
pub struct SameBodies;

/// The inner service gets a [`RequestBody`](crate::RequestBody).
#[derive(Debug)]
#[non_exhaustive]
pub struct WrappedBodies;
