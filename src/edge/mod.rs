//! Level 6: where the crate meets other crates and files. Each part is behind a feature.

#[cfg(feature = "admin")]
pub(crate) mod admin;
#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "config")]
pub(crate) mod config;
#[cfg(feature = "load")]
mod load;
#[cfg(feature = "config")]
mod matching;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "tonic")]
mod tonic;
