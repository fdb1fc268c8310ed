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
//! The same layers go on hyper and tonic, on servers and on clients. Their settings are the methods
//! of [`LimitLayer`]. [`RateLimiter`] and [`Bulkhead`] are the same limits without tower.
//!
//! # The manual
//!
//! | Page | Read it to |
//! |---|---|
//! | [Tutorial](guide::tutorial) | protect a service behind a proxy, and then sell it by the month |
//! | [Migrating](guide::migrating) | move from governor or another limiter |
//! | [Recipes](guide::recipes) | order and join your layers |
//! | [Quotas](guide::quotas) | choose between a bucket, a sliding window and a calendar period |
//! | [Keys](guide::keys) | give each client a limit of its own |
//! | [Overload](guide::overload) | size a bulkhead, and decide who is served when it is full |
//! | [Isolation](guide::isolation) | keep one client from taking the slots of the others |
//! | [Clients](guide::clients) | stay within somebody else's limit |
//! | [State](guide::state) | keep one server's limits through a restart |
//! | [Redis](guide::redis) | share a limit between replicas |
//! | [Policy](guide::policy) | put all your limits in one file |
//! | [Operations](guide::operations) | watch limits in production, and roll out new ones |
//!
//! There are also references for the [limits file](guide::limits_file), for the
//! [Redis server](guide::redis_reference), and for [which settings go together](guide::combinations).
//!
//! # Refusals
//!
//! | Refused by | HTTP | gRPC |
//! |---|---|---|
//! | a rate limit, a lock-out, or one key's own concurrency cap | 429 | `RESOURCE_EXHAUSTED` |
//! | a full bulkhead, a drain, or a store that is down | 503 | `UNAVAILABLE` |
//! | a bulkhead that needed the slot of a stalled upload | 408 | `UNAVAILABLE` |
//! | a limit on bytes, for a body that can never fit | 413 | `RESOURCE_EXHAUSTED` |
//! | a limit on bytes, for a body that it cannot measure | 411 | `INTERNAL` |
//! | a limit by a cookie, for a request with two that disagree | 400 | `INVALID_ARGUMENT` |
//! | the `block` list of a limits file | 403 | `PERMISSION_DENIED` |
//! | a limit by address, on a server that supplies none or behind a proxy that is not listed | 500 | `INTERNAL` |
//!
//! An HTTP refusal has an `application/problem+json` body and a `Retry-After` header. The header is
//! rounded up, is never 0, and is left out when waiting cannot help. Unless the wait is a guess,
//! `retry-after-ms` gives it in milliseconds too.
//!
//! A layer recognises a gRPC request by its content type, and sends a trailers-only reply. Its
//! `grpc-retry-pushback-ms` is negative when waiting cannot help. A pushback replaces the client's
//! own backoff, so a bulkhead sends one only if it has an estimate that leaves time for a retry.
//!
//! Both kinds of refusal are `Ok(response)`, so the inner error type is unchanged. The response has
//! the [`Rejection`] in its extensions. If you name a limit, clients see that name in its refusals.
//!
//! # Guarantees
//!
//! 1. **Shared.** Every clone, route and connection under one layer value counts against one limit.
//! 2. **Rate.** A quota holds for the moments at which calls start. Over any span `t`, calls worth at
//!    most `burst + rate × t` tokens start under a bucket, and never more than its count under a window.
//!    A call that is held up for over 50 ms after its tokens were granted asks for them again.
//!    A caller who keeps asking gets all of a bucket's tokens, if the burst covers the gaps between its
//!    calls. Timers tick in milliseconds, so one serial caller needs a burst worth about 10 ms of its
//!    rate. The arithmetic is exact, and no input or backward step of the clock creates or loses a token.
//! 3. **Cap.** A grant never takes the cost in flight above the limit. A slot is freed once: at
//!    the end of the response body, on error, panic or drop, or when its client has
//!    [stalled](guide::isolation#stalled-clients) and another request needs it.
//! 4. **Bounded waiting.** Every wait has a deadline, unless you pass `Duration::MAX`, and every
//!    layer's queue has a maximum length.
//!    A request that can never fit, or whose tokens would come too late, is refused at once and
//!    costs nothing.
//! 5. **Order.** Waiters of one class and tenant are served in order, and sleep until their turn. The
//!    exception is a bulkhead in a server: once a waiter has run out its whole wait or the queue has
//!    overflowed, it serves the newest first until the queue is empty. A request is refused only for
//!    lack of room, or of room within its tenant's share, and never because the runtime yielded.
//! 6. **Waiters hold nothing.** A request that waits for one of a layer's limits holds no token or slot
//!    of the others, unless it would starve: [`JoinedLayer`] says when. If it is dropped, those behind it
//!    move up. Only a [`Reservation`] keeps the time that it was given.
//! 7. **Tower's contract.** `call` goes only to the inner instance that was polled ready, and a
//!    waiting request holds nothing of the inner service. If a caller leaves readiness unused for
//!    over 50 ms, `poll_ready` waits again if it must, and `call` decides again without waiting.
//! 8. **Live change.** Under a new quota, a bucket keeps its balance, capped at the new burst, and a
//!    window keeps the amount used. A lower limit lets running work finish. Waiters get new times,
//!    and are refused if they can no longer fit. After a reload, the new file decides about them.
//!    A refund or a settlement corrects only its own charge, whatever has changed since.
//! 9. **Bounded memory.** Memory stays under a cap, whatever keys or tenants arrive.
//! 10. **Testable.** The default clock is tokio's, so `tokio::time::pause` works. Local limits also
//!     work without a tokio runtime.
//!
//! Limits in [Redis](guide::redis) promise a little less.
//!
//! # Not promised
//!
//! - Stacked layers do not refund each other, so a rate layer's tokens stay spent if a bulkhead then
//!   refuses. Join the layers with [`and`](LimitLayer::and) to charge all of them or none.
//! - If you stack a rate layer that waits inside a bulkhead, its waiters hold slots. Put it outside.
//! - Guarantee 2 ends at the inner service. If that queues the calls that it has accepted, they can
//!   leave it together. So join a pace to a bulkhead, or put the pace innermost.
//! - Under `.backpressure`, a ready service holds its slot until it is called or dropped, as happens
//!   in an idle `Balance`. An outer timeout does not see the wait.
//! - A request that passes the same bulkhead twice is charged twice. With a wait of `Duration::MAX`,
//!   that can deadlock.
//! - A client that sends or reads slowly, but does not stall, holds its slot meanwhile. A response that
//!   is one buffer frees the slot as soon as the server has taken that buffer.
//! - axum cannot infer the types of `get(h).layer(a).layer(b)`. Join two layers on one route with
//!   `and`, or put them in a tuple.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` | `?` on a [`Rejection`] in handlers, [`Charge`] and [`Slot`] as extractors, `axum::serve` around a limited router, refusals as axum responses, the client address from `ConnectInfo`, and the watching of uploads |
//! | `tonic` | `add_service` for a limited service, the client address, the watching of uploads, and the reading of refused bodies; turns on `tonic-client` |
//! | `tonic-client` | an interceptor, and `Status` from a rejection, without tonic's server |
//! | `redis` | limits that a whole fleet shares |
//! | `redis-tls` | `rediss://`, through rustls; turns on `redis` |
//! | `calendar` | quotas for a calendar period, such as a billing month, in any time zone |
//! | `state` | a file in which local rate limits [survive a restart](guide::state); it needs Rust 1.90 |
//! | `config` | a limits file that can be reloaded, and one layer that applies it; turns on `serde` |
//! | `admin` | routes that show and reset a client's usage; turns on `config` |
//! | `metrics` | metrics for named limits, through `metrics` 0.25 |
//! | `tracing` | events for refusals, changes and outages |
//! | `serde` | `Serialize` and `Deserialize` for [`Quota`], and `Serialize` for [`Usage`] |
//! | `load` | tower's `Load` for a limited service, so that it can go in a `Balance` |
//! | `quanta` | a faster clock for rate limits in release builds; a limit that is made in paused time keeps tokio's |
//! | `test-util` | a stand-in for Redis, for tests in paused time; turns on `redis` |
//!
//! `axum` is for axum 0.8, `tonic` for tonic 0.14, and `redis` for redis 1.

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod bulkhead;
mod clock;
#[cfg(feature = "quanta")]
mod cycles;
mod error;
#[cfg(any(doc, doctest))]
pub mod guide;
mod http;
mod integrations;
mod key;
mod layer;
mod limit;
#[cfg(feature = "config")]
mod policy;
mod quota;
mod rate;
#[cfg(feature = "redis")]
mod redis;
mod rejection;
#[cfg(feature = "state")]
mod state_file;
mod sync;
mod time;
#[cfg(feature = "tracing")]
mod warning;

