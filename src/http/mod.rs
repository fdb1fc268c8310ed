//! What HTTP and gRPC say, and how a decision is said in them.

pub(crate) mod address;
pub(crate) mod body;
mod caching;
#[cfg(feature = "config")]
pub(crate) mod cookies;
pub(crate) mod counted;
#[cfg(feature = "config")]
pub(crate) mod credentials;
mod forwarded;
pub(crate) mod grpc;
pub(crate) mod grpc_web;
pub(crate) mod head;
pub(crate) mod headers;
pub(crate) mod host;
pub(crate) mod path;
pub(crate) mod pattern;
pub(crate) mod pattern_set;
mod proxies;
pub(crate) mod ranges;
pub(crate) mod refusal;
pub(crate) mod refused_body;
pub(crate) mod remaining;
pub(crate) mod request_body;
pub(crate) mod response;
pub(crate) mod server;
pub(crate) mod text;
pub(crate) mod upload;
pub(crate) mod watch;
