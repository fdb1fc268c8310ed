//! Tower middleware that keeps a service alive under overload.
//!
//! A **rate limit** says how often work may start. A **bulkhead** says how much may run at once. At
//! 100 requests a second and 5 s a query, a rate limit alone lets 500 queries into a database, and
//! a bulkhead of 20 holds them at 20. So a service needs both:
//!
//! ```
//! use std::time::Duration;
//! use axum::{Router, routing::{get, post}};
//! use tower_weir::{BulkheadLayer, Quota, RateLayer};
//! # async fn search() {} async fn checkout() {}
//!
//! let patient = BulkheadLayer::new(32).wait(Duration::from_millis(100));
//! let app: Router = Router::new()
//!     .route("/search", get(search).layer(BulkheadLayer::new(8)))
//!     .route("/checkout", post(checkout).layer(patient))
//!     .layer(RateLayer::new(Quota::per_second(100).burst(10)));
//! ```
//!
//! The same layers go on hyper and tonic, servers and clients. Their settings are the methods of
//! [`LimitLayer`]. [`RateLimiter`] and [`Bulkhead`] are the same limits without tower. The
//! [`guide`] has recipes, and a page each on keys, overload, Redis and operations.
//!
//! # Refusals
//!
//! | Refused by | HTTP | gRPC |
//! |---|---|---|
//! | a rate limit, or one key's own concurrency cap | 429 | `RESOURCE_EXHAUSTED` |
//! | a full bulkhead, or a store that is down | 503 | `UNAVAILABLE` |
//! | a limit by address, on a server that supplies none | 500 | `INTERNAL` |
//!
//! An HTTP refusal has an `application/problem+json` body and `Retry-After`, which is rounded up,
//! never 0, and absent when waiting cannot help. A gRPC request, known by its content type, gets a
//! trailers-only reply with `grpc-retry-pushback-ms`, which is negative when waiting cannot help. A
//! named limit's name is in both, and so reaches clients. Both are `Ok(response)`, with the
//! [`Rejection`] in their extensions, so the inner error type is unchanged.
//!
//! # Guarantees
//!
//! 1. **Shared.** Every clone, route and connection under one layer value counts against one limit.
//! 2. **Rate.** Over any span `t`, at most `burst + rate × t` tokens are granted, and a caller who
//!    keeps asking gets them all, if the burst covers the gaps between its calls. Timers tick in
//!    milliseconds, so one serial caller needs a burst worth about 10 ms of its rate. The
//!    arithmetic is exact, and no input or backward clock step mints or loses a token.
//! 3. **Cap.** A grant never takes the weight in flight above the limit. A slot is freed once: at
//!    the end of the response body, or on error, panic or drop.
//! 4. **Bounded waiting.** Every wait has a deadline, and every layer's queue a length. A request
//!    that can never fit, or whose tokens would come too late, is refused at once and costs
//!    nothing.
//! 5. **Order.** Waiters of one class and tenant are served in order, and sleep until their turn. A
//!    request is refused only for lack of room, never because the runtime yielded.
//! 6. **Cancel-safe.** A dropped waiter gives everything back, and those behind it move up. Only a
//!    [`Reservation`] keeps its time.
//! 7. **Tower's contract.** `call` goes only to the inner instance that was polled ready, and a
//!    waiting request holds nothing of the inner service. Readiness that is left unused for over
//!    50 ms is decided again in `call`, without waiting.
//! 8. **Live change.** A new quota keeps the balance, capped at the new burst. A lower limit lets
//!    running work finish. Waiters are timed afresh, and refused if they can no longer fit.
//! 9. **Bounded memory**, whatever keys arrive and however many.
//! 10. **Testable.** The default clock is tokio's, so `tokio::time::pause` works. Building a layer,
//!     and calls that do not wait, need no runtime.
//!
//! Limits in [Redis](guide::redis) promise a little less.
//!
//! # Not promised
//!
//! - Layers do not refund each other. A rate layer's tokens are spent even if a bulkhead then
//!   refuses. A rate layer that waits goes outside the bulkhead, or its waiters hold slots.
//! - Guarantee 2 counts grants. After an inner service stalls, granted calls reach it together, so
//!   a rate layer that must pace calls goes innermost.
//! - Under `.backpressure` a ready service holds its slot until it is called or dropped, as in an
//!   idle `Balance`, and an outer timeout does not see the wait.
//! - A bulkhead met twice on a request's way is charged twice, and with `Duration::MAX` can
//!   deadlock.
//! - A slow reader of a streamed body holds its slot. A body that is one buffer frees it as soon as
//!   the server has taken that buffer.
//! - axum cannot infer `get(h).layer(a).layer(b)`, so two layers on one route go in a tuple.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` | `?` on a [`Rejection`] in handlers, and the client address from `ConnectInfo` |
//! | `tonic` | `add_service` for a limited service, an interceptor, `Status` from a rejection, and the client address |
//! | `redis` | limits that a whole fleet shares |
//! | `config` | a limits file that can be reloaded |
//! | `metrics` | metrics for named limits, through `metrics` 0.25 |
//! | `tracing` | events for refusals, changes and outages |
//! | `quanta` | a faster clock, for limiters that ask for it |
//!
//! `axum` is for axum 0.8, `tonic` for tonic 0.14, and `redis` for redis 1. They keep those
//! meanings, as `metrics` does. A later major version of one of these crates will get a feature of
//! its own.

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod edge;
mod engine;
#[cfg(feature = "redis")]
mod fleet;
#[cfg(any(doc, doctest))]
pub mod guide;
mod layer;
mod limiter;
mod protocol;
#[cfg(feature = "redis")]
mod redis;
mod sync;
mod value;

#[cfg(feature = "admin")]
pub use edge::admin::{Admin, AdminError, AdminKey, Explanation};
#[cfg(feature = "config")]
pub use edge::config::{Limits, LimitsConfig, PolicyLayer, PolicyService};
pub use layer::{
    BulkheadLayer, Charge, ErrorFuture, JoinedLayer, LimitLayer, LimitService, RateLayer,
    ResponseFuture, Slot, TypedFuture, TypedLayer, marker,
};
pub use limiter::{
    Bulkhead, BulkheadScope, Permit, RateLimiter, RateScope, Reservation, Snapshot, Usage,
};
pub use protocol::{ClientAddress, ResponseBody};
pub use value::{ConfigError, Key, Outcome, Priority, Quota, Reason, Rejection};

#[cfg(feature = "redis")]
pub use self::{
    fleet::{Lease, OnFailure, StoreStatus},
    redis::{RedisBulkhead, RedisBulkheadScope, RedisRateLimiter, RedisRateScope, RedisStore},
};