pub use self::bulkhead::{limiter::Bulkhead, permit::Permit, scope::BulkheadScope};
pub use self::error::ConfigError;
pub use self::http::{address::ClientAddress, body::ResponseBody, request_body::RequestBody};
pub use self::key::Key;
pub use self::layer::builder::{
    bulkhead::BulkheadLayer, common::LimitLayer, joined::JoinedLayer, rate::RateLayer,
    typed::TypedLayer,
};
pub use self::layer::future::{ErrorFuture, ResponseFuture};
pub use self::layer::handle::{Charge, Slot};
pub use self::layer::typed_service::{TypedFuture, TypedService};
pub use self::layer::{marker, service::LimitService, wrap_bodies::WrapBodies};
pub use self::limit::class::{Outcome, Priority};
pub use self::limit::{snapshot::Snapshot, usage::Usage};
#[cfg(feature = "admin")]
pub use self::policy::admin::{
    api::{Admin, Explanation},
    error::AdminError,
    scope::AdminScope,
};
#[cfg(feature = "config")]
pub use self::policy::{file::config::LimitsConfig, layer::PolicyLayer, limits::Limits};
pub use self::quota::value::Quota;
pub use self::rate::{limiter::RateLimiter, reservation::Reservation, scope::RateScope};
#[cfg(feature = "test-util")]
pub use self::redis::memory::MemoryRedis;
#[cfg(feature = "redis")]
pub use self::redis::{
    backend::{OnFailure, StoreStatus},
    bulkhead::limiter::{RedisBulkhead, RedisBulkheadScope},
    rate::limiter::{RedisRateLimiter, RedisRateScope},
    store::RedisStore,
};
pub use self::rejection::{Reason, Rejection};
#[cfg(feature = "state")]
pub use self::state_file::handle::StateFile;
