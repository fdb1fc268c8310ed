//! Real servers and clients, on the loopback interface and the real clock.

mod axum_server;
mod clients;
mod examples;
#[cfg(feature = "tonic")]
mod grpc;
mod hyper_server;
mod refused_bodies;
mod soak;
#[path = "../support/mod.rs"]
mod support;
